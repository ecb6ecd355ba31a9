"""CSV and TSV. Every cell stays the string that it is, and rows are numbered by the line on which they begin."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import NOT_UTF8, Bad, Chunk, Row, TextColumn
from sharder.sources.readers import columns
from sharder.sources.readers.columns import Column
from sharder.sources.readers.dialect import HEAD_ROWS, Header, find_header
from sharder.sources.readers.stream import Cut, TextDecoder, TextStream, Window, bytes_holding, count_lines
from sharder.sources.storage import File


@cache
def _whole_records(separator: str) -> re.Pattern[bytes]:
    """Finds record ends as the csv module does, without making cells: a quote is special only where a cell starts."""
    cell = rf'(?:"(?:[^"]++|"")*+"|(?!"))[^{re.escape(separator)}\r\n]*+'
    return re.compile(rf"(?:{cell}(?:{re.escape(separator)}{cell})*+(?:\r\n|\n|\r(?!\Z)))*+".encode())


@dataclass(frozen=True)
class Table(TextDecoder):
    """Decodes the rows below a header."""

    header: Header
    text_at: int
    tested_at: tuple[int, ...]

    def cut(self, window: Window) -> Cut:
        dialect = self.header.dialect
        if window.is_last or not dialect.quotes or b'"' not in window.data:
            return super().cut(window)
        records = _whole_records(dialect.separator).match(window.data)
        assert records  # if only of nothing
        return Cut(records.end(), count_lines(window.data, records.end()))

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        for lines, cells in self.header.dialect.records(data):
            number = chunk.rows.start + lines.start
            if number > self.header.line:
                yield self._row(number, cells)

    def _row(self, number: int, cells: list[str] | Bad) -> Row:
        if isinstance(cells, Bad):
            return number, cells, ()
        width = len(self.header.names)
        if len(cells) < width or any(cells[width:]):
            hint = f"is a cell with {self.header.dialect.separator!r} or a line break in it not quoted?"
            return number, Bad(f"the row has {len(cells)} cells and the header {width}; {hint}"), ()
        try:
            return number, cells[self.text_at].encode(), [cells[at] for at in self.tested_at]
        except UnicodeEncodeError:
            return number, NOT_UTF8, ()

    def swallowing_row(self, data: bytes, chunk: Chunk) -> int | None:
        """The first row of a TSV with a quoted cell that runs on through lines that would each be a row."""
        num_tabs = len(self.header.names) - 1
        if self.header.dialect.separator != "\t" or not num_tabs:
            return None
        source_lines = data.splitlines()
        for lines, _ in self.header.dialect.records(data):
            spanned = [source_lines[line] for line in lines if source_lines[line]]
            if len(spanned) > 1 and all(line.count(b"\t") >= num_tabs for line in spanned):
                return chunk.rows.start + lines.start
        return None


class DelimitedFile:
    """A CSV or TSV file whose header has been found. An empty one has none, and no rows."""

    def __init__(self, file: File, reading: Reading, is_tsv: bool) -> None:
        self._stream = TextStream(file, reading)
        self._table: Table | None = None
        self.column: TextColumn | None = None
        head = self._stream.head(lambda data: data.count(b"\n") + data.count(b"\r") > HEAD_ROWS)
        header = find_header(head, reading, is_tsv)
        if header is None:
            if head.strip(b" \t\r\n,;|"):
                raise SharderError(f"{file.name} has no header row. Add one that names the text's column.")
            return
        if re.search("[\udc80-\udcff]", "".join(header.names)):
            raise SharderError(f"{file.name}, line {header.line + 1}: {NOT_UTF8.reason}.")
        found = [Column((name,)) for name in header.names]
        try:
            self.column = columns.text_column(file.name, reading, found)
        except SharderError as error:
            advice = f"Line {header.line + 1} was taken for the header; if it is a title, delete it."
            raise SharderError(f"{error} {advice}") from None
        if header.is_below_a_full_row:
            doubt = f"In {file.name}, line {header.line + 1} is taken for the header, and the rows above it for titles."
            self.column = replace(self.column, doubt=doubt)
        tested = [found.index(column) for column in columns.tested_columns(file.name, reading, found)]
        self._table = Table(file.name, header, header.names.index(self.column.name), tuple(tested))

    def chunks(self, start: Cursor, chunk_bytes: int | None = None) -> Iterator[Chunk]:
        if self._table:
            yield from self._stream.chunks(self._table, start, chunk_bytes)

    def record(self, at: Cursor) -> dict[str, object]:
        data, rows = bytes_holding(self.chunks(at), at.row)
        assert self._table
        header = self._table.header
        cells = next(cells for lines, cells in header.dialect.records(data) if rows.start + lines.start == at.row)
        return {} if isinstance(cells, Bad) else dict(zip(header.names, cells, strict=False))
