"""Read JSON lines and JSON arrays. A record is an object or a plain string.

JSON lines have a fast path, which uses msgspec to read only the text of each record. msgspec accepts less than the json
module does. Any line that it does not accept goes to the json module, which then reads the line or reports the error.

`slice_of_lines` reads only the lines that start within a byte range. It works for any file with one record on each
line. Nothing before the range is read, so the line numbers are unknown. The row number of such a line is its byte
offset plus `BYTE_ROW`.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.format.layout import BYTE_ROW
from sharder.format.recipe import Cursor, Reading
from sharder.sources.chunks import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    NOT_UTF8,
    TOO_LONG,
    Bad,
    Chunk,
    Decoder,
    Row,
    Run,
    Undecoded,
    in_runs,
)
from sharder.sources.readers.arrow import is_utf8
from sharder.sources.readers.columns import Keys, choose_keys
from sharder.sources.readers.stream import (
    Cut,
    FlawError,
    TextDecoder,
    TextStream,
    Window,
    bytes_holding,
    line_blocks,
    unix_lines,
)
from sharder.storage.files import File

_JSON = json.JSONDecoder(strict=False)  # This accepts raw control characters such as a tab in a string.
_OPENING = re.compile(r"(\s*\[)?")
_BETWEEN_VALUES = re.compile(r"[ \t\r\n,]*")
_ARRAY = re.compile(rb"\s*\[")
_OBJECT_OVER_LINES = re.compile(rb"\s*\{\s*[\r\n]")
_PANDAS_BY_COLUMN = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
# An error this close to the end of a window may only mean that the window ends inside a literal or an escape.
_LONGEST_LITERAL = 16

# The json module rejects an integer of over 4,300 digits, which msgspec would skip. Such an integer is found by looking
# at every 64th byte.
_DIGIT_STEP = 64
_MANY_DIGITS = re.compile(rb"[0-9]{64}")

_LINE_END = re.compile(rb"\r\n|\n|\r")
_OVERHANG_BYTES = 1 << 16  # This many extra bytes are read after a slice, which is enough to finish most lines.


class JsonFile:
    """Read a JSON file. Its first bytes show whether it has JSON lines, an array, or multi-line objects."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._stream = TextStream(file, reading)
        self.prefetcher = self._stream.prefetcher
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
        """Return the decoder for lines, or None if reading cannot start at an arbitrary byte of the stored file."""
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


def _parse(source: bytes) -> object:
    """Parse one JSON record. Return a Bad if it is not valid."""
    try:
        # Files that were joined with `cat` can have byte-order marks in the middle.
        return _JSON.decode(source.decode("utf-8", "surrogatepass").removeprefix("\ufeff"))
    except UnicodeDecodeError:
        return NOT_UTF8
    except json.JSONDecodeError as error:
        # Some of the parser's messages end in " at". Its `colno` would restart after the record's own line break.
        return Bad(f"the record is not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})")
    # The causes are a number with thousands of digits, or very deep nesting.
    except (ValueError, RecursionError) as error:
        return Bad(f"the record is not valid JSON ({error})")


@dataclass(frozen=True)
class _JsonLines(TextDecoder):
    """Decode one record from each line that is not blank."""

    keys: Keys

    def sources(self, data: bytes, rows: range) -> Iterator[tuple[int, bytes]]:
        """Yield the row number and the bytes of each record."""
        data = unix_lines(data)
        start = 0
        for number in rows:
            end = data.find(b"\n", start) + 1 or len(data)
            line = data[start:end]
            start = end
            if not line.isspace():
                yield number, line

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row | Run]:
        keys = self.keys
        decode = None if keys.whole_rows or keys.tested else _decoder_of_text(keys.kept[0])
        if not decode or len(data) > CHUNK_BYTES or _MANY_DIGITS.search(data[::_DIGIT_STEP]) or not is_utf8(data):
            yield from self.by_json_module(data, chunk.rows)
            return
        first, is_worth_trying = chunk.rows.start, True
        for lines in line_blocks(unix_lines(data)):
            texts = _texts_of(lines, decode) if is_worth_trying else [None] * len(lines)
            # If msgspec rejects most lines, for example because each has a NaN, do not parse the later lines twice.
            is_worth_trying = 2 * texts.count(None) <= max(2, len(lines)) and is_worth_trying
            numbers = np.arange(first, first + len(lines), dtype=np.int64)
            yield from in_runs(texts, numbers, partial(self._some_lines, lines, first))
            first += len(lines)

    def by_json_module(self, data: bytes, rows: range) -> Iterator[Row]:
        return (self.keys.row(number, _parse(source)) for number, source in self.sources(data, rows))

    def _some_lines(self, lines: list[bytes], first_row: int, first: int, stop: int) -> Iterator[Row]:
        return self.by_json_module(b"".join(lines[first:stop]), range(first_row + first, first_row + stop))


def _texts_of(lines: list[bytes], decode: Callable[[bytes], Any]) -> Sequence[bytes | None]:
    """Return the text of each line, or None for a line that `decode` rejects."""
    texts: list[bytes | None] = []
    records = map(decode, lines)
    while len(texts) < len(lines):
        try:
            # After an error, `texts` has the lines before the error, and `records` continues with the next line.
            texts.extend(map(str.encode, map(attrgetter("text"), records)))
        except (msgspec.DecodeError, ValueError, RecursionError):
            texts.append(None)
    return texts


