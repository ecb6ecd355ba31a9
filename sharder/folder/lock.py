"""One writer per folder. The system frees the lock when its holder dies."""

import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sharder.errors import SharderError
from sharder.folder import files, manifests

_LOCK = f"{files.PRIVATE}/lock"
_HOLDER = f"{files.PRIVATE}/holder"


class BusyError(SharderError):
    """Another process is writing in the folder."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's one writer, or raise BusyError. Drafts are cleared before and after."""
    is_new = not folder.exists()
    (folder / files.PRIVATE).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0.5)  # has_writer() takes it for an instant
    except Timeout:
        raise BusyError(f"{folder} is being written by {holder(folder)}. Wait for it to end, or stop it.") from None
    try:
        files.clear_drafts(folder)
        _sign_as_holder(folder)
        yield
    finally:
        _tidy_up(folder, is_new)
        lock.release()


def _sign_as_holder(folder: Path) -> None:
    who = f"process {os.getpid()} on {socket.gethostname()} (since {time.strftime('%H:%M:%S')})"
    with suppress(OSError):  # a full disk gets a better message later
        (folder / _HOLDER).write_text(who, "utf-8")


def _tidy_up(folder: Path, is_new: bool) -> None:
    files.clear_drafts(folder)
    with suppress(OSError):
        (folder / _HOLDER).unlink()
    if manifests.exists(folder):
        return
    # An export, or a build that came to nothing, leaves no trace of sharder.
    shutil.rmtree(folder / files.PRIVATE, ignore_errors=True)
    if is_new:
        with suppress(OSError):  # it is not empty
            folder.rmdir()


def holder(folder: Path) -> str:
    """Who is writing in the folder, for a message."""
    with suppress(OSError):
        return (folder / _HOLDER).read_text("utf-8", "replace") or "another process"
    return "another process"


def has_writer(folder: Path) -> bool:
    return is_held(folder / _LOCK)


def is_held(lock_file: Path) -> bool:
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that is read-only here, or a lease that has just ended
        return False
