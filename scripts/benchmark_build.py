"""Time a build of a folder of Parquet files beside build-nanogpt's method and the floor. See docs/benchmarks.md."""

import argparse
import hashlib
import json
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

import multiprocess

PARTS = ("speed", "method", "memory", "hub")
SHARD_TOKENS = 100_000_000
_loaded = {}


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.resolve().rglob("*.parquet"))


def floor_worker(folder: Path, ranks: Path, number: int, num_workers: int) -> None:
    """Run sharder's own chunk function on a share of the chunks, and keep nothing."""
    from sharder.building.tokens import Tokenize
    from sharder.folder.recipe import Cursor, Reading
    from sharder.sources import local
    from sharder.sources.file_feed import FileFeed
    from sharder.tokenizing.tokenizer import GPT2_PATTERN, Tokenizer

    work = Tokenize(Tokenizer("gpt2", ranks.read_bytes(), GPT2_PATTERN, 50257, 50256), Reading())
    feed = FileFeed(local.find(list(map(str, parquet_files(folder))), None), Reading(), len)
    for chunk in islice(feed.fetch(feed.chunks(Cursor())), number, None, num_workers):
        work(chunk)


def bare_worker(folder: Path, ranks: Path, number: int, num_workers: int) -> None:
    """Only Arrow and gigatoken, on a share of the row groups: no checks, no delimiters and no uint16."""
    import gigatoken
    import pyarrow as pa
    import pyarrow.parquet as pq

    encode = gigatoken.Tokenizer.from_tiktoken(ranks, "gpt2").backend.encode
    for path in parquet_files(folder):
        file = pq.ParquetFile(path, pre_buffer=False)
        for group in range(number, file.num_row_groups, num_workers):
            for batch in file.iter_batches(128, [group], ["text"], use_threads=False):
                for text in batch[0].cast(pa.binary()).to_pylist():
                    encode(text)


def on_workers(target, folder: Path, ranks: Path, num_workers: int) -> None:
    spawn = multiprocess.get_context("spawn").Process
    workers = [spawn(target=target, args=(folder, ranks, each, num_workers)) for each in range(num_workers)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


def load_tiktoken(ranks: Path) -> None:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from sharder.tokenizing.tokenizer import Tokenizer

    merges = Tokenizer("", ranks.read_bytes(), None, 0, 0).ranks()
    _loaded["encoding"] = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=merges, special_tokens={})


def one_document(text: str):
    import numpy as np

    return np.array([50256, *_loaded["encoding"].encode_ordinary(text)]).astype(np.uint16)


def method(folder: Path, ranks: Path, num_workers: int, out: Path) -> None:
    """build-nanogpt's way: a tiktoken pool, a document at a time, into a buffer that is saved when full."""
    import multiprocessing

    import numpy as np
    from measuring import parquet_texts

    out.mkdir()
    buffer, filled, number = np.empty(SHARD_TOKENS, np.uint16), 0, 0
    with multiprocessing.Pool(num_workers, load_tiktoken, (ranks,)) as pool:
        for ids in pool.imap(one_document, parquet_texts(folder), chunksize=16):
            while len(ids):
                room = min(len(ids), SHARD_TOKENS - filled)
                buffer[filled : filled + room], ids, filled = ids[:room], ids[room:], filled + room
                if filled == SHARD_TOKENS:
                    np.save(out / f"{number:06d}", buffer)
                    filled, number = 0, number + 1
    if filled:
        np.save(out / f"{number:06d}", buffer[:filled])


