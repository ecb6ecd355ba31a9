"""--map: the user's function from a row to its text, in a form that any process can be sent."""

import hashlib
import io
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import cast

from sharder.errors import SharderError, UsageError
from sharder.folder.recipe import MapRecord

Function = Callable[[dict[str, object]], object]


@dataclass(frozen=True)
class RowFunction:
    """It is a copy, so that editing the file or the notebook during a run changes nothing."""

    name: str  # FILE.py:FUNCTION without the folder, or the function's own
    code: bytes = field(repr=False)  # the file, or what dill has made of the function
    path: str | None  # of the file
    imports_from: str  # the folder of the user's own modules
    own_digest: str  # of the file, or of the function and what it has captured
    fingerprint: str = ""  # of that and of what it imports, once building/function_check.py has looked

    def record(self) -> MapRecord:
        return MapRecord(self.name, self.fingerprint)

    def __call__(self, row: dict[str, object]) -> str | None:
        """Raises FunctionError."""
        function = load(self)
        try:
            text = function(row)
        except (Exception, SystemExit) as error:
            raise FunctionError(f"--map {self.name} has failed:\n\n{_users_traceback(error)}") from None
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
    return RowFunction(f"{path.name}:{name}", code, str(path), str(path.parent), _digest(code, name.encode()))


def _from_object(function: Callable[..., object]) -> RowFunction:
    import dill
    from datasets.fingerprint import Hasher  # which, unlike dill, minds neither line numbers nor a notebook's cells

    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        code, fingerprint = dill.dumps(function, recurse=True), Hasher.hash(function)
    except Exception as error:
        raise UsageError(
            f"The function {name} cannot be sent to the workers ({error}). Have it open what it needs by itself, "
            "and not use an open connection or generator from outside."
        ) from error
    module = sys.modules.get(getattr(function, "__module__", ""))
    if not (getattr(module, "__file__", None) and "." not in getattr(module, "__name__", "")):
        module = sys.modules["__main__"]
    script = getattr(module, "__file__", None)
    folder = Path(script).resolve().parent if script else Path.cwd()
    return RowFunction(name, code, None, os.fspath(folder), _digest(fingerprint.encode()))


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


@lru_cache(maxsize=1)
def load(function: RowFunction) -> Function:
    """Once in each process. This runs the user's file."""
    if function.imports_from not in sys.path:
        sys.path.append(function.imports_from)  # last, so that no module of theirs stands in for Python's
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


def _users_traceback(error: BaseException) -> str:
    """Without sharder's own frame."""
    assert error.__traceback__
    return "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next)).rstrip()
