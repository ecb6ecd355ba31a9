"""Time builds of the same text from every kind of source, and with other tokenizers. See docs/benchmarks.md."""

import argparse
import compileall
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import inputs
from build_speed import Bench
from measuring import SHARDER, Run, judge, measure, show, typical

import sharder

PARTS = ("types", "objects", "tokenizers", "threads", "letters", "many")

# Each case has its arguments, and the target for its time divided by the time of the first case.
TYPES = {
    "Parquet": (["web.parquet"], None),
    "one JSONL file": (["web.jsonl"], 1.25),
    "four .jsonl.zst files": (["4-jsonl-zst"], 1.3),
    "four .json.gz files": (["4-json-gz"], 1.3),
    "one CSV file": (["web.csv"], 1.6),
    "one .txt file, as one document": (["web.txt"], None),
    "a .txt file for each document": (["small-files"], 3.5),
    "the same with --shuffle": (["small-files", "--shuffle"], None),
    "sentences in Parquet": (["sentences.parquet"], 1.7),
    "sentences in JSONL": (["sentences.jsonl"], 2.3),
    "sentences in JSONL with --shuffle": (["sentences.jsonl", "--shuffle"], 2.8),
}
TOKENIZERS = {
    "GPT-2": (["web.parquet"], None),
    "Pythia": (["web.parquet", "--tokenizer", "EleutherAI/pythia-70m"], 2),
    "SmolLM2": (["web.parquet", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"], 2),
}
# Each case is a Python expression for the source. Only the call of sharder.build is timed.
OBJECTS = {
    "sharder.build of the Parquet file": ("path", None),
    "a Dataset": ("datasets.Dataset(pq.read_table(path), fingerprint='benchmark')", 1.4),
    "a DataFrame": ("pq.read_table(path).to_pandas()", 1.4),
    "a generator": ("(text for text in pq.read_table(path)['text'].to_pylist())", None),
}
BUILD_AN_OBJECT = """
import sys, time, datasets, sharder, pyarrow.parquet as pq
path, out, expression = sys.argv[1:]
source = eval(expression)
started = time.perf_counter()
sharder.build(source, out=out, workers=2, val_tokens="1M")
print(time.perf_counter() - started)
"""
OPEN_A_LOADER = "import sys, sharder; next(sharder.Loader(sys.argv[1], batch_size=4, seq_len=128))"


def compare(cases: dict, run_case, rounds: int) -> None:
    """Run the cases in turn, several times, and compare each case with the first."""
    all_rounds = [[run_case(case) for case, _ in cases.values()] for _ in range(rounds)]
    runs = [typical(each) for each in zip(*all_rounds, strict=True)]
    for (name, (_, target)), run in zip(cases.items(), runs, strict=True):
        show(name, run, f"{run.seconds / runs[0].seconds:.2f} times the first")
        if target:
            judge("ratio", run.seconds / runs[0].seconds, at_most=target)


def build_an_object(expression: str, parquet: Path, out: Path) -> Run:
    shutil.rmtree(out, ignore_errors=True)
    run = measure([sys.executable, "-c", BUILD_AN_OBJECT, parquet, out, expression])
    return replace(run, seconds=float(run.stdout))


def shuffle_letters(bench: Bench) -> None:
    (path := bench.work / "letters.txt").write_bytes(b"a\nb\nc\n" * 1_000_000)
    show("3M lines of one letter with --shuffle", run := bench.sharder("build", path, "--lines", "--shuffle"))
    judge("memory of the largest process in MB", run.largest_bytes / 1e6, at_most=300)


def build_many_files(bench: Bench, sentences: Path) -> None:
    """Check that time and memory grow linearly with the number of files."""
    runs = []
    for count in (100_000, 1_000_000):
        with sentences.open(encoding="utf-8") as lines:
            texts = (json.loads(line)["text"] for line, _ in zip(lines, range(count), strict=False))
            inputs.write_small_files(folder := bench.work / f"{count}-files", texts)
        # The first build may have to read the files from the disk.
        first, again = bench.sharder("build", folder), bench.sharder("build", folder)
        show(f"{count:,} files of one sentence", again, f"the first of two builds took {first.seconds:.1f} s")
        runs.append(again)
    judge("ten times the files, times as long", runs[1].seconds / runs[0].seconds, at_most=12)
    judge("seconds for info", measure([*SHARDER, "info", bench.out]).seconds, at_most=2)
    judge("seconds for a first batch", measure([sys.executable, "-c", OPEN_A_LOADER, bench.out]).seconds, at_most=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--megabytes", type=int, default=500, help="how much of the text to use")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="keep the inputs in this folder, and reuse them in later runs")
    given = parser.parse_args()
    compileall.compile_dir(Path(sharder.__file__).parent, quiet=1)  # as pip does for a wheel
    with tempfile.TemporaryDirectory() as work:
        files, bench = given.keep or Path(work, "inputs"), Bench(given.folder, Path(work), num_workers=2)
        inputs.write_all(given.folder, files, given.megabytes * 10**6)

        def build(arguments: list[str]) -> Run:
            return bench.sharder("build", files / arguments[0], *arguments[1:])

        if "types" in given.parts:
            compare(TYPES, build, given.rounds)
        if "objects" in given.parts:
            compare(OBJECTS, lambda case: build_an_object(case, files / "web.parquet", bench.out), given.rounds)
        if "tokenizers" in given.parts:
            compare(TOKENIZERS, build, given.rounds)
        if "threads" in given.parts:
            for name in ("32-json-gz", "32-jsonl-zst"):
                print(name)
                bench.judge_threads("build", files / name, at_least=24)
        if "letters" in given.parts:
            shuffle_letters(bench)
        if "many" in given.parts:
            build_many_files(bench, files / "sentences.jsonl")


if __name__ == "__main__":
    main()
