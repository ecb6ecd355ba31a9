"""Time --map with a function that changes nothing, beside a plain build and datasets.map. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from build_speed import Bench, _loaded, load_tiktoken, one_document
from measuring import judge, measure, parquet_files, show, typical


def with_datasets(folder: Path, work: Path, num_workers: int) -> None:
    """As nanoGPT's prepare.py does, up to its cache of ids. It writes no shard."""
    import datasets

    def tokenize(batch):
        if not _loaded:
            load_tiktoken(work / "ranks")
        return {"ids": [one_document(text) for text in batch["text"]]}

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_parquet(
        list(map(str, parquet_files(folder))), cache_dir=work / "cache", num_proc=num_workers
    )
    rows.map(tokenize, batched=True, num_proc=num_workers, remove_columns=rows.column_names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--datasets-in", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.datasets_in:
        return with_datasets(given.folder, given.datasets_in, given.workers)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        bench, function = Bench(given.folder, work, given.workers), ["--map", f"{work / 'same.py'}:same"]
        (work / "same.py").write_text("def same(row): return row['text']")
        cases = {"a plain build": [], "--map": function, "--map, with --column text": [*function, "--column", "text"]}
        runs, hashes = {name: [] for name in cases}, set()
        for _ in range(given.rounds):
            for name, flags in cases.items():
                runs[name].append(bench.sharder(*bench.build, *flags))
                shards = json.loads((bench.out / "manifest.json").read_text())["shards"]
                hashes.add(tuple(shard["sha256"] for shard in shards))
        if len(hashes) > 1:
            raise SystemExit("The builds wrote different bytes.")
        plain = typical(runs["a plain build"])
        for name, flags in cases.items():
            show(name, typical(runs[name]))
            if flags:
                judge("time over a plain build's", typical(runs[name]).seconds / plain.seconds, at_most=1.5)
        command = [sys.executable, __file__, given.folder, "--workers", given.workers, "--datasets-in", work]
        theirs = measure(command, {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"})
        cached = sum(path.stat().st_size for path in (work / "cache").rglob("*.arrow"))
        show("datasets.map with tiktoken", theirs, f"and a cache of {cached / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
