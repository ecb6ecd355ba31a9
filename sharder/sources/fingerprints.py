"""Identify local source files by their size, modification time and hash, and check that they have not changed."""

import hashlib
import io
import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from sharder.errors import SharderError, cannot_read, missing_source_file
from sharder.format.recipe import Source, SourceFile
from sharder.paths import local_path

HASH_WHOLE_BYTES = 256_000_000  # In a larger source, only the start and the end of each file are hashed.
_END_BYTES = 1 << 16


def fingerprint_local_file(path: str, name: str, whole: bool) -> SourceFile:
    """Return the size, hash and time of a regular file. Without `whole`, only its first and last 64 KiB are hashed."""
    with io.FileIO(path) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= 2 * _END_BYTES:  # `file_digest` would spend most of its time creating a buffer.
            digest = "whole:" + hashlib.sha256(file.readall()).hexdigest()[:32]
        elif whole:
            digest = "whole:" + hashlib.file_digest(file, "sha256").hexdigest()[:32]
        else:
            with io.BufferedReader(file) as buffered:
                head = buffered.read(_END_BYTES)
                buffered.seek(-_END_BYTES, os.SEEK_END)
                digest = "ends:" + hashlib.sha256(head + buffered.read()).hexdigest()[:32]
    return SourceFile(name, status.st_size, digest, status.st_mtime_ns)


def local_change(before: SourceFile, now: SourceFile, trust_ends: bool = False) -> str | None:
    """Describe how a file differs from its record, or return None if it is unchanged.

    If only the start and end of the file were hashed, a new modification time also counts, unless `trust_ends` is set.
    """
    if now.size != before.size:
        return f"it had {before.size:,} bytes and now has {now.size:,}"
    if now.digest != before.digest:
        return "its content differs"
    if now.mtime_ns != before.mtime_ns and before.digest.startswith("ends:") and not trust_ends:
        was = datetime.fromtimestamp(before.mtime_ns / 1e9)
        return (
            f"its modification time differs from {was}; "
            "if the file was only touched or copied, add --allow touched-source"
        )
    return None


def confirm_local_files(source: Source, numbers: Iterable[int], trust_ends: bool = False) -> Source:
    """Raise an error if any of the given files has changed. Otherwise return the source with updated file times."""
    files = list(source.files)
    for number in numbers:
        before = files[number]
        path = local_path(source.root, before.path)
        if not os.path.isfile(path):  # noqa: PTH113
            raise missing_source_file(path)
        try:
            files[number] = fingerprint_local_file(path, before.path, before.digest.startswith("whole:"))
        except OSError as error:
            raise cannot_read(path, error) from error
        if how := local_change(before, files[number], trust_ends):
            raise SharderError(
                f"{path} has changed since the build started: {how}. Restore the file, or build into a new folder."
            )
    return replace(source, files=tuple(files))
