"""Writing one shard and its index, as drafts that nobody sees yet."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from sharder.building.token_stream import ShardPart
from sharder.folder import document_hashes, files, index
from sharder.folder.layout import Slot
from sharder.folder.manifest import Shard
from sharder.transforms.tokens import LOST, LeftOut


@dataclass(frozen=True)
class Draft:
    """A shard that is written and synced, and has no name yet."""

    number: int
    shard: Shard  # without its first cursor, which is the end of the shard before
    is_last: bool  # whether the stream ends with it
    shard_path: Path
    index_path: Path
    hashes_path: Path | None  # of its documents, if they are kept
    examples: dict[str, tuple[str, ...]]  # of the rows left out, by reason


def write_draft(slot: Slot, folder: Path, parts: Iterable[ShardPart]) -> Draft:
    """There must be a part. The shard is hashed as it is written, under the header of a full one."""
    digest = hashlib.sha256(slot.header(slot.capacity))
    shard_path, index_path = files.draft_path(folder), files.draft_path(folder)
    hashes_path, hashes_digest = files.draft_path(folder) if slot.keeps_hashes else None, xxhash.xxh3_64()
    left_out = LeftOut()
    num_empty = 0
    with shard_path.open("wb") as shard_file, index_path.open("wb") as index_file:
        shard_file.write(slot.header(slot.capacity))
        index_file.write(index.header(0))
        for part in parts:
            digest.update(part.ids.data)
            shard_file.write(part.ids.data)
            files.start_writeback(shard_file, part.ids.nbytes, slot.read_soon)
            index_file.write(part.entries.tobytes())
            if hashes_path:
                hashes_digest.update(part.hashes.data)
                _append(hashes_path, part.hashes.data)
            left_out += part.left_out
            num_empty += part.num_empty
        files.finish(shard_file, slot.header(part.tokens_so_far))
        files.finish(index_file, index.header(part.documents_so_far))
    lost_bytes = left_out.counts.pop(LOST, 0)
    is_full = part.tokens_so_far == slot.capacity
    shard = Shard(
        slot.file,
        slot.split,
        tokens=part.tokens_so_far,
        sha256=digest.hexdigest() if is_full else files.sha256(shard_path),  # a short one has got another header
        documents=part.documents_so_far,
        index_sha256=files.sha256(index_path),
        end=part.end,
        skipped=dict(sorted(left_out.counts.items())),
        empty=num_empty,
        lost_bytes=lost_bytes,
    )
    if hashes_path:  # which need no sync, since they can be worked out again
        _append(hashes_path, document_hashes.checksum(hashes_digest, shard.sha256))
    return Draft(slot.number, shard, part.ends_stream, shard_path, index_path, hashes_path, left_out.examples)


def _append(path: Path, data: bytes | memoryview) -> None:
    with path.open("ab") as file:
        file.write(data)
