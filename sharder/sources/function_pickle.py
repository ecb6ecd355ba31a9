"""Copying a --map function to the workers, so that they see what its caller sees.

cloudpickle sends the user's own functions and classes by value, with every variable that their code names. It refers
to installed libraries by name. So a setting such as `scrub.NAMES = [...]` reaches the workers, as does code that a
notebook has defined.

A worker still imports the user's modules before it replaces their variables. Their top-level code may set up a
library, or open something that cannot be pickled, such as a database connection.
"""

import dis
import functools
import hashlib
import importlib
import io
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

# These are looked up at import. A lookup can open a file, which must not happen inside the hook that watches files.
_SYSTEM_FOLDERS = (
    Path(sysconfig.get_path("stdlib")),
    Path(sys.base_prefix, "DLLs"),
    Path(__file__).parent.parent,
    Path("/dev"),
    Path("/proc"),
    Path("/sys"),
)
_CachedFunction: Any = type(functools.cache(int))
_CLASS_INTERNALS = ("__dict__", "__weakref__", "__firstlineno__", "_abc_impl")


def is_users_own(path: Path) -> bool:
    """Return whether a file belongs to the user, and not to Python, an installed library, the system or sharder."""
    return not ({"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _SYSTEM_FOLDERS)))


def dumps(function: object) -> tuple[bytes, str]:
    """Return the pickled function, and a fingerprint of all the code and values that it holds."""
    modules, buffer, digest = _users_modules(), io.BytesIO(), hashlib.sha256()
    with _pickled_by_value(modules):
        _Pickler(buffer, modules).dump_function(function)
        _FingerprintPickler(digest.update, modules).dump_function(function)
    return buffer.getvalue(), digest.hexdigest()


def loads(data: bytes) -> object:
    """Load the function in a worker. This gives the user's modules the values that they had in the caller."""
    buffer = io.BytesIO(data)
    unpickler = pickle.Unpickler(buffer)
    function = unpickler.load()
    while buffer.tell() < len(data):
        setattr(*unpickler.load())
    return function


def _users_modules() -> dict[str, ModuleType]:
    """Return the user's imported modules by name. A package with compiled parts is a library, wherever it lies."""
    files = {
        name: file
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and module.__name__ == name and (file := vars(module).get("__file__"))
    }
    compiled = {name.partition(".")[0] for name, file in files.items() if file.endswith(tuple(EXTENSION_SUFFIXES))}
    return {
        name: sys.modules[name]
        for name, file in sorted(files.items())
        if name != "__main__" and name.partition(".")[0] not in compiled and is_users_own(Path(file).absolute())
    }


@contextmanager
def _pickled_by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    registered_before = cloudpickle.list_registry_pickle_by_value()
    added = [module for name, module in modules.items() if name not in registered_before]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a function, and after it each variable that its code reads through a module, such as `config.NAMES`."""

    def __init__(self, file: object, modules: dict[str, ModuleType]) -> None:
        super().__init__(file)
        self._modules = modules
        self._module_variables = {
            id(value): (module_name, name)
            for module_name, module in modules.items()
            for name, value in vars(module).copy().items()
        }
        self._names_in_code: set[str] = set()
        self._reached_modules: set[str] = set()

    def dump_function(self, function: object) -> None:
        self.dump(function)
        sent: set[tuple[str, str]] = set()
        while unsent := sorted(self._variables_in_use() - sent):  # a variable can hold code that names more variables
            for module_name, name in unsent:
                module = self._modules[module_name]
                self.dump((module, name, vars(module)[name]))
            sent.update(unsent)

    def _variables_in_use(self) -> set[tuple[str, str]]:
        return {
            (module_name, name)
            for module_name in self._reached_modules
            for name in self._names_in_code & vars(self._modules[module_name]).keys()
            if not name.startswith("__")
        }

    def _note_code(self, code: CodeType) -> None:
        """Note the names that the code uses, and the user's modules that it imports when it runs."""
        self._names_in_code.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        imports = [each.argval for each in dis.get_instructions(code) if each.opname in ("IMPORT_NAME", "IMPORT_FROM")]
        if imported := {part for name in imports for part in name.split(".")}:
            self._reached_modules.update(name for name in self._modules if name.rpartition(".")[2] in imported)

    def _is_defined_by_user(self, value: object) -> bool:
        module_name = getattr(value, "__module__", None)
        return module_name == "__main__" or module_name in self._modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._note_code(value)
        elif isinstance(value, ModuleType):
            if value.__name__ in self._modules:
                self._reached_modules.add(value.__name__)
                return _import_module, (value.__name__,)
        elif isinstance(value, FunctionType):
            module_name = value.__globals__.get("__name__")
            if module_name in self._modules and "<" not in value.__code__.co_qualname:  # so no lambda and no closure
                self.globals_ref[id(value.__globals__)] = _VariablesOf(module_name)
        elif isinstance(value, _CachedFunction):  # which would be sent by name
            if self._is_defined_by_user(value):
                return _with_cache, (value.__wrapped__, value.cache_parameters())
        elif id(value) in self._module_variables and not self._is_defined_by_user(value) and _is_a_handle(value):
            return _own_handle, (*self._module_variables[id(value)], type(value).__name__)
        return super().reducer_override(value)


class _FingerprintPickler(_Pickler):
    """Hashes what `_Pickler` would send, without what differs between two runs of the same code.

    That is line numbers, a notebook's cell names, the order of sets, and which equal strings are one object.
    """

    def __init__(self, add_to_hash: Callable[[bytes], None], modules: dict[str, ModuleType]) -> None:
        super().__init__(SimpleNamespace(write=add_to_hash), modules)

    def persistent_id(self, value: object) -> object:
        if isinstance(value, CodeType):
            self._note_code(value)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if type(value) is set or type(value) is frozenset:
            return sorted(value, key=repr)
        if type(value) is dict and "__firstlineno__" in value:  # a class's variables, as its annotations refer to them
            return _without_class_internals(value)
        if type(value) is str:  # pickle writes a number in full each time, and never refers back to it
            return int.from_bytes(b"s" + value.encode(errors="surrogatepass"))
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and self._is_defined_by_user(value):  # cloudpickle gives each class a random id
            return list, ((value.__qualname__, value.__bases__),), _without_class_internals(vars(value))
        return super().reducer_override(value)


def _without_class_internals(variables: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in variables.items() if name not in _CLASS_INTERNALS}


def _is_a_handle(value: object) -> bool:
    """Return whether a library's object stands for something outside it, like an open file or a connection."""
    if isinstance(value, type):
        return False
    if isinstance(value, np.memmap) or (isinstance(value, io.IOBase) and hasattr(value, "name")):
        return True
    try:
        cloudpickle.dump(value, SimpleNamespace(write=len))
    except Exception:
        return True
    return False


@dataclass(frozen=True)
class _VariablesOf:
    """Stands for the global variables of a function. In a worker, they are those of the imported module."""

    module_name: str

    def __reduce__(self) -> tuple[Callable[[str], dict[str, Any]], tuple[str]]:
        return _variables_of, (self.module_name,)


# The rest runs in the workers, when a pickle is loaded. Stored pickles refer to these functions by name.


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return sys.modules.setdefault(name, ModuleType(name))  # its file is not here, as on another node of a cluster


def _variables_of(module_name: str) -> dict[str, Any]:
    return vars(_import_module(module_name))


def _with_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _own_handle(module_name: str, name: str, type_name: str) -> object:
    """Return the handle that this worker's own import of the module has opened."""
    handle = _variables_of(module_name).get(name)
    if type(handle).__name__ != type_name:
        raise pickle.UnpicklingError(
            f"{module_name}.{name} is a {type_name}, which cannot be sent to a worker, and importing {module_name} "
            "does not create it. Create it at the top of that module, or inside your function."
        )
    return handle
