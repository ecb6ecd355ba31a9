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
from sharder.folder import manifest as manifests
from sharder.folder.files import PRIVATE, clear_drafts


class BusyError(SharderError):
    """Another process is writing in the folder."""


def holder(folder: Path) -> str:
    with suppress(OSError):
        return (folder / PRIVATE / "holder").read_text("utf-8", "replace") or "another process"
    return "another process"


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a folder that is read-only here, or a lease that has just ended
        return False


def has_writer(folder: Path) -> bool:
    return is_held(folder / PRIVATE / "lock")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / PRIVATE / "lock")
    try:
        lock.acquire(timeout=0.5)  # has_writer() takes it for an instant
    except Timeout:
        raise BusyError(f"{folder} is being written by {holder(folder)}. Wait for it to end, or stop it.") from None
    try:
        clear_drafts(folder)
        with suppress(OSError):  # a full disk gets a better message later
            who = f"process {os.getpid()} on {socket.gethostname()} (since {time.strftime('%H:%M:%S')})"
            (folder / PRIVATE / "holder").write_text(who, "utf-8")
        yield
    finally:
        clear_drafts(folder)
        with suppress(OSError):
            (folder / PRIVATE / "holder").unlink()
        if not manifests.exists(folder):  # an export, or a build that came to nothing
            shutil.rmtree(folder / PRIVATE, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    folder.rmdir()
        lock.release()
