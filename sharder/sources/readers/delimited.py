"""CSV and TSV. Every cell stays the string that it is, and rows are numbered by the line on which they begin."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, takewhile

from sharder.doubts import Doubt, refuse
from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.remote.file_errors import BadRecordError
from sharder.remote.storage import File
from sharder.safe_text import get_logger
from sharder.sources.chunks import MAX_RECORD_BYTES, NOT_UTF8, TOO_LONG, Bad, Chunk, Row, TextColumn
from sharder.sources.readers import columns
from sharder.sources.readers.columns import Column
from sharder.sources.readers.dialect import (
    HEAD_ROWS,
    OPEN_QUOTE,
    QUOTES_ADVICE,
    UNCLOSED_QUOTE,
    Dialect,
    Header,
    find_header,
)
from sharder.sources.readers.stream import Cut, FlawError, TextDecoder, TextStream, Window, bytes_holding, count_lines

log = get_logger(__name__)

_ROWS_MEASURED = 500


@cache
def _whole_records(dialect: Dialect) -> re.Pattern[bytes]:
    """Finds record ends as `Dialect.records` does, without making cells."""
    separator, spaces = re.escape(dialect.separator), " *+" if dialect.is_spaced else ""
    quoted, other = r'"(?:[^"]++|"")*+"', rf"[^{separator}\r\n]"
    cell = rf'{spaces}(?:{quoted}|(?!"){other}*+)'
    line_end = r"(?:\r\n|\n|\r(?!\Z))"
    record = rf"{cell}(?:{separator}{cell})*+{line_end}"
    spoilt_line = rf"(?=(?:{cell}{separator})*+{spaces}{quoted}{other})[^\r\n]*+{line_end}"
    return re.compile(rf"(?:{record}|{spoilt_line})*+".encode())


@dataclass(frozen=True)
class Table(TextDecoder):
    """Decodes the rows below a header."""

    header: Header
    text_at: int | None  # None where whole rows are read
    kept_at: dict[str, int]  # of those, by the name in the record
    tested_at: tuple[int, ...]
    allowed: tuple[str, ...]

    def cut(self, window: Window) -> Cut:
        dialect = self.header.dialect
        if window.is_last or not dialect.quotes or b'"' not in window.data:
            return super().cut(window)
        records = _whole_records(dialect).match(window.data)
        assert records  # if only of nothing
        if not records.end() and len(window.data) > MAX_RECORD_BYTES:
            raise FlawError(0, f"{TOO_LONG.reason}, or {UNCLOSED_QUOTE} ({QUOTES_ADVICE})")
        return Cut(records.end(), count_lines(window.data, records.end()))

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        is_tsv = self.header.dialect.separator == "\t"
        source_lines = cache(data.splitlines)
        for lines, cells in self.header.dialect.records(data):
            number = chunk.rows.start + lines.start
            if number <= self.header.line:
                continue
            if cells is OPEN_QUOTE and number >= chunk.first_row:
                self._refuse_open_quote(number)
            row = self._row(number, cells)
            # In prose, commas make many a line look like a row. So in CSV the record must be a bad one too.
            is_suspect = is_tsv or (isinstance(row[1], Bad) and len(self.header.names) > 1)
            if len(lines) > 1 and is_suspect and number >= chunk.first_row:
                self._refuse_swallowed_rows(number, source_lines()[lines.start : lines.stop])
            yield row

    def _row(self, number: int, cells: list[str] | Bad) -> Row:
        if isinstance(cells, Bad):
            return number, cells, ()
        width = len(self.header.names)
        if len(cells) < width or any(cells[width:]):
            hint = f"is a cell with {self.header.dialect.separator!r} or a line break in it not quoted?"
            return number, Bad(f"the row has {len(cells)} cells and the header {width}; {hint}"), ()
        tested = [cells[at] for at in self.tested_at]
        try:
            if self.text_at is not None:
                return number, cells[self.text_at].encode(), tested
            return number, {name: cells[at].encode().decode() for name, at in self.kept_at.items()}, tested
        except UnicodeEncodeError:
            return number, NOT_UTF8, ()

    def _refuse_open_quote(self, number: int) -> None:
        """Stop even under --on-error skip, because the rest of the cell would be read as rows."""
        doubt = Doubt(
            "open-quote",
            f"{self.place(number)}: {OPEN_QUOTE.reason}. Add the closing quote, or double a quote inside the cell. "
            "--on-error skip could leave out only "
            "this line, and would read any further lines of the cell as rows.",
        )
        if doubt.word not in self.allowed:
            raise BadRecordError(self.name, str(doubt))

    def _refuse_swallowed_rows(self, number: int, lines: list[bytes]) -> None:
        """Of one record's lines. Code that is indented with tabs looks like no row, since it has no first cell."""
        separator, width = self.header.dialect.separator.encode(), len(self.header.names)
        first, *later = (line for line in lines if line)
        like_rows = [line for line in later if line.count(separator) >= width - 1 and not line.startswith(separator)]
        if first.count(separator) >= width - 1 and 2 * len(like_rows) > len(later):
            message = (
                f"{self.place(number)}: a quoted cell runs on through lines that look like rows of their own. "
                "If quotes are just text in this file, add --no-quotes."
            )
            refuse([Doubt("quoted-rows", message)], self.allowed)


