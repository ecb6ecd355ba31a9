"""Measure how the costs of --max-disk grow with the number of shards. See docs/benchmarks.md."""

import argparse
import tempfile
import time
from pathlib import Path

from measuring import judge

import sharder
from sharder.folder.lock import has_writer
from tests.helpers import make_texts, write_jsonl

SHARD_SIZE, NUM_CHANGES = 1000, 60


def measure(source: Path, out: Path, num_shards: int) -> tuple[float, float]:
    """Seconds to put a full folder under a budget, and the loader's CPU seconds for a shard that must be made."""
    options = {"out": out, "shard_size": SHARD_SIZE, "val_tokens": 0, "workers": 1}
    sharder.build(source, max_shards=num_shards, **options)
    max_disk = 1_400_000 + 2000 * num_shards  # which holds the manifest and a few dozen shards
    started = time.perf_counter()
    sharder.build(source, max_shards=num_shards, max_disk=max_disk, **options)
    budgeting = time.perf_counter() - started

    loader = sharder.Loader(out, 1, SHARD_SIZE, shuffle=False)
    first = num_shards - 2 * NUM_CHANGES
    loader.batch(first)
    started = time.process_time()
    for index in range(first + 1, first + 1 + NUM_CHANGES):
        time.sleep(0.3)  # so that the builder has made the next shard meanwhile, and the loader need not wait
        loader.batch(index)
    changing = (time.process_time() - started) / NUM_CHANGES
    del loader
    while has_writer(out):
        time.sleep(0.1)
    print(f"{num_shards:,} shards: {budgeting:.2f} s to add the budget, {changing * 1000:.1f} ms a change of shard")
    return budgeting, changing


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as work:
        source = write_jsonl(Path(work, "source.jsonl"), make_texts(15_000))
        few, more, many = (measure(source, Path(work, str(count)), count) for count in (200, 1000, 3500))
    judge("adding a budget, 1,000 shards over 200", more[0] / few[0], at_most=5)
    judge("a change of shard, 3,500 shards over 200", many[1] / few[1], at_most=2)


if __name__ == "__main__":
    main()
