"""Remember which files have matched their hash, so that each file is hashed only once on this machine.

The results are in a record file, which has one slot for each shard and one for each index. A slot contains a digest of
three things: the file's expected hash, the file's stamp, and whether the file matched. If the file is later written,
replaced or copied, its stamp changes and the slot stops applying.

Slots are written in place, without a lock. If a slot is half written or lost, the file is simply hashed again. Each
process also keeps the results in memory. This saves reading the record, and it works where nothing can be written.

Processes that need the same files share the hashing. A process *claims* a file by locking one byte of a claims file,
and reads the results of the other processes from the record. Claims only save work, and correctness does not depend on
them: in the end, each process hashes every file that no other process has matched.
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import NamedTuple, TypeVar

from sharder import terminal, units
from sharder.concurrency import threads
from sharder.errors import DamagedError, cannot_read
from sharder.folder import files
from sharder.folder.files import Stamp
from sharder.folder.state import FolderState
from sharder.format import layout, manifest
from sharder.format.manifest import Shard
from sharder.paths import place_in_users_cache
from sharder.terminal import get_logger

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

log = get_logger(__name__)

T = TypeVar("T")

NUM_THREADS = min(8, 2 * (os.cpu_count() or 1))  # Hashing releases the GIL, so threads run in parallel.
_LEAST_THREAD_BYTES = 1 << 18  # Hashing a smaller file takes less time than starting a thread.
_RECORD = "hashed"
_SLOT_BYTES = 8
BYTES_PER_SHARD = 2 * _SLOT_BYTES
_CLAIMS = "hashing"
_POLL_SECONDS = 0.02
_CLAIMS_LAPSE_SECONDS = 30  # Claims are ignored after this time, because their process may be suspended.
_FIRST_NOTE_SECONDS = 1
_NOTE_EVERY_SECONDS = 10


class Listed(NamedTuple):
    """Describe a shard file or an index file that the manifest lists."""

    name: str
    sha256: str
    slot: int


# This maps (folder, slot) to the expected hash, the file's stamp, and whether the file matched.
_remembered: dict[tuple[Path, int], tuple[str, Stamp, bool]] = {}


def listed_shard(shard: Shard, number: int) -> Listed:
    return Listed(shard.file, shard.sha256, 2 * number)


def listed_index(shard: Shard, number: int) -> Listed:
    assert shard.index_sha256
    return Listed(layout.index_name(number), shard.index_sha256, 2 * number + 1)


def listed_files(shard: Shard, number: int) -> list[Listed]:
    """Return a shard's index, if it has one, and then the shard. The files are renamed into place in this order."""
    indexes = [listed_index(shard, number)] if shard.index_sha256 else []
    return [*indexes, listed_shard(shard, number)]


def known(folder: Path, stamps: Mapping[Listed, Stamp]) -> dict[Listed, Stamp]:
    """Return the files that are already known to match their hash, without hashing anything.

    A file counts if it matched while it had the given stamp, and has not failed a check since.
    """
    if not stamps:
        return {}
    slots = range(min(listed.slot for listed in stamps), max(listed.slot for listed in stamps) + 1)
    records = list(_read_records(folder, slots))
    for listed, stamp in stamps.items():
        start = (listed.slot - slots.start) * _SLOT_BYTES
        entries = [record[start : start + _SLOT_BYTES] for record in records]
        key, failure = (folder, listed.slot), (listed.sha256, stamp, False)
        if _entry(listed, stamp, matches=False) in entries:
            _remembered[key] = failure
        elif _entry(listed, stamp, matches=True) in entries and _remembered.get(key) != failure:
            _remembered[key] = listed.sha256, stamp, True
    return {listed: stamp for listed, stamp in stamps.items() if has_matched(folder, listed, stamp)}


def has_matched(folder: Path, listed: Listed, stamp: Stamp) -> bool:
    """Return whether this process already knows that the file matches its hash. This does not read the disk."""
    return _remembered.get((folder, listed.slot)) == (listed.sha256, stamp, True)


