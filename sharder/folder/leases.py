"""How the loaders of a --max-disk folder tell its builder which shards they need.

Each loader keeps a lease, a small file beside a lock that the system frees when the loader dies. A loader writes its
lease and then reads the manifest; the builder marks a shard evicted and then reads the leases. So one of the two
always sees the other, and no shard is deleted under a loader.
"""

import json
import os
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from sharder.folder import files, records
from sharder.folder.lock import is_held

_LEASES = f"{files.PRIVATE}/leases"


@dataclass(frozen=True)
class Needs:
    """Shards by their number in the manifest."""

    held: tuple[int, ...] = ()  # being read
    awaited: tuple[int, ...] = ()
    ahead: tuple[int, ...] = ()  # in the order in which they will be needed
    since_ns: int = 0  # those who wait are served in turn


class Lease:
    """One loader's lease. It ends when this object is collected, or its process dies."""

    def __init__(self, folder: Path) -> None:
        (folder / _LEASES).mkdir(parents=True, exist_ok=True)
        self._path = folder / _LEASES / f"{uuid.uuid4().hex}.json"
        lock = FileLock(self._path.with_suffix(".lock"), thread_local=False)
        lock.acquire()
        weakref.finalize(self, _end_lease, self._path, lock, os.getpid())

    def write(self, needs: Needs) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_text(records.dumps(needs))
        files.retry_while_in_use(lambda: draft.replace(self._path))


def _end_lease(path: Path, lock: FileLock, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # and not a forked child
        lock.release()
        _remove_lease(path)


def _remove_lease(path: Path) -> None:
    for suffix in (".json", ".draft", ".lock"):
        with suppress(OSError):
            path.with_suffix(suffix).unlink()


def live_needs(folder: Path) -> list[Needs]:
    """What each living loader needs, the longest waiting first. The leases of dead ones are removed."""
    found = []
    for path in (folder / _LEASES).glob("*.json"):
        with suppress(FileNotFoundError):  # it has just ended
            if is_held(path.with_suffix(".lock")):
                found.append(records.load(Needs, json.loads(files.retry_while_in_use(path.read_bytes))))
            else:
                _remove_lease(path)
    return sorted(found, key=lambda needs: needs.since_ns)
