"""Time the Loader on a folder of .npy shards beside a bare numpy loop. See docs/benchmarks.md."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from measuring import judge

import sharder
from sharder.folder import manifests, npy
from sharder.folder.manifest import Manifest, Shard

ROWS, LENGTH, BATCHES = 64, 1024, 2000


def seconds(step) -> float:
    started = time.perf_counter()
    for _ in range(BATCHES):
        step()
    return (time.perf_counter() - started) / BATCHES


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared if hasattr(memory, "shared") else psutil.Process().memory_full_info().uss


def sparse_folder(folder: Path, num_shards: int, size: int) -> Path:
    shards = [Shard(f"zeros_train_{number:06d}.npy", "train", size, str(number)) for number in range(num_shards)]
    for shard in shards:
        with (folder / shard.file).open("wb") as file:
            file.truncate(file.write(npy.header("uint16", size)) + 2 * size)
    manifests.save(folder, Manifest("complete", "uint16", size, shards))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    shards = [shard for shard in manifests.load(folder).shards if shard.split == "train"]
    for shard in shards:  # both sides read from the page cache
        np.load(folder / shard.file, mmap_mode="r")[::1024].sum()
    tokens, rng = np.asarray(np.load(folder / shards[0].file, mmap_mode="r")), np.random.default_rng(0)

    def bare() -> None:
        batch = np.empty((ROWS, LENGTH + 1), np.int64)
        for row, start in enumerate(rng.integers(len(tokens) - LENGTH - 1, size=ROWS).tolist()):
            batch[row] = tokens[start : start + LENGTH + 1]

    loader = sharder.Loader(folder, ROWS, LENGTH)
    ours, theirs = map(median, zip(*((seconds(loader.__next__), seconds(bare)) for _ in range(7)), strict=True))
    print(f"a batch of {ROWS} x {LENGTH}: Loader {ours * 1e6:.0f} us, bare loop {theirs * 1e6:.0f} us")
    judge("time over the bare loop's", ours / theirs, at_most=2)

    with tempfile.TemporaryDirectory() as work:
        sparse_folder(Path(work), 1000, 10**8)
        started = time.perf_counter()
        loader = sharder.Loader(work, ROWS, LENGTH)
        loader.load_state_dict(loader.state_dict() | {"position": 10**12})
        next(loader)
        print("1,000 shards of 100M tokens (sparse files)")
        judge("seconds to open, seek and read a batch", time.perf_counter() - started, at_most=1)
        seconds(loader.__next__)
        judge("private memory in MB", private_bytes() / 1e6, at_most=100)


if __name__ == "__main__":
    main()
