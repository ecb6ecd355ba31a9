"""Identify local source files by their size, modification time and hash, and check that they have not changed."""

import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from itertools import filterfalse
from typing import NamedTuple

from sharder import terminal
from sharder.concurrency.pool import ProcessPool, Task
from sharder.concurrency.resources import num_cpus
from sharder.errors import SharderError, cannot_read, missing_source_file
from sharder.format.recipe import Source, SourceFile
from sharder.paths import local_path
from sharder.units import some

HASH_WHOLE_BYTES = 256_000_000  # In a larger source, only the start and the end of each file are hashed.
_END_BYTES = 1 << 16
LFS_POINTER = b"version https://git-lfs.github.com/spec/"  # A Git LFS pointer starts with this text.
_MOST_POINTER_BYTES = 1024

_WORTH_PROCESSES_FILES = 20_000
_FILES_IN_A_TASK = 1000
_MOST_PROCESSES = 8

_Files = tuple[Sequence[str], Sequence[bool]]


class Fingerprint(NamedTuple):
    """Describe the current state of a local file."""

    size: int
    digest: str
    mtime_ns: int
    is_lfs_pointer: bool


def of_files(paths: Sequence[str], are_whole: Sequence[bool]) -> list[Fingerprint]:
    """Return the fingerprint of each file. Unless `are_whole` says so, only the ends of a large file are hashed.

    Very many files are read by several processes. That uses all cores, and keeps several reads waiting on a slow disk.
    """
    if len(paths) < _WORTH_PROCESSES_FILES:
        return _fingerprints((paths, are_whole))
    found: list[Fingerprint] = []
    parts = (slice(first, first + _FILES_IN_A_TASK) for first in range(0, len(paths), _FILES_IN_A_TASK))
    tasks = (Task[_Files, list[Fingerprint]](paths[part.start], (paths[part], are_whole[part])) for part in parts)
    with (
        closing(ProcessPool(min(2 * num_cpus(), _MOST_PROCESSES), [__name__])) as pool,
        terminal.progress_bar("hashing the source files", len(paths), " files", leave=False) as bar,
    ):
        for fingerprints in pool.map(_fingerprints, tasks):
            bar.update(len(fingerprints))
            found += fingerprints
    return found


def _fingerprints(files: _Files) -> list[Fingerprint]:
    return list(map(_fingerprint, *files))


def _fingerprint(path: str, is_whole: bool) -> Fingerprint:
    content = b""
    try:
        with io.FileIO(path) as file:
            status = os.fstat(file.fileno())
            if status.st_size <= 2 * _END_BYTES:  # `file_digest` would spend most of its time creating a buffer.
                kind, digest = "whole", hashlib.sha256(content := file.readall())
            elif is_whole:
                kind, digest = "whole", hashlib.file_digest(file, "sha256")
            else:
                with io.BufferedReader(file) as buffered:
                    head = buffered.read(_END_BYTES)
                    buffered.seek(-_END_BYTES, os.SEEK_END)
                    kind, digest = "ends", hashlib.sha256(head + buffered.read())
    except OSError as error:
        raise cannot_read(path, error) from error
    is_lfs_pointer = len(content) < _MOST_POINTER_BYTES and content.startswith(LFS_POINTER)
    return Fingerprint(status.st_size, f"{kind}:{digest.hexdigest()[:32]}", status.st_mtime_ns, is_lfs_pointer)


def refuse_lfs_pointers(names: Sequence[str]) -> None:
    if names:
        raise SharderError(
            f"These files are Git LFS pointers and do not contain the data: {some(names, 3)}. Run `git lfs pull` in "
            "their repository, or exclude them with --exclude."
        )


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
    recorded = {number: source.files[number] for number in numbers}
    paths = [local_path(source.root, before.path) for before in recorded.values()]
    if missing := next(filterfalse(os.path.isfile, paths), None):
        raise missing_source_file(missing)
    touched = {}
    fingerprints = of_files(paths, [before.digest.startswith("whole:") for before in recorded.values()])
    for (number, before), path, found in zip(recorded.items(), paths, fingerprints, strict=True):
        now = SourceFile(before.path, found.size, found.digest, found.mtime_ns)
        if how := local_change(before, now, trust_ends):
            raise SharderError(
                f"{path} has changed since the build started: {how}. Restore the file, or build into a new folder."
            )
        if now.mtime_ns != before.mtime_ns:
            touched[number] = now
    if not touched:
        return source
    return replace(source, files=[touched.get(number, file) for number, file in enumerate(source.files)])
