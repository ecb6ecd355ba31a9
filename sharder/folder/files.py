"""Write files atomically, so that a file is either complete or absent, even after a power cut.

A file is first written under a temporary name in the folder's `.sharder/` directory. It is then synced to disk, and
renamed to its real name.

This module also writes the saved tokenizer, which a folder has from its first shard on. The file goes into
`OUT/tokenizer/`. Users may keep their own tokenizer in that directory, and the file may be the only copy of a trained
tokenizer. sharder therefore never deletes the file. Only a repair replaces it, and only if a receipt file shows that
sharder wrote it.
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
    """Hold the file metadata that changes when a file is written or replaced."""

    inode: int
    mtime_ns: int
    ctime_ns: int  # A copy can preserve the mtime, but not the ctime.
    size: int


def stamp(file: Path | str | int) -> Stamp | None:
    """Return the stamp of a file, given its path or file descriptor. Return None if the file cannot be found."""
    try:
        # A loader calls this for each batch, and Path.stat() would double the time.
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    # On Windows, a path and a descriptor of the same file give different ctimes.
    ctime_ns = 0 if sys.platform == "win32" else status.st_ctime_ns
    return Stamp(status.st_ino, status.st_mtime_ns, ctime_ns, status.st_size)


def temp_path(folder: Path) -> Path:
    """Return a new, unique path for a temporary file inside the folder."""
    (folder / _TEMP_FILES).mkdir(parents=True, exist_ok=True)
    return folder / _TEMP_FILES / uuid.uuid4().hex


def clear_temp_files(folder: Path) -> None:
    shutil.rmtree(folder / _TEMP_FILES, ignore_errors=True)


def sync(file: BinaryIO) -> None:
    """Flush a file, and wait until its bytes are stored on the disk."""
    file.flush()
    if sys.platform == "darwin":  # On macOS, fsync leaves the bytes in the drive's own cache.
        import fcntl

        with suppress(OSError):  # A network share does not support this call.
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def finish(file: BinaryIO, header: bytes) -> None:
    """Write the final header at the start of a temporary file, and sync the file.

    The header is written last because it contains the file's length.
    """
    file.seek(0)
    file.write(header)
    sync(file)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def start_writeback(file: BinaryIO, num_bytes: int, keep_cached: bool = False) -> None:
    """Ask Linux to start storing the last `num_bytes` bytes, so that the final sync is quick.

    This does nothing after a small write. The call also removes the bytes that are already stored from the page cache,
    so that they do not push other data out. Set `keep_cached` if the file is about to be read.
    """
    if hasattr(os, "posix_fadvise") and num_bytes >= _LARGE_WRITE_BYTES:
        start = file.tell() - num_bytes if keep_cached else 0
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)


def retry_while_in_use(action: Callable[[], T]) -> T:
    """Call `action`. On Windows, retry for up to five seconds if it raises PermissionError.

    Windows refuses to replace or delete a file while a reader or a virus scanner has it open.
    """
    if os.name == "nt":
        for _ in range(100):
            with suppress(PermissionError):
                return action()
            time.sleep(0.05)
    return action()


def publish(temp_file: Path, path: Path) -> None:
    """Rename a synced temporary file to its final path, and sync the directory."""
    path.parent.mkdir(exist_ok=True)
    retry_while_in_use(lambda: temp_file.replace(path))
    _sync_folder(path.parent)


def write_whole(folder: Path, name: str, data: bytes) -> None:
    """Write `data` atomically to the file `name` in the folder."""
    with _synced_temp_file(folder, data) as temp_file:
        publish(temp_file, folder / name)


@contextmanager
def _synced_temp_file(folder: Path, data: bytes) -> Iterator[Path]:
    """Write `data` to a temporary file and yield its path. Delete the file afterwards, unless it was renamed."""
    temp_file = temp_path(folder)
    try:
        with temp_file.open("wb") as file:
            file.write(data)
            sync(file)
        yield temp_file
    finally:
        temp_file.unlink(missing_ok=True)


def replace_text(path: Path, text: str, mode: int = 0o666) -> None:
    """Replace a small text file atomically, without syncing it.

    Use this for messages between running processes, which do not need to survive a power cut.
    """
    temp_file = path.with_suffix(".draft")
    temp_file.touch(mode)
    temp_file.write_text(text)
    retry_while_in_use(lambda: temp_file.replace(path))


def check_can_rewrite(folder: Path) -> None:
    """Raise an error unless the folder's file system can overwrite part of a file and rename a file.

    sharder writes a shard's header last, and then renames the shard. A mounted bucket often allows neither step.
    """
    temp_file, renamed = temp_path(folder), temp_path(folder)
    with temp_file.open("wb", buffering=0) as file:
        file.write(b"draft")
        with _needed_of(folder, "write into the middle of a file"):
            file.seek(0)
            file.write(b"D")
            file.close()
    with _needed_of(folder, "rename a file"):
        retry_while_in_use(lambda: temp_file.replace(renamed))
    with suppress(OSError):  # If this fails, the file is deleted later with the other temporary files.
        renamed.unlink()


@contextmanager
def _needed_of(folder: Path, ability: str) -> Iterator[None]:
    """Turn an OSError into an error that says which ability the folder's file system lacks."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL:
            raise
        raise SharderError(
            f"Cannot {ability} in {folder} ({error.strerror}), which sharder needs to do. This happens on a mount "
            "that only appends, such as mountpoint-s3 or hf-mount. Use a folder on a local disk, and copy it to the "
            "mount afterwards."
        ) from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_hash(path: Path, expected_sha256: str | None) -> bool:
    return path.is_file() and sha256(path) == expected_sha256


