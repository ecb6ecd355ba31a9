"""Read local source files, and detect when a file has changed."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from sharder.errors import SharderError, cannot_read
from sharder.format.recipe import Source, SourceFile

HASH_WHOLE_BYTES = 256_000_000  # in a larger source, only the ends of each file are hashed
_END_BYTES = 1 << 16


def fingerprint(path: Path, name: str, whole: bool) -> SourceFile:
    """Return what a recipe records of a file. Without `whole`, only its first and last 64 KiB are hashed."""
    if not path.is_file():
        raise SharderError(
            f"The source file {path} is missing or is no regular file. Put it back, then run this again."
        )
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if whole or status.st_size <= 2 * _END_BYTES:
            digest = "whole:" + hashlib.file_digest(file, "sha256").hexdigest()[:32]
        else:
            head = file.read(_END_BYTES)
            file.seek(-_END_BYTES, os.SEEK_END)
            digest = "ends:" + hashlib.sha256(head + file.read()).hexdigest()[:32]
    return SourceFile(name, status.st_size, digest, status.st_mtime_ns)


def change(before: SourceFile, now: SourceFile, trust_ends: bool = False) -> str | None:
    """Describe how a file differs from its record. If only its ends were hashed, a new time counts too."""
    if now.size != before.size:
        return f"it had {before.size:,} bytes and now has {now.size:,}"
    if now.digest != before.digest:
        return "its content differs"
    if now.mtime_ns != before.mtime_ns and before.digest.startswith("ends:") and not trust_ends:
        was = datetime.fromtimestamp(before.mtime_ns / 1e9)
        return f"its modification time was {was}; if it was only touched or copied, add --allow touched-source"
    return None


def confirm(source: Source, numbers: Iterable[int], trust_ends: bool = False) -> Source:
    """Raise if one of those files has changed. Otherwise return the source with their present times."""
    files = list(source.files)
    for number in numbers:
        before = files[number]
        path = Path(source.root, before.path)
        try:
            files[number] = fingerprint(path, before.path, before.digest.startswith("whole:"))
        except OSError as error:
            raise cannot_read(path, error) from error
        if how := change(before, files[number], trust_ends):
            raise SharderError(
                f"{path} has changed since the build began: {how}. Restore it, or build into a new folder."
            )
    return replace(source, files=tuple(files))
