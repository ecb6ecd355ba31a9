"""Read the columns and row groups from a Parquet footer, and choose the row groups that form each chunk.

A leaf is a column as Parquet stores it. A nested column consists of several leaves.

The footer of a file can be larger than a chunk, and parsing it takes 10 ms per MB. Each chunk therefore gets a small
footer that describes only its own row groups. Arrow cannot shorten a footer, so this module writes the small footer
itself, in Thrift's compact protocol.

In that protocol, each field starts with one byte. The high four bits are the difference from the previous field's
number. The low four bits are the field's type: 5 and 6 are integers, 8 is bytes, 9 is a list, and C is a struct.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from sharder.format.recipe import Reading
from sharder.sources.readers.arrow import NeededColumns, needed_columns
from sharder.storage.files import Reader

# These are Arrow's names, in the order of Parquet's numbers. Arrow has no name for Hadoop's LZ4.
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "LZO", "BROTLI", "UNKNOWN", "ZSTD", "LZ4")
_ARROW_SCHEMA = b"ARROW:schema"
_UNREAD_COLUMN = b"\x26\x00\x00"

# A larger row group is split among several workers.
MAX_GROUP_BYTES = 24_000_000
_MAX_GROUP_ROWS = 20_000
_OVERREAD_BYTES = 100  # In files from old writers, Arrow reads this far past the end of a column.
_PAGE_HEADER_BYTES = 30


@dataclass(frozen=True)
class Leaves:
    """Hold the numbers of the leaves that store the needed columns."""

    needed: NeededColumns
    by_column: list[list[int]]  # The entries are in the order of `needed.columns`.
    main_at: int  # This is the index of the main column: the text column, or the largest column if whole rows are read.

    @property
    def numbers(self) -> list[int]:
        """Return the numbers of all needed leaves, starting with the leaves of the main column."""
        others = self.by_column[: self.main_at] + self.by_column[self.main_at + 1 :]
        return [leaf for leaves in (self.by_column[self.main_at], *others) for leaf in leaves]


def needed_leaves(
    name: str, schema: pa.Schema, paths: list[str], metadata: pq.FileMetaData, reading: Reading
) -> Leaves:
    """Choose the columns to read, and find their leaves. Column sizes are taken from the first row group.

    `paths` has the path of each leaf, such as "choices.list.element".
    """
    leaf_bytes = [0] * len(paths)
    if metadata.num_row_groups:
        group = metadata.row_group(0)
        leaf_bytes = [group.column(leaf).total_uncompressed_size for leaf in range(len(paths))]
    names = set(schema.names)
    owned: dict[str, list[int]] = defaultdict(list)
    sizes = Counter({path: size for path, size in zip(paths, leaf_bytes, strict=True) if path not in names})
    for leaf, owner in enumerate(paths):
        while owner not in names and "." in owner:
            owner = owner.rpartition(".")[0]
        owned[owner].append(leaf)
        sizes[owner] += leaf_bytes[leaf]
    needed = needed_columns(name, schema, reading, sizes)
    if needed.text:
        return Leaves(needed, [[paths.index(column.name)] for column in needed.columns], main_at=0)
    kept = [sorted(owned[column.name], key=leaf_bytes.__getitem__, reverse=True) for column in needed.kept]
    tested = [[paths.index(column.name)] for column in needed.tested]
    return Leaves(needed, kept + tested, main_at=max(range(len(kept)), key=lambda at: leaf_bytes[kept[at][0]]))


@dataclass(frozen=True, slots=True)
class StoredColumn:
    """Describe one leaf column of one row group."""

    leaf: int  # This is the number of the leaf in the schema.
    span: range  # This is the byte range of the column in the file.
    physical_type: str
    codec: str
    num_values: int
    unpacked_bytes: int

    @classmethod
    def of(cls, leaf: int, column: pq.ColumnChunkMetaData) -> Self:
        start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
        span = range(start, start + column.total_compressed_size)
        return cls(
            leaf, span, column.physical_type, column.compression, column.num_values, column.total_uncompressed_size
        )

    def description(self, start: int) -> bytes:
        """Encode the column's ColumnMetaData, with offsets that are relative to the file offset `start`."""
        fields = [
            b"\x15" + _integer(_TYPES.index(self.physical_type)),
            b"\x19\x05\x19\x08",  # The lists of encodings and path parts are empty, because Arrow does not need them.
            b"\x15" + _integer(_CODECS.index(self.codec)),
            b"\x16" + _integer(self.num_values),
            b"\x16" + _integer(self.unpacked_bytes),
            b"\x16" + _integer(len(self.span)),
            b"\x26" + _integer(self.span.start - start),
        ]
        return b"".join(fields) + b"\x00"


