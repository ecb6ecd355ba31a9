"""Copying a --map function to the workers, so that they see what its caller sees.

cloudpickle copies what a script or a notebook defines. It only refers to whatever lies in an imported module, and a
worker imports that module afresh. By itself, that would lose a setting such as `scrub.NAMES = [...]`.

So the pickled function is followed by *assignments*. There is one for each variable that the function's code names in
the user's own modules, and for the code and the values of the user's functions and classes. The worker imports the
modules as usual, and then makes the assignments:

    pickle:   scrub.clean                          by reference
    then:     scrub.clean.__code__ = <code>
              scrub.NAMES = ["Alice"]

Every class and function therefore exists only once in a worker, and a module's top-level code still runs. A value that
cannot be copied, such as a database connection, stays as the worker's own import has made it.
"""

import dis
import gc
import hashlib
import io
import pickle
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from enum import EnumType
from functools import reduce
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from sharder.errors import UsageError

# These are looked up at import. A lookup can open a file, which must not happen inside the hook that watches files.
_SYSTEM_FOLDERS = (
    Path(sysconfig.get_path("stdlib")),
    Path(sys.base_prefix, "DLLs"),
    Path(__file__).parent.parent,
    Path("/dev"),
    Path("/proc"),
    Path("/sys"),
)
_CLASS_INTERNALS = ("__dict__", "__weakref__", "__firstlineno__", "__annotate_func__", "_abc_impl")

# The way from an object to a value in it. A string is an attribute, and a tuple holds the key of an item.
_Steps = tuple[str | tuple[object], ...]


