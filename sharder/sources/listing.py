"""Listings: all that the rule for choosing files may know about the place where the files are."""

import os
import posixpath
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

T = TypeVar("T")


class Listing(Protocol):
    """A tree of files on this disk, on the Hub, in a bucket or on a web server. Paths have forward slashes."""

    # The folder from which --exclude matches. If it is None, each argument's own folder is used.
    exclude_root: str | None
    # The sizes of the files that are opened, to see whether Git LFS has left a pointer in place of the data.
    pointer_sizes: range

    def children(self, folder: str) -> Mapping[str, bool]:
        """Return the names in a folder, including hidden ones, and for each name whether it is a folder."""

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        """Return the paths of the files in a folder, in any order. A missing folder has none."""

    def is_folder(self, path: str) -> bool: ...

    def size(self, path: str) -> int | None:
        """Return the size of a file in bytes, or None if there is no regular file at that path."""

    def read(self, path: str) -> bytes:
        """Return the content of a small file, such as a card."""

    def map(self, function: Callable[[str], T], paths: Iterable[str]) -> Iterable[T]:
        """Call a function that reads small files for each path, several at a time if reading is slow."""

    def resolve(self, folder: str) -> str:
        """Return the one name that a folder has, whichever links lead to it."""

    def sort_key(self, path: str) -> list[str]:
        """Return the key by which files are sorted. The path of a folder is given with a slash at its end."""

    def describe(self, path: str) -> str:
        """Return a path as a message shows it."""


class DiskListing:
    """The files on this machine. Paths are absolute or relative, as they were typed, and "" is the current folder."""

    exclude_root: str | None = None
    pointer_sizes = range(1024)

    def __init__(self) -> None:
        self._resolved: dict[str, str] = {}

    def children(self, folder: str) -> Mapping[str, bool]:
        with os.scandir(_as_folder(folder)) as entries:
            return {each.name: os.path.isdir(each) if each.is_symlink() else each.is_dir() for each in entries}  # noqa: PTH112

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        if not self.is_folder(folder):
            return []
        return [
            posixpath.join(each, name)
            for each in (folders_from(self, folder) if recursive else [folder])
            for name, is_folder in self.children(each).items()
            if not is_folder
        ]

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path or ".")  # noqa: PTH112 (Path's own is slower, and raises if it may not look)

    def size(self, path: str) -> int | None:
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def map(self, function: Callable[[str], T], paths: Iterable[str]) -> Iterable[T]:
        return map(function, paths)

    def resolve(self, folder: str) -> str:
        if folder not in self._resolved:
            self._resolved[folder] = _as_folder(folder).resolve().as_posix()
        return self._resolved[folder]

    def sort_key(self, path: str) -> list[str]:
        """Sort folder by folder. macOS may store names with their accents decomposed."""
        return unicodedata.normalize("NFC", path).split("/")

    def describe(self, path: str) -> str:
        return str(Path(path))


def _as_folder(folder: str) -> Path:
    return Path(posixpath.join(folder, ""))  # without the slash, C: would be the current folder of that drive


def folders_from(listing: Listing, folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield a folder and all below it that are not hidden. Links are followed, but not in a circle."""
    if (resolved := listing.resolve(folder)) not in above:
        yield folder
        for name, is_folder in listing.children(folder).items():
            if is_folder and not name.startswith("."):
                yield from folders_from(listing, posixpath.join(folder, name), above | {resolved})
