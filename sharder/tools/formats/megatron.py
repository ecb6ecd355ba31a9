"""Megatron's IndexedDataset: a .bin of bare tokens, and an .idx in which each document is one sequence."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.tools.formats.convert import Create, Tokens
from sharder.units import quoted

_DTYPE_CODES = {"uint16": 8, "int32": 4}


def _bounds(tokens: Tokens, span: range) -> Iterator[NDArray[np.int64]]:
    """In blocks that overlap by one: each document's start, then the last one's end."""
    start = 0
    for ends, _ in tokens.entries(span):
        yield np.append(start, ends)
        start = ends[-1]


def _write_index(file: BinaryIO, tokens: Tokens, span: range, dtype: str) -> None:
    count = tokens.documents.at(span.stop - 1) - tokens.documents.at(span.start) + 1
    file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _DTYPE_CODES[dtype], count, count + 1))
    for bounds in _bounds(tokens, span):
        if (lengths := np.diff(bounds)).max() >= 2**31:
            raise SharderError("Megatron cannot index a document of 2^31 tokens. Build with --lines or --separator.")
        file.write(lengths.astype("<i4").data)
    for bounds in _bounds(tokens, span):
        file.write((bounds[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
    for start in range(0, count + 1, 1 << 18):
        file.write(np.arange(start, min(count + 1, start + (1 << 18)), dtype="<i8").data)


def export(tokens: Tokens, create: Create, out: Path) -> str:
    if tokens.vocab_size > 2**31:
        raise tokens.refusal("Megatron reads at most int32")
    dtype, flags = "uint16" if tokens.vocab_size < 65500 else "int32", []
    for split, span in tokens.document_splits().items():
        name = f"{split}_text_document"
        with create(f"{name}.bin") as file:
            tokens.write(file, tokens.moved(span, first=False), dtype)
        with create(f"{name}.idx") as file:
            _write_index(file, tokens, span, dtype)
        flags.append(f"--{split.replace('val', 'valid')}-data-path {quoted(out / name)}")
    return " ".join(reversed(flags))
