"""What a footer says of its row groups, and which of them make a chunk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow.parquet as pq

from sharder.sources.readers.parquet.footers import StoredColumn

# A larger row group is shared out instead of going to one worker whole.
MAX_GROUP_BYTES = 24_000_000
_MAX_GROUP_ROWS = 20_000
_OVERREAD_BYTES = 100  # Arrow reads this far past a column in files from old writers
_PAGE_HEADER_BYTES = 30


@dataclass(frozen=True, slots=True)
class RowGroup:
    """What the footer says of a row group, as far as the needed columns go."""

    number: int
    rows: range
    columns: tuple[StoredColumn, ...]  # the text first
    stored: range  # the bytes of them all
    encoded_bytes: int  # of the text, unpacked
    is_repetitive: bool

    @property
    def most_text_bytes(self) -> int:
        """Where rows repeat, each may be the whole dictionary. The shuffled order, a released format, depends on it."""
        return self.encoded_bytes * len(self.rows) if self.is_repetitive else self.encoded_bytes

    def stored_of(self, column: StoredColumn) -> range:
        return range(column.span.start, min(self.stored.stop, column.span.stop + _OVERREAD_BYTES))


def describe(metadata: pq.FileMetaData, leaves: list[int], file_bytes: int) -> list[RowGroup]:
    groups = []
    rows = range(0)
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        rows = range(rows.stop, rows.stop + group.num_rows)
        groups.append(_describe_group(number, rows, group, leaves, file_bytes))
    return groups


def _describe_group(number: int, rows: range, group: pq.RowGroupMetaData, leaves: list[int], size: int) -> RowGroup:
    columns = tuple(StoredColumn.of(leaf, group.column(leaf)) for leaf in leaves)
    end = min(size, max(column.span.stop for column in columns) + _OVERREAD_BYTES)
    stored = range(min(column.span.start for column in columns), end)
    text = group.column(leaves[0])
    is_repetitive = _is_repetitive(text, columns[0].span.start)
    return RowGroup(number, rows, columns, stored, text.total_uncompressed_size, is_repetitive)


def _is_repetitive(text: pq.ColumnChunkMetaData, start: int) -> bool:
    """A footer gives a dictionary's size, and not what its rows come to. But n distinct rows need log2(n) bits each
    to point into it, so with two bits fewer, each entry stands for four rows or more."""
    dictionary_bytes = text.data_page_offset - start
    if not dictionary_bytes or not text.num_values:
        return False
    bits_per_row = 8 * (text.total_compressed_size - dictionary_bytes - _PAGE_HEADER_BYTES) / text.num_values
    return bool(bits_per_row < math.log2(text.num_values) - 2)


def _fit_one_chunk(groups: Sequence[RowGroup], num_bytes: int) -> bool:
    """Whether these consecutive groups make a chunk of at most that much text."""
    first, last = groups[0], groups[-1]
    stored_bytes = max(first.stored.stop, last.stored.stop) - min(first.stored.start, last.stored.start)
    return (
        sum(group.most_text_bytes for group in groups) <= num_bytes
        and last.rows.stop - first.rows.start <= _MAX_GROUP_ROWS
        and stored_bytes <= MAX_GROUP_BYTES
    )


def fits_one_worker(group: RowGroup) -> bool:
    return _fit_one_chunk([group], MAX_GROUP_BYTES)


def gather(groups: list[RowGroup], chunk_bytes: int) -> Iterator[list[RowGroup]]:
    """Small groups together, as many as make a chunk. Any other is by itself, and one without rows is left out."""
    for gathered in _neighbours(groups, chunk_bytes):
        if with_rows := [group for group in gathered if group.rows]:
            yield with_rows


def _neighbours(groups: list[RowGroup], chunk_bytes: int) -> Iterator[list[RowGroup]]:
    gathered: list[RowGroup] = []
    for group in groups:
        if not (fits_one_worker(group) and _fit_one_chunk([*gathered, group], chunk_bytes)):
            yield gathered
            gathered = []
        if fits_one_worker(group):
            gathered.append(group)
        else:
            yield [group]
    yield gathered
