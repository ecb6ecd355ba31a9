"""Records that are dicts or bare strings, as JSON files and Python iterables give them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sharder.folder.recipe import Reading
from sharder.sources.chunks import Bad, Row, TextColumn, as_text, texts_in
from sharder.sources.readers import columns
from sharder.sources.readers.columns import Column, Holds

_ABSENT = object()
_MOST_DEPTH = 10
# Where records disagree on what a column holds, the one that comes last here counts.
_PRECEDENCE: tuple[Holds, ...] = ("nulls", "other", "columns", "lists", "strings")


@dataclass(frozen=True)
class Keys:
    """What is read of a record: its text or the whole row, and the values that --where tests.

    Of a text, `kept` has the names that it may go by, and the first that a record has counts. Of whole rows, it has
    their keys, or none for all.
    """

    kept: tuple[str, ...]
    tested: tuple[str, ...]
    whole_rows: bool
    column: TextColumn | None = None  # None for whole rows, or if the first records are bare strings

    def row(self, number: int, record: object) -> Row:
        if isinstance(record, Bad):
            return number, record, ()
        if not isinstance(record, dict):
            return number, {"text": record} if self.whole_rows else as_text(record), [None] * len(self.tested)
        values = [_look_up(record, name, otherwise=None) for name in self.tested]
        if self.whole_rows:
            return number, {name: record.get(name) for name in self.kept} if self.kept else record, values
        for name in self.kept:
            if (text := _look_up(record, name, otherwise=_ABSENT)) is not _ABSENT:
                return number, as_text(text), values
        return number, Bad(f"the record has no {self.kept[0]!r}"), values


def _look_up(record: dict[object, object], name: str, otherwise: object) -> object:
    """By a key, or by a path of keys with dots between them."""
    if name in record:
        return record[name]
    keys = [key for key in record if isinstance(key, str)]
    if found := columns.named(name, keys):
        return record[found[0]]
    for key in keys:
        if name[: len(key) + 1].casefold() == f"{key}.".casefold():
            inner = record[key]
            if inner is None:
                return None
            if isinstance(inner, dict):
                return _look_up(inner, name[len(key) + 1 :], otherwise)
    return otherwise


def choose_keys(name: str, reading: Reading, sample: Sequence[object]) -> Keys:
    """Choose the text's key and those that --where tests, judging by a sample of the first records."""
    objects = [record for record in sample if isinstance(record, dict)]
    if not objects and not (sample and reading.where):
        by_default = () if reading.whole_rows else ("text",)
        return Keys(reading.column or by_default, reading.tested_columns, reading.whole_rows)
    found = _columns_of(objects)
    if reading.whole_rows:
        kept = columns.kept_columns(name, reading, found) if reading.column else ()
        return Keys(_names(kept), _names(columns.tested_columns(name, reading, found)), whole_rows=True)
    text = columns.text_column(name, reading, found, are_keys=True)
    if len(reading.column) > 1:
        for record in objects:
            filled = [each.name for each in _columns_in(record, ()) if each.holds != "nulls"]
            columns.refuse_rivals(name, reading, filled)
    if reading.on_error == "fail":  # otherwise later records may still hold text there
        columns.check_holds_text(name, columns.by_name(text.name, found), found)
    tested = _names(columns.tested_columns(name, reading, found))
    return Keys((text.name, *reading.column), tested, whole_rows=False, column=text)


def _names(found: Iterable[Column]) -> tuple[str, ...]:
    return tuple(column.name for column in found)


def _columns_of(records: Iterable[dict[object, object]]) -> list[Column]:
    merged: dict[tuple[str, ...], Column] = {}
    for record in records:
        for column in _columns_in(record, ()):
            if known := merged.get(column.path):
                holds = max(known.holds, column.holds, key=_PRECEDENCE.index)
                is_list_of_text = known.is_list_of_text or column.is_list_of_text
                column = Column(column.path, holds, known.num_bytes + column.num_bytes, is_list_of_text)
            merged[column.path] = column
    return list(merged.values())


def _columns_in(record: dict[object, object], outer: tuple[str, ...]) -> Iterator[Column]:
    for key, value in record.items():
        path = (*outer, str(key))
        if isinstance(value, str):
            yield Column(path, "strings", len(value))
        elif isinstance(value, list | tuple | np.ndarray):
            items = list(value) if np.iterable(value) else []
            yield Column(path, "lists", sum(len(str(item)) + 1 for item in items), any(texts_in(items[:1])))
        elif isinstance(value, dict) and len(path) < _MOST_DEPTH:
            inner = list(_columns_in(value, path))
            yield Column(path, "columns", sum(each.num_bytes for each in inner if each.holds != "columns"))
            yield from inner
        elif isinstance(value, bytes) and not outer:  # which may be the text
            yield Column(path, "other", len(value))
        else:
            yield Column(path, "nulls" if value is None else "other")
