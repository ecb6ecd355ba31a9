"""Copy a --map function to the workers, so that it sees the same values there as in the caller's process.

cloudpickle copies the objects that a script or a notebook defines. For an object in an imported module, it stores only
a reference, and a worker imports that module again. With cloudpickle alone, the worker would therefore miss a setting
such as `scrub.NAMES = [...]`.

To solve this, the pickled function is followed by *assignments*. There is an assignment for each variable in the user's
own modules that the function's code refers to. There are also assignments for the code and the values of the user's
functions and classes:

    pickle:   scrub.clean                          by reference
    then:     scrub.clean.__code__ = <code>
              scrub.NAMES = ["Alice"]

The worker imports the modules as usual, and applies only the assignments that change a value. As a result, every class
and function exists only once, and a value that the caller did not change stays as the import created it. A value that
cannot be copied, such as a database connection, also stays as the import created it.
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

# These paths are looked up at import time. A lookup can open a file, which must not happen inside the audit hook that
# watches files.
_SYSTEM_FOLDERS = (
    Path(sysconfig.get_path("stdlib")),
    Path(sys.base_prefix, "DLLs"),
    Path(__file__).parents[2],  # This is the sharder package, which is outside site-packages in a clone.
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
    """Return the pickled function, and a fingerprint of all the code and values in the pickle."""
    modules, buffer, digest = _users_modules(), io.BytesIO(), hashlib.sha256()
    with ExitStack() as stack:
        for name, module in modules.copy().items():
            # The module is still being imported. Importing it in a worker would start this build again.
            if getattr(module.__spec__, "_initializing", False):
                cloudpickle.register_pickle_by_value(modules.pop(name))
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(buffer, modules).dump_function(function)
        _FingerprintPickler(SimpleNamespace(write=digest.update), modules).dump_function(function)
    return buffer.getvalue(), digest.hexdigest()


def loads(data: bytes) -> object:
    """Load the function in a worker, and give the user's modules the values that they had in the caller."""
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
    """Return the user's imported modules by name. A package with compiled extensions always counts as a library."""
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


# Stored pickles refer to _Place, _NotCopied, _new_function and _variable by module and name. Do not rename or move
# them.


class _Place(NamedTuple):
    """Identify the location of a value, such as `scrub.SETTINGS["names"]`."""

    owner: object  # The owner is a class, a function, or the name of a module.
    steps: tuple[str | tuple[object], ...] = ()  # A string is an attribute name, and a tuple holds an item's key.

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
        """Return whether this location already contains `value`, or an equal value."""
        with suppress(Exception):  # The location may be empty, or its value may not be picklable.
            return self.value() is value or _digest_of(self.value()) == _digest_of(value)
        return False

    def assign(self, value: object) -> None:
        parent, step = _Place(self.owner, self.steps[:-1]).value(), self.steps[-1]
        if not isinstance(step, str):
            parent[step[0]] = value
        elif isinstance(parent, type):
            type.__setattr__(parent, step, value)
        else:
            object.__setattr__(parent, step, value)  # This also works for a frozen dataclass.

    def check_type(self, type_name: str) -> None:
        """Check that the worker's import created its own version of a value that cannot be copied."""
        with suppress(AttributeError, LookupError, ValueError):
            if type(self.value()).__name__ == type_name:
                return
        name = ".".join(map(str, (getattr(self.owner, "__name__", self.owner), *self.steps)))
        raise UsageError(
            f"{name} is a {type_name}, which cannot be sent to a worker, and importing your module does not create it. "
            "Create it at the top of that module, or inside your function."
        )


class _NotCopied(NamedTuple):
    """Represent a value that cannot be copied to a worker."""

    type_name: str


def _new_function(module_name: str, code: CodeType) -> object:
    """Create a lambda or closure that uses the real globals of its module. Later assignments set its values."""
    return FunctionType(code, vars(import_module(module_name)), closure=tuple(CellType() for _ in code.co_freevars))


