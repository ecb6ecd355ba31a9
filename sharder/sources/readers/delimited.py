"""CSV and TSV. Every cell stays the string that it is, and rows are numbered by the line on which they begin."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import MAX_RECORD_BYTES, NOT_UTF8, Bad, Chunk, Row, bytes_holding
from sharder.sources.readers import columns
from sharder.sources.readers.stream import Lines, Stream, count_lines, unix_lines
from sharder.sources.storage import File

_HEADER_WITHIN_ROWS = 20


@cache
def _whole_records(delimiter: str) -> re.Pattern[bytes]:
    """Finds record ends as the csv module does, without making cells: a quote is special only where a cell starts."""
    cell = rf'(?:"(?:[^"]++|"")*+"|(?!"))[^{re.escape(delimiter)}\r\n]*+'
    return re.compile(rf"(?:{cell}(?:{re.escape(delimiter)}{cell})*+(?:\r\n|\n|\r(?!\Z)))*+".encode())


def _records(data: bytes, delimiter: str) -> Iterator[tuple[int, list[str] | Bad]]:
    """Each record with the line on which it begins. Bytes that are not UTF-8 come out as surrogates."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES + 1))
    lines = io.TextIOWrapper(io.BytesIO(unix_lines(data)), "utf-8", "surrogateescape", newline="\n")
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        line = reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, Bad(f"a quoted cell is not closed where it should be ({error})")
        else:
            if cells == [""] or any(cell and not cell.isspace() for cell in cells):
                yield line, cells


@dataclass(frozen=True)
class _Table(Lines):
    name: str
    delimiter: str
    header_line: int
    names: tuple[str, ...]
    wanted: tuple[int, ...]  # the text's cell, then those that --where tests

    def cut(self, data: bytes, final: bool) -> tuple[int, int]:
        if final or b'"' not in data:
            return super().cut(data, final)
        end = _whole_records(self.delimiter).match(data).end()  # type: ignore[union-attr]
        return end, count_lines(data, end)

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        for line, cells in _records(data, self.delimiter):
            if (number := chunk.rows.start + line) > self.header_line:
                yield (number, cells, ()) if isinstance(cells, Bad) else self._row(number, cells)

    def _row(self, number: int, cells: list[str]) -> Row:
        if len(cells) < len(self.names) or any(cells[len(self.names) :]):
            hint = f"; is a cell with {self.delimiter!r} or a line break in it not quoted?"
            return number, Bad(f"the row has {len(cells)} cells and the header {len(self.names)}{hint}"), ()
        try:
            return number, cells[self.wanted[0]].encode(), [cells[at] for at in self.wanted[1:]]
        except UnicodeEncodeError:
            return number, NOT_UTF8, ()


def _header(head: bytes, reading: Reading, delimiters: str) -> tuple[str, int, list[str]] | None:
    """The delimiter, line and cells of the header: the first row that names the text and is as wide as those below."""
    options = []
    for preference, delimiter in enumerate(delimiters):
        records = islice(_records(head, delimiter), 2 * _HEADER_WITHIN_ROWS)
        rows = [(line, cells) for line, cells in records if not isinstance(cells, Bad)]
        rows = [(line, cells) for line, cells in rows if not cells[0].lower().startswith("sep=") or line]
        for at, (line, cells) in enumerate(rows[:_HEADER_WITHIN_ROWS]):
            width = max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=1)
            below = [len(row) >= width and not any(row[width:]) for _, row in rows[at + 1 :]]
            fits = 2 * sum(below) >= len(below) and (bool(below) or not at)
            named = bool(columns.candidates(reading, cells))
            options.append((not named, not fits, named or width == 1, line, -width, preference, cells[:width]))
    if not options:
        return None
    *_, line, _, preference, cells = min(options)
    return delimiters[preference], line, cells


class DelimitedFile:
    def __init__(self, file: File, reading: Reading) -> None:
        self._stream = Stream(file, reading)
        head = self._stream.head(lambda data: data.count(b"\n") + data.count(b"\r") > 2 * _HEADER_WITHIN_ROWS)
        declared = re.match(rb'"?sep=([\t -~])"?[,;]*[\r\n]', head, re.IGNORECASE)
        delimiters = declared[1].decode() if declared else "\t,;|" if ".tsv" in file.name.lower() else ",;\t|"
        self._table = None
        if header := _header(head, reading, delimiters):
            delimiter, line, names = header
            if re.search("[\udc80-\udcff]", "".join(names)):
                raise SharderError(f"{file.name}, line {line + 1}: {NOT_UTF8.reason}.")
            wanted = (
                columns.text_column(file.name, reading, names),
                *columns.tested_columns(file.name, reading, names),
            )
            self._table = _Table(file.name, delimiter, line, tuple(names), tuple(map(names.index, wanted)))
        elif head.strip(b" \t\r\n,;|"):
            raise SharderError(f"{file.name} has no header row. Add one that names the text's column.")

    def chunks(self, start: Cursor) -> Iterator[Chunk]:
        return self._stream.chunks(self._table, start) if self._table else iter(())

    def record(self, at: Cursor) -> dict[str, Any]:
        data, rows = bytes_holding(self.chunks(at), at.row)
        assert self._table
        cells = dict(_records(data, self._table.delimiter))[at.row - rows.start]
        return {} if isinstance(cells, Bad) else dict(zip(self._table.names, cells, strict=False))
