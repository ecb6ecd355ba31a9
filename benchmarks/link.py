"""Time builds from a stand-in for the Hub that is as slow as the real one is reported to be. See docs/benchmarks.md."""

import argparse
import json
import tempfile
from pathlib import Path

from build_speed import Bench
from layouts import as_datasets_writes
from measuring import HUB_LINK, Run, judge, show, typical

from tests.hub import Hub, tls_for_loopback

PARTS = ("plain", "tls", "25", "100", "home")
HOME_LINE_BYTES_PER_SECOND = 12.5e6  # 100 Mbit/s


class Streaming:
    """Builds FineWeb from a stand-in that serves those files."""

    def __init__(self, bench: Bench, hub: Hub, paths: list[Path], rounds: int) -> None:
        self.bench, self.hub, self.paths, self.rounds = bench, hub, paths, rounds
        self.env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "", "REQUESTS_CA_BUNDLE": str(bench.work / "ca.pem")}
        files = {f"sample/10BT/{number:03d}_00000.parquet": path for number, path in enumerate(paths)}
        commit = hub.publish("HuggingFaceFW/fineweb", files)
        for name in files:
            hub.sha256(commit, name)  # which the first run would otherwise wait for

    def build(self, *arguments, latency=0, bytes_per_second=None) -> Run:
        self.hub.latency, self.hub.bytes_per_second, self.hub.seen = latency, bytes_per_second, []
        return self.bench.sharder("fineweb", *arguments, env=self.env)

    def compare(self, name: str, at_most: float) -> None:
        hub = self.hub
        pairs = [(self.build(), self.build(**HUB_LINK)) for _ in range(self.rounds)]
        free, limited = map(typical, zip(*pairs, strict=True))
        show(f"{name}, no limit", free)
        requests = len(hub.requests("resolve", "cdn"))
        show(f"{name}, as the Hub", limited, f"{hub.num_connections} connections, {requests} requests")
        judge("time over no limit", limited.seconds / free.seconds, at_most=at_most)
        judge("memory in MB", max(free.peak_bytes, limited.peak_bytes) / 1e6, at_most=700)
        judge("resolves for each file", len(hub.requests("resolve")) / len(self.paths), at_most=1)
        judge("ranges refused", sum(seen.status != 206 for seen in hub.requests("cdn")), at_most=0)
        bytes_per_token = sum(path.stat().st_size for path in self.paths) / json.loads(free.stdout)["total_tokens"]
        beyond = []
        for link in ({}, HUB_LINK):
            needed = json.loads(self.build("--max-shards", 2, **link).stdout)["total_tokens"] * bytes_per_token
            beyond.append(hub.bytes_sent - needed)
        judge("MB fetched beyond an early stop's need", max(beyond) / 1e6, at_most=200)
        self.bench.judge_threads("fineweb", env=self.env)

    def on_a_home_line(self) -> None:
        self.hub.line_bytes_per_second = HOME_LINE_BYTES_PER_SECOND
        run = self.build("--max-shards", 2, **HUB_LINK)
        rate = json.loads(run.stdout)["total_tokens"] / run.seconds
        show("two shards over 100 Mbit/s", run, f"{rate / 1e6:.1f}M tokens/s")
        judge("share of the line in use", self.hub.bytes_sent / run.seconds / HOME_LINE_BYTES_PER_SECOND, at_least=0.9)
        judge("connections", self.hub.num_connections, at_most=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column, in small row groups")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(given.folder, Path(work), given.workers)
        tls = tls_for_loopback(bench.work / "ca.pem")
        for part in given.parts:
            paths = bench.paths
            if part.isdecimal():
                paths = as_datasets_writes(paths, bench.work / part, int(part) * 10**6)
            with Hub(tls=tls if part == "tls" else None) as hub:
                streaming = Streaming(bench, hub, paths, given.rounds)
                if part == "home":
                    streaming.on_a_home_line()
                elif part.isdecimal():
                    streaming.compare(f"row groups of {part} MB", at_most=1.25)
                else:
                    streaming.compare("over TLS" if part == "tls" else "small row groups", at_most=1.25)


if __name__ == "__main__":
    main()
