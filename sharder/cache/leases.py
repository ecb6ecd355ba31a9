"""How the loaders of a --max-disk folder tell its builder which shards they need.

Each loader keeps a lease, a small file that it touches several times a second. A loader writes its lease and then
looks for the shard; the builder takes the shard's name away and then reads the leases. So one of the two always sees
the other, and no shard is deleted under a loader.

A lease lapses when it is not touched, which a lock would not do for a suspended loader, or while a dead one's forked
child lives. A loader that wakes to find its shards gone asks for them again.
"""

import json
import os
import threading
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sharder.folder import files, records

RENEW_EVERY_SECONDS = 0.25
_LAPSE_AFTER_SECONDS = 5
_LEASES = f"{files.PRIVATE}/leases"
_CLOCK = f"{files.PRIVATE}/clock"


@dataclass(frozen=True)
class Needs:
    """Shards by their number in the manifest."""

    held: tuple[int, ...] = ()  # being read
    awaited: tuple[int, ...] = ()
    ahead: tuple[int, ...] = ()  # in the order in which they will be needed
    since_ns: int = 0  # those who wait are served in turn
    group_size: int = 1  # the budget must go on holding two groups


class Lease:
    """One loader's lease, which any thread may write or renew. It ends when this object is collected."""

    def __init__(self, folder: Path) -> None:
        self.needs = Needs()
        self._path = folder / _LEASES / f"{uuid.uuid4().hex}.json"
        self._writing = threading.RLock()
        weakref.finalize(self, _end_lease, self._path, os.getpid())

    def write(self, needs: Needs) -> None:
        with self._writing:
            self.needs = needs
            if not self._path.parent.exists():  # never the folder itself, which may have been deleted
                self._path.parent.parent.mkdir(exist_ok=True)
                self._path.parent.mkdir(exist_ok=True)
            files.replace_text(self._path, records.dumps(needs))

    def renew(self) -> None:
        with self._writing:
            try:
                os.utime(self._path)
            except FileNotFoundError:  # it had lapsed
                if self._path.parent.exists():
                    self.write(self.needs)


def _end_lease(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # and not a forked child
        _remove_lease(path)


def _remove_lease(path: Path) -> None:
    for suffix in (".json", ".draft"):
        with suppress(OSError):
            path.with_suffix(suffix).unlink()


def live_needs(folder: Path) -> list[Needs]:
    """Return what each living loader needs, the longest waiting first. Remove the leases that have lapsed."""
    try:
        # The file system's clock may be another machine's. It is read from a file, as gcsfuse has no time for a folder.
        (folder / _CLOCK).touch()
        now = (folder / _CLOCK).stat().st_mtime
    except FileNotFoundError:
        return []
    found = []
    for path in (folder / _LEASES).glob("*.json"):
        with suppress(FileNotFoundError):  # it has just ended
            if abs(now - path.stat().st_mtime) > _LAPSE_AFTER_SECONDS:
                _remove_lease(path)
            else:
                found.append(records.load(Needs, json.loads(files.retry_while_in_use(path.read_bytes))))
    return sorted(found, key=lambda needs: needs.since_ns)
