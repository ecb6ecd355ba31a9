"""Megatron's IndexedDataset: a .bin of bare tokens, and an .idx in which each document is one sequence."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sharder.errors import SharderError
from sharder.paths import quoted
from sharder.tools.formats.convert import BLOCK_DOCUMENTS, Create, ExportedStream

_DTYPE_CODES = {"uint16": 8, "int32": 4}
_UINT16_BELOW = 65_500  # Megatron's own rule
_PATH_FLAGS = {"train": "--train-data-path", "val": "--valid-data-path"}


def _write_index(file: BinaryIO, tokens: ExportedStream, span: range, dtype: str) -> None:
    """A header, and three arrays: each sequence's length, its byte offset, and each document's first sequence."""
    count = len(tokens.source.documents.under(span))
    file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _DTYPE_CODES[dtype], count, count + 1))
    for _, bounds in tokens.bounds(span):
        if (lengths := np.diff(bounds)).max() >= 2**31:
            raise SharderError("Megatron cannot index a document of 2^31 tokens. Build with --lines or --separator.")
        file.write(lengths.astype("<i4").data)
    for _, bounds in tokens.bounds(span):
        file.write((bounds[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
    for start in range(0, count + 1, BLOCK_DOCUMENTS):
        file.write(np.arange(start, min(count + 1, start + BLOCK_DOCUMENTS), dtype="<i8").data)


def export(tokens: ExportedStream, create: Create, out: Path) -> str:
    if tokens.vocab_size > 2**31:
        raise tokens.refusal("Megatron reads at most int32")
    dtype = "uint16" if tokens.vocab_size < _UINT16_BELOW else "int32"
    flags = []
    for split, span in tokens.document_splits().items():
        name = f"{split}_text_document"
        with create(f"{name}.bin") as file:
            tokens.write(file, tokens.with_delimiter_last(span), dtype)
        with create(f"{name}.idx") as file:
            _write_index(file, tokens, span, dtype)
        flags.append(f"{_PATH_FLAGS[split]} {quoted(out / name)}")
    return " ".join(reversed(flags))
