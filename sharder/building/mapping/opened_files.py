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
from sharder.folder.files import Stamp
from sharder.sources.row_function import RowFunction, digest_of, is_installed

_MOST_FILES = 1000  # a function may open one for each row


class OpenedFile(NamedTuple):
    path: str
    digest: str
    is_new: bool  # written since the worker began. It is the function's scratch file, unless it is known from earlier


@cache
def watch() -> set[OpenedFile]:
    """In a worker. The set grows from the first call on, since a hook cannot be removed. An edit adds an entry."""
    watcher = _Watcher()
    sys.addaudithook(watcher.note_event)
    return watcher.opened


class _Watcher:
    def __init__(self) -> None:
        self.opened: set[OpenedFile] = set()
        self._stamps: dict[Path, Stamp | None] = {}
        self._new: set[Path] = set()
        self._began_ns = time.time_ns()

    def note_event(self, event: str, arguments: tuple[object, ...]) -> None:
        match event, arguments:
            case "open", (str() | Path() as name, _, int(flags)) if not flags & (os.O_WRONLY | os.O_CREAT):
                self._note_reading(Path(name).absolute())

    def _note_reading(self, path: Path) -> None:
        """A path is entered before its digest is taken, which opens it too."""
        stamp = files.stamp(path)
        if path in self._stamps:
            if stamp != self._stamps[path]:
                self._stamps[path] = stamp
                self.opened.add(OpenedFile(str(path), digest_of(path), is_new=False))
            return
        is_new = stamp is not None and self._began_ns < stamp.mtime_ns <= time.time_ns()
        has_room = len(self._new if is_new else self._stamps) < _MOST_FILES
        if has_room and path not in self._new and is_own(path) and _is_in_users_code():
            if is_new:
                self._new.add(path)
            else:
                self._stamps[path] = stamp
            self.opened.add(OpenedFile(str(path), digest_of(path), is_new))


def is_own(path: Path) -> bool:
    return path.suffix != ".pyc" and not is_installed(path)


def _is_in_users_code() -> bool:
    """Whether sharder's last call on this stack was of the function. A thread of the function's own has none."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("sharder.") and module != __name__:
            return module == RowFunction.__module__
    return True
