"""Choose the column that holds the text, and find the columns that --where tests.

JSON files and Python iterables give records, which are dicts or bare strings. Their keys count as columns.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import numpy as np

from sharder.errors import SharderError
from sharder.format.recipe import Reading
from sharder.options import InputProblem, refuse_unless_allowed
from sharder.sources.chunks import Bad, Row, TextColumn, as_text, texts_in
from sharder.units import some

_LIKELY_NAMES = ("content", "contents", "body", "document", "raw_content", "article", "story", "code", "sentence")
# A column whose name ends in one of these words says something about a text, and is not the text.
_LABEL = re.compile(
    "(id|idx|index|key|uid|uuid|guid|docid|doi|hash|digest|md5|sha|sha1|sha256|url|uri|link|domain|host|path|file|"
    "filename|filepath|name|repo|source|dataset|subset|split|dump|type|kind|format|version|status|label|class|"
    "category|tag|lang|language|license|licence|author|user|role|model|meta|metadata|date|time|datetime|timestamp|"
    "created|updated|added|at)s?"
)
# A guessed column is refused if another column has this many times its text, and these bytes more.
_FAR_MORE_TIMES = 4
_FAR_MORE_BYTES = 50
_CHATS_AND_TOKENS = ("messages", "conversation", "conversations", "input_ids")
_ONLY_PLAIN_TEXT = (
    "Sharder builds from plain text, and not from lists such as chat turns, token ids or further records: "
    "make one string of each row with --map, or write each document as one string in a record of its own."
)

Holds = Literal["strings", "lists", "columns", "other", "nulls"]

NarrowFloat = type[np.float16] | type[np.float32]

_ABSENT = object()
_MOST_DEPTH = 10
# Where records disagree on what a column holds, the one that comes last here counts.
_PRECEDENCE: tuple[Holds, ...] = ("nulls", "other", "columns", "lists", "strings")


@dataclass(frozen=True)
class Column:
    """A column of a table, or a key of JSON or Python records."""

    path: tuple[str, ...]  # its name, after those of the columns that it is nested in
    holds: Holds = "other"
    num_bytes: int = 0  # in the file's first rows, with all that is nested in it
    is_list_of_text: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path)


class AmbiguousColumnError(SharderError):
    """A file has one column of strings, which is probably not its text."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def named(wanted: str, names: Sequence[str]) -> list[str]:
    """The names that are exactly the wanted one, or failing that, equal to it but for case and outer spaces."""
    if wanted in names:
        return [name for name in names if name == wanted]
    return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def candidates(reading: Reading, names: Sequence[str]) -> list[str]:
    """The names that say that they hold the text."""
    for wanted in reading.column or ["text"]:
        if found := named(wanted, names):
            return found
    if reading.column:
        return []
    return [name for name in names if name.strip().casefold() in _LIKELY_NAMES]


def text_column(file: str, reading: Reading, columns: Sequence[Column], are_keys: bool = False) -> TextColumn:
    """With `are_keys`, they are of several records, which may each name the text in their own way, or case."""
    outermost = [column.name for column in columns if len(column.path) == 1]
    known = set(outermost)
    names = outermost + [column.name for column in columns if column.name not in known]
    found = candidates(reading, names)
    if are_keys and len({name.casefold() for name in found}) == 1:
        found = found[:1]
    if len(found) > 1:
        raise SharderError(f"{file} has several likely text columns: {some(found)}. Choose one with --column.")
    if found:
        if not are_keys:
            _refuse_rivals(file, reading, names)
        if not reading.column and not named("text", found):
            _refuse_short_column(file, reading, by_name(found[0], columns), columns)
        return TextColumn(found[0])
    strings = [column for column in columns if column.holds == "strings" and len(column.path) == 1]
    if len(strings) != 1 or reading.column:
        raise SharderError(_no_text_column(file, reading, columns, ""))
    if objection := _objection_to(strings[0], columns):
        raise AmbiguousColumnError(_no_text_column(file, reading, columns, f", and {objection}"), strings[0].name)
    return TextColumn(strings[0].name, is_unusual=True)


def kept_columns(file: str, reading: Reading, columns: Sequence[Column]) -> tuple[Column, ...]:
    """Of whole rows: the outermost columns that --column names or leads into, or else all."""
    outermost = tuple(column for column in columns if len(column.path) == 1)
    kept = set()
    for wanted in reading.column:
        if not (found := named(wanted, [column.name for column in columns])):
            raise SharderError(
                f"{file} has no column {wanted!r}. Its columns are: {_listed(columns)}. Correct --column."
            )
        kept.add(by_name(found[0], columns).path[0])
    return tuple(column for column in outermost if column.name in kept) or outermost


def by_name(name: str, columns: Sequence[Column]) -> Column:
    return min((column for column in columns if column.name == name), key=lambda column: len(column.path))


