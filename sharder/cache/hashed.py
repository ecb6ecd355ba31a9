"""Which of a folder's files have matched their hash, so that each is read for that only once.

The record has a slot for each shard and each index. It holds a digest of the hash and of the stamp that the file had
when it matched, so it says nothing about a file that was written, replaced or copied since. Slots are written in place
and with no lock: one that is torn or lost only has its file hashed again.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from sharder.folder import files, index
from sharder.folder.files import Stamp
from sharder.folder.manifest import Shard
from sharder.paths import place_in_users_cache

_RECORD = "hashed"
_SLOT_BYTES = 8
BYTES_PER_SHARD = 2 * _SLOT_BYTES

_unwritten: dict[tuple[Path, int], bytes] = {}  # by folder and slot, where no place can be written


class Listed(NamedTuple):
    """A shard or an index, as the manifest lists it."""

    name: str
    sha256: str
    slot: int


def listed_shard(shard: Shard, number: int) -> Listed:
    return Listed(shard.file, shard.sha256, 2 * number)


def listed_index(shard: Shard, number: int) -> Listed:
    assert shard.index_sha256
    return Listed(index.name(number), shard.index_sha256, 2 * number + 1)


def listed_files(shard: Shard, number: int) -> list[Listed]:
    """Its index if it has one, and then itself, which is the order in which they get their names."""
    indexes = [listed_index(shard, number)] if shard.index_sha256 else []
    return [*indexes, listed_shard(shard, number)]


def known(folder: Path, stamps: Mapping[Listed, Stamp]) -> dict[Listed, Stamp]:
    """Those of the files that have matched with these stamps, and have not failed since."""
    if not stamps:
        return {}
    slots = range(min(listed.slot for listed in stamps), max(listed.slot for listed in stamps) + 1)
    records = list(_read_records(folder, slots))
    found = {}
    for listed, stamp in stamps.items():
        start = (listed.slot - slots.start) * _SLOT_BYTES
        entries = [record[start : start + _SLOT_BYTES] for record in records]
        entries.append(_unwritten.get((folder, listed.slot), b""))
        if _entry(listed, stamp, matches=True) in entries and _entry(listed, stamp, matches=False) not in entries:
            found[listed] = stamp
    return found


def check(folder: Path, listed: Listed) -> Stamp | None:
    """Hash the file, whatever is known of it, and note the outcome. Returns its stamp if it matches."""
    with (folder / listed.name).open("rb") as file:
        stamp = files.stamp(file.fileno())  # first, so that a write during the reading leaves another
        matches = hashlib.file_digest(file, "sha256").hexdigest() == listed.sha256
    note(folder, listed, stamp, matches)
    return stamp if matches else None


def note(folder: Path, listed: Listed, stamp: Stamp | None, matches: bool = True) -> None:
    """A failure is noted too: a disk can spoil a file without changing its stamp."""
    if stamp is None:
        return
    entry = _entry(listed, stamp, matches)
    with suppress(OSError), open_to_write(folder, _RECORD) as record:
        record.seek(listed.slot * _SLOT_BYTES)
        record.write(entry)
        return
    _unwritten[folder, listed.slot] = entry


def open_to_write(folder: Path, name: str) -> FileIO:
    """That file in the folder's private corner or, if it cannot be written there, in the user's cache."""
    with suppress(OSError):
        (folder / files.PRIVATE).mkdir(exist_ok=True)  # never the folder itself, which may have been deleted
        return FileIO(folder / files.PRIVATE / name, "r+", opener=_create_if_absent)
    place = place_in_users_cache(folder)
    place.mkdir(parents=True, exist_ok=True)
    return FileIO(place / name, "r+", opener=_create_if_absent)


def _create_if_absent(path: str, flags: int) -> int:
    """In a stranger's folder, a link could lead to any file."""
    return os.open(path, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _read_records(folder: Path, slots: range) -> Iterator[bytes]:
    with suppress(OSError):
        yield _read_slots(folder / files.PRIVATE, slots)
    with suppress(OSError):
        yield _read_slots(place_in_users_cache(folder), slots)


def _read_slots(place: Path, slots: range) -> bytes:
    with (place / _RECORD).open("rb") as record:
        record.seek(slots.start * _SLOT_BYTES)
        return record.read(len(slots) * _SLOT_BYTES)


def _entry(listed: Listed, stamp: Stamp, matches: bool) -> bytes:
    facts = " ".join(map(str, [listed.sha256, *stamp, matches]))
    return hashlib.blake2b(facts.encode(errors="replace"), digest_size=_SLOT_BYTES).digest()


def publish(folder: Path, drafts: dict[Listed, Path], over_damage: bool) -> None:
    """Give drafts that have their hashes their names, in that order. Only a repair replaces a file with other bytes."""
    if not over_damage:
        for listed in drafts:
            files.check_replaceable(folder / listed.name, listed.sha256)
    for listed, draft in drafts.items():
        (folder / listed.name).parent.mkdir(parents=True, exist_ok=True)
        files.publish(draft, folder / listed.name)
        note(folder, listed, files.stamp(folder / listed.name))
