"""Write the token files of other trainers, with one function for each format.

- build-nanogpt (.npy) and llm.c (.bin): shards with a header, and the delimiter before each document.
- nanoGPT: train.bin and val.bin of bare uint16, with the delimiter after each document.
- Megatron's IndexedDataset: a .bin of bare tokens, and an .idx in which each document is one sequence.
- OLMo: .npy files without a header that hold whole documents. A .csv.gz for each file says where the documents are.
"""

import csv
import gzip
import io
import json
import pickle
import struct
from collections.abc import Container
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sharder.commands.export_stream import BLOCK_DOCUMENTS, Create, ExportedStream, FileContent
from sharder.errors import SharderError
from sharder.format import layout
from sharder.format.manifest import Manifest
from sharder.paths import quoted
from sharder.units import some

_USUAL_SHARD_SIZE = 100_000_000

_DEFAULT_VOCAB_SIZE = 50304

_DTYPE_CODES = {"uint16": 8, "int32": 4}
_UINT16_BELOW = 65_500  # Megatron's own rule
_PATH_FLAGS = {"train": "--train-data-path", "val": "--valid-data-path"}


def export_npy(tokens: ExportedStream, create: Create, out: Path) -> str:
    _refuse_other_shards(out, "*.npy", _write_shards(tokens, create, _prefix(tokens.manifest), "npy"))
    return f"data_root = {str(out)!r}"


def export_llmc(tokens: ExportedStream, create: Create, out: Path) -> str:
    dtype = tokens.narrowest_dtype()
    prefix = _prefix(tokens.manifest).replace("edufineweb", "edu_fineweb")  # as llm.c's scripts spell it
    sizes = _write_shards(tokens, create, prefix, "llmc")
    _refuse_other_shards(out, f"{prefix}_*.bin", sizes)
    tokens.notes += layout.llmc_warnings(sizes, dtype)
    train = quoted(out / f"{prefix}_train_*.bin")
    val = quoted(out / f"{prefix}_val_*.bin")
    if dtype == "uint16":
        return f"-i {train} -j {val}"
    return f"--input_bin {train} --input_val_bin {val}"  # train_llama3.py's flags


def _write_shards(tokens: ExportedStream, create: Create, prefix: str, format: str) -> dict[str, int]:
    """Returns the tokens in each, by its name."""
    dtype = tokens.narrowest_dtype()
    shard_size = _shard_size(tokens.manifest)
    sizes: dict[str, int] = {}
    for split, whole in tokens.splits().items():
        moved = tokens.with_delimiter_first(whole)
        span = moved.span
        first = span.start - 1 if moved.prepend else span.start  # a delimiter put in front counts as a token
        for start in range(first, span.stop, shard_size):
            stop = min(start + shard_size, span.stop)
            name = layout.shard_name(prefix, split, len(sizes), format)
            sizes[name] = stop - start
            with create(name) as file:
                file.write(layout.HEADERS[format](dtype, sizes[name]))
                tokens.write(file, FileContent(range(max(start, span.start), stop), prepend=start < span.start), dtype)
    return sizes


def _refuse_other_shards(out: Path, pattern: str, own: Container[str]) -> None:
    if others := layout.unlisted_files((path.name for path in out.glob(pattern) if path.name not in own), None):
        raise SharderError(
            f"{out} holds other shards, which the trainer would read too: {some(others, 3)}. They were left alone. "
            "Choose another folder with --out."
        )


def _prefix(manifest: Manifest) -> str:
    return manifest.recipe.prefix if manifest.recipe else "data"


def _shard_size(manifest: Manifest) -> int:
    if manifest.format == "raw" or manifest.shard_size > layout.LLMC_MAX_TOKENS:
        return _USUAL_SHARD_SIZE
    return manifest.shard_size


def export_nanogpt(tokens: ExportedStream, create: Create, out: Path) -> str:
    if tokens.vocab_size > 1 << 16:
        raise tokens.refusal("nanoGPT would silently misread anything but uint16")
    for split, span in tokens.splits().items():
        with create(f"{split}.bin") as file:
            tokens.write(file, tokens.with_delimiter_last(span), "uint16")
    if len(tokens.splits()) < 2:
        tokens.notes.append("nanoGPT needs both train.bin and val.bin, and this folder has only one split.")
    if (tokens.manifest.vocab_size or 0) > _DEFAULT_VOCAB_SIZE:
        with create("meta.pkl") as file:
            pickle.dump({"vocab_size": tokens.vocab_size}, file, protocol=4)
        tokens.notes.append("meta.pkl gives train.py the vocabulary's size. sample.py cannot use this tokenizer.")
    return f"--dataset={quoted(out)}"  # train.py joins it to data/, which an absolute path replaces


def _write_megatron_index(file: BinaryIO, tokens: ExportedStream, span: range, dtype: str) -> None:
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


def export_megatron(tokens: ExportedStream, create: Create, out: Path) -> str:
    if tokens.vocab_size > 2**31:
        raise tokens.refusal("Megatron reads at most int32")
    dtype = "uint16" if tokens.vocab_size < _UINT16_BELOW else "int32"
    flags = []
    for split, span in tokens.document_splits().items():
        name = f"{split}_text_document"
        with create(f"{name}.bin") as file:
            tokens.write(file, tokens.with_delimiter_last(span), dtype)
        with create(f"{name}.idx") as file:
            _write_megatron_index(file, tokens, span, dtype)
        flags.append(f"{_PATH_FLAGS[split]} {quoted(out / name)}")
    return " ".join(reversed(flags))


def export_olmo(tokens: ExportedStream, create: Create, out: Path) -> str:
    dtype = tokens.narrowest_dtype()
    config = ["model:", f"  eos_token_id: {tokens.delimiter}", "data:", f"  memmap_dtype: {dtype}", "  paths:"]
    for split, whole in tokens.document_splits().items():
        for number, span in enumerate(_file_spans(tokens, whole)):
            name = f"{split}/part-0-{number:05d}"
            with create(f"{name}.npy") as file:
                tokens.write(file, tokens.with_delimiter_last(span), dtype)
            with create(f"{name}.csv.gz") as file:
                _write_olmo_sidecar(file, tokens, span)
            if split == "train":
                config.append(f"    - {json.dumps(f'{out / name}.npy', ensure_ascii=False)}")
    return "\n".join(config)


def _file_spans(tokens: ExportedStream, split: range) -> list[range]:
    """A file begins with the first document of each shard."""
    starts = {tokens.document_start_from(start) for start in tokens.source.shard_starts if start in split}
    cuts = sorted({split.start, split.stop} | {start for start in starts if start in split})
    return [range(start, stop) for start, stop in pairwise(cuts)]


def _write_olmo_sidecar(file: BinaryIO, tokens: ExportedStream, span: range) -> None:
    """A row for each document: start, end, id, source file, and its row there counted from 1, or else its byte."""
    with gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as packed:
        for numbers, bounds in tokens.bounds(span):
            entries = tokens.source.documents.entries(numbers)
            sources = entries["file"].tolist()
            rows = (entries["row"] % layout.BYTE_ROW).tolist()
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