def _refuse_rivals(file: str, reading: Reading, names: Sequence[str]) -> None:
    """Of one table or record."""
    present = {name.casefold(): name for wanted in reading.column for name in named(wanted, names)}
    if len(present) > 1:
        chosen, *others = present.values()
        message = (
            f"{file} has several of the --column names. Only {chosen!r} would be read, and not "
            f"{some(map(repr, others))}: the names are alternatives. To have them all, join them with --map."
        )
        refuse_unless_allowed([InputProblem("several-columns", message)], reading.allow)


def _refuse_short_column(file: str, reading: Reading, guessed: Column, columns: Sequence[Column]) -> None:
    """Refuse a column that has a likely name, such as `code`, if the text seems to be in another column."""
    others = [each for each in columns if each.holds == "strings" or each.is_list_of_text]
    longest = max(others, key=lambda column: column.num_bytes, default=guessed)
    if longest.num_bytes > _FAR_MORE_TIMES * guessed.num_bytes + _FAR_MORE_BYTES:
        message = (
            f"{file} would be read from its column {guessed.name!r}, but {longest.name!r} holds far more text in the "
            "first rows. Name the column that you want with --column."
        )
        refuse_unless_allowed([InputProblem("short-column", message)], reading.allow)


def _objection_to(only_strings: Column, columns: Sequence[Column]) -> str | None:
    words = re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+", only_strings.name.removesuffix("_str"))
    if words and _LABEL.fullmatch(words[-1].lower()):
        return f"the only column of strings, {only_strings.name!r}, is named like a label"
    for column in columns:
        holds_more = column.num_bytes > only_strings.num_bytes or column.name in _CHATS_AND_TOKENS
        if column.holds in ("lists", "columns") and holds_more:
            return f"{column.name!r} holds more than the only column of strings, {only_strings.name!r}"
    return None


def _no_text_column(file: str, reading: Reading, columns: Sequence[Column], reason: str) -> str:
    wanted = " or ".join(map(repr, reading.column or ["text"]))
    message = (
        f"{file} has no column {wanted}{reason}. Its columns are: {_listed(columns)}. "
        "Name the one that holds the text with --column, or leave a stray file out with --exclude."
    )
    if any(column.holds == "lists" for column in columns):
        message += f" {_ONLY_PLAIN_TEXT}"
    return message


def _listed(columns: Iterable[Column]) -> str:
    """At most a few from within each nested column, which may have a key for every word."""
    names = []
    seen: Counter[str] = Counter()
    for column in columns:
        if column.holds != "columns":
            seen[column.path[0]] += 1
            if seen[column.path[0]] <= 12:
                names.append(f"{column.name:.60} (a list)" if column.holds == "lists" else f"{column.name:.60}")
    return some(names, 40)


def check_holds_text(file: str, column: Column, columns: Sequence[Column]) -> None:
    """Refuse a list or a nested column as the text."""
    if column.holds == "lists":
        raise SharderError(f"{file}: the column {column.name!r} holds lists. {_ONLY_PLAIN_TEXT}")
    if column.holds == "columns":
        inner = [each for each in columns if each.path[: len(column.path)] == column.path]
        raise SharderError(
            f"{file}: the column {column.name!r} is nested, and is not text. "
            f"Name a part of it with --column: {_listed(inner)}."
        )


def tested_columns(file: str, reading: Reading, columns: Sequence[Column]) -> tuple[Column, ...]:
    """Return the column that each condition of --where tests."""
    tested = []
    for name in reading.tested_columns:
        found = named(name, [column.name for column in columns])
        if found:
            tested.append(by_name(found[0], columns))
        elif any(each.holds == "nulls" and name.startswith(f"{each.name}.") for each in columns):
            tested.append(Column((name,)))  # it lies within a null, so later records may have it
        else:
            raise SharderError(f"{file} has no column {name!r}. Its columns are: {_listed(columns)}. Correct --where.")
    return tuple(tested)


def as_printed(value: object, stored_as: NarrowFloat | None = None) -> object:
    """Return any number as the int or float that it prints as. Other values stay as they are.

    A float32 that prints as 0.7 is 0.699999988 once it is widened, and Decimal("0.7") is above the float 0.7. Both must
    equal the constant 0.7. `stored_as` is the column's type, for a value that its library has widened already.
    """
    if stored_as and isinstance(value, float):
        with np.errstate(over="ignore"):
            narrow = stored_as(value)
        value = narrow if float(narrow) == value else value  # a transform may have made another number of it
    if isinstance(value, np.float16) and float(value).is_integer():  # 4112 would print as 4.11e+03
        return float(value)
    if isinstance(value, np.floating):
        return float(np.format_float_scientific(value))
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    return value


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
    if found := named(name, keys):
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
        kept = kept_columns(name, reading, found) if reading.column else ()
        return Keys(_names(kept), _names(tested_columns(name, reading, found)), whole_rows=True)
    text = text_column(name, reading, found, are_keys=True)
    if len(reading.column) > 1:
        for record in objects:
            filled = [each.name for each in _columns_in(record, ()) if each.holds != "nulls"]
            _refuse_rivals(name, reading, filled)
    if reading.on_error == "fail":  # otherwise later records may still hold text there
        check_holds_text(name, by_name(text.name, found), found)
    tested = _names(tested_columns(name, reading, found))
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
