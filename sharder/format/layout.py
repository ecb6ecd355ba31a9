"""Define the name, header and size of each binary file in a folder, and check that a file matches its record.

- A .npy shard uses NPY 1.0. sharder writes the header itself, so that the header never depends on the version of numpy
  and the length can be filled in last.
- A .bin shard is for llm.c and modded-nanogpt: 256 int32 values (magic, version, token count, zeros), then the tokens.
- index/NNNNNN.npy has the token offset, source file and source row of each document that starts in a shard.
- .sharder/documents/NNNNNN has the hash of each document that starts in a shard, for --dedup. It stays when the shard
  is evicted. It ends with a checksum that also covers the shard's own hash. So a file that is damaged, or is left over
  from another shard, counts as lost, and the builder computes it again.

`splitmix` is part of the format too. It is the hash behind two released orders: the order of a loader's windows, and
the order of a shuffled folder's documents.

xxhash is imported inside functions, because the loader imports this module and needs only numpy.
"""

import os
import struct
import sys
import threading
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from sharder.format.manifest import PRIVATE_FOLDER, Dtype, Format, Manifest, Shard, Split
from sharder.units import divide_up, some

if TYPE_CHECKING:
    import xxhash

TokenArray = NDArray[np.unsignedinteger]

_NPY_SUFFIX = ".npy"
NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_BYTES = 128
_NPY_PREFIX_BYTES = 10  # the magic, the version, and the length of the rest
_parsing = threading.Lock()  # numpy uses Python's parser, which in 3.11 can fail when two threads are in it

_LLMC_SUFFIX = ".bin"
_LLMC_HEADER_BYTES = 1024
LLMC_MAX_TOKENS = 10**9  # its C loader cannot seek past 2 GiB
_USUAL_BATCH_TOKENS = 8 * 64 * 1024  # GPUs, rows and context
_LLMC_VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # GPT-2's and Llama 3's

_SUFFIXES = {"npy": _NPY_SUFFIX, "llmc": _LLMC_SUFFIX}

_HEADER_BYTES = {"npy": _NPY_HEADER_BYTES, "llmc": _LLMC_HEADER_BYTES, "raw": 0}

INDEX_DTYPE = np.dtype([("offset", "<u8"), ("file", "<u4"), ("row", "<u8")])
INDEX_HEADER_BYTES = 192
BYTE_ROW = 1 << 62  # a row from here up is the byte offset of a line plus this, as --shuffle gives for a sliced file

Hashes = NDArray[np.uint64]

_HASH_DTYPE = np.dtype("<u8")
NO_HASH = 0  # of a document over the limit, which is never taken for a duplicate

if sys.platform != "win32":  # so that no forked child finds it held
    os.register_at_fork(before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release)


def _array_header(description: object, length: int, num_bytes: int) -> bytes:
    text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': ({length},), }}"
    rest = text.ljust(num_bytes - _NPY_PREFIX_BYTES - 1).encode() + b"\n"
    return NPY_MAGIC + b"\x01\x00" + len(rest).to_bytes(2, "little") + rest


def npy_header(dtype: str, num_tokens: int) -> bytes:
    return _array_header(np.dtype(dtype).newbyteorder("<").str, num_tokens, _NPY_HEADER_BYTES)


def read_npy_header(file: BinaryIO) -> tuple[str, int]:
    """The dtype and token count. Leaves the file at the first token."""
    try:
        version = npy_format.read_magic(file)
    except ValueError:
        raise ValueError("it has no NPY header") from None
    read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    try:
        with _parsing:
            shape, _, dtype = read(file)
    except Exception:  # numpy lets the errors of Python's own parser through
        raise ValueError("its NPY header is cut short or damaged") from None
    if len(shape) != 1 or dtype.kind != "u" or dtype != dtype.newbyteorder("<"):
        raise ValueError("its NPY header is not that of a row of little-endian unsigned integers")
    return dtype.name, shape[0]


def llmc_header(dtype: str, num_tokens: int) -> bytes:
    return struct.pack("<3i", *_LLMC_VARIANTS[dtype], num_tokens).ljust(_LLMC_HEADER_BYTES, b"\0")


def _read_llmc_header(file: BinaryIO) -> tuple[str, int]:
    """The dtype and token count. Leaves the file at the first token."""
    data = file.read(_LLMC_HEADER_BYTES)
    for dtype, variant in _LLMC_VARIANTS.items():
        if data.startswith(struct.pack("<2i", *variant)):
            if len(data) < _LLMC_HEADER_BYTES:
                raise ValueError("its llm.c header is cut short")
            return dtype, int.from_bytes(data[8:12], "little")
    raise ValueError("it has no llm.c header")


def llmc_warnings(num_tokens: dict[str, int], dtype: str) -> list[str]:
    """What could keep these trainers from starting on shards of those sizes."""
    found = []
    if short := [name for name, count in num_tokens.items() if count <= _USUAL_BATCH_TOKENS]:
        least = min(num_tokens.values())
        found.append(
            f"llm.c will not start unless every shard has more tokens than GPUs x batch x context "
            f"({_USUAL_BATCH_TOKENS:,} with 8 x 64 x 1,024), and the shortest here has {least:,}. "
            f"Use a smaller batch, or leave out of its pattern: {some(short, 3)}."
        )
    if sum("_train_" in name for name in num_tokens) < 2:
        found.append("modded-nanogpt needs at least two training shards.")
    if dtype != "uint16":
        found.append("These ids need Llama 3's header, which only llm.c's train_llama3.py reads.")
    return found


