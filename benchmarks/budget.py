"""Measure how long a trainer waits on a --max-disk folder fed by the Hub stand-in. See docs/benchmarks.md."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from measuring import HUB_LINK, judge

import sharder
from sharder.folder.lock import has_writer
from tests.helpers import FINEWEB
from tests.hub import Hub

ROWS, LENGTH, TOKENS_PER_SECOND = 256, 1024, 5e6


def time_consumer(prepare: Callable[[], Path], seconds: float) -> None:
    """`prepare` gives a folder that has a budget."""
    started = time.perf_counter()
    folder = prepare()
    loader = sharder.Loader(folder, ROWS, LENGTH, shuffle_group=2)
    next(loader)
    judge("seconds to the first batch", time.perf_counter() - started, at_most=60)
    started, waits = time.perf_counter(), []
    while time.perf_counter() - started < seconds:
        time.sleep(ROWS * LENGTH / TOKENS_PER_SECOND)
        asked = time.perf_counter()
        next(loader)
        waits.append(time.perf_counter() - asked)
    print(f"{len(waits) * ROWS * LENGTH / 1e6:.0f}M tokens; the slowest batch took {max(waits) * 1000:.0f} ms")
    usual = median(waits)  # assembling a batch takes this long on a full folder too
    print(f"in next(loader): {sum(waits) / seconds:.2%} of the time; the median batch {usual * 1000:.2f} ms")
    judge(
        "percent of the time beyond the median",
        100 * sum(max(0, each - usual) for each in waits) / seconds,
        at_most=1,
    )
    del loader
    while has_writer(folder):
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--shard-size", default="100M")
    parser.add_argument("--max-disk", default="1.1GB")
    parser.add_argument("--seconds", type=float, default=150)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, Hub(**HUB_LINK) as hub:
        paths = sorted(given.folder.rglob("*.parquet")) * 50
        hub.publish(FINEWEB, {f"sample/100BT/{number:05d}.parquet": path for number, path in enumerate(paths)})
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN="")
        options = {"out": work, "shard_size": given.shard_size, "max_disk": given.max_disk}
        time_consumer(lambda: sharder.fineweb("100B", **options), given.seconds)


if __name__ == "__main__":
    main()
