"""The copy of its tokenizer that a folder keeps, and whether sharder wrote it.

Users keep their own tokenizer in `OUT/tokenizer/`, which is just where the copy goes. Such a file serves as the copy,
but equal bytes do not make it sharder's. So a receipt names each file that sharder did write, by its size and
modification time, and no other is deleted or gives way to another tokenizer.
"""

import os
from pathlib import Path

from sharder.folder import files
from sharder.folder.recipe import TOKENIZER_FILES, TokenizerRecord

_FOUND = b"found there"  # the receipt for a user's file


def check_place(folder: Path, record: TokenizerRecord) -> None:
    """Refuse if another file, which is not sharder's, lies where this copy would go."""
    path = folder / record.file
    if os.path.lexists(path) and not files.has_hash(path, record.sha256) and not _is_ours(folder, record.file):
        raise files.in_the_way(path)


def keep(folder: Path, record: TokenizerRecord, data: bytes) -> None:
    """Make this the folder's tokenizer, in place of any earlier one."""
    check_place(folder, record)
    if not files.has_hash(folder / record.file, record.sha256):
        _write(folder, record.file, data)
    elif not _is_ours(folder, record.file):
        files.write_whole(folder, _receipt_name(record.file), _FOUND)
    discard(folder, but=record.file)


def discard(folder: Path, but: str | None = None) -> None:
    """Delete the copies that sharder wrote."""
    for name in TOKENIZER_FILES:
        if name != but and _is_ours(folder, name):
            (folder / name).unlink()


def restore(folder: Path, record: TokenizerRecord, data: bytes) -> None:
    """Repair a copy that is missing or damaged. A file that may be the user's may have been changed on purpose."""
    receipt = _read_receipt(folder, record.file)
    # A folder can be without receipts. Its ranks are sharder's all the same, since no user keeps such a file.
    may_be_theirs = receipt == _FOUND or (receipt is None and record.pattern is None)
    if may_be_theirs and os.path.lexists(folder / record.file):
        raise files.in_the_way(folder / record.file)
    _write(folder, record.file, data)


def _write(folder: Path, name: str, data: bytes) -> None:
    with files.synced_draft(folder, data) as draft:
        files.write_whole(folder, _receipt_name(name), _describe(draft))
        files.publish(draft, folder / name)


def _is_ours(folder: Path, name: str) -> bool:
    return os.path.lexists(folder / name) and _read_receipt(folder, name) == _describe(folder / name)


def _describe(path: Path) -> bytes:
    status = path.lstat()
    return f"written with {status.st_size} bytes at {status.st_mtime_ns}".encode()


def _receipt_name(name: str) -> str:
    return f"{files.PRIVATE}/{Path(name).name}.receipt"


def _read_receipt(folder: Path, name: str) -> bytes | None:
    try:
        return (folder / _receipt_name(name)).read_bytes()
    except FileNotFoundError:
        return None
