"""Time --shuffle beside a plain build, and measure how fair its first shard is. See docs/benchmarks.md.

The source is taken to be sorted into ten topics, each a tenth of its rows.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from layouts import like_fineweb
from measuring import HUB_LINK, SHARDER, Run, judge, measure, parquet_files, show, typical

from tests.hub import Hub

NUM_TOPICS = 10
REPO = "HuggingFaceFW/fineweb"


class Bench:
    def __init__(self, folder: Path, out: Path, rounds: int) -> None:
        self.paths, self.out, self.rounds = parquet_files(folder), out, rounds
        self.source_bytes = sum(path.stat().st_size for path in self.paths)

    def build(self, *arguments, env=None) -> Run:
        shutil.rmtree(self.out, ignore_errors=True)
        options = ["--dedup", "none", "--out", self.out, "--workers", 2, "--quiet", "--json"]
        return measure([*SHARDER, *arguments, *options], env)

    def compare(self, name: str, *arguments, env=None) -> Run:
        """Leaves the shuffled folder."""
        pairs = [
            (self.build(*arguments, env=env), self.build(*arguments, "--shuffle", env=env)) for _ in range(self.rounds)
        ]
        plain, shuffled = map(typical, zip(*pairs, strict=True))
        show(f"{name}, plain", plain)
        show(f"{name}, shuffled", shuffled)
        judge("time over the plain one's", shuffled.seconds / plain.seconds, at_most=1.25)
        judge("memory in MB", shuffled.peak_bytes / 1e6, at_most=1000)
        return shuffled

    def judge_first_shard(self) -> None:
        firsts = np.cumsum([0, *(pq.read_metadata(path).num_rows for path in self.paths)])
        num_tokens = json.loads((self.out / "manifest.json").read_text())["shards"][0]["tokens"]
        entries = np.load(self.out / "index/000000.npy")
        numbers = firsts[entries["file"]] + entries["row"].astype(np.int64)
        lengths = np.diff(entries["offset"].astype(np.int64), append=num_tokens)
        shares = np.bincount(NUM_TOPICS * numbers // firsts[-1], lengths, NUM_TOPICS) / num_tokens
        judge("% of the first shard in the wrong topic", 100 * np.abs(shares - 1 / NUM_TOPICS).sum() / 2, at_most=10)
        judge("% of its documents that follow their neighbour", 100 * np.mean(np.diff(numbers) == 1), at_most=1)


def from_the_hub(bench: Bench) -> None:
    with Hub(**HUB_LINK) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": ""}
        hub.publish(REPO, {f"sample/10BT/{number:03d}.parquet": path for number, path in enumerate(bench.paths)})
        whole = bench.compare("the stand-in", "fineweb", env=env)
        bytes_per_shard = bench.source_bytes * 100_000_000 / json.loads(whole.stdout)["total_tokens"]

        (bench.out / "fineweb_train_000002.npy").unlink()
        hub.seen = []
        measure([*SHARDER, "resume", bench.out, "--quiet"], env)
        judge("bytes to rebuild one shard, over its share", hub.bytes_sent / bytes_per_shard, at_most=2.5)

        hub.seen = []
        bench.build("fineweb", "--shuffle", "--max-shards", 1, env=env)
        judge("MB fetched beyond an early stop's need", (hub.bytes_sent - bytes_per_shard) / 1e6, at_most=300)

        names = [f"data/{number // 250:03d}/{number:05d}.parquet" for number in range(25_000)]
        hub.publish(REPO, {name: bench.paths[at % len(bench.paths)] for at, name in enumerate(names)})
        hub.seen = []
        run = bench.build("fineweb", "--size", "full", "--shuffle", "--max-shards", 10, env=env)
        show(
            "ten shards of 25,000 files", run, f"{(hub.bytes_sent - 10 * bytes_per_shard) / 1e6:.0f} MB beyond the need"
        )
        judge("resolves", len(hub.requests("resolve")), at_most=499)


def with_real_footers(bench: Bench, path: Path) -> None:
    """FineWeb's sample of 100B tokens has about 140 such files."""
    with Hub(**HUB_LINK) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": ""}
        hub.publish(REPO, {f"sample/100BT/{number:03d}.parquet": path for number in range(140)})
        command = ["fineweb", "--size", "100B", "--max-shards", 10]
        pairs = [
            (bench.build(*command, env=env), bench.build(*command, "--shuffle", env=env)) for _ in range(bench.rounds)
        ]
    plain, shuffled = map(typical, zip(*pairs, strict=True))
    print(f"ten shards of 140 files, with footers of {pq.read_metadata(path).serialized_size / 1e6:.1f} MB")
    show("plain", plain, f"{plain.cpu_seconds:.1f} s of CPU")
    show("shuffled", shuffled, f"{shuffled.cpu_seconds:.1f} s of CPU")
    judge("CPU time over the plain one's", shuffled.cpu_seconds / plain.cpu_seconds, at_most=1.25)
    judge("memory in MB", shuffled.peak_bytes / 1e6, at_most=900)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(given.folder, Path(work, "out"), given.rounds)
        bench.compare("local files", "build", *bench.paths, "--val-tokens", "100M")
        bench.judge_first_shard()
        from_the_hub(bench)
        with_real_footers(bench, like_fineweb(bench.paths, Path(work, "large.parquet")))


if __name__ == "__main__":
    main()
