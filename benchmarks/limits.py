"""Measure a build at its limits: many shards, endless new words, an oversized record; and verify's speed."""

import gzip
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import SHARDER, judge, measure, show

from sharder.folder.files import sha256
from tests.helpers import make_texts, write_parquet


def main(work: Path) -> None:
    source = write_parquet(work / "text.parquet", make_texts(6000))
    runs = []
    for count in (2000, 20_000):
        options = ["--shard-size", 100, "--max-shards", count, "--out", work / str(count), "--quiet"]
        runs.append(measure([*SHARDER, "build", source, *options]))
        show(f"{count:,} shards of 100 tokens", runs[-1])
    judge("ten times the shards, times as long", runs[1].seconds / runs[0].seconds, at_most=12)

    rng, letters = np.random.default_rng(0), np.frombuffer(b"abcdefghijklmnopqrstuvwxyz   ", np.uint8)
    for name, length, count in (("words", 5000, 100_000), ("records", 60_000_000, 4)):
        with (work / "words.jsonl").open("wb") as file:
            for _ in range(count):
                text = letters[rng.integers(len(letters), size=length, dtype=np.uint8)].tobytes()
                file.write(b'{"text": "%s"}\n' % text)
        words = measure([*SHARDER, "build", work / "words.jsonl", "--out", work / name, "--workers", 2, "--quiet"])
        show(f"new words: {count:,} records of {length:,} bytes", words)
        judge("memory in GB", words.peak_bytes / 1e9, at_most=1.5)

    peaks = []
    for length in (10_000_000, 30_000_000):
        word = letters[rng.integers(26, size=length, dtype=np.uint8)].tobytes()
        (work / "word.jsonl").write_bytes(b'{"text": "%s"}\n' % word)
        options = ["--out", work / f"word{length}", "--val-tokens", 0, "--workers", 1, "--quiet"]
        peaks.append(measure([*SHARDER, "build", work / "word.jsonl", *options]).peak_bytes)
    print(f"one endless word: {(peaks[1] - peaks[0]) / 20_000_000:.0f} bytes of memory for each further byte")

    verify, started = measure([*SHARDER, "verify", work / "words"]), time.perf_counter()
    for path in (work / "words").glob("*.npy"):
        sha256(path)
    show("verify of those shards", verify, f"hashing them in one thread takes {time.perf_counter() - started:.1f} s")

    with gzip.open(work / "bomb.jsonl.gz", "wb", 1) as file:
        file.writelines([b'{"text": "', *[b"a" * 10**7] * 200, b'"}'])
    started = time.perf_counter()
    done = subprocess.run([*SHARDER, "build", work / "bomb.jsonl.gz", "--out", work / "bomb"], capture_output=True)
    print(f"a packed record of 2 GB, after {time.perf_counter() - started:.1f} s: {done.stderr.decode().strip()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
