"""How a CSV or TSV file is written: its separator and quoting, and which of its first rows is the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from sharder.folder.recipe import Reading
from sharder.sources.chunks import MAX_RECORD_BYTES, Bad
from sharder.sources.readers import columns
from sharder.sources.readers.stream import unix_lines

HEAD_ROWS = 40  # the header is among the first half of these, and is held against the rest
UNCLOSED_QUOTE = "a quoted cell is not closed where it should be"
QUOTES_ADVICE = "if quotes are text, add --no-quotes"
# The first line of a cell that may have more lines. Nothing shows which of the following lines belong to the cell.
OPEN_QUOTE = Bad(f"{UNCLOSED_QUOTE} ({QUOTES_ADVICE})")
_DECLARED_SEPARATOR = re.compile(rb'"?sep=([\t -~])"?[,;]*[\r\n]', re.IGNORECASE)  # Excel's first line
_NUMERIC = re.compile(r"\s*[-+]?\.?\d[\d.,:/ -]*")
_TITLE = re.compile(r"^#|: |\b(19|20)\d\d\b")  # a comment, a "key: value" or a year


@dataclass(frozen=True)
class TableRow:
    """One of a table's first rows."""

    lines: range  # counted from 0 in the data
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=1)

    @property
    def has_only_names(self) -> bool:
        """Whether each cell is empty, or a word such as `doc_id`."""
        return all(not cell.strip() or cell.strip().isidentifier() for cell in self.cells)


@dataclass(frozen=True)
class Dialect:
    """What stands between a table's cells, and whether quotes enclose a cell or are just text."""

    separator: str
    quotes: bool
    is_spaced: bool = False  # whether a space follows each separator, and is no part of the cell

    def records(self, data: bytes) -> Iterator[tuple[range, list[str] | Bad]]:
        """The lines and cells of each row that is not blank. Bytes that are not UTF-8 come out as surrogates.

        A row with a misplaced or missing quote gives a Bad for its first line, and reading goes on at the next line.
        """
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES + 1))
        lines = io.TextIOWrapper(io.BytesIO(unix_lines(data)), "utf-8", "surrogateescape", newline="\n").readlines()
        first = 0
        while first < len(lines):
            start = first
            reader = csv.reader(
                chain(map(lines.__getitem__, range(start, len(lines))), ["\n"]),  # an open cell always has a next line
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
                skipinitialspace=self.is_spaced,
                strict=True,
            )
            try:
                for cells in reader:
                    if cells == [""] or any(cell and not cell.isspace() for cell in cells):
                        yield range(first, start + reader.line_num), cells
                    first = start + reader.line_num
            except csv.Error as error:
                is_open = start + reader.line_num > first + 1 or lines[first].count('"') % 2 == 1
                bad = Bad(f"{UNCLOSED_QUOTE} ({error}; {QUOTES_ADVICE})")
                yield range(first, first + 1), OPEN_QUOTE if is_open and lines[first].endswith("\n") else bad
                first += 1


@dataclass(frozen=True)
class Header:
    """A row that is, or may be, a table's header."""

    dialect: Dialect
    line: int
    names: list[str]
    fits_those_below: bool
    is_below_a_full_row: bool  # so that it could also be the first row of data


def find_header(head: bytes, reading: Reading, is_tsv: bool) -> Header | None:
    """The first row that names the text and is as wide as those below, under the likeliest separator."""
    separators = "\t,;|" if is_tsv else ",;\t|"
    if declared := _DECLARED_SEPARATOR.match(head):
        separators = declared[1].decode()
    lines = head.splitlines()
    options = [
        each
        for separator in separators
        for is_spaced in (True, False)
        for each in _possible_headers(head, Dialect(separator, reading.quotes, is_spaced), reading)
        if not is_spaced or _has_a_space_after_each(separator, lines[each.line])
    ]
    naming = [each for each in options if columns.candidates(reading, each.names)]
    # Where none names the text, this ends in an error, which should list the table's columns and not its title.
    options = naming or [each for each in options if len(each.names) > 1] or options
    options = [each for each in options if each.fits_those_below] or options
    return min(options, key=lambda each: (each.line, -len(each.names)), default=None)


def _has_a_space_after_each(separator: str, line: bytes) -> bool:
    line = line.rstrip(f" {separator}".encode())
    return line.count(separator.encode()) == line.count(f"{separator} ".encode()) > 0


def _possible_headers(head: bytes, dialect: Dialect, reading: Reading) -> Iterator[Header]:
    records = islice(dialect.records(head), HEAD_ROWS)
    rows = [TableRow(lines, cells) for lines, cells in records if not isinstance(cells, Bad)]
    rows = [row for row in rows if row.lines.start > 0 or not row.cells[0].lower().startswith("sep=")]
    for at, row in enumerate(rows[: HEAD_ROWS // 2]):
        above, below = rows[:at], rows[at + 1 :]
        fits = _fits_rows_below(row, below) if below else not above
        if above and not _may_follow_titles(row, above, below, reading):
            continue
        is_below_a_full_row = any(each.width >= row.width for each in above)
        yield Header(dialect, row.lines.start, row.cells[: row.width], fits, is_below_a_full_row)


def _fits_rows_below(row: TableRow, below: list[TableRow]) -> bool:
    """Whether at least half of the rows below fit under it."""
    fitting = [each for each in below if len(each.cells) >= row.width and not any(each.cells[row.width :])]
    return 2 * len(fitting) >= len(below)


def _may_follow_titles(row: TableRow, above: list[TableRow], below: list[TableRow], reading: Reading) -> bool:
    """Whether all rows above this one are titles. If one of them could be the header, this one could be data."""
    if not _fits_rows_below(row, below) or not (below or row.has_only_names):
        return False
    if all(_is_too_narrow_to_head(each, row) for each in above):
        return True
    # Otherwise this row must look like nothing but a header, and there must be some sign that the table begins here.
    if not row.has_only_names or not any(columns.named(name, row.cells) for name in reading.column or ["text"]):
        return False
    return (
        bool(reading.column)
        or _follows_a_gap(row, above, below)
        or _TITLE.search(" , ".join(above[0].cells)) is not None
        or (len(above) == 1 and _stands_out(row, above[0], below))
    )


def _is_too_narrow_to_head(title: TableRow, row: TableRow) -> bool:
    """A header can lack one name, as that of R's row labels."""
    if title.has_only_names and title.width > 1:
        return title.width < row.width - 1
    return title.width < row.width


def _follows_a_gap(row: TableRow, above: list[TableRow], below: list[TableRow]) -> bool:
    """A blank line above it, in a file that does not have one after every row."""
    return bool(below) and above[-1].lines.stop < row.lines.start and row.lines.stop == below[0].lines.start


def _stands_out(row: TableRow, title: TableRow, below: list[TableRow]) -> bool:
    """Whether it is one word over a column of prose, or has a name over a column of numbers."""
    if not below:
        return False
    if row.width == 1:
        return all(" " in each.cells[0] for each in below) or " " in title.cells[0]
    columns_below = zip(*(each.cells for each in below), strict=False)
    return not title.has_only_names and any(all(map(_NUMERIC.fullmatch, cells)) for cells in columns_below)