def compare(folder: Path, work: Path, num_workers: int, parts: list[str], rounds: int) -> None:
    from measuring import SHARDER, judge, measure, show, typical

    from sharder.tokenizing.loading import load
    from tests.hub import Hub

    ranks, out, paths = work / "ranks", work / "out", parquet_files(folder)
    ranks.write_bytes(load("gpt2").data)

    def sharder(*arguments, command=SHARDER, **options):
        shutil.rmtree(out, ignore_errors=True)
        return measure([*command, *arguments, "--out", out, "--workers", num_workers, "--quiet", "--json"], **options)

    def rival(name):
        command = [sys.executable, __file__, folder, "--workers", num_workers, "--run", name, "--work", work]
        return measure(command, {"OPENBLAS_NUM_THREADS": "1"})

    build = ["build", *paths, "--val-tokens", SHARD_TOKENS]
    runs = [(sharder(*build), rival("floor"), rival("bare")) for _ in range(rounds)]
    ours, floor, bare = map(typical, zip(*runs, strict=True))
    manifest = json.loads((out / "manifest.json").read_text())
    for name, run in (
        ("sharder", ours),
        ("floor: its workers alone", floor),
        ("bare: Arrow and gigatoken alone", bare),
    ):
        show(name, run, f"{manifest['total_tokens'] / run.seconds / 1e6:.1f}M tokens/s")
    judge("time over the floor's", ours.seconds / floor.seconds, at_most=1.25)
    print(f"  time over the bare libraries': {ours.seconds / bare.seconds:.2f}")
    judge("memory in GB", ours.peak_bytes / 1e9, at_most=1)

    if "method" in parts:
        theirs = rival("method")
        hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted((work / "method").iterdir())]
        if hashes != [shard["sha256"] for shard in manifest["shards"]]:
            raise SystemExit("The two methods wrote different bytes.")
        show(
            "build-nanogpt's method",
            theirs,
            f"{manifest['total_tokens'] / theirs.seconds / 1e6:.1f}M tokens/s, same bytes",
        )
        judge("times as fast", theirs.seconds / ours.seconds, at_least=12)

    if "memory" in parts:
        links = [work / f"{copy}-{number}.parquet" for copy in range(10) for number in range(len(paths))]
        for link, path in zip(links, paths * 10, strict=True):
            link.symlink_to(path)
        slowed = (  # each write takes as long as it would at 20 MB/s
            "import time, sharder.cli, sharder.folder.files\n"
            "sharder.folder.files.start_writeback = lambda file, num_bytes, _: time.sleep(num_bytes / 20e6)\n"
            "sharder.cli.main()"
        )
        for name, run in (
            ("ten times the input", sharder("build", *links)),
            ("behind a disk of 20 MB/s", sharder(*build, command=[sys.executable, "-c", slowed])),
        ):
            show(name, run)
            judge("memory over the first run's", run.peak_bytes / ours.peak_bytes, at_most=1.2)

    if "hub" in parts:
        with Hub() as hub:
            files = {f"sample/10BT/{number:03d}_00000.parquet": path for number, path in enumerate(paths)}
            hub.publish("HuggingFaceFW/fineweb", files)

            def streamed(latency, bytes_per_second, *arguments):
                hub.latency, hub.bytes_per_second, hub.seen = latency, bytes_per_second, []
                return sharder("fineweb", *arguments, env={"HF_ENDPOINT": hub.url, "HF_TOKEN": ""})

            near, far = map(
                typical, zip(*((streamed(0, None), streamed(0.1, 25e6)) for _ in range(rounds)), strict=True)
            )
            show("Hub stand-in, no delay", near)
            show("Hub stand-in, 100 ms and 25 MB/s", far)
            judge("time over no delay", far.seconds / near.seconds, at_most=1.3)
            judge("MB for each file request", hub.bytes_sent / 1e6 / len(hub.requests("resolve", "cdn")), at_least=16)
            share = json.loads(streamed(0, None, "--max-shards", 1).stdout)["total_tokens"] / manifest["total_tokens"]
            needed = share * sum(path.stat().st_size for path in paths)
            judge("MB fetched beyond an early stop's need", (hub.bytes_sent - needed) / 1e6, at_most=200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="short runs are repeated, and the median is shown")
    parser.add_argument("--run", choices=["floor", "bare", "method"], help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if target := {"floor": floor_worker, "bare": bare_worker}.get(given.run):
        on_workers(target, given.folder, given.work / "ranks", given.workers)
    elif given.run == "method":
        method(given.folder, given.work / "ranks", given.workers, given.work / "method")
    else:
        with tempfile.TemporaryDirectory() as work:
            compare(given.folder, Path(work), given.workers, given.parts, given.rounds)


if __name__ == "__main__":
    main()
