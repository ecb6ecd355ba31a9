"""Convert dataclasses to and from JSON.

Every type is checked on loading, because a manifest or a loader state can contain anything.
"""

import json
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def dumps(record: object) -> str:
    return json.dumps(record, default=as_dict)


def as_dict(record: object) -> dict[str, object]:
    """A dataclass's fields, without those that it lists in OMITTED_AT_DEFAULT and that have their default."""
    content = dict(vars(record))
    for name in getattr(record, "OMITTED_AT_DEFAULT", ()):
        if content[name] == getattr(type(record), name):
            del content[name]
    return content


def load(kind: type[T], value: object) -> T:
    """Raise ValueError naming the first key that does not fit. Unknown keys are ignored; integers are counts."""
    return cast(T, _load(kind, value, ""))


def _load(kind: object, value: object, place: str) -> object:
    """`kind` is a type hint, and `place` is the path of keys to the value."""
    if type(value) is kind and (type(value) is not int or 0 <= value < 2**63):
        return value
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return _load_dataclass(kind, value, place)
    container, parts = _split_hint(kind)
    if container in (Union, UnionType) and parts[1] is NoneType:
        return None if value is None else _load(parts[0], value, place)
    if container in (list, tuple) and isinstance(value, list | tuple):
        items = [_load(parts[0], item, f"{place}[{number}]") for number, item in enumerate(value)]
        return items if container is list else tuple(items)
    if container is dict and isinstance(value, dict):
        return {key: _load(parts[1], item, f"{place}.{key}") for key, item in value.items()}
    if container is Literal and value in parts:
        return value
    raise ValueError(f"{place or 'the content'} cannot be {value!r:.40}")


def _load_dataclass(kind: type, content: dict[str, object], place: str) -> object:
    values = {}
    for field, hint in _fields_of(kind):
        field_place = f"{place}.{field.name}" if place else field.name
        if field.name in content:
            values[field.name] = _load(hint, content[field.name], field_place)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{field_place} is missing")
    return kind(**values)


@cache
def _fields_of(kind: type) -> list[tuple[Field[object], object]]:
    """Each with its type hint."""
    hints = get_type_hints(kind)
    return [(field, hints[field.name]) for field in fields(kind)]


@cache
def _split_hint(kind: object) -> tuple[object, tuple[object, ...]]:
    return get_origin(kind), get_args(kind)
