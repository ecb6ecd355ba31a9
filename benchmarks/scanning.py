"""Time grep beside bare decoding with gigatoken, and stats beside verify. See docs/benchmarks.md."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import SHARDER, judge, measure, show, typical

from sharder.concurrency.resources import num_cpus
from sharder.folder.state import FolderState
from sharder.tokenizer.checks import family_of
from sharder.tokenizer.engine import Gigatoken
from sharder.tokenizer.tokenizer import load_folder_tokenizer

BLOCK_TOKENS = 1 << 20
SEARCHES = (["Greenland"], ["the"], ["the capital of", "--ignore-case"])


def decode_share(folder: Path, share: int, num_shares: int) -> None:
    """Decode every n-th block of the shards, and keep nothing."""
    folder_state = FolderState.load(folder)
    manifest, tokenizer = folder_state.manifest, load_folder_tokenizer(folder_state)
    backend = Gigatoken(tokenizer, family_of(tokenizer))._backend
    for shard in manifest.shards:
        tokens = np.load(folder / shard.file, mmap_mode="r")
        for start in range(share * BLOCK_TOKENS, len(tokens), num_shares * BLOCK_TOKENS):
            ids = tokens[start : start + BLOCK_TOKENS]
            backend.decode(ids[ids != manifest.delimiter].astype(np.uint32))  # it does not know the delimiter


def many_documents(source: Path, folder: Path, count: int) -> None:
    """An adopted folder of the source's training tokens, with a delimiter every 20."""
    manifest = FolderState.load(source).manifest
    shards = [shard for shard in manifest.shards if shard.split == "train"]
    tokens = np.concatenate([np.load(source / shard.file) for shard in shards[:2]])
    tokens = np.resize(tokens[tokens != manifest.delimiter], 20 * count)
    tokens[::20] = manifest.delimiter
    for number, part in enumerate(np.array_split(tokens, 2)):
        np.save(folder / f"many_train_{number:06d}.npy", part)
    measure([*SHARDER, "adopt", folder])


def compare(folder: Path, rounds: int) -> None:
    first, *others = ([sys.executable, __file__, folder, "--decode", share] for share in range(num_cpus()))
    commands = {"verify": ["verify", folder], "stats": ["stats", folder]}
    commands |= {f"grep {' '.join(search)}": ["grep", folder, *search] for search in SEARCHES}
    runs = {name: [] for name in ("decoding with gigatoken", *commands)}
    for _ in range(rounds):
        runs["decoding with gigatoken"].append(measure(first, beside=others))
        for name, arguments in commands.items():
            runs[name].append(measure([*SHARDER, *arguments]))
    found = {name: typical(each) for name, each in runs.items()}
    for name, run in found.items():
        show(name, run)
        if name == "stats":
            judge("time over verify's", run.seconds / found["verify"].seconds, at_most=4)
        if name.startswith("grep"):
            judge("time over decoding's", run.seconds / found["decoding with gigatoken"].seconds, at_most=1.5)
        if name.startswith(("stats", "grep")):
            judge("memory in MB", run.peak_bytes / 1e6, at_most=1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="GPT-2 shards")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.decode is not None:
        return decode_share(given.folder, given.decode, num_cpus())
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it
    compare(given.folder, given.rounds)
    print("10 million documents of 20 tokens")
    with tempfile.TemporaryDirectory() as work:
        many_documents(given.folder, Path(work), 10_000_000)
        compare(Path(work), given.rounds)


if __name__ == "__main__":
    main()
