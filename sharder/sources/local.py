"""Local files, folders and globs: found in the same order on every system, and watched for changes."""

import fnmatch
import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder.files import PRIVATE
from sharder.folder.recipe import Source, SourceFile
from sharder.sources import kinds
from sharder.units import plural, some

log = logging.getLogger(__name__)

_HASH_WHOLE_BYTES = 256_000_000  # in a larger source, only the ends of each file are hashed
_END_BYTES = 1 << 16
_ABOUT_THE_DATA = re.compile(r"(readme|license|licence)(\.md|\.txt)|(dataset_infos?|dataset_dict|state)\.json", re.I)


@dataclass(frozen=True)
class LocalFile:
    name: str
    size: int
    mtime_ns: int

    @property
    def url(self) -> str:
        return Path(self.name).as_uri()

    def depth(self) -> int:
        return 0

    def read(self, start: int, end: int) -> bytes:
        try:
            with Path(self.name).open("rb") as file:
                file.seek(start)
                data = file.read(end - start)
                now = os.fstat(file.fileno())
        except OSError as error:
            raise _unreadable(self.name, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.mtime_ns):
            raise SharderError(f"{self.name} changed while it was being read. Restore it, or build into a new folder.")
        return data

    def view(self, start: int, end: int) -> memoryview:
        return memoryview(self.read(start, end))


def _unreadable(path: object, error: OSError) -> SharderError:
    return SharderError(f"Cannot read {path}: {error.strerror}. Make it readable at that path, then run this again.")


def open_file(source: Source, file: SourceFile) -> LocalFile:
    return LocalFile(str(Path(source.root, file.path)), file.size, file.mtime_ns)


def _order(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]  # macOS may store names decomposed


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(".")] if folder.is_dir() else []


def _folders(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The folder and all below it, except for sharder's own output and links that lead in a circle."""
    if folder.resolve() not in above and not (above and (folder / PRIVATE).is_dir()):
        yield folder
        for path in _visible(folder):
            if path.is_dir():
                yield from _folders(path, above | {folder.resolve()})


def matches(pattern: str) -> list[Path]:
    """What a name or glob stands for. A name that exists is taken literally; a glob minds case on every system."""
    found = [Path()]
    for part in Path(pattern).expanduser().parts:
        following: list[Path] = []
        for folder in found:
            if os.path.lexists(folder / part):
                following.append(folder / part)
            elif part == "**":
                following.extend(_folders(folder))
            elif re.search(r"[*?[]", part):
                following.extend(path for path in _visible(folder) if fnmatch.fnmatchcase(path.name, part))
        found = following
    return found


def find(patterns: Sequence[str], out: Path | None) -> Source:
    """The files that the patterns name, in the patterns' order and sorted within each."""
    chosen: dict[Path, None] = {}
    passed_over: dict[Path, None] = {}
    output = out.resolve() if out else None
    try:
        for pattern in patterns:
            found = matches(pattern)
            if not found:
                raise SharderError(f"No file or folder matches {pattern}. Check the path; a Hub id is owner/name.")
            if output in [path.resolve() for path in found] and Path(pattern).exists():
                raise SharderError(f"{pattern} is also the output folder. Choose another one with --out.")
            found = [path for path in found if Path(pattern).exists() or not (path / PRIVATE).is_dir()]
            inside = [path for top in found if top.is_dir() for each in _folders(top) for path in _visible(each)]
            about = {path for path in inside if _ABOUT_THE_DATA.fullmatch(path.name)}
            for path in sorted((path for path in found + inside if not path.is_dir()), key=_order):
                path = path.parent.resolve() / path.name if path not in about else path
                if output in path.parents and not Path(pattern).is_file():
                    continue
                readable = kinds.kind(path.name) and path not in about
                (chosen if readable else passed_over)[path] = None
        if not chosen:
            seen = f" Passed over: {some(path.name for path in passed_over)}." if passed_over else ""
            raise SharderError(f"Nothing to read in {some(patterns)}.{seen} Sharder reads {kinds.SUPPORTED}.")
        if names := [path.name for path in passed_over if path not in chosen]:
            log.warning(
                "Passed over %s that sharder does not read as data: %s.", plural(len(names), "file"), some(names)
            )
        return _describe(list(chosen))
    except OSError as error:
        raise _unreadable(error.filename, error) from error


def _describe(paths: list[Path]) -> Source:
    try:
        root = Path(os.path.commonpath([path.parent for path in paths]))
    except ValueError:  # several Windows drives
        root = Path()
    whole = sum(path.stat().st_size for path in paths) <= _HASH_WHOLE_BYTES
    files = (_fingerprint(path, (path.relative_to(root) if root.parts else path).as_posix(), whole) for path in paths)
    return Source("local", root.as_posix(), files=tuple(files))


def _fingerprint(path: Path, name: str, whole: bool) -> SourceFile:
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
    """How a file differs from its record. Where only its ends were hashed, a new modification time counts too."""
    if now.size != before.size:
        return f"it had {before.size:,} bytes and now has {now.size:,}"
    if now.digest != before.digest:
        return "its content differs"
    if now.mtime_ns != before.mtime_ns and before.digest.startswith("ends:") and not trust_ends:
        return f"its modification time was {datetime.fromtimestamp(before.mtime_ns / 1e9)}"
    return None


def confirm(source: Source, numbers: Iterable[int], trust_ends: bool = False) -> Source:
    """The source as it is now, if those of its files are still what they were."""
    files = list(source.files)
    for number in numbers:
        before = files[number]
        path = Path(source.root, before.path)
        try:
            files[number] = _fingerprint(path, before.path, before.digest.startswith("whole:"))
        except OSError as error:
            raise _unreadable(path, error) from error
        if how := change(before, files[number], trust_ends):
            raise SharderError(
                f"{path} has changed since the build began: {how}. Restore it, or build into a new folder."
            )
    return replace(source, files=tuple(files))