def _variable(module_name: str, name: str) -> object:
    return getattr(import_module(module_name), name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickle a function and then its assignments. Pickling a value can add more assignments to the queue."""

    def __init__(self, file: object, modules: dict[str, ModuleType]) -> None:
        super().__init__(file)
        self._modules = modules
        self._imported_modules: set[str] = set()  # The worker will import these modules.
        self._named_modules: set[str] = set()  # The code uses these modules as objects, as in `config.NAMES`.
        self._attribute_names: set[str] = set()  # The code may look up these names in those modules.
        self._names_assigned_in_code: set[str] = set()  # The code assigns these names after a `global` statement.
        self._queue: deque[tuple[_Place, object]] = deque()
        self._queued_variables: set[_Place] = set()
        self._visited: set[int] = set()  # These are the ids of the objects whose contents are already queued.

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
        """Write an assignment for a value. If the whole value cannot be copied, queue its parts instead.

        A value that cannot be copied is ignored if the code assigns its name, because the function then creates the
        value itself.
        """
        if _can_be_copied(value, self._modules):
            self.dump((place, value))
        elif place.steps[-1] not in self._names_assigned_in_code:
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
        elif self._is_defined_by_user(value) and _has_a_name(value):
            # An example is a function that is decorated with functools.cache.
            self._queue_wrapped_function(value, _Place(value))
        return self._reduce_as_usual(value)

    def _reduce_as_usual(self, value: Any) -> Any:
        return super().reducer_override(value)

    def _reduce_function(self, function: FunctionType) -> Any:
        module_name = function.__globals__.get("__name__")
        if self._is_defined_by_user(function) and _has_a_name(function):
            self._queue_function(function, _Place(function))
        elif module_name in self._modules and (module_name in self._imported_modules or _uses_its_module(function)):
            # A lambda or closure must share its globals with the module's other functions, but cloudpickle would copy
            # the globals.
            self._queue_function(function, _Place(function))
            return _new_function, (module_name, function.__code__)
        return self._reduce_as_usual(function)

    def _variable_that_is(self, value: object) -> tuple[str, str] | None:
        """Return the module and variable name of an object that must be referenced instead of copied, or None.

        Examples are a library's own object, such as `os.environ`, and a sentinel that was created with `object()`.
        """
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
        # The module is imported even if the function is a library's wrapper around the user's function.
        self._imported_modules.update(self._modules.keys() & {function.__module__})
        global_names = self._note_code(function.__code__)
        if (module_name := function.__globals__.get("__name__")) in self._modules:
            self._queue_variables(module_name, {*function.__globals__} if "globals" in global_names else global_names)
        attributes = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
        self._queue.extend((place.at(name), value) for name, value in (attributes | vars(function)).items())
        for number, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # An empty cell raises ValueError.
                self._queue.append((place.at("__closure__", (number,), "cell_contents"), cell.cell_contents))

    def _queue_wrapped_function(self, wrapper: object, place: _Place) -> None:
        for name in ("__wrapped__", "func"):  # cached_property stores its function in `func`.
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
        """Record the names that the code uses and the modules that it imports. Return the globals that it reads."""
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
    """Hash what `_Pickler` would send, but ignore the details that differ between two runs of the same code.

    The ignored details are line numbers, a notebook's cell names, the order of sets, whether equal strings are the same
    object, and the random id that cloudpickle gives to a script's classes and type variables.
    """

    def persistent_id(self, value: object) -> object:
        if isinstance(value, CodeType):
            self._note_code(value)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if type(value) is set or type(value) is frozenset:
            return sorted(value, key=repr)
        # This is a class's namespace, which the class's annotations refer to.
        if type(value) is dict and "__firstlineno__" in value:
            return _without_class_internals(value)
        if type(value) is TypeVar:
            return value.__name__
        # The pickle of a tensor contains a memory address.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return tuple(value.shape), value.detach().cpu().flatten().view(torch.uint8).numpy()
        # Use a number, because pickle always writes a number in full, but may refer back to a string.
        if type(value) is str:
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
    """Return whether a function or a class can be looked up by its module and its qualified name."""
    with suppress(AttributeError, KeyError):
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    return False


def _uses_its_module(function: FunctionType) -> bool:
    """Return whether a lambda or closure refers to a function or class in its own module.

    In that case, a worker must import the module.
    """
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    return any(callable(each) and getattr(each, "__module__", None) == function.__module__ for each in named)


def _can_be_copied(value: object, users_modules: Container[str]) -> bool:
    """Return whether a value can be pickled and loaded again.

    An open file or a memory map counts as not copyable, because copying it would read all of its content.
    """
    # Classes, modules and the user's functions are not pickled in this test. Loading a script's class in this process
    # would modify that class.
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