class FooterWriter:
    """Write small footers for one file. They reuse the file's schema, its Arrow schema and the writer's name."""

    def __init__(self, footer: memoryview, metadata: pq.FileMetaData) -> None:
        self._num_columns = metadata.num_columns
        # The schema ends just before the number of rows and the list of row groups.
        end = re.search(re.escape(b"\x00\x16" + _integer(metadata.num_rows) + b"\x19"), footer)
        if end is None:
            raise ValueError("the fields of its footer are in an unsupported order")
        self._head = bytes(footer[: end.start() + 1])
        notes = []
        if schema := (metadata.metadata or {}).get(_ARROW_SCHEMA):
            notes.append(b"\x18" + _sized(_ARROW_SCHEMA) + b"\x18" + _sized(schema) + b"\x00")
        self._tail = _list_of(notes) + b"\x18" + _sized(metadata.created_by.encode()) + b"\x00"

    def footer_for(self, groups: Sequence[tuple[int, Sequence[StoredColumn]]], start: int) -> bytes:
        """Return a footer for row groups, each given as its number of rows and the columns to read.

        The offsets in the footer are relative to the file offset `start`.
        """
        total_rows = sum(num_rows for num_rows, _ in groups)
        listed = _list_of([self._group(num_rows, columns, start) for num_rows, columns in groups])
        body = self._head + b"\x16" + _integer(total_rows) + listed + self._tail
        return body + len(body).to_bytes(4, "little") + b"PAR1"

    def _group(self, num_rows: int, columns: Sequence[StoredColumn], start: int) -> bytes:
        listed = [_UNREAD_COLUMN] * self._num_columns
        for column in columns:
            listed[column.leaf] = b"\x26\x00\x1c" + column.description(start) + b"\x00"
        return _list_of(listed) + b"\x16\x00\x16" + _integer(num_rows) + b"\x00"


def parse_footer(footer: bytes | memoryview) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(footer))


def open_with(
    footer: bytes | memoryview,
    source: Reader | pa.BufferReader,
    buffer_size: int = 0,
    as_dictionary: Sequence[str] = (),
) -> pq.ParquetFile:
    """Open Parquet data with the given footer instead of the footer in `source`."""
    return pq.ParquetFile(
        source,
        metadata=parse_footer(footer),
        read_dictionary=list(as_dictionary),
        pre_buffer=False,
        buffer_size=buffer_size,
        page_checksum_verification=True,
    )


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def _integer(number: int) -> bytes:
    """Encode a signed integer as a zigzag varint."""
    return _varint(number << 1 ^ number >> 63)


def _sized(data: bytes) -> bytes:
    """Encode bytes with their length in front."""
    return _varint(len(data)) + data


def _list_of(structs: Sequence[bytes]) -> bytes:
    """Encode a field that is a list of structs."""
    return b"\x19\xfc" + _varint(len(structs)) + b"".join(structs)


@dataclass(frozen=True, slots=True)
class RowGroup:
    """Describe the needed columns of one row group, based on the footer."""

    number: int
    rows: range
    columns: tuple[StoredColumn, ...]  # The main column comes first.
    stored: range  # This byte range covers all of `columns`.
    encoded_bytes: int  # This is the uncompressed size of the main column.
    is_repetitive: bool

    @property
    def most_text_bytes(self) -> int:
        """Return an upper bound for the size of the text. If rows repeat, each row could be the whole dictionary.

        The shuffled order depends on this value, so the formula must not change.
        """
        return self.encoded_bytes * len(self.rows) if self.is_repetitive else self.encoded_bytes

    def stored_of(self, column: StoredColumn) -> range:
        """Return the byte range that Arrow may read for one column."""
        return range(column.span.start, min(self.stored.stop, column.span.stop + _OVERREAD_BYTES))


def describe_row_groups(metadata: pq.FileMetaData, leaves: list[int], file_bytes: int) -> list[RowGroup]:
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
    """Return whether a dictionary-encoded column repeats its values often.

    The footer gives the size of the dictionary, but not the size of the decoded rows. However, n different rows need
    log2(n) bits each for their indices. If the rows use two bits fewer, each entry is used by at least four rows on
    average.
    """
    dictionary_bytes = text.data_page_offset - start
    if not dictionary_bytes or not text.num_values:
        return False
    bits_per_row = 8 * (text.total_compressed_size - dictionary_bytes - _PAGE_HEADER_BYTES) / text.num_values
    return bool(bits_per_row < math.log2(text.num_values) - 2)


def _fit_one_chunk(groups: Sequence[RowGroup], num_bytes: int) -> bool:
    """Return whether consecutive row groups fit into one chunk with at most `num_bytes` of text."""
    first, last = groups[0], groups[-1]
    stored_bytes = max(first.stored.stop, last.stored.stop) - min(first.stored.start, last.stored.start)
    return (
        sum(group.most_text_bytes for group in groups) <= num_bytes
        and last.rows.stop - first.rows.start <= _MAX_GROUP_ROWS
        and stored_bytes <= MAX_GROUP_BYTES
    )


def fits_one_worker(group: RowGroup) -> bool:
    return _fit_one_chunk([group], MAX_GROUP_BYTES)


def gather_row_groups(groups: list[RowGroup], chunk_bytes: int) -> Iterator[list[RowGroup]]:
    """Yield the row groups in lists that each form one chunk.

    Small row groups are combined. A large row group is in a list of its own, and an empty row group is omitted.
    """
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
