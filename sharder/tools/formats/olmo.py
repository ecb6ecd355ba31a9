"""OLMo: headerless .npy files of whole documents, each with a .csv.gz that says where they are."""

import csv
import gzip
import io
import json
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from sharder.folder import index
from sharder.tools.formats.convert import Create, ExportedStream


def export(tokens: ExportedStream, create: Create, out: Path) -> str:
    dtype = tokens.narrowest_dtype()
    config = ["model:", f"  eos_token_id: {tokens.delimiter}", "data:", f"  memmap_dtype: {dtype}", "  paths:"]
    for split, whole in tokens.document_splits().items():
        for number, span in enumerate(_file_spans(tokens, whole)):
            name = f"{split}/part-0-{number:05d}"
            with create(f"{name}.npy") as file:
                tokens.write(file, tokens.with_delimiter_last(span), dtype)
            with create(f"{name}.csv.gz") as file:
                _write_sidecar(file, tokens, span)
            if split == "train":
                config.append(f"    - {json.dumps(f'{out / name}.npy', ensure_ascii=False)}")
    return "\n".join(config)


def _file_spans(tokens: ExportedStream, split: range) -> list[range]:
    """A file begins with the first document of each shard."""
    starts = {tokens.document_start_from(start) for start in tokens.source.shard_starts if start in split}
    cuts = sorted({split.start, split.stop} | {start for start in starts if start in split})
    return [range(start, stop) for start, stop in pairwise(cuts)]


def _write_sidecar(file: BinaryIO, tokens: ExportedStream, span: range) -> None:
    """A row for each document: start, end, id, source file, and its row there counted from 1, or else its byte."""
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as packed:
        for numbers, bounds in tokens.bounds(span):
            entries = tokens.source.documents.entries(numbers)
            sources = entries["file"].tolist()
            rows = (entries["row"] % index.BYTE_ROW).tolist()
            names = {source: _cell(tokens.source.source_paths[source]) for source in set(sources)}
            lines = [
                f"{start},{end},{source}-{row},{names[source]},{row + 1}\n"
                for (start, end), source, row in zip(pairwise(bounds.tolist()), sources, rows, strict=True)
            ]
            packed.write("".join(lines).encode(errors="replace"))


def _cell(path: str) -> str:
    if path.startswith(("=", "+", "-", "@", "\t", "\r")):  # a spreadsheet would take it for a formula
        path = f"./{path}"
    output = io.StringIO()
    csv.writer(output).writerow([path])  # which quotes a line break only if it ends its rows with one
    return output.getvalue().removesuffix("\r\n")
