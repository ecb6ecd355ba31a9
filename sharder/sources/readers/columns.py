"""Which of a file's columns holds the text, and which ones --where tests."""

from collections.abc import Iterable, Sequence

from sharder.errors import SharderError
from sharder.folder.recipe import Reading
from sharder.sources.where import parse_conditions
from sharder.units import some

LIKELY_NAMES = ("content", "contents", "body", "document", "raw_content", "article", "story", "code", "sentence")


def named(wanted: Iterable[str], names: Sequence[str]) -> list[str]:
    """The columns that go by the first wanted name that any does. Case matters only between rivals."""
    for name in wanted:
        if found := [each for each in names if each == name] or [
            each for each in names if each.strip().casefold() == name.strip().casefold()
        ]:
            return found
    return []


def candidates(reading: Reading, names: Sequence[str]) -> list[str]:
    if reading.column:
        return named(reading.column, names)
    return named(["text"], names) or [name for name in names if name.strip().casefold() in LIKELY_NAMES]


def text_column(file: str, reading: Reading, names: Sequence[str], strings: Sequence[str] = ()) -> str:
    """`strings` are the columns known to hold strings: a single one is taken whatever its name."""
    found = candidates(reading, names) or (list(strings) if len(strings) == 1 and not reading.column else [])
    if len(found) == 1:
        return found[0]
    if found:
        raise SharderError(f"{file} has several likely text columns: {some(found)}. Choose one with --column.")
    wanted = " or ".join(map(repr, reading.column or ["text"]))
    raise SharderError(
        f"{file} has no column {wanted}. Its columns are: {some((f'{name:.40}' for name in names), 30)}. "
        "Name the one that holds the text with --column."
    )


def tested_columns(file: str, reading: Reading, names: Sequence[str]) -> tuple[str, ...]:
    found = []
    for condition in parse_conditions(reading.where):
        if not (matches := named([condition.column], names)):
            raise SharderError(
                f"{file} has no column {condition.column!r}. Its columns are: {some(names, 30)}. Correct --where."
            )
        found.append(matches[0])
    return tuple(found)
