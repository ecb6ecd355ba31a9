"""Files that appear whole or not at all, and survive a power cut."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")

# Sharder's own corner of a folder. build-nanogpt loads every entry whose name holds "train" or "val".
PRIVATE = ".sharder"


def draft_path(folder: Path) -> Path:
    """A new name for a file that is still being written."""
    drafts = folder / PRIVATE / "drafts"
    drafts.mkdir(parents=True, exist_ok=True)
    return drafts / uuid.uuid4().hex


def clear_drafts(folder: Path) -> None:
    shutil.rmtree(folder / PRIVATE / "drafts", ignore_errors=True)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def start_writeback(file: BinaryIO, num_bytes: int) -> None:
    """After a large write, have Linux start storing it, so that the final sync has little to wait for.

    That also frees what is stored already, so a terabyte of shards does not push all else out of the page cache.
    """
    if hasattr(os, "posix_fadvise") and num_bytes >= 1 << 18:
        os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses a file for as long as a reader or a virus scanner has it open."""
    for _ in range(100 if os.name == "nt" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(0.05)
    return action()


def publish(draft: Path, path: Path) -> None:
    """Give a synced draft its name."""
    path.parent.mkdir(exist_ok=True)
    patiently(lambda: draft.replace(path))
    sync_folder(path.parent)


@contextmanager
def writing(folder: Path, name: str) -> Iterator[BinaryIO]:
    draft = draft_path(folder)
    try:
        with draft.open("wb") as file:
            yield file
            sync(file)
        publish(draft, folder / name)
    finally:
        draft.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
