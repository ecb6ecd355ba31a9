"""Measure how many documents packing cuts, on a folder of web text and on made-up lengths. See docs/benchmarks.md."""

import argparse
import tempfile
from itertools import islice
from pathlib import Path
from timeit import timeit

import numpy as np
from measuring import SHARDER, measure

import sharder
from sharder.folder.state import FolderState
from sharder.format import layout

SHARD_TOKENS = 100_000_000
DELIMITER = 50256


def measure_packing(folder: Path, seq_len: int) -> None:
    """On the documents of the first training shard."""
    manifest = FolderState.load(folder).manifest
    number = manifest.numbers("train")[0]
    lengths = np.diff(np.load(folder / layout.index_name(number))["offset"].astype(np.int64))
    num_batches = (manifest.shards[number].tokens - 1) // seq_len // 4
    results = []
    for pack in (False, True):
        loader = sharder.Loader(folder, 4, seq_len, shuffle_group=1, pack=pack)
        num_whole = num_aligned = most_entries = 0
        for x, y in islice(loader, num_batches):
            edges = loader.cu_seqlens(x)
            most_entries = max(most_entries, len(edges))
            has_start = x.ravel()[edges[:-1]] == manifest.delimiter
            has_end = y.ravel()[edges[1:] - 1] == manifest.delimiter
            num_whole += np.sum(has_start & has_end)
            num_aligned += np.sum(x[:, 0] == manifest.delimiter)
        results.append((1 - num_whole / np.sum(lengths <= seq_len), num_aligned / (num_batches * 4)))
    possible = 1 - np.sum((lengths - 1) // seq_len) * seq_len / lengths.sum()
    (plain_cut, _), (cut, aligned) = results
    print(f"rows of {seq_len}: of the documents that fit, {plain_cut:.1%} are cut in windows and {cut:.2%} packed")
    print(f"  {aligned:.1%} of packed rows begin at a delimiter, and at most {possible:.1%} could")
    print(f"  cu_seqlens of 4 packed rows has at most {most_entries} entries")


def folder_of_lengths(folder: Path, lengths: np.ndarray, num_shards: int = 1) -> Path:
    """Each of its shards has documents of those lengths, for as long as it has room."""
    tokens, starts = np.ones(SHARD_TOKENS, np.uint16), np.append(0, np.cumsum(lengths))
    tokens[starts[starts < SHARD_TOKENS]] = DELIMITER
    folder.mkdir()
    for number in range(num_shards):
        np.save(folder / f"made_train_{number:06d}.npy", tokens)
    measure([*SHARDER, "adopt", folder])
    return folder


def first_batch_seconds(folder: Path) -> float:
    return np.median([timeit(sharder.Loader(folder, 64, 1024, pack=True).__next__, number=1) for _ in range(3)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="shards of web text")
    folder, rng = parser.parse_args().folder, np.random.default_rng(0)
    for seq_len in (512, 1024, 2048, 8192):
        measure_packing(folder, seq_len)
    with tempfile.TemporaryDirectory() as work:
        stories = rng.normal(220, 50, 500_000).clip(20).astype(np.int64)
        for name, lengths in (("220 +- 50", stories), ("260", np.full(400_000, 260))):
            print(f"documents of {name} tokens")
            measure_packing(folder_of_lengths(Path(work, name), lengths), 512)
        tiny = folder_of_lengths(Path(work, "tiny"), np.full(SHARD_TOKENS // 20, 20), num_shards=4)
        on_web_text, on_tiny = first_batch_seconds(folder), first_batch_seconds(tiny)
        print(f"the first packed batch: {on_web_text:.2f} s on web text, {on_tiny:.1f} s on documents of 20 tokens")


if __name__ == "__main__":
    main()
