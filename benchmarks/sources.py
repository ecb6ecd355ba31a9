"""Time builds of the same text in other formats and with other tokenizers. See docs/benchmarks.md."""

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
    parser.add_argument("--llama", help="a tokenizer.json of Llama 2, which is not on the Hub without a licence")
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
            return measure([*SHARDER, "build", *arguments, "--dedup", "none", "--out", out, "--workers", 2, "--quiet"])

        cases = {  # the arguments, and the target for the time over the first case's
            "Parquet": ([given.folder], None),
            "JSONL": ([jsonl], 1.5),
            "Parquet, Pythia": ([given.folder, "--tokenizer", "EleutherAI/pythia-70m"], 2),
            "Parquet, SmolLM2": ([given.folder, "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"], 2),
        }
        if given.llama:
            cases["Parquet, Llama 2"] = ([given.folder, "--tokenizer", given.llama, "--delimiter", "<s>"], 6)
        rounds = [[build(*arguments) for arguments, _ in cases.values()] for _ in range(given.rounds)]
        runs = [typical(each) for each in zip(*rounds, strict=True)]
        for (name, (_, target)), run in zip(cases.items(), runs, strict=True):
            show(name, run)
            if target:
                judge("time over Parquet's with GPT-2", run.seconds / runs[0].seconds, at_most=target)
        for path in (packed, plain):
            show(f"one {''.join(path.suffixes)} file", run := build(path))
            judge("memory in GB", run.peak_bytes / 1e9, at_most=1)


if __name__ == "__main__":
    main()
