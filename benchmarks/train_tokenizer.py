"""Time train-tokenizer beside the trainer of tokenizers 0.2x, on a file of lines. See docs/benchmarks.md."""

import argparse
import re
import sys
import tempfile
from itertools import islice
from pathlib import Path

from measuring import SHARDER, judge, measure, parquet_texts, show
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from sharder.tokenizer.tokenizer import O200K_PATTERN

VOCAB_SIZE = 52_000


def rival(work: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(O200K_PATTERN), "isolated"), byte_level]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    with (work / "corpus.txt").open(encoding="utf-8") as file:
        batches = iter(lambda: [line.rstrip("\n") for line in islice(file, 1000)], [])
        tokenizer.train_from_iterator(batches, trainer)
    tokenizer.save(str(work / "rival.json"))


def compare(folder: Path, work: Path, num_bytes: float) -> None:
    texts = parquet_texts(folder)
    with (work / "corpus.txt").open("wb") as file:
        while file.tell() < num_bytes:
            file.write(next(texts).encode() + b"\n")
    later = [line for text in islice(texts, 2000) for line in text.splitlines()]
    command = [
        *SHARDER,
        "train-tokenizer",
        work / "corpus.txt",
        "--lines",
        "--vocab-size",
        VOCAB_SIZE,
        "--out",
        work / "tok",
    ]
    with (work / "log").open("w") as log:
        ours = measure(command, stderr=log)
    show("sharder train-tokenizer", ours, " ".join(ours.stdout.split(" Use it")[:1]))
    judge("memory in GB", ours.peak_bytes / 1e9, at_most=2)
    lines = re.findall(r"After (\d+) s: .*about (\d+) (s|min) in total", (work / "log").read_text())
    estimates = {int(at): int(whole) * (60 if unit == "min" else 1) for at, whole, unit in lines}
    judge("seconds to the first estimate", min(estimates), at_most=10)
    at_a_quarter = estimates[min(estimates, key=lambda at: abs(at - ours.seconds / 4))]
    judge("percent that the estimate is off at a quarter", 100 * abs(at_a_quarter / ours.seconds - 1), at_most=30)
    theirs = measure([sys.executable, __file__, work, "--rival"])
    show("tokenizers' train_from_iterator", theirs)
    judge("times as fast", theirs.seconds / ours.seconds, at_least=2)
    counts = [
        sum(map(len, Tokenizer.from_file(str(work / name)).encode_batch(later)))
        for name in ("tok/tokenizer.json", "rival.json")
    ]
    judge("percent more tokens on later text", 100 * (counts[0] / counts[1] - 1), at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--mb", type=float, default=1200)
    parser.add_argument("--rival", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.rival:
        return rival(given.folder)
    with tempfile.TemporaryDirectory() as work:
        compare(given.folder, Path(work), given.mb * 1e6)


if __name__ == "__main__":
    main()
