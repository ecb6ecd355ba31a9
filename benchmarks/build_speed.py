"""Time a build of a folder of Parquet files beside build-nanogpt's method and the floor. See docs/benchmarks.md."""

import argparse
import compileall
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import SHARDER, Run, judge, measure, parquet_files, parquet_texts, show, typical

import sharder
from sharder.tokenizer.loading import load

PARTS = ("speed", "method", "memory")
SHARD_TOKENS = 100_000_000
BENCHMARKS = Path(__file__).parent
_loaded = {}


def load_tiktoken(ranks: Path) -> None:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    from sharder.tokenizer.tokenizer import Tokenizer

    merges = Tokenizer("", ranks.read_bytes(), None, 0, 0).ranks()
    _loaded["encoding"] = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=merges, special_tokens={})


def one_document(text: str):
    import numpy as np

    return np.array([50256, *_loaded["encoding"].encode_ordinary(text)]).astype(np.uint16)


def method(folder: Path, ranks: Path, num_workers: int, out: Path) -> None:
    """build-nanogpt's way: a tiktoken pool, a document at a time, into a buffer that is saved when full."""
    import multiprocessing

    import numpy as np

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


class Bench:
    """The commands to compare, on one folder of Parquet files."""

    def __init__(self, folder: Path, work: Path, num_workers: int) -> None:
        self.folder, self.work, self.num_workers = folder, work, num_workers
        self.paths, self.ranks, self.out = parquet_files(folder), work / "ranks", work / "out"
        self.by_default = ["build", *self.paths, "--val-tokens", SHARD_TOKENS]
        self.build = [*self.by_default, "--dedup", "none"]  # for the bytes of build-nanogpt's method
        self.ranks.write_bytes(load("gpt2").data)

    def sharder(self, *arguments, command=SHARDER, env=None) -> Run:
        shutil.rmtree(self.out, ignore_errors=True)
        options = ["--out", self.out, "--workers", self.num_workers, "--quiet", "--json"]
        return measure([*command, *arguments, *options], env=env)

    def floor(self) -> Run:
        script = [sys.executable, BENCHMARKS / "floor.py", self.ranks]
        commands = [[*script, number, self.num_workers, *self.paths] for number in range(self.num_workers)]
        return measure(commands[0], {"OPENBLAS_NUM_THREADS": "1"}, beside=commands[1:])

    def method(self) -> Run:
        command = [sys.executable, __file__, self.folder, "--workers", self.num_workers, "--method-in", self.work]
        return measure(command, {"OPENBLAS_NUM_THREADS": "1"})

    def judge_threads(self, *arguments, env=None, at_least=32) -> None:
        """How many cores the main process could feed, going by its busiest thread."""
        report = self.work / "threads.json"
        self.sharder(*arguments, command=[sys.executable, BENCHMARKS / "thread_times.py", report], env=env)
        times = json.loads(report.read_text())
        threads = sorted(times["threads"], key=lambda thread: -thread["seconds"])
        print(f"  CPU: {times['total']:.1f} s in all, {times['start_up']:.2f} s of it the main process's start-up")
        for job in dict.fromkeys(thread["job"] for thread in threads):
            each = [thread["seconds"] for thread in threads if thread["job"] == job]
            print(f"    {job}: {sum(each):.2f} s in {len(each)} threads, the busiest {max(each):.2f} s")
        judge(
            "the build's CPU time over the busiest thread's", times["total"] / threads[0]["seconds"], at_least=at_least
        )


def compare_speed(bench: Bench, rounds: int) -> Run:
    pairs = [(bench.sharder(*bench.build), bench.floor()) for _ in range(rounds)]
    ours, floor = map(typical, zip(*pairs, strict=True))
    show("sharder", ours, rate(ours, ours))
    show("the floor: Arrow and gigatoken alone", floor, rate(floor, ours))
    judge("time over the floor's", ours.seconds / floor.seconds, at_most=1.2)
    judge("memory in MB", ours.peak_bytes / 1e6, at_most=700)
    bench.judge_threads(*bench.build)
    return ours


def rate(run: Run, ours: Run) -> str:
    return f"{json.loads(ours.stdout)['total_tokens'] / run.seconds / 1e6:.1f}M tokens/s"


def compare_method(bench: Bench, ours: Run) -> None:
    theirs = bench.method()
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted((bench.work / "method").iterdir())]
    if hashes != [shard["sha256"] for shard in json.loads((bench.out / "manifest.json").read_text())["shards"]]:
        raise SystemExit("The two methods wrote different bytes.")
    show("build-nanogpt's method", theirs, f"{rate(theirs, ours)}, same bytes")
    judge("times as fast", theirs.seconds / ours.seconds, at_least=16)


def compare_memory(bench: Bench, ours: Run) -> None:
    links = [bench.work / f"{copy}-{number}.parquet" for copy in range(10) for number in range(len(bench.paths))]
    for link, path in zip(links, bench.paths * 10, strict=True):
        link.symlink_to(path)
    slowed = (  # each write takes as long as it would at 20 MB/s
        "import time, sharder.cli, sharder.folder.files\n"
        "sharder.folder.files.start_writeback = lambda file, num_bytes, _: time.sleep(num_bytes / 20e6)\n"
        "sharder.cli.main()"
    )
    for name, run in (
        ("ten times the input", bench.sharder("build", *links, "--dedup", "none")),
        ("behind a disk of 20 MB/s", bench.sharder(*bench.build, command=[sys.executable, "-c", slowed])),
    ):
        show(name, run)
        judge("memory over the first run's", run.peak_bytes / ours.peak_bytes, at_most=1.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="short runs are repeated, and the median is shown")
    parser.add_argument("--method-in", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.method_in:
        method(given.folder, given.method_in / "ranks", given.workers, given.method_in / "method")
        return
    compileall.compile_dir(Path(sharder.__file__).parent, quiet=1)  # as pip does for a wheel
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(given.folder, Path(work), given.workers)
        ours = compare_speed(bench, given.rounds)
        if "method" in given.parts:
            compare_method(bench, ours)
        if "memory" in given.parts:
            compare_memory(bench, ours)


if __name__ == "__main__":
    main()