def check(folder: Path, listed: Listed) -> Stamp | None:
    """Hash a file, even if it has been hashed before, and record the result.

    Return the file's stamp if the file matches its hash, and None otherwise.
    """
    with (folder / listed.name).open("rb") as file:
        # Take the stamp first. If the file is written while it is hashed, its stamp then differs from this one.
        stamp = files.stamp(file.fileno())
        matches = hashlib.file_digest(file, "sha256").hexdigest() == listed.sha256
    note(folder, listed, stamp, matches)
    return stamp if matches else None


def start_hashing(num_bytes: int, work: Callable[[], T]) -> Future[T]:
    """Start work that hashes a file of this size, and return its future. Only a large file gets a thread."""
    if num_bytes >= _LEAST_THREAD_BYTES:
        return threads.start(work)
    future: Future[T] = Future()
    future.set_result(work())
    return future


def note(folder: Path, listed: Listed, stamp: Stamp | None, matches: bool = True) -> None:
    """Record whether a file matched its hash.

    Failures are recorded too, because a disk can damage a file without changing its stamp.
    """
    if stamp is None:
        return
    _remembered[folder, listed.slot] = listed.sha256, stamp, matches
    with suppress(OSError), _open_to_write(folder, _RECORD) as record:
        record.seek(listed.slot * _SLOT_BYTES)
        record.write(_entry(listed, stamp, matches))


def publish(folder: Path, temp_files: dict[Listed, Path], over_damage: bool) -> None:
    """Rename temporary files into place, in order, and record that they match their hashes.

    The caller must have checked the hashes. A file with other bytes is replaced only if `over_damage` is set, as it is
    in a repair.
    """
    if not over_damage:
        for listed in temp_files:
            files.check_replaceable(folder / listed.name, listed.sha256)
    for listed, temp_file in temp_files.items():
        (folder / listed.name).parent.mkdir(parents=True, exist_ok=True)
        files.publish(temp_file, folder / listed.name)
        note(folder, listed, files.stamp(folder / listed.name))


def require(folder_state: FolderState, stamps: Mapping[Listed, Stamp]) -> dict[Listed, Stamp]:
    """Make sure that the files match their hashes, and raise DamagedError if a file is altered.

    Only the files that have not matched before are hashed. Return the stamp with which each file matched. A file that
    has been deleted in the meantime is missing from the result.
    """
    matched = {listed: stamp for listed, stamp in stamps.items() if has_matched(folder_state.folder, listed, stamp)}
    matched |= known(folder_state.folder, {listed: stamp for listed, stamp in stamps.items() if listed not in matched})
    if pending := {listed: stamp for listed, stamp in stamps.items() if listed not in matched}:
        with closing(_SharedHashing(folder_state, pending)) as hashing:
            matched |= hashing.run()
    return matched