def is_users_own(path: Path) -> bool:
    """Return whether a file belongs to the user, and not to Python, an installed library, the system or sharder."""
    return not ({"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _SYSTEM_FOLDERS)))


def dumps(function: object) -> tuple[bytes, str]:
    """Return the pickled function, and a fingerprint of all the code and values that it holds."""
    modules, buffer, digest = _users_modules(), io.BytesIO(), hashlib.sha256()
    _Pickler(buffer, modules).dump_function(function)
    _FingerprintPickler(SimpleNamespace(write=digest.update), modules).dump_function(function)
    return buffer.getvalue(), digest.hexdigest()


def loads(data: bytes) -> object:
    """Load the function in a worker. This gives the user's modules the values that they had in the caller."""
    buffer = io.BytesIO(data)
    unpickler = pickle.Unpickler(buffer)
    function = unpickler.load()
    while buffer.tell() < len(data):
        action, *arguments = unpickler.load()
        action(*arguments)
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
        for name, file in files.items()
        if name != "__main__" and name.partition(".")[0] not in compiled and is_users_own(Path(file).absolute())
    }


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a function and then its assignments. Each value that it pickles can lead to more assignments."""

    def __init__(self, file: object, modules: dict[str, ModuleType]) -> None:
        super().__init__(file)
        self._modules = modules
        self._reached_modules: set[str] = set()  # which the worker imports
        self._names_in_code: set[str] = set()
        self._names_assigned_in_code: set[str] = set()  # after a `global` statement
        self._queue: deque[tuple[object, _Steps, object]] = deque()  # an owner, the steps to a value, and that value
        self._queued_variables: set[tuple[str, str]] = set()
        self._visited: set[int] = set()  # the ids of the objects whose contents are queued

    def dump_function(self, function: object) -> None:
        self.dump(function)
        self._queue_variables()
        while self._queue:
            while self._queue:
                self._dump_assignment(*self._queue.popleft())
            self._queue_variables()

    def _queue_variables(self) -> None:
        for module_name in sorted(self._reached_modules):
            module = self._modules[module_name]
            for name in sorted(self._names_in_code & vars(module).keys()):
                if not name.startswith("__") and (module_name, name) not in self._queued_variables:
                    self._queued_variables.add((module_name, name))
                    self._queue.append((module, (name,), vars(module)[name]))

    def _dump_assignment(self, owner: object, steps: _Steps, value: object) -> None:
        """Assign the value. If it cannot be copied as a whole, assign those of its parts that can."""
        if _can_be_copied(value, self._modules):
            self.dump((_assign, owner, steps, value))
        elif steps[-1] not in self._names_assigned_in_code:  # or else the function opens it by itself
            self.dump((_check_type, owner, steps, type(value).__name__))
            if type(value) is dict and self._is_new(value):
                self._queue.extend((owner, (*steps, (key,)), item) for key, item in value.items())
            elif self._is_defined_by_user(value) and self._is_new(value):
                self.dump((id, type(value)))  # for the variables that its methods name
                attributes = getattr(value, "__dict__", {})
                self._queue.extend((owner, (*steps, name), each) for name, each in attributes.items())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._note_code(value)
        elif isinstance(value, ModuleType):
            self._reached_modules.update({value.__name__} & self._modules.keys())
        elif isinstance(value, FunctionType):
            return self._reduce_function(value)
        elif self._is_defined_by_user(value):
            if not isinstance(value, type):
                self._note_wrapped_functions(value)
            elif _has_a_name(value) and self._is_new(value):
                self._queue_class(value)
        return self._reduce_as_usual(value)

    def _reduce_as_usual(self, value: Any) -> Any:
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        module_name = function.__globals__.get("__name__")
        if self._is_defined_by_user(function) and _has_a_name(function):
            self._queue_function(function)
        elif module_name in self._modules and (module_name in self._reached_modules or _uses_its_module(function)):
            # A lambda or closure must share its globals with the module's other functions. cloudpickle would copy them.
            self._queue_function(function)
            return _new_function, (self._modules[module_name], function.__code__, function.__qualname__)
        return self._reduce_as_usual(function)

    def _queue_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        self._note_function(function)
        attributes = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
        self._queue.extend((function, (name,), value) for name, value in (attributes | vars(function)).items())
        for number, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # the cell is empty
                self._queue.append((function, ("__closure__", (number,), "cell_contents"), cell.cell_contents))

    def _queue_class(self, kind: type) -> None:
        self._reached_modules.add(kind.__module__)
        for name, value in vars(kind).items():
            if name in _CLASS_INTERNALS:
                continue
            is_internal = isinstance(kind, EnumType) or name[0] == name[-1] == "_"
            if isinstance(value, FunctionType) or not (is_internal or hasattr(value, "__get__")):
                self._queue.append((kind, (name,), value))
            else:
                self._note_wrapped_functions(value)
        for relative in (*kind.__bases__, *type.__subclasses__(kind)):
            if self._is_defined_by_user(relative) and _has_a_name(relative) and self._is_new(relative):
                self._queue_class(relative)

    def _note_wrapped_functions(self, value: object) -> None:
        """Note the code in a property, or behind a decorator such as functools.cache."""
        for each in (*gc.get_referents(value), *getattr(value, "__dict__", {}).values()):
            if isinstance(each, FunctionType) and self._is_defined_by_user(each):
                self._note_function(each)

    def _note_function(self, function: FunctionType) -> None:
        self._reached_modules.update(self._modules.keys() & {function.__module__, function.__globals__.get("__name__")})
        self._note_code(function.__code__)
        if "globals" in function.__code__.co_names:
            self._names_in_code.update(function.__globals__)

    def _note_code(self, code: CodeType) -> None:
        """Note the names that the code uses, and the user's modules that it imports when it runs."""
        self._names_in_code.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        for step in dis.get_instructions(code):
            if step.opname == "STORE_GLOBAL":
                self._names_assigned_in_code.add(step.argval)
            elif step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                parts = step.argval.split(".")
                self._reached_modules.update(name for name in self._modules if name.rpartition(".")[2] in parts)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._note_code(inner)

    def _is_defined_by_user(self, value: object) -> bool:
        return getattr(value, "__module__", None) in self._modules

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._visited
        self._visited.add(id(value))
        return is_new


class _FingerprintPickler(_Pickler):
    """Hashes what `_Pickler` would send, without what differs between two runs of the same code.

    That is line numbers, a notebook's cell names, the order of sets, which equal strings are one object, and the random
    id that cloudpickle gives to a script's classes and type variables.
    """

    def persistent_id(self, value: object) -> object:
        if isinstance(value, CodeType):
            self._note_code(value)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if type(value) is set or type(value) is frozenset:
            return sorted(value, key=repr)
        if type(value) is dict and "__firstlineno__" in value:  # a class's variables, as its annotations refer to them
            return _without_class_internals(value)
        if type(value) is TypeVar:
            return value.__name__
        if type(value) is str:  # pickle writes a number in full each time, and never refers back to it
            return int.from_bytes(b"s" + value.encode(errors="surrogatepass"))
        return None

    def _reduce_as_usual(self, value: Any) -> Any:
        if isinstance(value, type) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return list, ((value.__qualname__, value.__bases__),), _without_class_internals(vars(value))
        return super()._reduce_as_usual(value)


def _without_class_internals(variables: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in variables.items() if name not in _CLASS_INTERNALS}


def _has_a_name(value: FunctionType | type) -> bool:
    """Return whether a function or a class can be found again by its module and its name."""
    with suppress(AttributeError, KeyError):
        found: object = reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__])
        return found is value
    return False


