"""What a folder's shards are called, how large they are, and whether a file is the one its record describes."""

import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sharder.folder import llmc, npy
from sharder.folder.manifest import Dtype, Format, Manifest, Shard, Split
from sharder.units import divide_up

SUFFIXES = {"npy": npy.SUFFIX, "llmc": llmc.SUFFIX}
HEADERS = {"npy": npy.header, "llmc": llmc.header}
HEADER_READERS = {"npy": npy.read_header, "llmc": llmc.read_header}
_HEADER_BYTES = {"npy": npy.HEADER_BYTES, "llmc": llmc.HEADER_BYTES, "raw": 0}


@dataclass(frozen=True)
class Slot:
    """A shard before it is written."""

    number: int
    file: str
    split: Split
    capacity: int  # in tokens
    format: Format
    dtype: Dtype

    def header(self, num_tokens: int) -> bytes:
        return HEADERS[self.format](self.dtype, num_tokens)


def shard_name(prefix: str, split: str, number: int, format: str) -> str:
    return f"{prefix}_{split}_{number:06d}{SUFFIXES[format]}"


def slot(manifest: Manifest, number: int) -> Slot:
    split: Split = "val" if number < num_val_shards(manifest) else "train"
    capacity = tokens_before(manifest, number + 1) - tokens_before(manifest, number)
    name = shard_name(manifest.own_recipe.prefix, split, number, manifest.format)
    return Slot(number, name, split, capacity, manifest.format, manifest.dtype)


def number_of(manifest: Manifest, name: str) -> int | None:
    """Of the shard that has, or would have, that file name."""
    digits = name.removesuffix(SUFFIXES[manifest.format]).rpartition("_")[2]
    if digits.isdecimal() and slot(manifest, int(digits)).file == name:
        return int(digits)
    return None


def numbers_on_disk(folder: Path, manifest: Manifest) -> set[int]:
    """Of the shards that have their names, recorded or not."""
    if manifest.recipe is None:
        return {number for number, shard in enumerate(manifest.shards) if (folder / shard.file).exists()}
    found = (number_of(manifest, name) for name in entry_names(folder))
    return {number for number in found if number is not None}


def unrecorded(manifest: Manifest, names: Container[str]) -> list[str]:
    """Those of the names that go on where the manifest ends, as a build leaves them that runs or was killed."""
    if manifest.recipe is None:
        return []
    following = (slot(manifest, number).file for number in count(len(manifest.shards)))
    return list(takewhile(names.__contains__, following))


def num_val_shards(manifest: Manifest) -> int:
    if manifest.recipe is None:
        return len(manifest.numbers("val")) if manifest.val_shards is None else manifest.val_shards
    return divide_up(manifest.val_tokens, manifest.shard_size)


def num_hashed_shards(manifest: Manifest, num_shards: int) -> int:
    """How many of that many first shards hold documents whose later copies are left out."""
    if manifest.dedup == "none":
        return 0
    return num_shards if manifest.dedup == "all" else min(num_shards, num_val_shards(manifest))


def tokens_before(manifest: Manifest, number: int) -> int:
    """The capacity of the first `number` shards."""
    num_val = num_val_shards(manifest)
    if number < num_val:
        return number * manifest.shard_size
    return manifest.val_tokens + (number - num_val) * manifest.shard_size


def shards_filled_by(manifest: Manifest, num_tokens: int) -> int:
    """How many shards the stream's first tokens fill to the brim."""
    val_tokens = manifest.val_tokens
    if num_tokens < val_tokens:
        return num_tokens // manifest.shard_size
    return num_val_shards(manifest) + (num_tokens - val_tokens) // manifest.shard_size


def token_dtype(manifest: Manifest) -> np.dtype[np.unsignedinteger]:
    return np.dtype(manifest.dtype).newbyteorder("<")


def shard_bytes(manifest: Manifest, num_tokens: int) -> int:
    """The size of a shard with the usual header."""
    return _HEADER_BYTES[manifest.format] + num_tokens * token_dtype(manifest).itemsize


def first_token_offset(file: BinaryIO, manifest: Manifest, shard: Shard) -> int:
    """Check an open shard's size and header. The ValueError completes a sentence that starts with its name."""
    if manifest.format == "raw":
        check_size(file, shard_bytes(manifest, shard.tokens))
        return 0
    try:
        dtype, num_tokens = HEADER_READERS[manifest.format](file)
    except ValueError as flaw:
        check_size(file, shard_bytes(manifest, shard.tokens))  # a file that was cut short is better called so
        raise ValueError(f"is altered: {flaw}") from None
    check_size(file, file.tell() + shard.tokens * token_dtype(manifest).itemsize)  # an adopted header may be longer
    if (dtype, num_tokens) != (manifest.dtype, shard.tokens):
        raise ValueError(f"is altered: its header says {num_tokens:,} tokens of {dtype}")
    return file.tell()


def check_size(file: BinaryIO, expected: int) -> None:
    found = os.fstat(file.fileno()).st_size
    if found != expected:
        raise ValueError(size_flaw(found, expected))


def size_flaw(found: int, expected: int) -> str:
    """Complete a sentence that starts with the name of a file of the wrong size."""
    return f"is {'short' if found < expected else 'altered'}: expected {expected:,} bytes, found {found:,}"


def entry_names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.is_dir() else []


def strays(names: Iterable[str], manifest: Manifest | None) -> list[str]:
    """Those of a folder's entries that are no listed shard, and that a trainer would take for one."""
    found = {name for name in names if "train" in name or "val" in name}
    if manifest is None:
        return sorted(found)
    if manifest.format != "npy":  # only build-nanogpt ignores endings
        found = {name for name in found if name.endswith(llmc.SUFFIX)}
    return sorted(found - {shard.file.split("/")[0] for shard in manifest.shards})


def stray_shards(names: Iterable[str], manifest: Manifest | None) -> list[str]:
    """Those of the strays that are named as shards are."""
    return [name for name in strays(names, manifest) if name.endswith(tuple(SUFFIXES.values()))]
