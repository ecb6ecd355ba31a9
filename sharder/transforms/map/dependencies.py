"""What a --map function depends on: whatever it imports or tries to open in a worker.

The user's own files and modules are known by their content. Libraries are known by their version.
"""

import builtins
import importlib
import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from hashlib import file_digest
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import xxhash

from sharder.folder import files
from sharder.transforms.map.function import RowFunction
from sharder.transforms.map.pickling import is_users_own

MOST_FILES = 1000  # a function may open one for each row
UNREADABLE = ""  # in place of a file's digest


class OpenedFile(NamedTuple):
    path: str
    digest: str
    may_be_scratch: bool  # it was written during the run. If it is known from earlier, it is an input all the same


@dataclass(frozen=True)
class Usage:
    """All that the function has used in one worker so far."""

    opened_files: frozenset[OpenedFile] = frozenset()
    absent_paths: frozenset[str] = frozenset()  # that it has looked for, as with os.path.exists
    packages: frozenset[str] = frozenset()  # that it has tried to import, without the standard library

    def __or__(self, other: "Usage") -> "Usage":
        return Usage(
            self.opened_files | other.opened_files,
            self.absent_paths | other.absent_paths,
            self.packages | other.packages,
        )


def digest_of(path: Path) -> str:
    """Hash a file. Each worker hashes a model's weights too, so the hash is a fast one."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file_digest(file, xxhash.xxh3_128).hexdigest()
    return UNREADABLE


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    """Return the installed version of each package, or "" if it has none. The name "python" stands for Python."""
    from importlib import metadata

    versions = dict.fromkeys(packages, "") | {"python": "{}.{}".format(*sys.version_info)}
    if len(versions) > 1:
        for package, distributions in metadata.packages_distributions().items():
            if package in versions:
                versions[package] = " ".join(sorted({metadata.version(name) for name in distributions if name}))
    return versions


@cache
def watcher() -> "Watcher":
    """Start watching this worker process. The watch never ends, because an audit hook cannot be removed."""
    only = Watcher()
    sys.addaudithook(only.note_event)
    # Python has no audit event for an import of a module that is loaded already, or for a test that a file exists.
    builtins.__import__ = only.noting_imports(builtins.__import__)
    importlib.import_module = only.noting_imports(importlib.import_module)
    for owner, names in ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))):
        for name in names:
            setattr(owner, name, only.noting_absent_paths(getattr(owner, name)))
    return only


class Watcher:
    """Sees each import and each `open` in its process. It tells the function's inputs from its own scratch files."""

    def __init__(self) -> None:
        self._opened: set[OpenedFile] = set()
        self._absent_paths: set[str] = set()
        self._packages: set[str] = set()
        self._stamps: dict[Path, files.Stamp | None] = {}  # of its inputs
        self._may_be_open: set[Path] = set()  # of those, and not for the function's own writing
        self._written: set[Path] = set()
        self._scratch: set[Path] = set()
        self._began_ns = time.time_ns()

    def usage(self) -> Usage:
        """Return what was used so far. A file is listed once more for each edit that the function may have seen."""
        for path in self._may_be_open.copy():  # a copy, as the function may have threads
            if files.stamp(path) != self._stamps[path]:
                self._may_be_open.discard(path)
                if str(path.resolve()) in [each.path for each in psutil.Process().open_files()]:
                    self._note_input(path)
        return Usage(frozenset(self._opened), frozenset(self._absent_paths), frozenset(self._packages))

    def noting_imports(self, usual_import: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(usual_import)
        def noting_import(name: str, *arguments: Any, **options: Any) -> Any:
            package = name.partition(".")[0]
            is_new = package not in self._packages and package not in sys.stdlib_module_names
            if is_new and package not in ("", "sharder", "cloudpickle") and _is_in_users_code():
                self._packages.add(package)
            try:
                return usual_import(name, *arguments, **options)
            except ModuleNotFoundError as error:  # the user may write that module later
                for folder in sys.path:
                    missing = Path(folder, *(error.name or name).split("."))
                    self._note_absent(missing)
                    self._note_absent(f"{missing}.py")
                raise

        return noting_import

    def noting_absent_paths(self, exists: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(exists)
        def noting_exists(path: Any, **options: Any) -> bool:
            found = exists(path, **options)
            if not found and isinstance(path, str | Path):
                self._note_absent(path)
            return found

        return noting_exists

    def _note_absent(self, name: str | Path) -> None:
        if len(self._absent_paths) < MOST_FILES and _is_in_users_code():
            path = Path(name).absolute()
            if is_users_own(path) and not os.path.lexists(path):
                self._absent_paths.add(str(path))

    def note_event(self, event: str, arguments: tuple[object, ...]) -> None:
        match event, arguments:
            case "open", (str() | Path() as name, _, int(flags)):
                path = Path(name).absolute()
                if flags & (os.O_WRONLY | os.O_CREAT):
                    self._note_writing(path)
                    return
                if path.suffix == ".pyc":  # Python reads a module's cached bytecode in place of its source
                    with suppress(ValueError):
                        path = Path(source_from_cache(str(path)))
                if path not in self._stamps:
                    self._note_first_reading(path)
                elif files.stamp(path) != self._stamps[path]:
                    self._note_input(path)

    def _note_writing(self, path: Path) -> None:
        self._may_be_open.discard(path)
        if len(self._written) < MOST_FILES:
            self._written.add(path)

    def _note_first_reading(self, path: Path) -> None:
        stamp = files.stamp(path)
        is_fresh = stamp is not None and self._began_ns < max(stamp.mtime_ns, stamp.ctime_ns) <= time.time_ns()
        may_be_scratch = is_fresh or path in self._written
        is_full = len(self._scratch if may_be_scratch else self._stamps) >= MOST_FILES and path.suffix != ".py"
        if is_full or path in self._scratch:
            return
        if not (is_users_own(path) and _is_in_users_code()) or (stamp and not path.is_file()):
            return
        if may_be_scratch:
            self._scratch.add(path)  # first, since taking its digest opens it too
            self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch=True))
        else:
            self._note_input(path)
            self._may_be_open.add(path)

    def _note_input(self, path: Path) -> None:
        self._stamps[path] = files.stamp(path)  # first, for the same reason
        self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch=False))


def _is_in_users_code() -> bool:
    """Return whether sharder's last call on this stack loads or calls the function, or there is no such call."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("sharder.") and module != __name__:
            return module in (RowFunction.__module__, is_users_own.__module__)
    return True