def _uses_its_module(function: FunctionType) -> bool:
    """Return whether a lambda or closure names a function or class of its own module, which a worker must import."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    return any(callable(each) and getattr(each, "__module__", None) == function.__module__ for each in named)


def _can_be_copied(value: object, users_modules: Container[str]) -> bool:
    """Try to pickle and load a value. An open file or a memory map could be copied, but only by reading all of it."""
    # Classes, modules and the user's functions are passed by. Loading a script's class here would change that class.
    definitions: list[object] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            if isinstance(value, np.memmap) or (isinstance(value, io.IOBase) and hasattr(value, "name")):
                raise pickle.PicklingError
            if isinstance(value, FunctionType):
                if not _has_a_name(value) and value.__globals__.get("__name__") not in users_modules:
                    return None
            elif not isinstance(value, type | ModuleType | CodeType):
                return None
            definitions.append(value)
            return len(definitions) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return definitions[number]

    try:
        Pickler(buffer := io.BytesIO()).dump(value)
        Unpickler(io.BytesIO(buffer.getvalue())).load()
    except Exception:
        return False
    return True


# The rest runs in the workers, when a pickle is loaded. Stored pickles refer to these functions by name.


def _new_function(module: ModuleType, code: CodeType, name: str) -> Callable[..., object]:
    return FunctionType(code, vars(module), name, closure=tuple(CellType() for _ in code.co_freevars))


def _follow(owner: Any, step: str | tuple[object]) -> Any:
    return getattr(owner, step) if isinstance(step, str) else owner[step[0]]


def _assign(owner: object, steps: _Steps, value: object) -> None:
    *first_steps, last = steps
    owner = reduce(_follow, first_steps, owner)
    if not isinstance(last, str):
        owner[last[0]] = value  # type: ignore[index]
    elif isinstance(owner, type):
        type.__setattr__(owner, last, value)
    else:
        object.__setattr__(owner, last, value)  # which a frozen dataclass allows too


def _check_type(owner: object, steps: _Steps, type_name: str) -> None:
    """Raise unless this worker's import has made its own version of a value that cannot be copied."""
    with suppress(AttributeError, LookupError, ValueError):
        if type(reduce(_follow, steps, owner)).__name__ == type_name:
            return
    place = ".".join(str(step) for step in (getattr(owner, "__name__", owner), *steps))
    raise UsageError(
        f"{place} is a {type_name}, which cannot be sent to a worker, and importing your module does not create it. "
        "Create it at the top of that module, or inside your function."
    )
