"""Files that appear whole or not at all, and survive a power cut."""

import errno
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from sharder import units
from sharder.errors import SharderError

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


def start_writeback(file: BinaryIO, num_bytes: int, keep_cached: bool = False) -> None:
    """After a large write, have Linux start storing it, so that the final sync has little to wait for.

    What is stored already leaves the page cache, unless it is about to be read, so that it pushes nothing else out.
    """
    if hasattr(os, "posix_fadvise") and num_bytes >= 1 << 18:
        start = file.tell() - num_bytes if keep_cached else 0
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)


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


def check_ours(path: Path, expected_sha256: str | None) -> None:
    """A file may be replaced by one with the same bytes: a run that was killed before recording it leaves one."""
    if path.is_symlink() or (path.exists() and (not path.is_file() or sha256(path) != expected_sha256)):
        raise SharderError(
            f"{path} is in the way and is not what sharder would write there, so it was left alone. "
            "Move it away, or use another folder."
        )


@contextmanager
def disk_errors(folder: Path, still_needed: Callable[[], int | None] = lambda: None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if error.filename and folder.absolute() in (path := Path(error.filename).absolute(), *path.parents):
                raise SharderError(
                    f"Cannot write {path}: {error.strerror}. Mend that, or use another folder."
                ) from error
            raise
        clear_drafts(folder)
        needed = still_needed()
        amount = f"About {units.size(needed)} more is needed to finish" if needed and needed > 0 else "More is needed"
        raise SharderError(
            f"The disk that holds {folder} is full ({error.strerror}). {amount}. What was finished is kept: "
            "free some space and run the same command again."
        ) from error
