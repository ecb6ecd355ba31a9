"""Which of the user's own files a --map function reads, when it is loaded or on any row, and what they hold then."""

import inspect
import os
import sys
import time
import traceback
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from sharder.folder import files
from sharder.sources.row_function import RowFunction, digest_of, is_users_own

MOST_FILES = 1000  # a function may open one for each row


class OpenedFile(NamedTuple):
    path: str
    digest: str
    may_be_scratch: bool  # it was written during the run. If it is known from earlier, it is an input all the same


@cache
def watcher() -> "Watcher":
    """In a worker. It sees all from the first call on, since a hook cannot be removed."""
    only = Watcher()
    sys.addaudithook(only.note_event)
    return only


class Watcher:
    """Sees each `open` in its process, and sorts the function's files into its inputs and its own scratch files."""

    def __init__(self) -> None:
        self._opened: set[OpenedFile] = set()
        self._stamps: dict[Path, files.Stamp | None] = {}  # of its inputs
        self._may_be_open: set[Path] = set()  # of those, and not for the function's own writing
        self._written: set[Path] = set()
        self._scratch: set[Path] = set()
        self._began_ns = time.time_ns()

    def opened(self) -> frozenset[OpenedFile]:
        """So far, and once more for each edit that the function may have seen, as in a file that it has mapped."""
        for path in self._may_be_open.copy():  # a copy, as the function may have threads
            if files.stamp(path) != self._stamps[path]:
                self._may_be_open.discard(path)
                if str(path.resolve()) in [each.path for each in psutil.Process().open_files()]:
                    self._note_input(path)
        return frozenset(self._opened)

    def note_event(self, event: str, arguments: tuple[object, ...]) -> None:
        match event, arguments:
            case "open", (str() | Path() as name, _, int(flags)):
                path = Path(name).absolute()
                if flags & (os.O_WRONLY | os.O_CREAT):
                    self._note_writing(path)
                elif path not in self._stamps:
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
        if len(self._scratch if may_be_scratch else self._stamps) >= MOST_FILES or path in self._scratch:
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
        self._stamps[path] = files.stamp(path)  # likewise
        self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch=False))


def _is_in_users_code() -> bool:
    """Whether sharder's last call on this stack was of the function. A thread of the function's own has none."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("sharder.") and module != __name__:
            return module == RowFunction.__module__
    return True