@cache
def _decoder_of_text(key: str) -> Callable[[bytes], Any] | None:
    """Return a function that reads the string at `key` of a JSON object into the attribute `text` of its result."""
    try:
        record = msgspec.defstruct("Record", [("text", str)], rename={"text": key}, gc=False)
    except ValueError:  # msgspec does not support a key with a quote, a backslash or a control character.
        return None
    return msgspec.json.Decoder(record).decode


def _end_of_match(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _value_spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end offset of each JSON value.

    This always ends by raising JSONDecodeError where no further value can be parsed, even at the end of valid data.
    """
    text = data.decode("latin-1")  # Latin-1 has one character per byte, so the offsets are byte offsets.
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
    """Decode the elements of a JSON array, or objects that span several lines. Each value is one row."""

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
                detail = error.msg.removesuffix(" starting at")
                raise FlawError(error.pos, Bad(f"the JSON is truncated or not valid ({detail})")) from None
        if ends[-1] == len(data):  # The last value could be a number that continues in the next window.
            ends.pop()
        return Cut(ends[-1], len(ends) - 1)

    def _check_gap(self, data: bytes, start: int, end: int, expected: bytes) -> None:
        """Raise FlawError if the text between two elements of an array is not `expected`."""
        if self.is_array and data[start:end].strip() != expected:
            raise FlawError(end, Bad("the JSON is truncated or not valid (the array has a missing or extra comma)"))

    def sources(self, data: bytes, rows: range) -> Iterator[tuple[int, bytes]]:
        for number, (start, end) in zip(rows, _value_spans(data), strict=False):
            yield number, data[start:end]

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        return self.by_json_module(data, chunk.rows)


def _has_only_objects(record: object) -> bool:
    return isinstance(record, dict) and all(isinstance(value, dict) for value in record.values())


def _refuse_pandas_layout(name: str, reading: Reading) -> None:
    # A dotted --column shows that the user wants a nested value.
    if not any("." in column for column in reading.column):
        raise SharderError(
            f"{name} stores a table column by column, which is the default layout of pandas. sharder needs one record "
            'for each row. Write the file again with: df.to_json(path, orient="records", lines=True)'
        )


@dataclass(frozen=True)
class _ByOffset(Decoder):
    """Decode whole lines with the decoder `by_line`, and number the rows by byte offset instead of by line."""

    by_line: Decoder
    ends_with_a_long_line: bool  # If this is true, a line that is over the size limit starts right after the data.

    def place(self, row: int) -> str:
        return f"{self.name}, the line at byte {row - BYTE_ROW}"

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row | Run]:
        numbers = chunk.rows.start + _line_starts(data)
        lines = data.removeprefix(codecs.BOM_UTF8) if chunk.rows.start == BYTE_ROW else data
        for row in self.by_line.rows(lines, replace(chunk, rows=range(len(numbers)))):
            if isinstance(row, Run):
                yield replace(row, numbers=numbers[row.numbers])
            else:
                yield numbers.item(row[0]), row[1], row[2]
        if self.ends_with_a_long_line:
            yield chunk.rows.start + len(data), TOO_LONG, ()


def _line_starts(data: bytes) -> NDArray[np.int64]:
    codes = np.frombuffer(data, np.uint8)
    is_start = np.ones(len(codes), np.bool_)
    is_start[1:] = codes[:-1] == ord("\n")
    if b"\r" in data:
        is_start[1:] |= (codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))
    return np.flatnonzero(is_start).astype(np.int64, copy=False)


def slice_of_lines(file: File, by_line: Decoder, stored: range) -> Iterator[Chunk]:
    """Yield one chunk with the lines that start in the byte range `stored`, or nothing if no line starts in it."""
    base = max(0, stored.start - 1)  # The previous byte shows whether a line starts exactly at `stored.start`.
    data = file.read(base, min(file.size, stored.stop + _OVERHANG_BYTES))
    limit = stored.stop - base
    first = _after_line_end(data, 0) if stored.start else 0
    if first is None or first >= limit:
        return
    data, end = _read_to_line_end(file, base, data, limit)
    is_too_long = end is None
    if end is None:  # The last line is too long, so the data stops before that line.
        end = max(first, data.rfind(b"\n", 0, limit) + 1, data.rfind(b"\r", 0, limit) + 1)
    on_disk = None if file.is_remote else (file, base + first)
    content = Undecoded(_ByOffset(file.name, by_line, is_too_long), memoryview(data)[first:end], on_disk)
    yield Chunk(content, range(BYTE_ROW + base + first, BYTE_ROW + stored.stop), stored.stop)


def _read_to_line_end(file: File, base: int, data: bytes, limit: int) -> tuple[bytes, int | None]:
    """Extend `data` to the end of the line that contains the byte before `limit`.

    Return the data and the offset at which that line ends. The offset is None if the line is over the size limit.
    """
    while True:
        end = _after_line_end(data, limit - 1)
        if end is not None and end < len(data):  # A final \r could be the first half of \r\n.
            return data, end
        if base + len(data) == file.size:
            return data, len(data)
        if len(data) > limit + MAX_RECORD_BYTES:
            return data, None
        data += file.read(base + len(data), min(file.size, base + 2 * len(data)))


def _after_line_end(data: bytes, start: int) -> int | None:
    found = _LINE_END.search(data, start)
    return found.end() if found else None