class _SharedHashing:
    """Hash some files together with any other processes that need them, and show the progress."""

    def __init__(self, folder_state: FolderState, pending: dict[Listed, Stamp]) -> None:
        self._folder_state = folder_state
        self._pending = pending
        self._matched: dict[Listed, Stamp] = {}
        self._total_bytes = sum(stamp.size for stamp in pending.values())
        self._done_bytes = 0
        self._last_progress = time.monotonic()
        self._next_note = time.monotonic() + _FIRST_NOTE_SECONDS
        # Without a bar, the progress is logged as lines, so that a trainer does not need tqdm.
        self._bar = (
            terminal.progress_bar("checking", self._total_bytes, "B", leave=False) if terminal.has_bars() else None
        )

    def run(self) -> dict[Listed, Stamp]:
        while True:
            with _claiming(self._folder_state.folder) as claim:
                started = (
                    (each, start_hashing(self._pending[each].size, partial(self._hash, each)))
                    for each in self._own_share(claim)
                )
                for listed, outcome in threads.buffered(started, lambda: NUM_THREADS):
                    self._settle(listed, threads.result(outcome, self._log_progress))
            if not self._pending:
                return self._matched
            time.sleep(_POLL_SECONDS)

    def _own_share(self, claim: Callable[[int], bool]) -> Iterator[Listed]:
        """Yield the pending files that this process must hash, and settle those that another process has matched."""
        have_claims_lapsed = time.monotonic() - self._last_progress > _CLAIMS_LAPSE_SECONDS
        for listed, stamp in list(self._pending.items()):
            is_own = claim(listed.slot) or have_claims_lapsed
            # Read the record after claiming, because the process that had the claim may just have finished.
            if known(self._folder_state.folder, {listed: stamp}):
                self._settle(listed, stamp)
            elif is_own:
                yield listed
            self._log_progress()

    def _hash(self, listed: Listed) -> Stamp | None:
        path = self._folder_state.folder / listed.name
        try:
            if stamp := check(self._folder_state.folder, listed):
                return stamp
        except FileNotFoundError:
            return None
        except OSError as error:
            raise cannot_read(path, error) from error
        self._folder_state.refresh()  # If the folder was rebuilt, this raises a better error.
        raise DamagedError(f"{path} is altered: its SHA-256 does not match the manifest. {self._folder_state.remedy}")

    def _settle(self, listed: Listed, stamp: Stamp | None) -> None:
        """Mark a file as done. `stamp` is None if the file no longer exists."""
        num_bytes = self._pending.pop(listed).size
        if stamp:
            self._matched[listed] = stamp
        self._done_bytes += num_bytes
        self._last_progress = time.monotonic()
        if self._bar is not None:
            self._bar.update(num_bytes)

    def _log_progress(self) -> None:
        if self._bar is None and time.monotonic() >= self._next_note:
            self._next_note = time.monotonic() + _NOTE_EVERY_SECONDS
            done, total = units.size(self._done_bytes), units.size(self._total_bytes)
            log.warning(
                "Checking the hashes in %s (needed only once): %s of %s.", self._folder_state.folder, done, total
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def _claiming(folder: Path) -> Iterator[Callable[[int], bool]]:
    """Yield a function that tries to claim a slot, and returns False if another process has claimed it.

    The claims are released at the end of the `with` block.
    """
    with ExitStack() as stack:
        claims = None
        with suppress(OSError):
            claims = stack.enter_context(_open_to_write(folder, _CLAIMS))
        yield lambda slot: claims is None or _lock_byte(claims, slot)


def _lock_byte(claims: FileIO, offset: int) -> bool:
    try:
        if sys.platform == "win32":
            claims.seek(offset)
            msvcrt.locking(claims.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # The file system has no byte locks, so each process hashes the file itself.
        pass
    return True


def _open_to_write(folder: Path, name: str) -> FileIO:
    """Open a file in the folder's .sharder/ directory, or in the user's cache if the folder is not writable."""
    with suppress(OSError):
        # Do not create the parents. If the folder has been deleted, it must stay deleted.
        (folder / manifest.PRIVATE_FOLDER).mkdir(exist_ok=True)
        return FileIO(folder / manifest.PRIVATE_FOLDER / name, "r+", opener=_create_if_absent)
    place = place_in_users_cache(folder)
    place.mkdir(parents=True, exist_ok=True)
    return FileIO(place / name, "r+", opener=_create_if_absent)


def _create_if_absent(path: str, flags: int) -> int:
    """Open a file and create it if necessary, but do not follow a symbolic link.

    In a folder that came from someone else, a link could point to any file on this machine.
    """
    return os.open(path, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _read_records(folder: Path, slots: range) -> Iterator[bytes]:
    """Yield these slots from the record in the folder, and then from the record in the user's cache."""
    with suppress(OSError):
        yield _read_slots(folder / manifest.PRIVATE_FOLDER, slots)
    with suppress(OSError):
        yield _read_slots(place_in_users_cache(folder), slots)


def _read_slots(place: Path, slots: range) -> bytes:
    with (place / _RECORD).open("rb") as record:
        record.seek(slots.start * _SLOT_BYTES)
        return record.read(len(slots) * _SLOT_BYTES)


def _entry(listed: Listed, stamp: Stamp, matches: bool) -> bytes:
    """Return the bytes that a slot contains for this file, stamp and result."""
    facts = " ".join(map(str, [listed.sha256, *stamp, matches]))
    return hashlib.blake2b(facts.encode(errors="replace"), digest_size=_SLOT_BYTES).digest()
