"""Copying a --map function to the workers, so that they see what its caller sees.

cloudpickle copies what a script or a notebook defines. It only refers to whatever lies in an imported module, and a
worker imports that module afresh. By itself, that would lose a setting such as `scrub.NAMES = [...]`.

So the pickled function is followed by *assignments*. There is one for each variable that the function's code names in
the user's own modules, and for the code and the values of the user's functions and classes:

    pickle:   scrub.clean                          by reference
    then:     scrub.clean.__code__ = <code>
              scrub.NAMES = ["Alice"]

The worker imports the modules as usual, and makes only those assignments that change a value. Every class and function
therefore exists once, and what the caller has not changed stays exactly as the import has made it. So does a value that
cannot be copied, such as a database connection.
"""

import dis
import hashlib
import io
import pickle
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Mapping
from contextlib import ExitStack, suppress
from functools import reduce
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from sharder.errors import UsageError

# These are looked up at import. A lookup can open a file, which must not happen inside the hook that watches files.
_SYSTEM_FOLDERS = (
    Path(sysconfig.get_path("stdlib")),
    Path(sys.base_prefix, "DLLs"),
    Path(__file__).parents[2],  # the sharder package, which in a clone is not in site-packages
    Path("/dev"),
    Path("/proc"),
    Path("/sys"),
)
_LOOKUPS_BY_STRING = ("getattr", "hasattr", "vars", "__dict__", "attrgetter", "eval")
_CLASS_INTERNALS = ("__dict__", "__weakref__", "__firstlineno__", "__annotate_func__", "_abc_impl")


def is_users_own(path: Path) -> bool:
    """Return whether a file belongs to the user, and not to Python, an installed library, the system or sharder."""
    return not ({"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _SYSTEM_FOLDERS)))


def dumps(function: object) -> tuple[bytes, str]:
    """Return the pickled function, and a fingerprint of all the code and values that it holds."""
    modules, buffer, digest = _users_modules(), io.BytesIO(), hashlib.sha256()
    with ExitStack() as stack:
        for name, module in modules.copy().items():
            if getattr(module.__spec__, "_initializing", False):  # importing it would start this build again
                cloudpickle.register_pickle_by_value(modules.pop(name))
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(buffer, modules).dump_function(function)
        _FingerprintPickler(SimpleNamespace(write=digest.update), modules).dump_function(function)
    return buffer.getvalue(), digest.hexdigest()


def loads(data: bytes) -> object:
    """Load the function in a worker. This gives the user's modules the values that they had in the caller."""
    buffer = io.BytesIO(data)
    unpickler = pickle.Unpickler(buffer)
    function = unpickler.load()
    changes = []
    while buffer.tell() < len(data):
        place, value = unpickler.load()
        if isinstance(value, _NotCopied):
            place.check_type(value.type_name)
        elif not place.holds(value):
            changes.append((place, value))
    for place, value in changes:
        place.assign(value)
    return function


def _users_modules() -> dict[str, ModuleType]:
    """Return the user's imported modules by name. A package with compiled parts is a library, wherever it lies."""
    paths = {
        name: str(vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), ""))
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and module.__name__ == name != "__main__"
    }
    compiled = {name.partition(".")[0] for name, path in paths.items() if path.endswith(tuple(EXTENSION_SUFFIXES))}
    return {
        name: sys.modules[name]
        for name, path in paths.items()
        if path and name.partition(".")[0] not in compiled and is_users_own(Path(path).absolute())
    }


# Stored pickles refer to _Place, _NotCopied, _new_function and _variable by module and name, so neither may change.


