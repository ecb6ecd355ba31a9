"""For --dedup, .sharder/documents/NNNNNN: the hash of each document that begins in a shard.

They stay when the shard is evicted. A file ends with a checksum that covers the shard's own hash, so one that is
damaged, or is left from another shard, counts as lost. The builder then works it out again.
"""

from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder.folder import files
from sharder.folder.layout import num_hashed_shards
from sharder.folder.manifest import Manifest

Hashes = NDArray[np.uint64]

DTYPE = np.dtype("<u8")
NO_HASH = 0  # of a document over the limit, which is never taken for a copy


def name(number: int) -> str:
    return f"{files.PRIVATE}/documents/{number:06d}"


def size(num_documents: int) -> int:
    return (num_documents + 1) * DTYPE.itemsize


def hashes_of(ids: NDArray[np.unsignedinteger], starts: NDArray[np.int64]) -> Hashes:
    """Of the documents that begin there, each with its delimiter. This is a released format (docs/format.md)."""
    bounds = [*starts.tolist(), len(ids)]
    documents = map(ids.data.__getitem__, map(slice, bounds, bounds[1:]))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, documents), DTYPE, len(starts))


def checksum(of_hashes: xxhash.xxh3_64, shard_sha256: str) -> bytes:
    of_hashes.update(shard_sha256.encode())
    return of_hashes.digest()


def read(folder: Path, manifest: Manifest, number: int) -> Hashes | None:
    """None if they are lost."""
    shard = manifest.shards[number]
    try:
        data = memoryview((folder / name(number)).read_bytes())
    except FileNotFoundError:
        return None
    hashes, recorded = data[: -DTYPE.itemsize], data[-DTYPE.itemsize :]
    return np.frombuffer(hashes, DTYPE) if checksum(xxhash.xxh3_64(hashes), shard.sha256) == recorded else None


def first_lost(folder: Path, manifest: Manifest, numbers: range) -> int | None:
    """Of those shards, as far as their hashes are kept."""
    kept = range(numbers.start, num_hashed_shards(manifest, numbers.stop))
    return next((number for number in kept if read(folder, manifest, number) is None), None)
