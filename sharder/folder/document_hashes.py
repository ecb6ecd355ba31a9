"""For --dedup, .sharder/documents/NNNNNN: the hash of each document that begins in a shard.

They stay when the shard is evicted. A file ends with a checksum that covers the shard's own hash, so one that is
damaged, or is left from another shard, counts as lost. The builder then works it out again.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder.folder import files
from sharder.folder.manifest import Manifest, Shard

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


def _checksum(of_hashes: xxhash.xxh3_64, shard_sha256: str) -> bytes:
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
    return np.frombuffer(hashes, DTYPE) if _checksum(xxhash.xxh3_64(hashes), shard.sha256) == recorded else None


def write(folder: Path, number: int, shard: Shard, parts: Iterable[Hashes]) -> None:
    """Store the hashes of a shard's documents. The file is not synced, since it can be worked out again."""
    draft, digest = files.draft_path(folder), xxhash.xxh3_64()
    with draft.open("wb") as file:
        for hashes in parts:
            digest.update(hashes.data)
            file.write(hashes.data)
        file.write(_checksum(digest, shard.sha256))
    files.publish(draft, folder / name(number))
