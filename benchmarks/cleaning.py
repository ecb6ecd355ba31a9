"""Time --dedup and --decontaminate beside a plain build, and grep --file beside grep. See docs/benchmarks.md."""

import argparse
import json
import random
import tempfile
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from build_speed import Bench
from measuring import SHARDER, judge, measure, parquet_files, parquet_texts, show, typical

COPY_SHARE = 0.04  # as FineWeb-Edu is reported to have
PLANTED_SHARE = 0.01


def write_items(folder: Path, path: Path, count: int) -> None:
    """A question of 36 words and four short choices each, drawn from the corpus's words. Some are passages of it."""
    rng, texts = random.Random(0), list(islice(parquet_texts(folder), 5000))
    words = " ".join(texts[:500]).split()
    with path.open("w") as file:
        for number in range(count):
            question = rng.choice(texts).split()[:36] if rng.random() < PLANTED_SHARE else None
            choices = [" ".join(rng.choices(words, k=3)) for _ in range(4)]
            row = {"id": number, "question": " ".join(question or rng.choices(words, k=36)), "choices": choices}
            print(json.dumps(row), file=file)


def write_corpus(folder: Path, out: Path) -> None:
    """Each text gets a number, so that just COPY_SHARE of them are copies, whatever the folder has."""
    rng, count = random.Random(0), 0
    out.mkdir()
    for path in parquet_files(folder):
        texts: list[str] = []
        for text in pq.read_table(path, columns=["text"])[0].to_pylist():
            count += 1
            texts.append(rng.choice(texts) if texts and rng.random() < COPY_SHARE else f"{text} {count}")
        pq.write_table(pa.table({"text": texts}), out / path.name, row_group_size=1000)


def compare_builds(bench: Bench, items: Path, rounds: int) -> None:
    cases = {
        "--dedup none": (["--dedup", "none"], None),
        "--dedup val, the default": ([], 1.03),
        "--dedup all": (["--dedup", "all"], 1.1),
        "--decontaminate, 100,000 items": (["--decontaminate", items], 2),
    }
    runs = {name: [] for name in cases}
    for number in range(rounds):
        for name in random.Random(number).sample(list(cases), len(cases)):  # a run's time depends on the one before
            runs[name].append(bench.sharder(*bench.by_default, *cases[name][0]))
    plain = typical(runs["--dedup none"])
    for name, (_, most) in cases.items():
        run = typical(runs[name])
        show(name, run, f"{run.cpu_seconds:.1f} s of CPU; left out: {json.loads(run.stdout)['skipped']}")
        if most:
            judge("time over that of --dedup none", run.seconds / plain.seconds, at_most=most)
    judge("memory in MB", run.peak_bytes / 1e6, at_most=1200)


def compare_greps(folder: Path, example_files: dict[int, Path], rounds: int) -> None:
    commands = {"grep Greenland": ["Greenland"]}
    commands |= {f"grep --file, {count:,} items": ["--file", path] for count, path in example_files.items()}
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            runs[name].append(measure([*SHARDER, "grep", folder, *arguments]))
    for name in commands:
        show(name, typical(runs[name]))
        if "--file" in name:
            judge(
                "time over one grep's", typical(runs[name]).seconds / typical(runs["grep Greenland"]).seconds, at_most=3
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files of web text")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the corpus and the items, for a peer")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        data = given.keep or work
        example_files = {count: data / f"{count}.jsonl" for count in (1300, 100_000)}
        if not (data / "corpus").exists():
            data.mkdir(exist_ok=True)
            write_corpus(given.folder, data / "corpus")
            for count, path in example_files.items():
                write_items(given.folder, path, count)
        bench = Bench(data / "corpus", work, given.workers)
        compare_builds(bench, example_files[100_000], given.rounds)
        bench.sharder(*bench.build)
        compare_greps(bench.out, example_files, given.rounds)


if __name__ == "__main__":
    main()
