"""JSON lines, and JSON arrays. A record is an object, or a bare string."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from sharder.errors import SharderError
from sharder.folder.index import BYTE_ROW
from sharder.folder.recipe import Cursor, Reading
from sharder.remote.storage import File
from sharder.sources.chunks import NOT_UTF8, Bad, Chunk, Decoder, Row
from sharder.sources.readers.line_slices import slice_of_lines
from sharder.sources.readers.records import Keys, choose_keys
from sharder.sources.readers.stream import Cut, FlawError, TextDecoder, TextStream, Window, bytes_holding, unix_lines

_JSON = json.JSONDecoder(strict=False)  # a raw tab in a string can mean only one thing
_OPENING = re.compile(r"(\s*\[)?")
_BETWEEN_VALUES = re.compile(r"[ \t\r\n,]*")
_ARRAY = re.compile(rb"\s*\[")
_OBJECT_OVER_LINES = re.compile(rb"\s*\{\s*[\r\n]")
_PANDAS_BY_COLUMN = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_LONGEST_LITERAL = 16  # an error this near to the end of a window may only be a literal or an escape cut in two


def _parse(source: bytes) -> object:
    """The value, or a Bad."""
    try:
        # Files that were joined with `cat` keep their byte-order marks.
        return _JSON.decode(source.decode("utf-8", "surrogatepass").removeprefix("\ufeff"))
    except UnicodeDecodeError:
        return NOT_UTF8
    except json.JSONDecodeError as error:
        return Bad(f"it is not valid JSON ({error.msg}, column {error.colno})")
    except (ValueError, RecursionError) as error:  # a number of thousands of digits, or endless nesting
        return Bad(f"it is not valid JSON ({error})")


@dataclass(frozen=True)
class _JsonLines(TextDecoder):
    """Decodes a record from each line that is not blank."""

    keys: Keys

    def sources(self, data: bytes, rows: range) -> Iterator[tuple[int, bytes]]:
        """Each record's row and bytes."""
        data = unix_lines(data)
        start = 0
        for number in rows:
            end = data.find(b"\n", start) + 1 or len(data)
            line = data[start:end]
            start = end
            if not line.isspace():
                yield number, line

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        return (self.keys.row(number, _parse(source)) for number, source in self.sources(data, chunk.rows))


def _end_of_match(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _value_spans(data: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each value. Raises JSONDecodeError where there is no further one, also at the end."""
    text = data.decode("latin-1")  # one character a byte, so the offsets are byte offsets
    end = _end_of_match(_OPENING, text, 0)
    while True:
        start = _end_of_match(_BETWEEN_VALUES, text, end)
        try:
            _, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise json.JSONDecodeError(str(error), text, start) from None
        yield start, end


def _first_values(data: bytes) -> list[object]:
    found = []
    with suppress(json.JSONDecodeError):
        for start, end in islice(_value_spans(data), 1000):
            found.append(_parse(data[start:end]))
    return found


@dataclass(frozen=True)
class _JsonValues(_JsonLines):
    """The elements of an array, or objects that each take several lines. Rows count the values."""

    is_array: bool

    def place(self, row: int) -> str:
        return f"{self.name}, record {row + 1}"

    def cut(self, window: Window) -> Cut:
        data = window.data
        ends = [0]
        try:
            for start, end in _value_spans(data):
                is_first = window.offset == 0 and len(ends) == 1
                self._check_gap(data, ends[-1], start, b"[" if is_first else b",")
                ends.append(end)
        except json.JSONDecodeError as error:
            rest = data[error.pos :].strip()
            if window.is_last and rest == (b"]" if self.is_array else b""):
                is_empty = window.offset == 0 and len(ends) == 1
                self._check_gap(data, ends[-1], error.pos, b"[" if is_empty else b"")
                return Cut(len(data), len(ends) - 1)
            may_go_on = (
                rest == b"]" or error.msg.startswith("Unterminated") or error.pos >= len(data) - _LONGEST_LITERAL
            )
            if window.is_last or not may_go_on:
                raise FlawError(error.pos, f"the JSON is cut short or not valid ({error.msg})") from None
        if ends[-1] == len(data):  # a number may go on
            ends.pop()
        return Cut(ends[-1], len(ends) - 1)

    def _check_gap(self, data: bytes, start: int, end: int, expected: bytes) -> None:
        if self.is_array and data[start:end].strip() != expected:
            raise FlawError(end, "the JSON is cut short or not valid (the array has a comma too many or too few)")

    def sources(self, data: bytes, rows: range) -> Iterator[tuple[int, bytes]]:
        for number, (start, end) in zip(rows, _value_spans(data), strict=False):
            yield number, data[start:end]


class JsonFile:
    """A file of JSON lines or of JSON values, as its first bytes show."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._stream = TextStream(file, reading)
        self.ahead = self._stream.ahead
        start = self._stream.peek(4096)
        is_array = bool(_ARRAY.match(start))
        has_values = is_array or bool(_OBJECT_OVER_LINES.match(start))
        sample = _first_values(self._stream.head(_first_values)) if has_values else self._first_lines()
        if _PANDAS_BY_COLUMN.match(start) and all(map(_has_only_objects, sample)):
            _refuse_pandas_layout(file.name, reading)
        keys = choose_keys(file.name, reading, sample)
        self.column = keys.column
        self._has_lines = not has_values
        self._decoder = _JsonLines(file.name, keys)
        if has_values:
            self._decoder = _JsonValues(file.name, keys, is_array)

    @property
    def line_decoder(self) -> Decoder | None:
        """None unless any stretch of the stored bytes can be read as lines."""
        return self._decoder if self._has_lines and self._stream.is_stored_as_read else None

    def _first_lines(self) -> list[object]:
        head = self._stream.head(lambda data: len(data.lstrip().splitlines()) > 1)
        return [record for record in map(_parse, head.splitlines()) if not isinstance(record, Bad)]

    def chunks(self, start: Cursor, chunk_bytes: int | None = None) -> Iterator[Chunk]:
        return self._stream.chunks(self._decoder, start, chunk_bytes, by_line=self._has_lines)

    def record(self, at: Cursor) -> dict[str, object]:
        chunks = self.chunks(at)
        if at.row >= BYTE_ROW:
            chunks = slice_of_lines(self._file, self._decoder, range(at.row - BYTE_ROW, at.row - BYTE_ROW + 1))
        data, rows = bytes_holding(chunks, at.row)
        record = _parse(dict(self._decoder.sources(data, rows))[at.row])
        return record if isinstance(record, dict) else {"text": record}


def _has_only_objects(record: object) -> bool:
    return isinstance(record, dict) and all(isinstance(value, dict) for value in record.values())


def _refuse_pandas_layout(name: str, reading: Reading) -> None:
    if not any("." in column for column in reading.column):  # or else a part of it is meant
        raise SharderError(
            f"{name} holds a table column by column, as pandas writes it by default. "
            'Write it as records instead: df.to_json(path, orient="records", lines=True).'
        )
