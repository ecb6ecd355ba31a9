"""How a CSV or TSV file is written: its separator and quoting, and which of its first rows is the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from sharder.folder.recipe import Reading
from sharder.sources.chunks import MAX_RECORD_BYTES, Bad
from sharder.sources.readers import columns
from sharder.sources.readers.stream import unix_lines

HEAD_ROWS = 40  # the header is among the first half of these, and is held against the rest
_DECLARED_SEPARATOR = re.compile(rb'"?sep=([\t -~])"?[,;]*[\r\n]', re.IGNORECASE)  # Excel's first line
_NUMERIC = re.compile(r"\s*[-+]?\.?\d[\d.,:/ -]*")


@dataclass(frozen=True)
class Record:
    """One row of a table."""

    lines: range  # counted from 0 in the data
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=1)


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: bool

    def records(self, data: bytes) -> Iterator[tuple[range, list[str] | Bad]]:
        """The lines and cells of each row that is not blank. Bytes that are not UTF-8 come out as surrogates."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES + 1))
        text = io.TextIOWrapper(io.BytesIO(unix_lines(data)), "utf-8", "surrogateescape", newline="\n")
        reader = csv.reader(
            text, delimiter=self.separator, quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE, strict=True
        )
        while True:
            first_line = reader.line_num
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                reason = (
                    f"a quoted cell is not closed where it should be ({error}; if quotes are text, add --no-quotes)"
                )
                yield range(first_line, reader.line_num), Bad(reason)
            else:
                if cells == [""] or any(cell and not cell.isspace() for cell in cells):
                    yield range(first_line, reader.line_num), cells


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    line: int
    names: list[str]


@dataclass(frozen=True, order=True, kw_only=True)
class _Faults:
    """What speaks against a row as the header. The fields are in order of weight, and the least is best."""

    names_no_text: bool
    is_unlike_those_below: bool
    is_one_cell_or_names_text: bool  # among rows that name no text, one of several cells makes the better message
    line: int
    narrowness: int
    separator_rank: int


def find_header(head: bytes, reading: Reading, is_tsv: bool) -> Header | None:
    """The first row that names the text and is as wide as those below, under the likeliest separator."""
    separators = "\t,;|" if is_tsv else ",;\t|"
    if declared := _DECLARED_SEPARATOR.match(head):
        separators = declared[1].decode()
    options: list[tuple[_Faults, Header]] = []
    for separator_rank, separator in enumerate(separators):
        dialect = Dialect(separator, reading.quotes)
        rows = _first_rows(head, dialect)
        for at, row in enumerate(rows[: HEAD_ROWS // 2]):
            above, below = rows[:at], rows[at + 1 :]
            if reading.strict and above and not _are_titles(above, row, below, reading):
                continue
            names_text = bool(columns.candidates(reading, row.cells))
            faults = _Faults(
                names_no_text=not names_text,
                is_unlike_those_below=not _heads(row, below) if below else bool(above),
                is_one_cell_or_names_text=names_text or row.width == 1,
                line=row.lines.start,
                narrowness=-row.width,
                separator_rank=separator_rank,
            )
            options.append((faults, Header(dialect, row.lines.start, row.cells[: row.width])))
    if not options:
        return None
    return min(options, key=lambda option: option[0])[1]


def _first_rows(head: bytes, dialect: Dialect) -> list[Record]:
    records = islice(dialect.records(head), HEAD_ROWS)
    rows = [Record(lines, cells) for lines, cells in records if not isinstance(cells, Bad)]
    return [row for row in rows if row.lines.start > 0 or not row.cells[0].lower().startswith("sep=")]


def _heads(row: Record, below: list[Record]) -> bool:
    """Whether at least half of the rows below fit under it."""
    fitting = [each for each in below if len(each.cells) >= row.width and not any(each.cells[row.width :])]
    return 2 * len(fitting) >= len(below)


def _are_titles(above: list[Record], row: Record, below: list[Record], reading: Reading) -> bool:
    """Whether the rows above this one are no part of the table. If they may be, this one may be data."""
    if _NUMERIC.fullmatch(row.cells[0]) or not _heads(row, below):
        return False
    if all(each.width < row.width for each in above):
        return bool(below) or all(cell.strip().isidentifier() for cell in row.cells)
    # A row above is as wide, and so could be the header itself. It takes some sign that it is not.
    if not below:
        return False
    follows_a_gap = above[-1].lines.stop < row.lines.start and row.lines.stop == below[0].lines.start
    if follows_a_gap and len(above) <= 5:
        return True
    if row.width == 1:
        is_named = bool(columns.named((reading.column or ("text",))[0], row.cells))
        return is_named and len(above) <= 3 and all(_reads_as_a_title(each) for each in above)
    return any(_names_numbers(at, above, row, below) for at in range(row.width))


def _reads_as_a_title(row: Record) -> bool:
    return " " in row.cells[0].strip() and not columns.candidates(Reading(), row.cells)


def _names_numbers(at: int, above: list[Record], row: Record, below: list[Record]) -> bool:
    """Whether that cell is a word over a column of numbers, which begins just below it."""

    def is_numeric(each: Record) -> bool:
        return at < len(each.cells) and bool(_NUMERIC.fullmatch(each.cells[at]))

    is_word = row.cells[at].strip().replace(" ", "_").isidentifier()
    is_missing = row.cells[at].strip().lower() in ("na", "nan", "none", "null", "unknown")
    return is_word and not is_missing and all(map(is_numeric, below)) and not any(map(is_numeric, above[1:]))
