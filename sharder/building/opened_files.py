"""Which of the user's own files a --map function reads, when it is loaded or on any row."""

import inspect
import os
import sys
import traceback
from functools import cache
from pathlib import Path

from sharder.folder import files
from sharder.sources.row_function import RowFunction, is_installed

_MOST_FILES = 1000  # a function may open one for each row


@cache
def watch() -> set[str]:
    """In a worker. The set gains each such file from the first call on, since a hook cannot be removed."""
    paths: set[str] = set()

    def note(event: str, arguments: tuple[object, ...]) -> None:
        match event, arguments:
            case "open", (str() | Path() as name, _, int(flags)) if not flags & (os.O_WRONLY | os.O_RDWR):
                if len(paths) < _MOST_FILES and is_own_file(path := Path(name).absolute()) and _is_in_function():
                    paths.add(str(path))

    sys.addaudithook(note)
    return paths


def is_own_file(path: Path) -> bool:
    """Files that are empty, as those of /proc claim to be, say nothing."""
    stamp = files.stamp(path)
    return bool(stamp and stamp.size) and path.suffix != ".pyc" and path.is_file() and not is_installed(path)


def _is_in_function() -> bool:
    """As opposed to sharder's own reading of the source."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == RowFunction.__module__ for frame, _ in frames)
