"""Track the dependencies of a --map function: everything that it imports or tries to open in a worker.

The user's own files and modules are identified by their content. Libraries are identified by their version.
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

MOST_FILES = 1000  # The number of tracked files is limited, because a function may open a file for each row.
UNREADABLE = ""  # This is the digest of a file that cannot be read.


class OpenedFile(NamedTuple):
    path: str
    digest: str
    # This is True if the file was written during the run. The file still counts as an input if it is already recorded
    # as a dependency.
    may_be_scratch: bool


@dataclass(frozen=True)
class Usage:
    """Hold everything that the function has used in one worker so far."""

    opened_files: frozenset[OpenedFile] = frozenset()
    # The function looked for these paths, for example with os.path.exists, and they did not exist.
    absent_paths: frozenset[str] = frozenset()
    # The function tried to import these packages. The standard library is not included.
    packages: frozenset[str] = frozenset()

    def __or__(self, other: "Usage") -> "Usage":
        return Usage(
            self.opened_files | other.opened_files,
            self.absent_paths | other.absent_paths,
            self.packages | other.packages,
        )


def digest_of(path: Path) -> str:
    """Return a file's hash, or UNREADABLE if the file cannot be read.

    The hash must be fast, because each worker may have to hash large files such as a model's weights.
    """
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file_digest(file, xxhash.xxh3_128).hexdigest()
    return UNREADABLE


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    """Return the installed version of each package, or "" if it has none. The key "python" has Python's version."""
    from importlib import metadata

    versions = dict.fromkeys(packages, "") | {"python": "{}.{}".format(*sys.version_info)}
    if len(versions) > 1:
        for package, distributions in metadata.packages_distributions().items():
            if package in versions:
                versions[package] = " ".join(sorted({metadata.version(name) for name in distributions if name}))
    return versions


@cache
def watcher() -> "Watcher":
    """Start watching this worker process, and return its only Watcher.

    Watching never stops, because an audit hook cannot be removed.
    """
    only = Watcher()
    sys.addaudithook(only.note_event)
    # Python has no audit event for importing a module that is already loaded, or for testing whether a file exists, so
    # those functions are wrapped.
    builtins.__import__ = only.noting_imports(builtins.__import__)
    importlib.import_module = only.noting_imports(importlib.import_module)
    for owner, names in ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))):
        for name in names:
            setattr(owner, name, only.noting_absent_paths(getattr(owner, name)))
    return only


class Watcher:
    """Record each import and each `open` in this process, and separate input files from scratch files.

    A scratch file is a file that the function writes itself during the run.
    """

    def __init__(self) -> None:
        self._opened: set[OpenedFile] = set()
        self._absent_paths: set[str] = set()
        self._packages: set[str] = set()
        self._stamps: dict[Path, files.Stamp | None] = {}  # These are the stamps of the input files.
        # These inputs may still be open, and the function has not written to them.
        self._may_be_open: set[Path] = set()
        self._written: set[Path] = set()
        self._scratch: set[Path] = set()
        self._began_ns = time.time_ns()

    def usage(self) -> Usage:
        """Return everything used so far. A file is listed once for each version that the function may have read."""
        for path in self._may_be_open.copy():  # Iterate over a copy, because the function may have other threads.
            if files.stamp(path) != self._stamps[path]:
                self._may_be_open.discard(path)
                if str(path.resolve()) in [each.path for each in psutil.Process().open_files()]:
                    self._note_input(path)
        return Usage(frozenset(self._opened), frozenset(self._absent_paths), frozenset(self._packages))

    def noting_imports(self, usual_import: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an import function so that it records the packages that the user's code imports."""

        @wraps(usual_import)
        def noting_import(name: str, *arguments: Any, **options: Any) -> Any:
            package = name.partition(".")[0]
            is_new = package not in self._packages and package not in sys.stdlib_module_names
            if is_new and package not in ("", "sharder", "cloudpickle") and _is_in_users_code():
                self._packages.add(package)
            try:
                return usual_import(name, *arguments, **options)
            except ModuleNotFoundError as error:  # Record the missing paths, because the user may add the module later.
                for folder in sys.path:
                    missing = Path(folder, *(error.name or name).split("."))
                    self._note_absent(missing)
                    self._note_absent(f"{missing}.py")
                raise

        return noting_import

    def noting_absent_paths(self, exists: Callable[..., bool]) -> Callable[..., bool]:
        """Wrap a function such as os.path.exists so that it records the paths that do not exist."""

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
        """Handle an audit event, and record the file if the event is an `open`."""
        match event, arguments:
            case "open", (str() | Path() as name, _, int(flags)):
                path = Path(name).absolute()
                if flags & (os.O_WRONLY | os.O_CREAT):
                    self._note_writing(path)
                    return
                if path.suffix == ".pyc":  # Python reads a module's cached bytecode instead of its source.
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
            self._scratch.add(path)  # Add the path first, because hashing opens the file again.
            self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch=True))
        else:
            self._note_input(path)
            self._may_be_open.add(path)

    def _note_input(self, path: Path) -> None:
        self._stamps[path] = files.stamp(path)  # Store the stamp first, because hashing opens the file again.
        self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch=False))


def _is_in_users_code() -> bool:
    """Return whether the current call comes from the user's code rather than from sharder.

    That is the case if sharder's innermost frame loads or calls the function, or if the stack has no sharder frame.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("sharder.") and module != __name__:
            return module in (RowFunction.__module__, is_users_own.__module__)
    return True