class _Place(NamedTuple):
    """Where a value lies, such as `scrub.SETTINGS["names"]`."""

    owner: object  # a class, a function, or the name of a module
    steps: tuple[str | tuple[object], ...] = ()  # a string is an attribute, and a tuple holds the key of an item

    def at(self, *steps: str | tuple[object]) -> "_Place":
        return _Place(self.owner, self.steps + steps)

    def value(self) -> Any:
        found: Any = import_module(self.owner) if isinstance(self.owner, str) else self.owner
        for step in self.steps:
            if not isinstance(step, str):
                found = found[step[0]]
            elif isinstance(found, type):
                found = vars(found)[step]
            else:
                found = getattr(found, step)
        return found

    def holds(self, value: object) -> bool:
        with suppress(Exception):  # the place may be empty, or hold something that cannot be pickled
            return self.value() is value or _digest_of(self.value()) == _digest_of(value)
        return False

    def assign(self, value: object) -> None:
        parent, step = _Place(self.owner, self.steps[:-1]).value(), self.steps[-1]
        if not isinstance(step, str):
            parent[step[0]] = value
        elif isinstance(parent, type):
            type.__setattr__(parent, step, value)
        else:
            object.__setattr__(parent, step, value)  # which a frozen dataclass allows too

    def check_type(self, type_name: str) -> None:
        """Raise unless this worker's import has made its own version of a value that cannot be copied."""
        with suppress(AttributeError, LookupError, ValueError):
            if type(self.value()).__name__ == type_name:
                return
        name = ".".join(map(str, (getattr(self.owner, "__name__", self.owner), *self.steps)))
        raise UsageError(
            f"{name} is a {type_name}, which cannot be sent to a worker, and importing your module does not create it. "
            "Create it at the top of that module, or inside your function."
        )


class _NotCopied(NamedTuple):
    """Stands for a value that cannot be copied."""

    type_name: str


def _new_function(module_name: str, code: CodeType) -> object:
    """Make a lambda or closure that has the real globals of its module. Assignments then fill in its values."""
    return FunctionType(code, vars(import_module(module_name)), closure=tuple(CellType() for _ in code.co_freevars))


