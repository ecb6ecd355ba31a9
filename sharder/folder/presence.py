"""Which shards are on this disk, and which of them readers need to stay there.

A training shard is *evicted* if it is absent from a folder that has a budget.

**Under a budget**, each loader tells the builder which shards it needs through a lease, a small file that it touches
several times a second. A loader writes its lease and then looks for the shard; the builder takes the shard's name away
and then reads the leases. So one of the two always sees the other, and no shard is deleted under a loader.

A lease lapses when it is not touched, which a lock would not do for a suspended loader, or while a dead one's forked
child lives. A loader that wakes to find its shards gone asks for them again.

**Without a budget**, a reader marks the folder as in use, so that no budget is added. It holds the tokenizer's copy
open, because every folder that can have a budget has that file, and it is never evicted. On POSIX the reader also
takes a shared lock on it. This writes nothing, so it works in a read-only folder.
"""

import json
import os
import sys
import threading
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sharder.errors import DamagedError, SharderError
from sharder.folder import files
from sharder.folder.state import FolderState
from sharder.format import layout, manifest, records
from sharder.paths import quoted
from sharder.terminal import get_logger

if sys.platform != "win32":
    import fcntl
    import resource

log = get_logger(__name__)

Presence = Literal["present", "evicted", "lost"]

RENEW_EVERY_SECONDS = 0.25
_LAPSE_AFTER_SECONDS = 5
_LEASES = f"{manifest.PRIVATE_FOLDER}/leases"
_CLOCK = f"{manifest.PRIVATE_FOLDER}/clock"


class EvictedError(SharderError):
    """A shard that was deleted to stay within a disk budget."""


def is_being_built(folder_state: FolderState) -> bool:
    """Return whether a process is writing the folder, or has written it since its manifest was read."""
    if folder_state.manifest.recipe is None and folder_state.pulled is None:
        return False
    from sharder.folder.lock import has_writer  # on use, because it needs filelock

    return has_writer(folder_state.folder) or folder_state.is_outdated


def absent(folder_state: FolderState) -> set[int]:
    return {
        number
        for number, shard in enumerate(folder_state.manifest.shards)
        if not (folder_state.folder / shard.file).exists()
    }


def _may_be_evicted(folder_state: FolderState, number: int) -> bool:
    return folder_state.max_disk is not None and folder_state.manifest.shards[number].split == "train"


def states(folder_state: FolderState) -> list[Presence]:
    """Return whether each shard is present, evicted or lost."""
    found: list[Presence] = ["present"] * len(folder_state.manifest.shards)
    for number in absent(folder_state):
        found[number] = "evicted" if _may_be_evicted(folder_state, number) else "lost"
    return found


def absence(folder_state: FolderState, number: int, path: Path) -> SharderError:
    """Return the error for a shard, or its index, that was not found at `path`."""
    folder_state.refresh()
    shard = folder_state.manifest.shards[number]
    shard_path = folder_state.folder / shard.file
    if _may_be_evicted(folder_state, number) and (path == shard_path or not shard_path.exists()):
        return EvictedError(
            f"{shard_path} was evicted to stay within --max-disk, and a Loader brings it back when it needs it. To "
            f"have every shard, run the {folder_state.command} command without --max-disk."
        )
    expected = ""
    if path == shard_path:
        expected = f": expected {layout.shard_bytes(folder_state.manifest, shard.tokens):,} bytes, found no file"
    return DamagedError(f"{path} is missing{expected}. {folder_state.remedy}")


def _warn_of_absent_shards(folder_state: FolderState) -> None:
    """Warn if a run's limit has left out shards that the manifest lists."""
    if not folder_state.max_disk and (num_absent := len(absent(folder_state))):
        log.warning(
            "Of the %d shards that the manifest lists, %d lie beyond this limit and are not here. For them, run: "
            "sharder resume %s",
            len(folder_state.manifest.shards),
            num_absent,
            quoted(folder_state.folder),
        )


def warn_of_a_shortfall(folder_state: FolderState, max_tokens: int | None) -> None:
    """Warn at the end of a build or a pull if the folder has less than was asked for."""
    train_tokens = folder_state.manifest.tokens_in("train")
    has_all = folder_state.is_finished if folder_state.pulled else folder_state.manifest.is_complete
    if max_tokens and has_all and train_tokens < max_tokens:
        place = "remote" if folder_state.pulled else "source"
        log.warning("The %s has only %s training tokens, which is less than --max-tokens.", place, f"{train_tokens:,}")
    _warn_of_absent_shards(folder_state)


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


def open_file_allowance() -> int:
    """Return a quarter of the process's limit on open files. Maps may use that many, and so may InUse marks."""
    if sys.platform == "win32":
        return 256
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft < 0 else max(2, soft // 4)


class InUse:
    """Marks a folder until this object is collected, or its process ends.

    A folder stays unmarked if the process has no open file to spare. If one of its shards is then evicted, reading
    that shard raises an error that says so.
    """

    def __init__(self, folder_state: FolderState) -> None:
        if folder_state.manifest.tokenizer is None or len(_marks) >= open_file_allowance():
            return
        with suppress(OSError):
            descriptor = os.open(folder_state.folder / folder_state.manifest.tokenizer.file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            _marks.add(self)
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


_marks: weakref.WeakSet[InUse] = weakref.WeakSet()


def is_in_use(folder_state: FolderState) -> bool:
    assert folder_state.manifest.tokenizer
    path = folder_state.folder / folder_state.manifest.tokenizer.file
    try:
        if sys.platform == "win32":
            path.rename(path)  # which Windows refuses while anyone has the file open
        else:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # there is no copy, or the file system has no such locks
        return False
    return False
