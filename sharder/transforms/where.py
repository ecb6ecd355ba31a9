"""Implement --where, which keeps only the rows that pass a comparison between a column and a constant."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any

from sharder.errors import UsageError
from sharder.format.manifest import Manifest
from sharder.format.recipe import Reading
from sharder.options import as_strings
from sharder.sources.chunks import Bad, Chunk, Row
from sharder.sources.readers.columns import as_printed
from sharder.transforms import Description, Transform, WorkerStep

_REASON = "filtered"
_OPERATORS: dict[str, Callable[..., object]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_COMPARISON = re.compile(r"""\s*([^<>=!()'"]*?[^<>=!()'"\s])\s*([<>=!]=|[<>=])\s*('[^']*'|"[^"]*"|[^\s<>=!'"()]+)\s*""")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_DAY_AND_HOUR = re.compile(r"\d{4}-\d\d?-\d\d?[ T]+\d\d?\b")


class Where(Transform):
    """Record the conditions in `Reading.where`, which also tells the readers which columns to decode."""

    name = "where"
    changes_size = keeps_unevenly = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._conditions = tuple(sorted({str(each) for each in parse_conditions(as_strings(self.given))}))

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return replace(reading, where=self._conditions, numbers_as_printed=bool(self._conditions))

    def worker_step(self, reading: Reading) -> WorkerStep:
        return FilterRows(reading)

    @staticmethod
    def describe(manifest: Manifest) -> Description:
        conditions = " and ".join(manifest.own_recipe.reading.where)
        return Description(
            plan_lines=[f"Filter: only rows with {conditions}"],
            summary_lines=[] if manifest.skipped.get(_REASON) else [f"The filter {conditions} has dropped no rows."],
            info_rows={"where": conditions},
            reasons={_REASON: "not matching --where"},
        )


TRANSFORM = Where


@dataclass(frozen=True)
class FilterRows(WorkerStep):
    """Drop the rows that fail a condition, and mark a row as bad if a condition cannot be tested on it."""

    reading: Reading

    def rows(self, rows: Iterator[Row], chunk: Chunk) -> Iterator[Row]:
        conditions, rule = parse_conditions(self.reading.where), self.reading.numbers_as_printed
        for number, content, values in rows:
            if not isinstance(content, Bad):
                try:
                    # Test every condition, so that an untestable value is reported even if another condition fails.
                    verdicts = [each.holds(value, rule) for each, value in zip(conditions, values, strict=True)]
                    content = content if all(verdicts) else _REASON
                except ValueError as error:
                    content = Bad(str(error))
            yield number, content, values


@dataclass(frozen=True)
class Condition:
    """Describe a test that a row must pass. `str(condition)` gives the form that a recipe records."""

    column: str
    operator: str
    constant: str | float | bool

    def __str__(self) -> str:
        quote = ""
        if isinstance(self.constant, str):
            quote = '"' if "'" in self.constant else "'"
        return f"{self.column}{self.operator}{quote}{self.constant}{quote}"

    def holds(self, value: object, numbers_as_printed: bool = True) -> bool:
        """Return whether a value passes the test. Raise ValueError if the value has the wrong type.

        Null and NaN never pass. An empty string never passes a comparison with a number, a boolean or a date.
        """
        if numbers_as_printed:
            if isinstance(value, str) and not isinstance(self.constant, str) and _NOT_FINITE.fullmatch(value.strip()):
                value = float(value)
            value = as_printed(value)
            if isinstance(value, float) and math.isnan(value):
                return False
        if value is None or (value == "" and (self._names_a_day or not isinstance(self.constant, str))):
            return False
        if isinstance(value, date) or self._names_a_day:
            return self._holds_for_time(value)
        comparable: object = value
        if isinstance(value, str) and isinstance(self.constant, bool):  # A CSV file contains only strings.
            comparable = {"true": True, "false": False}.get(value.strip().lower())
        elif isinstance(value, str) and not isinstance(self.constant, str):
            comparable = _number(value.strip())
        if isinstance(self.constant, str):
            is_same_kind = isinstance(comparable, str)
        else:
            is_same_kind = hasattr(comparable, "__float__")  # This accepts Decimal and NumPy numbers too.
        if not is_same_kind:
            raise ValueError(f'--where "{self}" cannot be tested on the value {value!r:.40}')
        return bool(_OPERATORS[self.operator](comparable, self.constant))

    @cached_property
    def _names_a_day(self) -> bool:
        """Return whether the constant is a date, with or without a time of day.

        In that case, string values are compared as times too, because JSON and CSV can store a time only as a string.
        """
        return bool(_DAY.match(str(self.constant)) and _time(self.constant))

    def _holds_for_time(self, value: object) -> bool:
        found, wanted = _time(value), _time(self.constant)
        if found and wanted:
            return bool(_OPERATORS[self.operator](found, wanted))
        # A word such as "unknown" is not equal to any date.
        if isinstance(value, str) and self.operator in ("==", "!="):
            return self.operator == "!="
        raise ValueError(
            f'--where "{self}" cannot be tested on {value!r:.40}: times must look like 2024-01-31 12:00:00'
        )


def parse_conditions(texts: Iterable[str]) -> list[Condition]:
    return [_parse(text) for text in texts]


def _parse(text: str) -> Condition:
    match = _COMPARISON.fullmatch(text)
    if not match:
        raise UsageError(
            f'--where takes one comparison, such as "int_score>=4" or "language==en", but got {text!r}. In a shell, '
            "put double quotes around the whole condition. Put single quotes around a value that contains spaces. To "
            'require several conditions, repeat --where. For "or", use a function with --map.'
        )
    column, sign, word = match.groups()
    constant = _parse_constant(word)
    if _DAY_AND_HOUR.match(str(constant)) and not _time(constant):
        raise UsageError(f"--where cannot parse the time {word}. Use the form '2024-01-31 09:00:00+01:00'.")
    condition = Condition(column, "==" if sign == "=" else sign, constant)
    if constant == word and (problem := _why_not_text(word, condition.operator)):
        raise UsageError(f'--where "{text}": {problem} To compare with this exact text, write --where "{condition}".')
    return condition


def _why_not_text(word: str, sign: str) -> str | None:
    """Explain why a value without quotes is probably not intended as text, or return None if it probably is.

    A comparison with such a value as text would keep the wrong rows without any error.
    """
    if word.lower() == "null" or word == "None":
        return "A condition cannot test for null. Every condition already drops the rows whose value is null."
    if sign not in ("==", "!=") and (word.isidentifier() or re.match(r"[-+.$]?\d", word)) and not _time(word):
        return f"{word} is neither a number nor a date. Write a number as in 4.5 or 1000, and a date as in 2024-06-01."
    if word[0] in "${“”‘’":
        return f"{word} looks like a variable that was not replaced by its value, or like text in curly quotes."
    if "," in word or "|" in word:
        return "A condition takes one value, not a list. To exclude several values, give one --where with != for each."
    return None


def _parse_constant(word: str) -> str | float | bool:
    if word[0] in "'\"":
        return word[1:-1]
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    number = _number(word)
    return word if number is None else number


def _number(text: str) -> float | None:
    if not _NUMBER.fullmatch(text):
        return None
    with suppress(ValueError):
        return int(text)  # An int is exact, while a float would round a long id.
    return float(text)


def _time(value: object) -> datetime | None:
    """Parse a value as a time, or return None if it is not a time.

    A year, a month or a day means the start of that period. A time without a time zone is in UTC.
    """
    if isinstance(value, date):
        value = value.isoformat()
    if not isinstance(value, str):
        return None
    text = value.strip().removesuffix(" UTC")
    if _YEAR_OR_MONTH.fullmatch(text):
        text = f"{text}-01-01"[:10]
    with suppress(ValueError):
        found = datetime.fromisoformat(text)
        return found if found.tzinfo else found.replace(tzinfo=UTC)
    return None