HEADERS = {"npy": npy_header, "llmc": llmc_header}
HEADER_READERS = {"npy": read_npy_header, "llmc": _read_llmc_header}


@dataclass(frozen=True)
class ShardPlan:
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
    return f"{prefix}_{split}_{number:06d}{_SUFFIXES[format]}"


def plan_shard(manifest: Manifest, number: int) -> ShardPlan:
    split: Split = "val" if number < num_val_shards(manifest) else "train"
    capacity = tokens_before(manifest, number + 1) - tokens_before(manifest, number)
    name = shard_name(manifest.own_recipe.prefix, split, number, manifest.format)
    return ShardPlan(number, name, split, capacity, manifest.format, manifest.dtype)


def _number_of(manifest: Manifest, name: str) -> int | None:
    """Of the shard that has, or would have, that file name."""
    digits = name.removesuffix(_SUFFIXES[manifest.format]).rpartition("_")[2]
    if digits.isdecimal() and plan_shard(manifest, int(digits)).file == name:
        return int(digits)
    return None


def numbers_on_disk(folder: Path, manifest: Manifest) -> set[int]:
    """Of the shards that have their names, recorded or not."""
    if manifest.recipe is None:
        return {number for number, shard in enumerate(manifest.shards) if (folder / shard.file).exists()}
    found = (_number_of(manifest, name) for name in entry_names(folder))
    return {number for number in found if number is not None}


def unrecorded(manifest: Manifest, names: Container[str]) -> list[str]:
    """Those of the names that go on where the manifest ends, as a build leaves them that runs or was killed."""
    if manifest.recipe is None:
        return []
    following = (plan_shard(manifest, number).file for number in count(len(manifest.shards)))
    return list(takewhile(names.__contains__, following))


def num_val_shards(manifest: Manifest) -> int:
    if manifest.recipe is None:
        return len(manifest.numbers("val")) if manifest.val_shards is None else manifest.val_shards
    return divide_up(manifest.val_tokens, manifest.shard_size)


def num_hashed_shards(manifest: Manifest, num_shards: int) -> int:
    """How many of that many first shards hold documents whose later duplicates are left out."""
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


def unlisted_files(names: Iterable[str], manifest: Manifest | None) -> list[str]:
    """Those of a folder's entries that are no listed shard, and that a trainer would take for one."""
    found = {name for name in names if "train" in name or "val" in name}
    if manifest is None:
        return sorted(found)
    if manifest.format != "npy":  # only build-nanogpt ignores endings
        found = {name for name in found if name.endswith(_LLMC_SUFFIX)}
    return sorted(found - {shard.file.split("/")[0] for shard in manifest.shards})


def unlisted_shards(names: Iterable[str], manifest: Manifest | None) -> list[str]:
    """Those of the unlisted files that are named as shards are."""
    return [name for name in unlisted_files(names, manifest) if name.endswith(tuple(_SUFFIXES.values()))]


def index_name(number: int) -> str:
    return f"index/{number:06d}.npy"


def index_header(num_documents: int) -> bytes:
    return _array_header(INDEX_DTYPE.descr, num_documents, INDEX_HEADER_BYTES)


def index_size(num_documents: int) -> int:
    return INDEX_HEADER_BYTES + num_documents * INDEX_DTYPE.itemsize


def hash_file_name(number: int) -> str:
    return f"{PRIVATE_FOLDER}/documents/{number:06d}"


def hash_file_size(num_documents: int) -> int:
    return (num_documents + 1) * _HASH_DTYPE.itemsize


def hash_documents(ids: NDArray[np.unsignedinteger], starts: NDArray[np.int64]) -> Hashes:
    """Hash the documents that start there. This is a released format (docs/reference/format.md)."""
    import xxhash

    bounds = [*starts.tolist(), len(ids)]
    documents = map(ids.data.__getitem__, map(slice, bounds, bounds[1:]))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, documents), _HASH_DTYPE, len(starts))


def hash_file_checksum(of_hashes: "xxhash.xxh3_64", shard_sha256: str) -> bytes:
    of_hashes.update(shard_sha256.encode())
    return of_hashes.digest()


def read_hash_file(folder: Path, manifest: Manifest, number: int) -> Hashes | None:
    """None if they are lost."""
    import xxhash

    shard = manifest.shards[number]
    try:
        data = memoryview((folder / hash_file_name(number)).read_bytes())
    except FileNotFoundError:
        return None
    hashes, recorded = data[: -_HASH_DTYPE.itemsize], data[-_HASH_DTYPE.itemsize :]
    return (
        np.frombuffer(hashes, _HASH_DTYPE)
        if hash_file_checksum(xxhash.xxh3_64(hashes), shard.sha256) == recorded
        else None
    )


def splitmix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. With a weaker one, the output's parity follows an input bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
