"""Which of the user's own files a --map function reads, when it is loaded or on any row, and what they hold then."""

import inspect
import os
import sys
import time
import traceback
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sharder.folder import files
from sharder.sources.row_function import RowFunction, digest_of, is_users_own

MOST_FILES = 1000  # a function may open one for each row


class OpenedFile(NamedTuple):
    path: str
    digest: str
    may_be_scratch: bool  # since it was written after the worker began. It is none if it is known from earlier


@cache
def watcher() -> "Watcher":
    """In a worker. It sees all from the first call on, since a hook cannot be removed."""
    only = Watcher()
    sys.addaudithook(only.note_event)
    return only


class Watcher:
    def __init__(self) -> None:
        self._opened: set[OpenedFile] = set()
        self._stamps: dict[Path, files.Stamp | None] = {}
        self._scratch: set[Path] = set()
        self._written: set[Path] = set()  # of those with stamps, by the function itself, as a cache of its answers is
        self._began_ns = time.time_ns()

    def opened(self) -> frozenset[OpenedFile]:
        """So far, and once more for each edit. A file that stays open or mapped shows its edits only here."""
        for path in self._stamps.copy().keys() - self._written:  # a copy, as the function may have threads
            self._note_any_edit(path)
        return frozenset(self._opened)

    def note_event(self, event: str, arguments: tuple[object, ...]) -> None:
        match event, arguments:
            case "open", (str() | Path() as name, _, int(flags)):
                path = Path(name).absolute()
                if flags & (os.O_WRONLY | os.O_CREAT):
                    self._written |= self._stamps.keys() & {path}
                elif path in self._stamps:
                    self._note_any_edit(path)
                else:
                    self._note_first_reading(path)

    # In both of these, a path is entered before its digest is taken, which opens it too.

    def _note_any_edit(self, path: Path) -> None:
        if (stamp := files.stamp(path)) != self._stamps[path]:
            self._stamps[path] = stamp
            self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch=False))

    def _note_first_reading(self, path: Path) -> None:
        stamp = files.stamp(path)
        may_be_scratch = stamp is not None and self._began_ns < stamp.mtime_ns <= time.time_ns()
        has_room = len(self._scratch if may_be_scratch else self._stamps) < MOST_FILES
        if has_room and path not in self._scratch and is_users_own(path) and _is_in_users_code():
            if may_be_scratch:
                self._scratch.add(path)
            else:
                self._stamps[path] = stamp
            self._opened.add(OpenedFile(str(path), digest_of(path), may_be_scratch))


def _is_in_users_code() -> bool:
    """Whether sharder's last call on this stack was of the function. A thread of the function's own has none."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("sharder.") and module != __name__:
            return module == RowFunction.__module__
    return True
