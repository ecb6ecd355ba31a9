"""Write the same text in every form that people bring it in. sources.py and sources_peer.py time builds of these."""

import csv
import gzip
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measuring import parquet_texts

FILES_IN_A_FOLDER = 1000


def first_texts(folder: Path, num_bytes: int) -> Iterator[str]:
    for text in parquet_texts(folder):
        yield text.replace("\r", "")  # sharder converts the line breaks of a text file, but not those in a column.
        num_bytes -= len(text.encode())
        if num_bytes <= 0:
            return


def write_parquet(path: Path, texts: list[str], rows_in_a_group: int) -> None:
    pq.write_table(pa.table({"text": texts}), path, row_group_size=rows_in_a_group)


def write_jsonl(path: Path, texts: Iterable[str], with_metadata: bool = True) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for number, text in enumerate(texts):
            record = {"text": text}
            if with_metadata:  # as in C4
                record |= {"timestamp": "2019-04-25T12:57:54Z", "url": f"https://example.com/{number}"}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def write_compressed(folder: Path, texts: list[str], extension: str, num_files: int) -> None:
    folder.mkdir()
    plain = folder / "plain"
    for number in range(num_files):
        write_jsonl(plain, texts[number * len(texts) // num_files : (number + 1) * len(texts) // num_files])
        data = plain.read_bytes()
        packed = gzip.compress(data, 4) if extension.endswith(".gz") else pa.compress(data, "zstd", asbytes=True)
        (folder / f"{number:03d}{extension}").write_bytes(packed)
    plain.unlink()


def write_csv(path: Path, texts: list[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])


def write_small_files(folder: Path, texts: Iterable[str]) -> None:
    for number, text in enumerate(texts):
        subfolder = folder / f"{number // FILES_IN_A_FOLDER:04d}"
        if number % FILES_IN_A_FOLDER == 0:
            subfolder.mkdir(parents=True)
        (subfolder / f"{number:07d}.txt").write_bytes(text.encode())


def sentences_of(texts: Iterable[str]) -> list[str]:
    return [each for text in texts for each in re.split(r"(?<=[.!?])\s+", text) if each.strip()]


def write_all(data: Path, work: Path, num_bytes: int) -> None:
    """Write the inputs into `work`, unless an earlier run has finished writing them."""
    if (work / "finished").exists():
        return
    work.mkdir(parents=True, exist_ok=True)
    texts = list(first_texts(data, num_bytes))
    write_parquet(work / "web.parquet", texts, 1000)
    write_jsonl(work / "web.jsonl", texts)
    (work / "web.txt").write_bytes("\n".join(texts).encode())
    write_csv(work / "web.csv", texts)
    write_small_files(work / "small-files", texts)
    for extension in (".jsonl.zst", ".json.gz"):
        for num_files in (4, 32):
            write_compressed(work / f"{num_files}{extension.replace('.', '-')}", texts, extension, num_files)
    sentences = sentences_of(texts)
    write_parquet(work / "sentences.parquet", sentences, 20_000)
    write_jsonl(work / "sentences.jsonl", sentences, with_metadata=False)
    (work / "finished").touch()
