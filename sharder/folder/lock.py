"""Allow one writer for each folder, and tell other processes who that writer is and whether it is still running.

The system releases the lock when its holder dies. The background builder of a disk budget holds the lock for as long as
training lasts. So a command first takes a second lock, the *turn*. The builder exits when it sees that the turn is
taken, and the loaders start a new builder once the command is done.
"""

import errno
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from sharder.concurrency import threads
from sharder.errors import SharderError
from sharder.folder import files
from sharder.folder.state import has_manifest
from sharder.format import manifest
from sharder.terminal import get_logger

log = get_logger(__name__)
T = TypeVar("T")

_LOCK = f"{manifest.PRIVATE_FOLDER}/lock"
_TURN = f"{manifest.PRIVATE_FOLDER}/turn"
_HOLDER = f"{manifest.PRIVATE_FOLDER}/holder"
_PROBE_SECONDS = 0.5  # whoever looks whether a lock is held takes it for an instant
_BUILDER_ENDS_WITHIN_SECONDS = 15
_SIGN_OF_LIFE_SECONDS = 1
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class BusyError(SharderError):
    """Another process is writing in the folder."""


class ReplacedError(SharderError):
    """The folder was deleted under its writer. Whatever is at its path now is someone else's."""


class WriteLock:
    """The lock of one folder, as opposed to a later one at the same path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock_inode = (folder / _LOCK).stat().st_ino  # no other file gets it while the lock is open
        self._has_seen_manifest = has_manifest(folder)

    def is_on_same_folder(self) -> bool:
        lock_stamp = files.stamp(self.folder / _LOCK)
        return lock_stamp is not None and lock_stamp.inode == self._lock_inode

    def check(self) -> None:
        """Call this before each write. `rm -r folder/*` leaves the lock, so the manifest must stay too."""
        is_listed = has_manifest(self.folder)
        if not self.is_on_same_folder() or (self._has_seen_manifest and not is_listed):
            raise ReplacedError(f"{self.folder} was deleted or moved while it was being written. Run this again.")
        self._has_seen_manifest = is_listed


@contextmanager
def locked(folder: Path) -> Iterator[WriteLock]:
    """Be the folder's one writer, or raise BusyError. Temporary files are cleared before and after."""
    is_new = not folder.exists()
    (folder / manifest.PRIVATE_FOLDER).mkdir(parents=True, exist_ok=True)
    leaves_no_trace = False  # as after an export, or a build that came to nothing
    try:
        with _acquired(folder, _TURN, _PROBE_SECONDS), _acquired(folder, _LOCK, _BUILDER_ENDS_WITHIN_SECONDS):
            write_lock = WriteLock(folder)
            try:
                with _announcing_holder(folder, write_lock):
                    yield write_lock
            finally:
                leaves_no_trace = write_lock.is_on_same_folder() and not has_manifest(folder)
                if leaves_no_trace:
                    shutil.rmtree(folder / manifest.PRIVATE_FOLDER, ignore_errors=True)
    finally:
        if leaves_no_trace:
            _remove_traces(folder, is_new)


def while_busy(folder: Path, attempt: Callable[[], T], wait: bool) -> T:
    """With `wait`, try again for as long as another process is writing the folder."""
    has_waited = False
    while True:
        try:
            return attempt()
        except BusyError:
            if not wait:
                raise
            if not has_waited:
                log.warning("Waiting for %s, which is writing %s.", holder(folder), folder)
            has_waited = True


@contextmanager
def locked_in_background(folder: Path) -> Iterator[WriteLock]:
    """The same for a writer that ends as soon as `is_wanted`, in a folder that exists."""
    with _acquired(folder, _LOCK, _PROBE_SECONDS):
        write_lock = WriteLock(folder)
        with _announcing_holder(folder, write_lock):
            yield write_lock


@contextmanager
def _acquired(folder: Path, name: str, seconds: float) -> Iterator[None]:
    try:
        lock = _try_to_lock(folder / name, seconds)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise SharderError(
            f"Cannot lock {folder}, because its file system has no file locks ({error.strerror}). Use a folder on a "
            "local disk, or mount this one with locks (for NFS, with a lock service or the option local_lock=all)."
        ) from error
    if lock is None:
        raise BusyError(f"{folder} is being written by {holder(folder)}. Wait for it to end, or stop it.")
    try:
        yield
    finally:
        lock.release()


def _try_to_lock(path: Path, seconds: float) -> BaseFileLock | None:
    """Return the lock, or None if another process holds it. Raise OSError if the file system has no locks."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=seconds)
    except NotImplementedError:  # older versions of filelock raise this for ENOSYS
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS)) from None
    except Timeout:
        if sys.platform != "win32":  # older versions take every other failure for a lock that is held
            import fcntl

            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _NO_LOCKS and error.errno != errno.ENOSYS:  # for ENOSYS, newer ones lock by a file
                    raise
        return None
    return lock


@contextmanager
def _announcing_holder(folder: Path, write_lock: WriteLock) -> Iterator[None]:
    """Record which process has the write lock, and keep showing that it is running."""

    def show_life() -> None:
        if write_lock.is_on_same_folder():
            with suppress(OSError):
                os.utime(folder / _HOLDER)

    try:
        files.clear_temp_files(folder)
        who = f"process {os.getpid()} on {socket.gethostname()} (since {time.strftime('%H:%M:%S')})"
        with suppress(OSError):  # a full disk gets a better message later
            (folder / _HOLDER).write_text(who, "utf-8")
        with threads.every(_SIGN_OF_LIFE_SECONDS, show_life):
            yield
    finally:
        if write_lock.is_on_same_folder():
            files.clear_temp_files(folder)
            with suppress(OSError):
                (folder / _HOLDER).unlink()


def _remove_traces(folder: Path, is_new: bool) -> None:
    """Each step fails, as it should, if the folder has other files or another writer has come."""
    with suppress(OSError):
        # Windows deletes no open file. So our lock files are still there, and if another writer has them, they stay.
        if sys.platform == "win32":
            (folder / _TURN).unlink(missing_ok=True)
            (folder / _LOCK).unlink(missing_ok=True)
            (folder / manifest.PRIVATE_FOLDER).rmdir()
    if is_new:
        with suppress(OSError):
            folder.rmdir()


def holder(folder: Path) -> str:
    """Who is writing in the folder, for a message."""
    with suppress(OSError):
        return (folder / _HOLDER).read_text("utf-8", "replace") or "another process"
    return "another process"


def sign_of_life(folder: Path) -> files.Stamp | None:
    """This changes every second while a writer runs, and not while it is suspended."""
    return files.stamp(folder / _HOLDER)


def has_writer(folder: Path) -> bool:
    # The turn comes last, since looking at it takes it for an instant, which a builder would mistake for a command.
    return _is_held(folder / _LOCK) or _is_held(folder / _TURN)


def is_wanted(folder: Path) -> bool:
    """Whether a command is waiting for the background builder to end."""
    return _is_held(folder / _TURN)


def _is_held(lock_file: Path) -> bool:
    if not lock_file.exists():
        return False
    try:
        if lock := _try_to_lock(lock_file, 0):
            lock.release()
    except OSError:  # a folder that is read-only here, or that has no locks
        return False
    return lock is None