def check_replaceable(path: Path, new_sha256: str | None) -> None:
    """Raise an error if a link, or a file with other bytes, is at `path`.

    A file with the same bytes may be replaced. A run leaves such a file if it is killed before it records the file.
    """
    if path.is_symlink() or (path.exists() and not has_hash(path, new_sha256)):
        raise SharderError(
            f"{path} already exists, and is not the file that sharder would write. sharder did not change it. "
            "Move the file away, or use another folder."
        )


@contextmanager
def explaining_disk_errors(folder: Path, bytes_lacking: Callable[[], int | None] = lambda: None) -> Iterator[None]:
    """Turn a full disk, or a failure to write in the folder, into an error that says what to do.

    `bytes_lacking` returns how much more disk space the run needs, if that is known.
    """
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL:
            clear_temp_files(folder)
            raise _disk_full(folder, error, bytes_lacking()) from error
        if error.filename and (path := Path(error.filename).absolute()).is_relative_to(folder.absolute()):
            raise SharderError(
                f"Cannot write {path}: {error.strerror}. Fix that problem, or use another folder."
            ) from error
        raise


def _disk_full(folder: Path, error: OSError, bytes_lacking: int | None) -> SharderError:
    amount = ""
    if bytes_lacking is not None and bytes_lacking > 0:
        amount = f" About {units.size(bytes_lacking)} more is needed to finish."
    return SharderError(
        f"The disk that contains {folder} is full ({error.strerror}).{amount} The finished work is kept. "
        "Free some space, and run the same command again."
    )


def check_tokenizer_place(folder: Path, record: TokenizerRecord) -> None:
    """Raise an error if a different file is at the path of the saved tokenizer."""
    if not has_hash(folder / record.file, record.sha256):
        check_replaceable(folder / record.file, record.sha256)


def keep_tokenizer_file(folder: Path, record: TokenizerRecord, data: bytes, over_damage: bool = False) -> None:
    """Write the saved tokenizer, unless a file with the same bytes is already there.

    With `over_damage`, replace a damaged file if sharder wrote it.
    """
    if has_hash(folder / record.file, record.sha256):
        return
    receipt = f"{PRIVATE_FOLDER}/{Path(record.file).name}.receipt"
    has_receipt = (folder / receipt).exists() and (folder / receipt).read_bytes().startswith(_WRITTEN)
    # Only a tiktoken vocabulary has a pattern, and users do not keep their own file under that name.
    is_ours = has_receipt or record.pattern is not None
    if not (over_damage and is_ours):
        check_tokenizer_place(folder, record)
    write_whole(folder, receipt, _WRITTEN)
    write_whole(folder, record.file, data)
