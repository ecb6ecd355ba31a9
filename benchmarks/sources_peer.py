"""Time datatrove's tokenizer beside sharder, on the inputs that `sources.py --keep` has left.

Run this with a Python that has `pip install 'datatrove[io]' 'tokenizers<1' orjson`, and give sharder's path.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.readers.base import BaseDiskReader
from datatrove.pipeline.tokens import DocumentTokenizer

WORKERS = 2


class TextReader(BaseDiskReader):
    """Read each file as one document. datatrove has no reader for plain text."""

    def read_file(self, filepath: str):
        with self.data_folder.open(filepath, "rb") as file:
            yield Document(file.read().decode(), filepath)


def time_datatrove(reader: BaseDiskReader, num_tasks: int, work: Path) -> tuple[float, int]:
    """Return the seconds and the number of tokens. With one task, the tokenizer's own threads use both cores."""
    tokenizer = DocumentTokenizer(
        str(work / "tokens"), "openai-community/gpt2", eos_token="<|endoftext|>", shuffle_documents=False
    )
    started = time.perf_counter()
    LocalPipelineExecutor([reader, tokenizer], num_tasks, logging_dir=str(work / "logs"), start_method="spawn").run()
    return time.perf_counter() - started, sum(path.stat().st_size for path in (work / "tokens").glob("*.ds")) // 2


def time_sharder(command: str, source: Path, out: Path) -> float:
    started = time.perf_counter()
    options = ["--out", out, "--workers", str(WORKERS), "--dedup", "none", "--quiet"]
    subprocess.run([command, "build", source, *options], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("--sharder", default="sharder", help="the path of the sharder command")
    given = parser.parse_args()
    folder = given.inputs.resolve()
    for name, reader, num_tasks in (
        ("web.jsonl", JsonlReader(str(folder), glob_pattern="web.jsonl", recursive=False), 1),
        ("4-json-gz", JsonlReader(str(folder / "4-json-gz")), WORKERS),
        ("small-files", TextReader(str(folder / "small-files")), WORKERS),
    ):
        with tempfile.TemporaryDirectory() as work:
            ours = time_sharder(given.sharder, folder / name, Path(work, "shards"))
            theirs, num_tokens = time_datatrove(reader, num_tasks, Path(work))
        print(f"{name}, {num_tokens:,} tokens: sharder {ours:.1f} s, datatrove {theirs:.1f} s")


if __name__ == "__main__":
    main()