class DelimitedFile:
    """A CSV or TSV file whose header has been found. An empty one has none, and no rows."""

    def __init__(self, file: File, reading: Reading, is_tsv: bool) -> None:
        self._stream = TextStream(file, reading)
        self.ahead = self._stream.ahead
        self._table: Table | None = None
        self.column: TextColumn | None = None
        self.top_rows: list[tuple[int, list[str] | Bad]] = []  # the titles and the header, each with its line
        head = self._stream.head(lambda data: data.count(b"\n") + data.count(b"\r") > HEAD_ROWS)
        header = find_header(head, reading, is_tsv)
        if header is None:
            if head.strip(b" \t\r\n,;|"):
                raise SharderError(f"{file.name} has no header row. Add one that names the text's column.")
            return
        if re.search("[\udc80-\udcff]", "".join(header.names)):
            raise SharderError(f"{file.name}, line {header.line + 1}: {NOT_UTF8.reason}.")
        top = takewhile(lambda record: record[0].start <= header.line, header.dialect.records(head))
        self.top_rows = [(lines.start, cells) for lines, cells in top]
        found = [Column((name,)) for name in header.names]
        text_at, kept_at = None, {}
        if reading.whole_rows:
            if header.is_below_a_full_row and not reading.allows_everything:
                log.warning("%s", _about_titles(file.name, header))
            kept_at = _places_by_name(header.names, columns.kept_columns(file.name, reading, found))
        else:
            self.column = _text_column(file.name, reading, header, head)
            text_at = header.names.index(self.column.name)
        tested_at = tuple(found.index(column) for column in columns.tested_columns(file.name, reading, found))
        self._table = Table(file.name, header, text_at, kept_at, tested_at, reading.allow)

    def chunks(self, start: Cursor, chunk_bytes: int | None = None) -> Iterator[Chunk]:
        if self._table:
            yield from self._stream.chunks(self._table, start, chunk_bytes)

    def record(self, at: Cursor) -> dict[str, object]:
        data, rows = bytes_holding(self.chunks(at), at.row)
        assert self._table
        header = self._table.header
        cells = next(cells for lines, cells in header.dialect.records(data) if rows.start + lines.start == at.row)
        return {} if isinstance(cells, Bad) else dict(zip(header.names, cells, strict=False))


def _text_column(name: str, reading: Reading, header: Header, head: bytes) -> TextColumn:
    has_likely_name = bool(columns.candidates(reading, header.names))
    try:
        found = _measured_columns(header, head) if has_likely_name else [Column((each,)) for each in header.names]
        column = columns.text_column(name, reading, found)
    except SharderError as error:
        if has_likely_name:  # so it is a header
            raise
        advice = (
            f"Line {header.line + 1} was taken for the header. If it is a title, delete it; if it is data, add a "
            "header above it that names the text's column."
        )
        raise SharderError(f"{error} {advice}") from None
    return replace(column, warning=_about_titles(name, header)) if header.is_below_a_full_row else column


def _measured_columns(header: Header, head: bytes) -> list[Column]:
    """Return the table's columns, each with the length of its cells at the start of the file."""
    lengths = [0] * len(header.names)
    for lines, cells in islice(header.dialect.records(head), _ROWS_MEASURED):
        if lines.start <= header.line:
            continue
        if cells is OPEN_QUOTE:  # the head probably ends within this cell, whose lines are not rows
            break
        if not isinstance(cells, Bad):
            for at, cell in enumerate(cells[: len(lengths)]):
                lengths[at] += len(cell)
    return [Column((name,), "strings", length) for name, length in zip(header.names, lengths, strict=True)]


def _about_titles(name: str, header: Header) -> str:
    return f"In {name}, line {header.line + 1} is taken for the header, and the rows above it for titles."


def _places_by_name(names: list[str], kept: tuple[Column, ...]) -> dict[str, int]:
    """Without outer spaces. A name that comes again gets its column's number, as in "answer.3"."""
    wanted = {column.name for column in kept}
    places: dict[str, int] = {}
    for at, name in enumerate(names):
        if name in wanted:
            key = name.strip()
            places[f"{key}.{at}" if key in places else key] = at
    return places
