"""What a --map function is, as far as can be told without rows. It is loaded in a fresh process for that.

Another fingerprint may still give the same text, and the same one another. So it only says how many recorded shards the
builder must try.
"""

import hashlib
import io
import sys
from contextlib import closing, suppress
from dataclasses import replace
from modulefinder import ModuleFinder
from pathlib import Path
from types import CodeType, FunctionType

from sharder.building.mapping import opened_files
from sharder.sources.row_function import RowFunction, digest_of, is_users_own, load, own_import_folders
from sharder.workers.pool import Pool, Task


def identified(function: RowFunction) -> RowFunction:
    """With its fingerprint, and the user's own files that it rests on."""
    with closing(Pool(1)) as pool:
        (found,) = pool.map(_identify, [Task(f"--map {function.name}", function)])
    return found


def _identify(function: RowFunction) -> RowFunction:
    watcher, modules_before = opened_files.watcher(), set(sys.modules)
    loaded = load(function)
    paths = {Path(each.path) for each in watcher.opened() if not each.may_be_scratch}
    modules = [sys.modules[name] for name in set(sys.modules) - modules_before]
    paths |= {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    if function.path:
        own, codes = function.code + function.name.rpartition(":")[2].encode(), [compile(function.code, "", "exec")]
    else:
        own, codes = _pickled_for_comparing(loaded)
    paths = _own_among(paths)
    codes += [compile(path.read_bytes(), "", "exec") for path in paths if path.suffix == ".py"]
    paths |= _own_among(_imported_by(codes))
    files = tuple((str(path), digest_of(path)) for path in sorted(paths) if str(path) != function.path)
    digests = "".join(digest for _, digest in files)  # without their paths, which differ between machines
    return replace(function, files=files, fingerprint=hashlib.sha256(own + digests.encode()).hexdigest())


def _own_among(paths: set[Path]) -> set[Path]:
    return {path.absolute() for path in paths if path.is_file() and is_users_own(path)}


def _imported_by(codes: list[CodeType]) -> set[Path]:
    """Also within a function, and by those modules in turn."""
    finder = ModuleFinder(list(own_import_folders()))
    for code in codes:
        with suppress(ImportError, SyntaxError, AttributeError):  # the last for a package without __init__.py
            finder.scan_code(code, finder.add_module("__main__"))
    return {Path(file) for module in finder.modules.values() if (file := getattr(module, "__file__", None))}


def _pickled_for_comparing(function: object) -> tuple[bytes, list[CodeType]]:
    """With the code in it. Line numbers, a notebook's cells and the order of sets and globals are left out."""
    import dill

    codes: list[CodeType] = []
    functions: dict[FunctionType, int] = {}  # numbered, since one may refer to itself

    class Pickler(dill.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> object:
            if isinstance(value, CodeType):
                codes.append(value)
                return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
            if isinstance(value, FunctionType) and (value.__module__ == "__main__" or "<" in value.__qualname__):
                if value in functions:
                    return functions[value]
                functions[value] = len(functions)
                used = sorted(dill.detect.globalvars(value, recurse=True).items())
                return value.__code__, used, dill.detect.freevars(value), value.__defaults__, value.__kwdefaults__
            if isinstance(value, set | frozenset):
                return sorted(repr(each) if isinstance(each, str) else repr(pickled(each)) for each in value)
            return None

    def pickled(value: object) -> bytes:
        Pickler(buffer := io.BytesIO(), recurse=True).dump(value)
        return buffer.getvalue()

    return pickled(function), codes
