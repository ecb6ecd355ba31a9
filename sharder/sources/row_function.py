"""--map: the user's function from a row to its text, in a form that any process can be sent."""

import hashlib
import io
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import cast

import xxhash

from sharder.errors import SharderError, UsageError
from sharder.folder.recipe import MapRecord
from sharder.units import some

Function = Callable[[dict[str, object]], str | None]

UNREADABLE = ""  # in place of a file's digest


@dataclass(frozen=True)
class RowFunction:
    """It is a copy, so that editing its file or its notebook during a run changes nothing."""

    name: str  # FILE.py:FUNCTION without the folder, or the function's own
    code: bytes = field(repr=False)  # the file, or what dill has made of the function
    path: str | None  # of the file
    working_folder: str  # in which it was given, so that it finds its files in a later run too
    import_folders: tuple[str, ...]  # of the user's own modules
    # These two are known once building/mapping/fingerprints.py has looked.
    files: tuple[tuple[str, str], ...] = ()  # the user's own that it imports, or opens when loaded, with their digests
    fingerprint: str = ""

    def record(self) -> MapRecord:
        return MapRecord(self.name, self.fingerprint)

    def __call__(self, row: dict[str, object]) -> str | None:
        """Raises FunctionError."""
        function = load(self)
        try:
            text: object = function(row)
        except (Exception, SystemExit) as error:
            keys = f"\n\nThe row's keys are: {some(map(repr, row), 40)}." if isinstance(error, KeyError) else ""
            raise FunctionError(f"--map {self.name} has failed:\n\n{_users_traceback(error)}{keys}") from None
        if text is not None and not isinstance(text, str):
            raise FunctionError(f"--map {self.name} must return the text, or None to drop the row; got {text!r:.80}")
        return text


class FunctionError(SharderError):
    """The user's function has failed on a row. The caller knows which."""


def parse_function(given: object) -> RowFunction:
    """From a function, or from FILE.py:FUNCTION. This runs none of it."""
    if callable(given):
        return _from_object(given)
    file, _, name = str(given).rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"--map takes a file and a function in it, such as prepare.py:to_text; got {given!r}.")
    path = Path(file).expanduser().absolute()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise UsageError(f"--map cannot read {path}: {error.strerror}. Check the path.") from None
    return RowFunction(f"{path.name}:{name}", code, str(path), str(Path.cwd()), (str(path.parent),))


def _from_object(function: Callable[..., object]) -> RowFunction:
    import dill

    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        code = dill.dumps(function, recurse=True)
    except Exception as error:
        raise UsageError(
            f"The function {name} cannot be sent to the workers ({error}). Have it open what it needs by itself, "
            "and not use an open connection or generator from outside."
        ) from error
    return RowFunction(name, code, None, str(Path.cwd()), own_import_folders())


def own_import_folders() -> tuple[str, ...]:
    return tuple(str(path) for path in (Path(entry).absolute() for entry in sys.path) if is_users_own(path))


def is_users_own(path: Path) -> bool:
    """As opposed to Python's, a library's, the system's or sharder's."""
    folders = (
        Path(sysconfig.get_path("stdlib")),
        Path(sys.base_prefix, "DLLs"),
        Path(__file__).parent.parent,
        Path("/sys"),
        Path("/proc"),
    )
    is_installed = {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, folders))
    return not is_installed and path.suffix != ".pyc"


def digest_of(path: Path) -> str:
    """Each worker hashes a model's weights too, so the hash is a fast one."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return UNREADABLE


def changed_during_run(path: str) -> SharderError:
    return SharderError(
        f"{path}, which --map uses, has changed during this run. Run the same command again. If the "
        "function itself writes to it, have it write to a file that it does not read."
    )


@lru_cache(maxsize=1)
def load(function: RowFunction) -> Function:
    """Once in each process. This runs the user's file."""
    _enter_its_surroundings(function)
    try:
        if function.path is None:
            import dill

            return cast(Function, dill.loads(function.code))
        module = sys.modules["_sharder_map"] = ModuleType("_sharder_map")
        module.__file__ = function.path
        lines = io.StringIO(decode_source(function.code)).readlines()
        linecache.cache[function.path] = (len(function.code), None, lines, function.path)  # for a traceback
        exec(compile(function.code, function.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise SharderError(f"--map {function.name} cannot be loaded:\n\n{_users_traceback(error)}") from None
    name = function.name.rpartition(":")[2]
    if not callable(found := vars(module).get(name)):
        raise UsageError(f"{function.path} has no function {name}. Correct --map.")
    return cast(Function, found)


def _enter_its_surroundings(function: RowFunction) -> None:
    for name, digest in function.files:  # a worker can be started at any time
        if digest_of(Path(name)) not in (digest, UNREADABLE):
            raise changed_during_run(name)
    # After Python's own modules, so that none of the user's stands in for one, but before the working folder's.
    at = len(sys.path) - 1 if sys.path[-1] == str(Path.cwd()) else len(sys.path)
    sys.path[at:at] = [folder for folder in function.import_folders if folder not in sys.path]
    with suppress(OSError):
        os.chdir(function.working_folder)


def _users_traceback(error: BaseException) -> str:
    """Without sharder's own frame."""
    assert error.__traceback__
    return "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next)).rstrip()
