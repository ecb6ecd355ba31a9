"""Dataclasses to and from JSON, with every type checked: a manifest or a loader state can hold anything."""

import json
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def dumps(record: object) -> str:
    return json.dumps(record, default=vars)


def load(kind: type[T], value: object, place: str = "") -> T:
    """Raise ValueError naming the first key that does not fit. Unknown keys are ignored; integers are counts."""
    return cast(T, _load(kind, value, place))


@cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return "record", tuple(
            (each.name, hints[each.name], each.default is MISSING and each.default_factory is MISSING)
            for each in fields(kind)
        )
    return get_origin(kind), get_args(kind)


def _load(kind: Any, value: Any, place: str) -> Any:
    if type(value) is kind and (kind is not int or 0 <= value < 2**63):
        return value
    origin, parts = _shape(kind)
    if origin == "record" and isinstance(value, dict):
        found = {}
        for name, hint, required in parts:
            key = f"{place}.{name}" if place else name
            if name in value:
                found[name] = _load(hint, value[name], key)
            elif required:
                raise ValueError(f"{key} is missing")
        return kind(**found)
    if origin in (Union, UnionType) and parts[1] is NoneType:
        return None if value is None else _load(parts[0], value, place)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(_load(parts[0], item, f"{place}[{number}]") for number, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _load(parts[1], item, f"{place}.{key}") for key, item in value.items()}
    if origin is Literal and value in parts:
        return value
    raise ValueError(f"{place or 'the content'} cannot be {value!r:.40}")
