"""Measure how fast packing is, and how many documents it cuts. See docs/benchmarks.md.

To measure another copy of sharder, put it on PYTHONPATH.
"""

import argparse
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

import sharder
from sharder.folder.state import FolderState
from sharder.format import layout

SHARD_TOKENS = 100_000_000
DELIMITER = 50256
SENTENCE_ENDS = [0, 13, 30]  # These are GPT-2's ids of "!", "." and "?".
NUM_MIXED = 50
PARTS = ("speed", "cuts")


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


def folder_of_lengths(folder: Path, lengths: np.ndarray) -> Path:
    """Make a folder of one shard, with as many documents of these lengths as fit."""
    tokens, starts = np.ones(SHARD_TOKENS, np.uint16), np.append(0, np.cumsum(lengths))
    tokens[starts[starts < SHARD_TOKENS]] = DELIMITER
    folder.mkdir()
    np.save(folder / "made_train_000000.npy", tokens)
    subprocess.run([sys.executable, "-m", "sharder", "adopt", folder], check=True, stdout=subprocess.DEVNULL)
    return folder


def measure_cuts(folder: Path, work: Path) -> None:
    for seq_len in (512, 1024, 2048, 8192):
        measure_packing(folder, seq_len)
    stories = np.random.default_rng(0).normal(220, 50, 500_000).clip(20).astype(np.int64)
    for name, lengths in (("220 +- 50", stories), ("260", np.full(400_000, 260))):
        print(f"documents of {name} tokens")
        measure_packing(folder_of_lengths(work / name, lengths), 512)


def folder_of_sentences(folder: Path, source: Path) -> Path:
    """Make a folder of one shard, in which each sentence of the source's first training shard is a document."""
    tokens = sharder.Shards(source)[:SHARD_TOKENS]
    return folder_of_lengths(folder, np.diff(np.flatnonzero(np.isin(tokens, SENTENCE_ENDS))))


def linked_folders(work: Path, source: Path) -> dict[Path, int]:
    """Return the weights of a mix of copies of the source. The copies are hard links, so they need no space."""
    first = shutil.copytree(source, work / "mixed0")
    others = [shutil.copytree(first, work / f"mixed{at}", copy_function=os.link) for at in range(1, NUM_MIXED)]
    return dict.fromkeys([first, *others], 1)


def seconds_until(counts: list[int], weights: dict[Path, int], options: dict) -> list[float]:
    """Return the CPU time from opening a loader until it has served each of these numbers of batches."""
    for path in next(iter(weights)).rglob("*.npy"):  # Fill the page cache. The folders of the mix share their files.
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")
    started, times = time.process_time(), []
    # Without verify=False, the first round would hash every folder of the mix.
    loader = sharder.Loader(weights, 64, 1024, verify=False, **options)
    for count in range(1, counts[-1] + 1):
        next(loader)
        if count in counts:
            times.append(time.process_time() - started)
    return times


def measure_speed(folder: Path, work: Path, rounds: int) -> None:
    sentences = folder_of_sentences(work / "sentences", folder)
    mix = linked_folders(work, folder)
    cases = {
        "web text": ({folder: 1}, {"pack": True}),
        "web text, as one of 8 ranks": ({folder: 1}, {"pack": True, "rank": 3, "world_size": 8}),
        "web text, not packed": ({folder: 1}, {}),
        f"{sharder.Shards(sentences).num_documents / 1e6:.1f}M sentences": ({sentences: 1}, {"pack": True}),
        f"a mix of {NUM_MIXED} folders": (mix, {"pack": True}),
        "the same mix, not packed": (mix, {}),
    }
    # Packing does not come evenly, so the mean needs enough batches for a whole block group, which has up to 2,048.
    counts = [1, 10, 100, 2148]
    print(f"measuring {Path(sharder.__file__).parent}")
    print(f"{'CPU time for batches of 64 x 1,024':36}{'first':>10}{'first 10':>10}{'first 100':>10}{'later mean':>12}")
    for name, case in cases.items():
        *firsts, total = np.median([seconds_until(counts, *case) for _ in range(rounds)], axis=0)
        mean = (total - firsts[-1]) / (counts[-1] - counts[-2])
        print(f"{name:36}{''.join(f'{each:8.2f} s' for each in firsts)}{mean * 1e3:9.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="shards of web text, with GPT-2's tokenizer")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="how often each speed is measured")
    arguments = parser.parse_args()
    logging.getLogger("sharder").setLevel(logging.ERROR)  # The data repeats.
    with tempfile.TemporaryDirectory() as work:
        if arguments.only != "cuts":
            measure_speed(arguments.folder, Path(work), arguments.rounds)
        if arguments.only != "speed":
            measure_cuts(arguments.folder, Path(work))


if __name__ == "__main__":
    main()
