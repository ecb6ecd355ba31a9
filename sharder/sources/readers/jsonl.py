"""JSON lines, and JSON arrays. A record is an object, or a bare string."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import NOT_UTF8, Bad, Chunk, Row, as_text, bytes_holding
from sharder.sources.readers import columns
from sharder.sources.readers.stream import FlawError, Lines, Stream, unix_lines
from sharder.sources.storage import File
from sharder.sources.where import parse_conditions

_JSON = json.JSONDecoder(strict=False)  # a raw tab in a string can mean only one thing
_BETWEEN = re.compile(r"[ \t\r\n,]*")


def record_row(number: int, record: object, wanted: Sequence[str], tested: Sequence[str]) -> Row:
    """The row that a dict or a string stands for."""
    if not isinstance(record, dict):
        return number, as_text(record), [None] * len(tested)

    def value(names: Sequence[str], otherwise: object) -> object:
        if names[0] in record:
            return record[names[0]]
        found = columns.named(names, [key for key in record if isinstance(key, str)])
        return record[found[0]] if found else otherwise

    text = value(wanted, Bad)
    return (
        number,
        Bad(f"the record has no {wanted[0]!r}") if text is Bad else as_text(text),
        [value([name], None) for name in tested],
    )


def choose_keys(name: str, reading: Reading, sample: Sequence[object]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that the text may go by, and those that --where tests, judging by the first records."""
    objects = [record for record in sample if isinstance(record, dict)]
    keys = list({str(key): None for record in objects for key in record})
    if not objects and not (sample and reading.where):
        return reading.column or ("text",), tuple(each.column for each in parse_conditions(reading.where))
    strings = list({key: None for record in objects for key, value in record.items() if isinstance(value, str)})
    if len({key.casefold() for key in columns.candidates(reading, keys)}) == 1:  # one name, however it is spelled
        text = columns.candidates(reading, keys)[0]
    else:
        text = columns.text_column(name, reading, keys, strings)
    return (text, *reading.column), columns.tested_columns(name, reading, keys)


def _parse(line: bytes) -> object:
    try:
        # Files that were joined with `cat` keep their byte-order marks.
        return _JSON.decode(line.decode("utf-8", "surrogatepass").removeprefix("\ufeff"))
    except UnicodeDecodeError:
        return NOT_UTF8
    except (ValueError, RecursionError) as error:
        return Bad(f"it is not valid JSON ({getattr(error, 'msg', error)}, column {getattr(error, 'colno', 1)})")


@dataclass(frozen=True)
class _JsonLines(Lines):
    name: str
    wanted: tuple[str, ...]
    tested: tuple[str, ...]

    def sources(self, data: bytes, rows: range) -> Iterator[tuple[int, bytes]]:
        data, start = unix_lines(data), 0
        for number in rows:
            end = data.find(b"\n", start) + 1 or len(data)
            line, start = data[start:end], end
            if not line.isspace():
                yield number, line

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        return (self._row(number, _parse(source)) for number, source in self.sources(data, chunk.rows))

    def _row(self, number: int, record: object) -> Row:
        return (number, record, ()) if isinstance(record, Bad) else record_row(number, record, self.wanted, self.tested)


def _values(data: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each value. Raises ValueError where there is no further one, also at the end."""
    text = data.decode("latin-1")  # one character a byte, so the offsets are byte offsets
    end = opening.end() if (opening := re.match(r"\s*\[", text)) else 0
    while True:
        start = _BETWEEN.match(text, end).end()  # type: ignore[union-attr]
        try:
            end = _JSON.raw_decode(text, start)[1]
        except RecursionError:
            raise json.JSONDecodeError("Nested too deeply", text, start) from None
        yield start, end


def _first_values(data: bytes) -> list[object]:
    found = []
    with suppress(ValueError):
        for start, end in islice(_values(data), 1000):
            found.append(_parse(data[start:end]))
    return found


@dataclass(frozen=True)
class _JsonValues(_JsonLines):
    """The elements of an array, or objects that each take several lines. Rows count the values."""

    closing: bytes

    def place(self, row: int) -> str:
        return f"{self.name}, record {row + 1}"

    def cut(self, data: bytes, final: bool) -> tuple[int, int]:
        ends = [0]
        try:
            for _, end in _values(data):
                ends.append(end)
        except ValueError as error:
            reason, at = getattr(error, "msg", str(error)), getattr(error, "pos", ends[-1])
            if final and data[at:].strip() == self.closing and not data[ends[-1] : at].strip(b" \t\r\n,["):
                return len(data), len(ends) - 1
            if final or (at < len(data) - 16 and not reason.startswith("Unterminated") and data[at:].strip() != b"]"):
                raise FlawError(at, f"the JSON is cut short or not valid ({reason})") from None
        if ends[-1] == len(data):  # a number may go on
            ends.pop()
        return ends[-1], len(ends) - 1

    def sources(self, data: bytes, rows: range) -> Iterator[tuple[int, bytes]]:
        for number, (start, end) in zip(rows, _values(data), strict=False):
            yield number, data[start:end]


class JsonFile:
    def __init__(self, file: File, reading: Reading) -> None:
        self._stream = Stream(file, reading)
        self._decoder: _JsonLines
        self._skip_long_lines = None
        if opening := re.match(rb"\s*(\[|(?=\{\s*[\r\n]))", self._stream.peek(4096)):
            sample = _first_values(self._stream.head(_first_values))
            self._decoder = _JsonValues(file.name, *choose_keys(file.name, reading, sample), b"]" * len(opening[1]))
        else:
            head = self._stream.head(lambda data: len(data.lstrip().splitlines()) > 1)
            sample = [_parse(line) for line in head.splitlines()]
            sample = [record for record in sample if not isinstance(record, Bad)]
            self._decoder = _JsonLines(file.name, *choose_keys(file.name, reading, sample))
            self._skip_long_lines = reading.on_error == "skip"

    def chunks(self, start: Cursor) -> Iterator[Chunk]:
        return self._stream.chunks(self._decoder, start, self._skip_long_lines)

    def record(self, at: Cursor) -> dict[str, Any]:
        record = _parse(dict(self._decoder.sources(*bytes_holding(self.chunks(at), at.row)))[at.row])
        return record if isinstance(record, dict) else {"text": record}
