"""Writing one shard and its index, as drafts that nobody sees yet."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from sharder.building.token_stream import ShardPart
from sharder.building.tokens import LeftOut
from sharder.folder import files, index
from sharder.folder.layout import Slot
from sharder.folder.manifest import Shard


@dataclass(frozen=True)
class DraftPaths:
    """Where a shard and its index lie until they get their names."""

    shard: Path
    index: Path

    @classmethod
    def new(cls, folder: Path) -> Self:
        return cls(files.draft_path(folder), files.draft_path(folder))


@dataclass(frozen=True)
class Draft:
    """A shard that is written and synced, and has no name yet."""

    number: int
    shard: Shard  # without its first cursor, which is the end of the shard before
    is_last: bool  # whether the stream ends with it
    paths: DraftPaths
    first_bad: tuple[str, ...]


def write_draft(slot: Slot, paths: DraftPaths, parts: Iterable[ShardPart]) -> Draft:
    """There must be a part. The shard is hashed as it is written, under the header of a full one."""
    digest = hashlib.sha256(slot.header(slot.capacity))
    left_out = LeftOut()
    num_empty = 0
    with paths.shard.open("wb") as shard_file, paths.index.open("wb") as index_file:
        shard_file.write(slot.header(slot.capacity))
        index_file.write(index.header(0))
        for part in parts:
            digest.update(part.ids.data)
            shard_file.write(part.ids.data)
            files.start_writeback(shard_file, part.ids.nbytes, slot.read_soon)
            index_file.write(part.entries.tobytes())
            left_out += part.left_out
            num_empty += part.num_empty
        _finish(shard_file, slot.header(part.tokens_so_far))
        _finish(index_file, index.header(part.documents_so_far))
    is_full = part.tokens_so_far == slot.capacity
    shard = Shard(
        slot.file,
        slot.split,
        tokens=part.tokens_so_far,
        sha256=digest.hexdigest() if is_full else files.sha256(paths.shard),  # a short one has got another header
        documents=part.documents_so_far,
        index_sha256=files.sha256(paths.index),
        end=part.end,
        skipped=dict(sorted(left_out.counts.items())),
        empty=num_empty,
    )
    return Draft(slot.number, shard, part.ends_stream, paths, left_out.first_bad)


def _finish(file: BinaryIO, header: bytes) -> None:
    file.seek(0)
    file.write(header)
    files.sync(file)
