"""Time builds of the same text in other formats and with another tokenizer. See docs/benchmarks.md."""

import argparse
import gzip
import json
import shutil
import tempfile
from pathlib import Path

from measuring import SHARDER, judge, measure, parquet_texts, show, typical


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        jsonl, packed, plain, out = (Path(work, name) for name in ("a.jsonl", "a.jsonl.gz", "a.txt", "out"))
        with jsonl.open("wb") as lines, plain.open("wb") as whole, gzip.open(packed, "wb", 1) as packing:
            for text in parquet_texts(given.folder):
                line = json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"
                lines.write(line)
                packing.write(line)
                whole.write(text.encode() + b"\n")

        def build(*arguments):
            shutil.rmtree(out, ignore_errors=True)
            return measure([*SHARDER, "build", *arguments, "--out", out, "--workers", 2, "--quiet"])

        cases = [[given.folder], [jsonl], [given.folder, "--tokenizer", "EleutherAI/pythia-70m"]]
        rounds = [[build(*case) for case in cases] for _ in range(given.rounds)]
        parquet, lined, pythia = map(typical, zip(*rounds, strict=True))
        show("Parquet", parquet)
        show("JSONL", lined)
        judge("time over Parquet's", lined.seconds / parquet.seconds, at_most=1.5)
        show("Parquet with Pythia's tokenizer", pythia)
        judge("time over GPT-2's", pythia.seconds / parquet.seconds, at_most=2)
        for path in (packed, plain):
            show(f"one {''.join(path.suffixes)} file", run := build(path))
            judge("memory in GB", run.peak_bytes / 1e9, at_most=1)


if __name__ == "__main__":
    main()
