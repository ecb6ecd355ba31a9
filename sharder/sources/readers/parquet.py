"""Parquet. The footer says where each row group lies, so workers decode groups from just those bytes."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    TOO_LONG,
    Chunk,
    Row,
    Unread,
    bad_record,
    in_chunks,
)
from sharder.sources.readers.arrow import BATCH_ROWS, batch_rows, interpolate, needed_columns, nth_record, unreadable
from sharder.sources.storage import File, Reader

# A larger row group is streamed and shared out instead of going to one worker whole. Rows count too, because a
# dictionary can make a great many of them look small.
_MAX_GROUP_BYTES = 24_000_000
_MAX_GROUP_ROWS = 20_000
_TAIL_BYTES = 1 << 16
_OVERREAD_BYTES = 100  # Arrow reads this far past a column in files from old writers


@lru_cache(maxsize=1)
def _metadata(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(footer))


class _Excerpt(io.RawIOBase):
    """A file of which only some bytes are at hand."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start, self._position = memoryview(data), start, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._start + len(self._data))[whence]
        return self._position

    def read_buffer(self, size: int) -> Any:
        at = self._position - self._start
        self._position += size
        return pa.py_buffer(self._data[at : at + size])


@dataclass(frozen=True)
class _Span:
    """Where a column of a row group lies in the file."""

    start: int
    end: int


@dataclass(frozen=True)
class _Groups:
    """Decodes a run of row groups from the bytes that begin at `start`."""

    name: str
    columns: tuple[str, ...]
    groups: range
    start: int

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        row, columns = chunk.rows.start, list(dict.fromkeys(self.columns))
        try:
            file = _open(_Excerpt(data, self.start), chunk.footer)
            for batch in file.iter_batches(BATCH_ROWS, self.groups, columns, use_threads=False):
                yield from batch_rows([batch[name] for name in self.columns], row)
                row += batch.num_rows
            if row != chunk.rows.stop:
                raise pa.ArrowInvalid("rows are missing")
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.place(row), "Parquet", error) from error


def _open(source: io.RawIOBase, footer: bytes, buffer_size: int = 0) -> Any:
    return pq.ParquetFile(
        source, metadata=_metadata(footer), pre_buffer=False, buffer_size=buffer_size, page_checksum_verification=True
    )


def _span(column: Any) -> _Span:
    start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
    return _Span(start, start + column.total_compressed_size + _OVERREAD_BYTES)


class ParquetFile:
    def __init__(self, file: File, reading: Reading) -> None:
        self._file, self._reading = file, reading
        tail = file.read(max(0, file.size - _TAIL_BYTES), file.size)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or length > file.size:
            raise unreadable(file.name, "Parquet", "it has no footer")
        self._footer = (file.read(file.size - length, file.size - len(tail)) if length > len(tail) else b"") + tail[
            -length:
        ]
        try:
            metadata = _metadata(self._footer)
            self._columns = needed_columns(file.name, metadata.schema.to_arrow_schema(), reading)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise unreadable(file.name, "Parquet", error) from error
        leaves = [metadata.schema.column(number).path for number in range(metadata.num_columns)]
        if nested := [name for name in self._columns if name not in leaves]:
            raise unreadable(file.name, "flat", f"--where cannot test the nested column {nested[0]!r}")
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self._first_rows = tuple(accumulate((group.num_rows for group in groups), initial=0))
        parts = [[group.column(leaves.index(name)) for name in self._columns] for group in groups]
        self._spans = [[_span(column) for column in part] for part in parts]
        self._text_bytes = [part[0].total_uncompressed_size for part in parts]

    def chunks(self, start: Cursor) -> Iterator[Chunk]:
        starts = tuple(min(span.start for span in spans) for spans in self._spans)
        group = bisect_right(self._first_rows, start.row) - 1
        while group < len(starts):
            end = group + 1
            if self._fits(group, end, _MAX_GROUP_BYTES):
                while end < len(starts) and self._fits(group, end + 1, CHUNK_BYTES):
                    end += 1
                end_byte = min(self._file.size, max(span.end for spans in self._spans[group:end] for span in spans))
                if rows := range(self._first_rows[group], self._first_rows[end]):
                    decoder = _Groups(self._file.name, self._columns, range(group, end), starts[group])
                    unread = Unread(decoder, self._file, starts[group], end_byte)
                    yield Chunk(unread, rows, end_byte, footer=self._footer)
            else:
                yield from self._streamed(group, start.row)
            group = end

    def record(self, at: Cursor) -> dict[str, Any]:
        group = bisect_right(self._first_rows, at.row) - 1
        reader = Reader(self._file, ahead=False)
        batches = _open(reader, self._footer, 1 << 22).iter_batches(BATCH_ROWS, [group], use_threads=False)
        return nth_record(batches, at.row - self._first_rows[group])

    def _fits(self, group: int, end: int, num_bytes: int) -> bool:
        spans = self._spans[group] + self._spans[end - 1]
        return (
            sum(self._text_bytes[group:end]) <= num_bytes
            and self._first_rows[end] - self._first_rows[group] <= _MAX_GROUP_ROWS
            and max(span.end for span in spans) - min(span.start for span in spans) <= _MAX_GROUP_BYTES
        )

    def _streamed(self, group: int, first_row: int) -> Iterator[Chunk]:
        rows = range(*self._first_rows[group : group + 2])
        place, text = f"{self._file.name}, row {rows.start}", self._spans[group][0]
        row_bytes = self._text_bytes[group] // max(1, len(rows))
        if row_bytes > MAX_RECORD_BYTES + 100_000 and self._reading.on_error == "fail":  # known without unpacking it
            raise bad_record(place + (f" to {rows[-1]}" if len(rows) > 1 else ""), TOO_LONG)
        batch_size = max(1, min(1024, CHUNK_BYTES // 4 // max(1, row_bytes)))

        def arrays(name: str, span: _Span) -> Iterator[Any]:
            # A reader for each column, so that each moves forward only.
            file = _open(Reader(self._file, end=min(span.end, self._file.size)), self._footer, buffer_size=1 << 20)
            return (batch[0] for batch in file.iter_batches(batch_size, [group], [name], use_threads=False))

        def decoded() -> Iterator[Row]:
            row = rows.start
            for batch in zip(*map(arrays, self._columns, self._spans[group]), strict=True):
                if row + len(batch[0]) > first_row:
                    yield from batch_rows(batch, row)
                row += len(batch[0])

        try:
            yield from in_chunks(
                decoded(), self._file.name, lambda row: interpolate(row, rows, range(text.start, text.end))
            )
        except (pa.ArrowException, OSError) as error:
            raise unreadable(place, "Parquet", error) from error