def _variable(module_name: str, name: str) -> object:
    return getattr(import_module(module_name), name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a function and then its assignments. Each value that it pickles can lead to more assignments."""

    def __init__(self, file: object, modules: dict[str, ModuleType]) -> None:
        super().__init__(file)
        self._modules = modules
        self._imported_modules: set[str] = set()  # by the worker
        self._named_modules: set[str] = set()  # which the code holds as objects, as in `config.NAMES`
        self._attribute_names: set[str] = set()  # that the code may look up in such a module
        self._names_assigned_in_code: set[str] = set()  # after a `global` statement
        self._queue: deque[tuple[_Place, object]] = deque()
        self._queued_variables: set[_Place] = set()
        self._visited: set[int] = set()  # the ids of the objects whose contents are queued

    def dump_function(self, function: object) -> None:
        self.dump(function)
        while True:
            may_use_any_name = not self._attribute_names.isdisjoint(_LOOKUPS_BY_STRING)
            for module_name in sorted(self._named_modules):
                names = set(vars(self._modules[module_name])) if may_use_any_name else self._attribute_names
                self._queue_variables(module_name, names)
            if not self._queue:
                return
            while self._queue:
                self._dump_assignment(*self._queue.popleft())

    def _dump_assignment(self, place: _Place, value: Any) -> None:
        """Assign the value. If it cannot be copied as a whole, assign those of its parts that can."""
        if _can_be_copied(value, self._modules):
            self.dump((place, value))
        elif place.steps[-1] not in self._names_assigned_in_code:  # or else the function opens it by itself
            self.dump((place, _NotCopied(type(value).__name__)))
            self._queue_wrapped_function(value, place)
            if isinstance(value, dict) and self._is_new(value):
                self._queue.extend((place.at((key,)), item) for key, item in value.items())
            elif self._is_defined_by_user(type(value)) and self._is_new(value):
                self._queue_class(type(value))
                names = {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())} - {*_CLASS_INTERNALS}
                self._queue.extend((place.at(name), getattr(value, name, None)) for name in sorted(names))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._note_code(value)
        elif isinstance(value, ModuleType):
            self._named_modules.update(self._modules.keys() & {value.__name__})
        elif isinstance(value, FunctionType):
            return self._reduce_function(value)
        elif isinstance(value, type):
            self._queue_class(value)
        elif variable := self._variable_that_is(value):
            return _variable, variable
        elif self._is_defined_by_user(value) and _has_a_name(value):  # such as a function under functools.cache
            self._queue_wrapped_function(value, _Place(value))
        return self._reduce_as_usual(value)

    def _reduce_as_usual(self, value: Any) -> Any:
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        module_name = function.__globals__.get("__name__")
        if self._is_defined_by_user(function) and _has_a_name(function):
            self._queue_function(function, _Place(function))
        elif module_name in self._modules and (module_name in self._imported_modules or _uses_its_module(function)):
            # A lambda or closure must share its globals with the module's other functions. cloudpickle would copy them.
            self._queue_function(function, _Place(function))
            return _new_function, (module_name, function.__code__)
        return self._reduce_as_usual(function)

    def _variable_that_is(self, value: object) -> tuple[str, str] | None:
        """Name an object of which a copy would not do: a library's own, like `os.environ`, or a marker `object()`."""
        home = type(value).__module__
        if type(value) is object:
            module_names = sorted(self._imported_modules | self._named_modules)
        elif home == "builtins" or home in self._modules or home in _script_modules() or home not in sys.modules:
            return None
        else:
            module_names = [home]
        for module_name in module_names:
            for name, each in vars(sys.modules[module_name]).items():
                if each is value:
                    return module_name, name
        return None

    def _queue_variables(self, module_name: str, names: set[str]) -> None:
        self._imported_modules.add(module_name)
        variables = vars(self._modules[module_name])
        for name in sorted(names & variables.keys()):
            place = _Place(module_name, (name,))
            if not name.startswith("__") and place not in self._queued_variables:
                self._queued_variables.add(place)
                self._queue.append((place, variables[name]))

    def _queue_function(self, function: FunctionType, place: _Place) -> None:
        if not self._is_new(function):
            return
        self._imported_modules.update(self._modules.keys() & {function.__module__})  # also for a library's wrapper
        global_names = self._note_code(function.__code__)
        if (module_name := function.__globals__.get("__name__")) in self._modules:
            self._queue_variables(module_name, {*function.__globals__} if "globals" in global_names else global_names)
        attributes = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
        self._queue.extend((place.at(name), value) for name, value in (attributes | vars(function)).items())
        for number, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # the cell is empty
                self._queue.append((place.at("__closure__", (number,), "cell_contents"), cell.cell_contents))

    def _queue_wrapped_function(self, wrapper: object, place: _Place) -> None:
        for name in ("__wrapped__", "func"):  # the latter is cached_property's
            if isinstance(function := getattr(wrapper, "__dict__", {}).get(name), FunctionType):
                self._queue_function(function, place.at(name))

    def _queue_class(self, kind: type) -> None:
        if not (self._is_defined_by_user(kind) and _has_a_name(kind) and self._is_new(kind)):
            return
        self._imported_modules.add(kind.__module__)
        for name, value in _without_class_internals(vars(kind)).items():
            if isinstance(value, FunctionType | classmethod | staticmethod) or not name[0] == name[-1] == "_":
                self._queue.append((_Place(kind, (name,)), value))
        for relative in (type(kind), *kind.__bases__, *type.__subclasses__(kind)):
            self._queue_class(relative)

    def _note_code(self, code: CodeType) -> set[str]:
        """Note the names that the code uses and the modules that it imports. Return the globals that it reads."""
        self._attribute_names.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        global_names = set()
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                self._names_assigned_in_code.add(step.argval)
            elif step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                parts = step.argval.split(".")
                self._named_modules.update(name for name in self._modules if name.rpartition(".")[2] in parts)
        return global_names.union(*(self._note_code(each) for each in code.co_consts if isinstance(each, CodeType)))

    def _is_defined_by_user(self, value: object) -> bool:
        module_name = getattr(value, "__module__", None)
        return isinstance(module_name, str) and module_name in self._modules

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
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # whose pickle holds an address
            return tuple(value.shape), value.detach().cpu().flatten().view(torch.uint8).numpy()
        if type(value) is str:  # pickle writes a number in full each time, and never refers back to it
            return int.from_bytes(b"s" + value.encode(errors="surrogatepass"))
        return None

    def _reduce_as_usual(self, value: Any) -> Any:
        if isinstance(value, type) and (value.__module__ in _script_modules() or "<locals>" in value.__qualname__):
            return list, ((value.__qualname__, value.__bases__),), _without_class_internals(vars(value))
        return super()._reduce_as_usual(value)


def _script_modules() -> set[str]:
    """Return the modules whose classes and functions are copied, because a worker cannot import them."""
    return {"__main__", *cloudpickle.list_registry_pickle_by_value()}


def _digest_of(value: object) -> bytes:
    digest = hashlib.sha256()
    _FingerprintPickler(SimpleNamespace(write=digest.update), {}).dump(value)
    return digest.digest()


def _without_class_internals(variables: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in variables.items() if name not in _CLASS_INTERNALS}


def _has_a_name(value: Any) -> bool:
    """Return whether a function or a class can be found again by its module and its name."""
    with suppress(AttributeError, KeyError):
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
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
