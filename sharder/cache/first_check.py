"""Hashing the files that have not matched their hash yet. Processes that need the same ones share the work.

Each claims a file by locking a byte, and learns the others' outcomes from the record in hashed.py. A claim only saves
work: whatever nobody else has matched, a process hashes itself in the end.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from io import FileIO

from sharder import progress, threads, units
from sharder.cache import hashed
from sharder.cache.hashed import Listed
from sharder.errors import DamagedError, cannot_read
from sharder.folder.files import Stamp
from sharder.folder.ledger import Ledger
from sharder.safe_text import get_logger

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

log = get_logger(__name__)

NUM_THREADS = min(8, 2 * (os.cpu_count() or 1))  # hashing releases the GIL
_CLAIMS = "hashing"
_POLL_SECONDS = 0.02
_CLAIMS_LAPSE_SECONDS = 30  # their holder may be suspended
_FIRST_NOTE_SECONDS = 1
_NOTE_EVERY_SECONDS = 10


def match(ledger: Ledger, stamps: Mapping[Listed, Stamp]) -> dict[Listed, Stamp]:
    """The stamp with which each of those files has matched its hash. One that is gone by now is left out."""
    matched = hashed.known(ledger.folder, stamps)
    if pending := {listed: stamp for listed, stamp in stamps.items() if listed not in matched}:
        with closing(_Check(ledger, pending)) as check:
            matched |= check.run()
    return matched


class _Check:
    """One process's way through the files, with its progress."""

    def __init__(self, ledger: Ledger, pending: dict[Listed, Stamp]) -> None:
        self._ledger = ledger
        self._pending = pending
        self._matched: dict[Listed, Stamp] = {}
        self._total_bytes = sum(stamp.size for stamp in pending.values())
        self._done_bytes = 0
        self._last_progress = time.monotonic()
        self._next_note = time.monotonic() + _FIRST_NOTE_SECONDS
        # A trainer gets lines in its log, and needs no tqdm.
        self._bar = progress.bar("checking", self._total_bytes, "B", leave=False) if progress.has_bars() else None

    def run(self) -> dict[Listed, Stamp]:
        while True:
            with _claiming(self._ledger) as claim:
                started = ((each, threads.start(self._hash, each)) for each in self._own_share(claim))
                for listed, outcome in threads.buffered(started, lambda: NUM_THREADS):
                    self._settle(listed, threads.result(outcome, self._log_progress))
            if not self._pending:
                return self._matched
            time.sleep(_POLL_SECONDS)

    def _own_share(self, claim: Callable[[int], bool]) -> Iterator[Listed]:
        have_claims_lapsed = time.monotonic() - self._last_progress > _CLAIMS_LAPSE_SECONDS
        for listed, stamp in list(self._pending.items()):
            is_own = claim(listed.slot) or have_claims_lapsed
            if hashed.known(self._ledger.folder, {listed: stamp}):  # afterwards, since its holder may just have ended
                self._settle(listed, stamp)
            elif is_own:
                yield listed
            self._log_progress()

    def _hash(self, listed: Listed) -> Stamp | None:
        path = self._ledger.folder / listed.name
        try:
            if stamp := hashed.check(self._ledger.folder, listed):
                return stamp
        except FileNotFoundError:
            return None
        except OSError as error:
            raise cannot_read(path, error) from error
        self._ledger.refresh()  # which raises if the cause is that the folder was built anew
        raise DamagedError(f"{path} is altered: its SHA-256 is not the recorded one. {self._ledger.remedy}")

    def _settle(self, listed: Listed, stamp: Stamp | None) -> None:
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
            log.warning("Checking the hashes in %s, which is needed once: %s of %s.", self._ledger.folder, done, total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def _claiming(ledger: Ledger) -> Iterator[Callable[[int], bool]]:
    """Gives a function that claims a slot, unless another process has. Claims last as long as the block."""
    with ExitStack() as stack:
        claims = None
        with suppress(OSError):
            claims = stack.enter_context(hashed.open_to_write(ledger.folder, _CLAIMS))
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
    except OSError:  # the file system has no such locks
        pass
    return True
