"""A Parquet footer for a few row groups. A file's own can be larger than a chunk, and takes 10 ms a MB to parse.

Arrow cannot cut one down, so it is written here in Thrift's compact protocol. A field's first byte has, in its two
halves, how far its number is from the one before, and its type: 5 and 6 for integers, 8 bytes, 9 a list, C a struct.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from sharder.remote.read_ahead import Reader

# Arrow's names, in the order of Parquet's numbers. It has none for Hadoop's LZ4.
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "LZO", "BROTLI", "UNKNOWN", "ZSTD", "LZ4")
_ARROW_SCHEMA = b"ARROW:schema"
_UNREAD_COLUMN = b"\x26\x00\x00"


@dataclass(frozen=True, slots=True)
class StoredColumn:
    """One column of one row group."""

    leaf: int  # its number in the schema
    span: range  # of its bytes in the file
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
        """Its ColumnMetaData, in a file whose bytes are taken to begin at `start`."""
        fields = [
            b"\x15" + _integer(_TYPES.index(self.physical_type)),
            b"\x19\x05\x19\x08",  # its encodings and its path, which Arrow does without
            b"\x15" + _integer(_CODECS.index(self.codec)),
            b"\x16" + _integer(self.num_values),
            b"\x16" + _integer(self.unpacked_bytes),
            b"\x16" + _integer(len(self.span)),
            b"\x26" + _integer(self.span.start - start),
        ]
        return b"".join(fields) + b"\x00"


class FooterWriter:
    """Keeps what the footers of one file share: the schema before the row groups, and the writer's notes after them."""

    def __init__(self, footer: memoryview, metadata: pq.FileMetaData) -> None:
        self._num_columns = metadata.num_columns
        # The schema ends where the number of rows and the list of groups follow.
        end = re.search(re.escape(b"\x00\x16" + _integer(metadata.num_rows) + b"\x19"), footer)
        if end is None:
            raise ValueError("its footer is in an unknown order")
        self._head = bytes(footer[: end.start() + 1])
        notes = []
        if schema := (metadata.metadata or {}).get(_ARROW_SCHEMA):
            notes.append(b"\x18" + _sized(_ARROW_SCHEMA) + b"\x18" + _sized(schema) + b"\x00")
        self._tail = _list_of(notes) + b"\x18" + _sized(metadata.created_by.encode()) + b"\x00"

    def footer_for(self, groups: Sequence[tuple[int, Sequence[StoredColumn]]], start: int) -> bytes:
        """Each group is its number of rows and the columns to read. The file's bytes are taken to begin at `start`."""
        total_rows = sum(num_rows for num_rows, _ in groups)
        listed = _list_of([self._group(num_rows, columns, start) for num_rows, columns in groups])
        body = self._head + b"\x16" + _integer(total_rows) + listed + self._tail
        return body + len(body).to_bytes(4, "little") + b"PAR1"

    def _group(self, num_rows: int, columns: Sequence[StoredColumn], start: int) -> bytes:
        listed = [_UNREAD_COLUMN] * self._num_columns
        for column in columns:
            listed[column.leaf] = b"\x26\x00\x1c" + column.description(start) + b"\x00"
        return _list_of(listed) + b"\x16\x00\x16" + _integer(num_rows) + b"\x00"


def parse(footer: bytes | memoryview) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(footer))


def open_with(
    footer: bytes | memoryview,
    source: Reader | pa.BufferReader,
    buffer_size: int = 0,
    as_dictionary: Sequence[str] = (),
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=parse(footer),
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
    return _varint(number << 1 ^ number >> 63)


def _sized(data: bytes) -> bytes:
    return _varint(len(data)) + data


def _list_of(structs: Sequence[bytes]) -> bytes:
    return b"\x19\xfc" + _varint(len(structs)) + b"".join(structs)
