"""Write files so that they appear whole or not at all, and survive a power cut.

A file is first written under a temporary name in the folder's `.sharder/` directory. It is synced, and only then gets
its real name.

A folder also keeps a copy of its tokenizer, from its first shard on. The copy goes into `OUT/tokenizer/`, where users
may keep their own tokenizer, and it may be the only copy of a trained tokenizer. So it is never deleted. Only a repair
replaces it, and only if a receipt shows that sharder wrote it.
"""

import errno
import hashlib
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from sharder import units
from sharder.errors import SharderError
from sharder.format.manifest import PRIVATE_FOLDER
from sharder.format.recipe import TokenizerRecord

T = TypeVar("T")
_TEMP_FILES = f"{PRIVATE_FOLDER}/drafts"
_LARGE_WRITE_BYTES = 1 << 18
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_WRITTEN = b"written"


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    inode: int
    mtime_ns: int
    ctime_ns: int  # which, unlike the other, a copy cannot set back
    size: int


def stamp(file: Path | str | int) -> Stamp | None:
    """Of a path or a descriptor; None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a loader does this for each batch, and Path would double the time)
    except OSError:
        return None
    ctime_ns = 0 if sys.platform == "win32" else status.st_ctime_ns  # there, it differs between a path and a descriptor
    return Stamp(status.st_ino, status.st_mtime_ns, ctime_ns, status.st_size)


def temp_path(folder: Path) -> Path:
    """A new name for a file that is still being written."""
    (folder / _TEMP_FILES).mkdir(parents=True, exist_ok=True)
    return folder / _TEMP_FILES / uuid.uuid4().hex


def clear_temp_files(folder: Path) -> None:
    shutil.rmtree(folder / _TEMP_FILES, ignore_errors=True)


def sync(file: BinaryIO) -> None:
    file.flush()
    if sys.platform == "darwin":  # where fsync leaves the bytes in the drive's own cache
        import fcntl

        with suppress(OSError):  # a network share cannot
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def finish(file: BinaryIO, header: bytes) -> None:
    """Give a temporary file its true header, which has the length, and sync it."""
    file.seek(0)
    file.write(header)
    sync(file)


def _sync_folder(folder: Path) -> None:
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
    if hasattr(os, "posix_fadvise") and num_bytes >= _LARGE_WRITE_BYTES:
        start = file.tell() - num_bytes if keep_cached else 0
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)


def retry_while_in_use(action: Callable[[], T]) -> T:
    """Windows refuses a file for as long as a reader or a virus scanner has it open. This tries for five seconds."""
    if os.name == "nt":
        for _ in range(100):
            with suppress(PermissionError):
                return action()
            time.sleep(0.05)
    return action()


def publish(temp_file: Path, path: Path) -> None:
    """Give a synced temporary file its name."""
    path.parent.mkdir(exist_ok=True)
    retry_while_in_use(lambda: temp_file.replace(path))
    _sync_folder(path.parent)


def write_whole(folder: Path, name: str, data: bytes) -> None:
    with _synced_temp_file(folder, data) as temp_file:
        publish(temp_file, folder / name)


@contextmanager
def _synced_temp_file(folder: Path, data: bytes) -> Iterator[Path]:
    """A temporary file of those bytes, which is removed unless it is published."""
    temp_file = temp_path(folder)
    try:
        with temp_file.open("wb") as file:
            file.write(data)
            sync(file)
        yield temp_file
    finally:
        temp_file.unlink(missing_ok=True)


def replace_text(path: Path, text: str, mode: int = 0o666) -> None:
    """For a note between living processes: it appears whole, and need not survive a power cut."""
    temp_file = path.with_suffix(".draft")
    temp_file.touch(mode)
    temp_file.write_text(text)
    retry_while_in_use(lambda: temp_file.replace(path))


def check_can_rewrite(folder: Path) -> None:
    """A shard gets its header last, and then its name. Mounts of buckets tend to allow neither."""
    temp_file, renamed = temp_path(folder), temp_path(folder)
    with temp_file.open("wb", buffering=0) as file:
        file.write(b"draft")
        with _needed_of(folder, "write into the middle of a file"):
            file.seek(0)
            file.write(b"D")
            file.close()
    with _needed_of(folder, "rename a file"):
        retry_while_in_use(lambda: temp_file.replace(renamed))
    with suppress(OSError):  # it is cleared with the other temporary files then
        renamed.unlink()


@contextmanager
def _needed_of(folder: Path, ability: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL:
            raise
        raise SharderError(
            f"Sharder must be able to {ability}, and in {folder} it cannot ({error.strerror}), as on a mount that only "
            "appends, such as mountpoint-s3 or hf-mount. Use a folder on a local disk, and copy it there afterwards."
        ) from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_hash(path: Path, expected_sha256: str | None) -> bool:
    return path.is_file() and sha256(path) == expected_sha256


def check_replaceable(path: Path, new_sha256: str | None) -> None:
    """A file may be replaced by one with the same bytes: a run that was killed before recording it leaves one."""
    if path.is_symlink() or (path.exists() and not has_hash(path, new_sha256)):
        raise SharderError(
            f"{path} is in the way and is not what sharder would write there, so it was left alone. "
            "Move it away, or use another folder."
        )


@contextmanager
def explaining_disk_errors(folder: Path, bytes_lacking: Callable[[], int | None] = lambda: None) -> Iterator[None]:
    """Turn a full disk, or a failure to write in the folder, into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL:
            clear_temp_files(folder)
            raise _disk_full(folder, error, bytes_lacking()) from error
        if error.filename and (path := Path(error.filename).absolute()).is_relative_to(folder.absolute()):
            raise SharderError(f"Cannot write {path}: {error.strerror}. Mend that, or use another folder.") from error
        raise


def _disk_full(folder: Path, error: OSError, bytes_lacking: int | None) -> SharderError:
    amount = "More is needed"
    if bytes_lacking is not None and bytes_lacking > 0:
        amount = f"About {units.size(bytes_lacking)} more is needed to finish"
    return SharderError(
        f"The disk that holds {folder} is full ({error.strerror}). {amount}. What was finished is kept: "
        "free some space and run the same command again."
    )


def check_tokenizer_place(folder: Path, record: TokenizerRecord) -> None:
    """Refuse if another file lies where this copy would go."""
    if not has_hash(folder / record.file, record.sha256):
        check_replaceable(folder / record.file, record.sha256)


def keep_tokenizer_file(folder: Path, record: TokenizerRecord, data: bytes, over_damage: bool = False) -> None:
    """A file with the same bytes that is there already serves as the copy."""
    if has_hash(folder / record.file, record.sha256):
        return
    receipt = f"{PRIVATE_FOLDER}/{Path(record.file).name}.receipt"
    has_receipt = (folder / receipt).exists() and (folder / receipt).read_bytes().startswith(_WRITTEN)
    is_ours = has_receipt or record.pattern is not None  # no user keeps a list of ranks there
    if not (over_damage and is_ours):
        check_tokenizer_place(folder, record)
    write_whole(folder, receipt, _WRITTEN)
    write_whole(folder, record.file, data)
