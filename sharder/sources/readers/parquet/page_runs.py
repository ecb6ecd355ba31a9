"""Cutting the text of a large row group at its pages, going by their headers, so that workers can unpack it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sharder.remote.read_ahead import Reader
from sharder.sources.readers.parquet.page_headers import (
    DATA_V1,
    DATA_V2,
    DELTA_LENGTH,
    DICTIONARY,
    MOST_HEADER_BYTES,
    PLAIN,
    PageHeader,
    parse_header,
)

_USUAL_HEADER_BYTES = 1024
_ROW_BYTES = 200  # that a row counts for at least, as its tokens and index entry take room too


@dataclass(frozen=True)
class PageRun:
    """Consecutive pages that can be decoded without any others. A dictionary stays with all that point into it."""

    rows: range
    span: range
    unpacked_bytes: int = 0
    parts: tuple[bytes, ...] = ()  # its bytes, if they are kept
    num_entries: int = 0  # of its dictionary
    num_indices: int = 0  # that point into that

    @property
    def may_repeat(self) -> bool:
        return self.num_indices != self.num_entries

    @property
    def weight(self) -> int:
        return max(self.unpacked_bytes, len(self.span), _ROW_BYTES * len(self.rows))

    def joined_with(self, later: "PageRun") -> "PageRun":
        rows, span = range(self.rows.start, later.rows.stop), range(self.span.start, later.span.stop)
        unpacked_bytes, num_indices = self.unpacked_bytes + later.unpacked_bytes, self.num_indices + later.num_indices
        num_entries = self.num_entries + later.num_entries
        return PageRun(rows, span, unpacked_bytes, self.parts + later.parts, num_entries, num_indices)


def page_runs(reader: Reader, span: range, rows: range, usual_bytes: int, most_bytes: int) -> Iterator[PageRun]:
    """Of a column that is nested in no other. They end early, before a run that is too large or is not understood."""
    run = PageRun(rows[:0], span[:0])
    for header, page in _pages(reader, span, rows.start, most_bytes):
        if header.kind == DICTIONARY and page.span.start == span.start:
            page = replace(page, num_entries=header.num_values)
        elif header.kind not in (DATA_V1, DATA_V2) or header.num_values < 0 or page.rows.stop > rows.stop:
            return
        elif header.points_into_dictionary and run.num_entries:
            page = replace(page, num_indices=header.num_values)
        elif header.encoding not in (PLAIN, DELTA_LENGTH):  # in the others, a page's size says little of its text's
            return
        elif run.rows and run.weight + page.weight > usual_bytes:
            yield run
            run = PageRun(page.rows[:0], page.span[:0])
        run = run.joined_with(page)
        if run.weight > most_bytes:
            return
    if run.rows and run.span.stop == span.stop:
        yield run


def _pages(reader: Reader, span: range, row: int, most_bytes: int) -> Iterator[tuple[PageHeader, PageRun]]:
    """A download passes only once, so its bytes are kept. Of a local file, only the headers are read."""
    reader.seek(span.start)
    head = b""  # what has been read of the span
    while span:
        for length in (_USUAL_HEADER_BYTES, MOST_HEADER_BYTES):
            head += reader.read(max(0, min(length, len(span)) - len(head)))
            if header := parse_header(head):
                break
        if header is None or (num_bytes := header.num_bytes + header.stored_bytes) > min(len(span), most_bytes):
            return
        parts: tuple[bytes, ...] = ()
        if reader.ahead:
            parts = (head[:num_bytes], reader.read(max(0, num_bytes - len(head))))
        else:
            reader.seek(max(0, num_bytes - len(head)), io.SEEK_CUR)
        rows = range(row, row if header.kind == DICTIONARY else row + header.num_values)
        yield header, PageRun(rows, span[:num_bytes], header.unpacked_bytes, parts)
        span, head, row = span[num_bytes:], head[num_bytes:], rows.stop
