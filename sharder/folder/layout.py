"""What a folder's shards are called, how large they are, and whether a file is the one its record describes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sharder.folder import llmc, npy
from sharder.folder.manifest import Format, Manifest, Shard, Split

SUFFIXES = {"npy": npy.SUFFIX, "llmc": llmc.SUFFIX}
HEADERS = {"npy": npy.header, "llmc": llmc.header}
HEADER_READERS = {"npy": npy.read_header, "llmc": llmc.read_header}


@dataclass(frozen=True)
class Slot:
    """A shard before it is written."""

    number: int
    file: str
    split: Split
    capacity: int  # in tokens
    format: Format
    dtype: str
    read_soon: bool = False

    def header(self, num_tokens: int) -> bytes:
        return HEADERS[self.format](self.dtype, num_tokens)


def shard_name(prefix: str, split: str, number: int, format: str) -> str:
    return f"{prefix}_{split}_{number:06d}{SUFFIXES[format]}"


def slot(manifest: Manifest, number: int) -> Slot:
    assert manifest.recipe
    val_left = manifest.recipe.val_tokens - number * manifest.shard_size
    split: Split = "val" if val_left > 0 else "train"
    capacity = min(val_left, manifest.shard_size) if val_left > 0 else manifest.shard_size
    name = shard_name(manifest.recipe.prefix, split, number, manifest.format)
    return Slot(number, name, split, capacity, manifest.format, manifest.dtype, bool(manifest.max_disk))


def num_val_shards(manifest: Manifest) -> int:
    assert manifest.recipe
    return -(-manifest.recipe.val_tokens // manifest.shard_size)


def tokens_before(manifest: Manifest, number: int) -> int:
    """The capacity of the first `number` shards."""
    assert manifest.recipe
    num_train = max(0, number - num_val_shards(manifest))
    return min(number * manifest.shard_size, manifest.recipe.val_tokens) + num_train * manifest.shard_size


def token_dtype(manifest: Manifest) -> np.dtype[np.generic]:
    return np.dtype(manifest.dtype).newbyteorder("<")


def shard_bytes(manifest: Manifest, num_tokens: int) -> int:
    """The size of a shard with the usual header."""
    header_bytes = {"npy": 128, "llmc": llmc.HEADER_BYTES, "raw": 0}[manifest.format]
    return header_bytes + num_tokens * token_dtype(manifest).itemsize


def first_token_offset(file: BinaryIO, manifest: Manifest, shard: Shard) -> int:
    """Check an open shard's size and header. The ValueError completes a sentence that starts with its name."""
    found, expected = os.fstat(file.fileno()).st_size, shard_bytes(manifest, shard.tokens)
    described, flaw = (str(manifest.dtype), shard.tokens), None
    try:
        if manifest.format != "raw":
            described = HEADER_READERS[manifest.format](file)
        expected = file.tell() + shard.tokens * token_dtype(manifest).itemsize
    except ValueError as error:
        flaw = str(error)
    if found != expected:
        raise ValueError(
            f"is {'short' if found < expected else 'altered'}: expected {expected:,} bytes, found {found:,}"
        )
    if flaw or described != (manifest.dtype, shard.tokens):
        raise ValueError(f"is altered: {flaw or f'its header says {described[1]:,} tokens of {described[0]}'}")
    return file.tell()


def strays(folder: Path, manifest: Manifest | None) -> list[str]:
    """Entries that are no listed shard, and that a trainer would take for one: only build-nanogpt ignores endings."""
    listed = {shard.file.split("/")[0] for shard in manifest.shards} if manifest else set()
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    if manifest and manifest.format != "npy":
        names = [name for name in names if name.endswith(llmc.SUFFIX)]
    return sorted(name for name in names if ("train" in name or "val" in name) and name not in listed)
