"""Time datatrove on the files that `cleaning.py --keep` has left. It needs `pip install 'datatrove[io,processing]'`."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.decont.n_grams import NGramsDecontFilter, NGramsDecontIndexer
from datatrove.pipeline.dedup import exact_dedup
from datatrove.pipeline.readers import ParquetReader

WORKERS = 2


def text_of(document) -> str:
    return document.text


def run(name: str, pipeline: list, work: Path, tasks: int = WORKERS) -> None:
    started = time.perf_counter()
    executor = LocalPipelineExecutor(pipeline, tasks, logging_dir=str(work / name), start_method="spawn")
    counts = {key: count.total for key, count in executor.run().stats[-1].stats.items()}
    print(f"{name}: {time.perf_counter() - started:.1f} s, {counts}")


def dedup(corpus: Path, work: Path) -> None:
    config, hashes, copies = exact_dedup.ExactDedupConfig(text_of), str(work / "hashes"), str(work / "copies")
    run("hashing", [ParquetReader(str(corpus)), exact_dedup.ExactDedupSignature(hashes, config)], work)
    run("finding", [exact_dedup.ExactFindDedups(hashes, copies, config)], work, tasks=1)
    run("filtering", [ParquetReader(str(corpus)), exact_dedup.ExactDedupFilter(copies, config)], work)


def decontaminate(corpus: Path, items: Path, work: Path) -> None:
    NGramsDecontIndexer._requires_dependencies = []  # lighteval, which only loads its own benchmarks
    started, indexer = time.perf_counter(), NGramsDecontIndexer(str(work))
    questions = (json.loads(line)["question"] for line in items.read_text().splitlines())
    hashes = {each for question in questions for each in indexer.compute_hashes(question)}
    np.array(list(hashes), "<u8").tofile(work / "items.index.hashes")
    print(f"indexing the items: {time.perf_counter() - started:.1f} s")
    num_rows = sum(pq.read_metadata(path).num_rows for path in corpus.iterdir())
    reader = ParquetReader(str(corpus), limit=num_rows // 20 // WORKERS)
    run("n-grams in a twentieth", [reader, NGramsDecontFilter(str(work))], work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", type=Path)
    kept = parser.parse_args().kept
    with tempfile.TemporaryDirectory() as folder:
        dedup(kept / "corpus", Path(folder))
        decontaminate(kept / "corpus", kept / "100000.jsonl", Path(folder))
