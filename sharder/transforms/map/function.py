"""Hold the user's --map function in a form that can be sent to any process, and call it on rows."""

import hashlib
import io
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import cast

from sharder.concurrency.pool import report_progress
from sharder.errors import SharderError, UsageError
from sharder.format.recipe import MapRecord
from sharder.sources.chunks import MAX_RECORD_BYTES, Bad, Chunk, as_record, as_text
from sharder.transforms.map import pickling
from sharder.units import some

Function = Callable[[dict[str, object]], str | None]


@dataclass(frozen=True)
class RowFunction:
    """Hold a copy of the user's function, so that editing its file or notebook during a run has no effect."""

    name: str  # This is FILE.py:FUNCTION without the folder, or the name of the function object.
    code: bytes = field(repr=False)  # This is the content of the file, or the pickled function.
    fingerprint: str  # This hash covers only the function. dependencies.py tracks what it imports and opens.
    path: str | None  # This is the path of the file, or None for a pickled function.
    # The function always runs in the folder where it was given, so that its relative paths work in later runs too.
    working_folder: str
    import_folders: tuple[str, ...]  # These folders contain the user's own modules.
    # The original function object is available only in the caller's process.
    original: Function | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"original": None}

    def record(self) -> MapRecord:
        return MapRecord(self.name, self.fingerprint)

    def __call__(self, row: dict[str, object]) -> str | None:
        """Call the function on a row. Raise FunctionError if it fails, or returns anything but a string or None."""
        function = _load(self) if self.original is None else self.original
        try:
            text: object = function(row)
        except (Exception, SystemExit) as error:
            keys = f"\n\nThe row's keys are: {some(map(repr, row), 40)}." if isinstance(error, KeyError) else ""
            raise FunctionError(f"--map {self.name} failed:\n\n{_users_traceback(error)}{keys}") from None
        if text is not None and not isinstance(text, str):
            raise FunctionError(
                f"--map {self.name} must return a string, or None to drop the row, but it returned {text!r:.80}"
            )
        report_progress()
        return text


def is_mappable(content: object) -> bool:
    """Return whether to pass a row's content to the function. Null, bad and dropped rows are not passed."""
    return isinstance(content, dict) or (isinstance(content, bytes) and len(content) <= MAX_RECORD_BYTES)


def mapped(function: Function, content: object, chunk: Chunk, row: int) -> bytes | Bad | None:
    """Call the function on a row, and return the text as UTF-8, None for a dropped row, or Bad for invalid text.

    An exception in the function always stops the build. Skipping the row would hide a bug in the user's code.
    """
    try:
        return as_text(function(as_record(content)))
    except FunctionError as error:
        raise SharderError(f"{chunk.place_of(row)}: {error}") from None


class FunctionError(SharderError):
    """Raised when the user's function fails on a row. The caller adds the row's location to the message."""


def parse_function(given: object) -> RowFunction:
    """Create a RowFunction from a callable or from FILE.py:FUNCTION, without running the user's code."""
    if callable(given):
        return _from_object(given)
    file, _, name = str(given).rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"--map takes a file and a function in it, such as prepare.py:to_text, but got {given!r}.")
    path = Path(file).expanduser().absolute()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise UsageError(f"--map cannot read {path}: {error.strerror}. Check the path.") from None
    fingerprint = hashlib.sha256(code + name.encode()).hexdigest()
    return RowFunction(f"{path.name}:{name}", code, fingerprint, str(path), str(Path.cwd()), (str(path.parent),))


def _from_object(function: Function) -> RowFunction:
    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        code, fingerprint = pickling.dumps(function)
    except Exception as error:
        raise UsageError(
            f"The function {name} cannot be sent to the workers ({error}). It must not use an open connection, a lock "
            "or a generator that was created outside it. Create that object inside the function, or pass "
            "map='FILE.py:FUNCTION', so that each worker runs the file."
        ) from error
    folders = (Path(entry).absolute() for entry in sys.path)
    import_folders = tuple(str(folder) for folder in folders if pickling.is_users_own(folder))
    return RowFunction(name, code, fingerprint, None, str(Path.cwd()), import_folders, function)


@lru_cache(maxsize=1)
def _load(function: RowFunction) -> Function:
    """Run the user's file or unpickle the function, once in each process."""
    _enter_its_surroundings(function)
    try:
        if function.path is None:
            return cast(Function, pickling.loads(function.code))
        module = sys.modules["_sharder_map"] = ModuleType("_sharder_map")
        module.__file__ = function.path
        lines = io.StringIO(decode_source(function.code)).readlines()
        # This lets a traceback show the lines of the code that actually ran.
        linecache.cache[function.path] = (len(function.code), None, lines, function.path)
        exec(compile(function.code, function.path, "exec"), vars(module))
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise SharderError(f"--map {function.name} cannot be loaded:\n\n{_users_traceback(error)}") from None
    name = function.name.rpartition(":")[2]
    if not callable(found := vars(module).get(name)):
        raise UsageError(f"{function.path} has no function {name}. Check the name in --map.")
    return cast(Function, found)


def _enter_its_surroundings(function: RowFunction) -> None:
    """Add the function's import folders to `sys.path`, and change to the function's working folder."""
    # The folders go after Python's own folders, so that a user's module cannot hide a standard module. They go before
    # the current working folder.
    at = len(sys.path) - 1 if sys.path[-1] == str(Path.cwd()) else len(sys.path)
    sys.path[at:at] = [folder for folder in function.import_folders if folder not in sys.path]
    with suppress(OSError):
        os.chdir(function.working_folder)


def _users_traceback(error: BaseException) -> str:
    """Format the traceback of an error in the user's code, without sharder's own frame."""
    assert error.__traceback__
    return "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next)).rstrip()
