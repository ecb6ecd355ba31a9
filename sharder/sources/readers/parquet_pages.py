"""Decode the bytes of Parquet row groups, in a worker.

A column of text takes a fast path, from its pages straight to the form that the tokenizer engine takes. A plain page
repeats a length of 4 bytes and a text. The engine's marker also has 4 bytes, and is written over each length. Snappy is
decompressed twice as fast as by Arrow, and single texts are copied out only for --map.

Anything unusual or wrong, such as nulls, other encodings or bad UTF-8, is left to Arrow, which reads it or reports the
fault. Page headers are written in Thrift's compact protocol, which parquet_footer.py explains.
"""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sharder.sources.chunks import Chunk, Decoder, Row
from sharder.sources.readers.arrow import BATCH_ROWS, NeededColumns, array_of, is_utf8, unreadable
from sharder.sources.readers.columns import Column
from sharder.tokenizer.joined import MARKER, MARKER_BYTES, Joined

MOST_HEADER_BYTES = 1 << 16
DATA_V1, DICTIONARY, DATA_V2 = 0, 2, 3  # kinds of page
PLAIN, PLAIN_DICTIONARY, RLE, DELTA_LENGTH, RLE_DICTIONARY = 0, 2, 3, 6, 8  # encodings

_TRUE, _FALSE, _INT16, _INT32, _INT64, _BYTES, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_DETAILS = {DATA_V1: 5, DICTIONARY: 7, DATA_V2: 8}  # the field that has them

_Fields = dict[int, "int | _Fields"]

CODECS = ("SNAPPY", "ZSTD", "UNCOMPRESSED")
_MOST_UNPACKED_BYTES = 50_000_000  # a chunk's pages, and the texts that their indices stand for
_MOST_VALUES = 200_000  # in a page
_LENGTH = struct.Struct("<I")
_LEVEL_ENCODING = 3  # of a page of version 1, whose header also has the fields 1, 2 and 4
_NUM_NULLS, _LEVEL_BYTES, _REPETITION_BYTES, _IS_PACKED = 2, 5, 6, 7  # of version 2, which also has 1, 3 and 4


@dataclass(frozen=True)
class PageHeader:
    num_bytes: int  # its own
    kind: int
    unpacked_bytes: int
    stored_bytes: int
    crc: int | None
    details: dict[int, int]  # by their fields' numbers, which differ between the kinds

    @property
    def num_values(self) -> int:
        return self.details.get(1, 0)

    @property
    def encoding(self) -> int | None:
        return self.details.get(4 if self.kind == DATA_V2 else 2)

    @property
    def points_into_dictionary(self) -> bool:
        return self.kind != DICTIONARY and self.encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY)


def parse_header(data: bytes | memoryview) -> PageHeader | None:
    """The one at its start. None if there is no whole header."""
    stream = io.BytesIO(data[:MOST_HEADER_BYTES])
    try:
        fields = _struct(stream)
        numbers = _numbers_of(fields)
        details = _numbers_of(fields.get(_DETAILS.get(numbers[1], 0), {}))
        header = PageHeader(stream.tell(), numbers[1], numbers[2], numbers[3], numbers.get(4), details)
    except (LookupError, ValueError, RecursionError):
        return None
    return header if min(header.unpacked_bytes, header.stored_bytes) >= 0 else None


def _numbers_of(struct: "int | _Fields") -> dict[int, int]:
    if isinstance(struct, int):
        raise ValueError("a number stands for a struct")
    return {field: value for field, value in struct.items() if isinstance(value, int)}


def _struct(stream: io.BytesIO) -> _Fields:
    """Its 32-bit integers, truth values and structs. Only its statistics have other fields."""
    found: _Fields = {}
    field = 0
    while first := stream.read(1)[0]:
        step, kind = divmod(first, 16)
        field = field + step if step else _integer(stream)
        if kind == _INT32:
            found[field] = _integer(stream)
        elif kind in (_TRUE, _FALSE):
            found[field] = kind == _TRUE
        elif kind == _STRUCT:
            found[field] = _struct(stream)
        elif kind in (_INT16, _INT64):
            _varint(stream)
        elif kind == _BYTES:
            stream.read(min(_varint(stream), MOST_HEADER_BYTES))
        else:
            raise ValueError("no page's header has a field of that type")
    return found


def _integer(stream: io.BytesIO) -> int:
    number = _varint(stream)
    return number >> 1 ^ -(number & 1)  # its last bit is the sign


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("the number has no end")


@dataclass(frozen=True)
class PlainColumn:
    """A column of strings that is nested in no other, in one row group or in some pages of it."""

    span: range  # within its chunk's bytes
    num_rows: int
    codec: str
    has_levels: bool  # which say of each row whether it is null


def texts_of(data: bytes, columns: Sequence[PlainColumn]) -> list[Joined] | None:
    """The rows of each page, as valid UTF-8. None if Arrow must read them."""
    try:
        return list(_texts_by_page(memoryview(data), columns))
    except (ValueError, LookupError, struct.error, cramjam.DecompressionError):
        return None


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError("it is for Arrow")


def _texts_by_page(data: memoryview, columns: Sequence[PlainColumn]) -> Iterator[Joined]:
    bytes_left = _MOST_UNPACKED_BYTES
    for column in columns:
        dictionary, rows_left = None, column.num_rows
        for number, (header, stored) in enumerate(_pages(data[column.span.start : column.span.stop])):
            _expect(0 < header.num_values <= _MOST_VALUES and header.unpacked_bytes <= bytes_left)
            bytes_left -= header.unpacked_bytes
            if header.kind == DICTIONARY:
                _expect(number == 0 and header.encoding in (PLAIN, PLAIN_DICTIONARY))
                dictionary = _marked(_unpack(stored, header.unpacked_bytes, column.codec), header.num_values)
                continue
            _expect(header.num_values <= rows_left)
            rows_left -= header.num_values
            values = _values(header, stored, column)
            if dictionary and header.points_into_dictionary:
                texts = _looked_up(dictionary, _numbers(values[1:], values[0], header.num_values), bytes_left)
                bytes_left -= len(texts.data)
                yield texts
            else:
                _expect(header.encoding == PLAIN)
                yield _marked(values, header.num_values)
        _expect(rows_left == 0)


def _pages(data: memoryview) -> Iterator[tuple[PageHeader, memoryview]]:
    while data:
        header = parse_header(data)
        if header is None:
            raise ValueError("there is no header")
        stored = data[header.num_bytes :][: header.stored_bytes]
        _expect(len(stored) == header.stored_bytes)
        _expect(header.crc is None or header.crc % 2**32 == zlib.crc32(stored))
        yield header, stored
        data = data[header.num_bytes + header.stored_bytes :]


def _values(header: PageHeader, stored: memoryview, column: PlainColumn) -> memoryview:
    """What follows a data page's levels, which must show no null."""
    details = header.details
    if header.kind == DATA_V1:
        _expect(details.keys() == {1, 2, 3, 4})
        values = _unpack(stored, header.unpacked_bytes, column.codec)
        if not column.has_levels:
            return values
        end = _LENGTH.size + _LENGTH.unpack_from(values)[0]
        _expect(details[_LEVEL_ENCODING] == RLE and end <= len(values))
        levels, values = values[_LENGTH.size : end], values[end:]
    else:
        _expect(header.kind == DATA_V2 and details.keys() >= {1, 2, 3, 4, 5, 6} and min(details.values()) >= 0)
        _expect(not details[_NUM_NULLS] and not details[_REPETITION_BYTES] and details[_LEVEL_BYTES] <= len(stored))
        levels = stored[: details[_LEVEL_BYTES]]
        codec = "UNCOMPRESSED" if details.get(_IS_PACKED) is False else column.codec
        values = _unpack(stored[len(levels) :], header.unpacked_bytes - len(levels), codec)
    _expect((_numbers(levels, 1, header.num_values) == 1).all() if column.has_levels else not levels)
    return values


def _unpack(stored: memoryview, num_bytes: int, codec: str) -> memoryview:
    unpacked = np.empty(num_bytes, np.uint8).data
    if codec == "UNCOMPRESSED":
        unpacked[:] = stored
    else:
        unpack_into = cramjam.snappy.decompress_raw_into if codec == "SNAPPY" else cramjam.zstd.decompress_into
        _expect(unpack_into(stored, unpacked) == num_bytes)
    return unpacked


def _marked(values: memoryview, num_texts: int) -> Joined:
    bounds, marker, end = [0], MARKER.encode(), 0
    for _ in range(num_texts):
        (length,) = _LENGTH.unpack_from(values, end)
        values[end : end + MARKER_BYTES] = marker
        end += MARKER_BYTES + length
        bounds.append(end)
    _expect(end == len(values))
    _expect(is_utf8(values))  # as one string, in which a character that a text's end has cut meets a marker
    return Joined(values, np.array(bounds, np.int64))


def _numbers(data: memoryview, num_bits: int, count: int) -> NDArray[np.int64]:
    """Levels and indices come in runs: of one number many times, or of numbers that are packed in eights."""
    _expect(num_bits <= 32)
    stream, runs = io.BytesIO(data), []
    while count:
        length, is_packed = divmod(_varint(stream), 2)
        num_bytes = length * num_bits if is_packed else (num_bits + 7) // 8
        _expect(0 < length <= count and num_bytes <= len(data) - stream.tell())
        run = stream.read(num_bytes)
        if is_packed:
            bits = np.unpackbits(np.frombuffer(run, np.uint8), bitorder="little").reshape(8 * length, num_bits)
            runs.append(bits[:count] @ (1 << np.arange(num_bits, dtype=np.int64)))
        else:
            runs.append(np.full(length, int.from_bytes(run, "little"), np.int64))
        count -= len(runs[-1])
    return np.concatenate(runs)


def _looked_up(dictionary: Joined, indices: NDArray[np.int64], most_bytes: int) -> Joined:
    """The indices count up unless a text repeats, and then nothing needs to be copied."""
    _expect(indices.max() < len(dictionary))
    if (np.diff(indices) == 1).all():
        return dictionary.part(indices[0], indices[-1] + 1)
    _expect((dictionary.lengths[indices] + MARKER_BYTES).sum() <= most_bytes)
    return Joined.of([dictionary[index] for index in indices.tolist()])


@dataclass(frozen=True)
class GroupDecoder(Decoder):
    """Decodes a run of row groups, or some pages of one."""

    needed: NeededColumns
    footer: bytes  # of their own
    main: Column  # the text's, or of whole rows the largest
    plain: tuple[PlainColumn, ...]  # that column of each group, if it may take the fast path

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        pages = texts_of(data, self.plain) if self.plain else None
        if pages is None:
            yield from self._rows_by_arrow(data, chunk.rows, unread_column=None)
        elif self.needed.text:
            row = chunk.rows.start
            for texts in pages:
                yield row, texts, ()
                row += len(texts)
        else:
            others = self._rows_by_arrow(data, chunk.rows, unread_column=self.main)
            name, strings = self.main.name, chain.from_iterable(map(Joined.strings, pages))
            for (row, record, tested), text in zip(others, strings, strict=True):
                if isinstance(record, dict):  # or else it is Bad
                    record[name] = text
                yield row, record, tested

    def _rows_by_arrow(self, data: bytes, rows: range, unread_column: Column | None) -> Iterator[Row]:
        """The unread column comes as nulls, which keep its place among a record's keys."""
        from sharder.sources.readers.parquet_footer import open_with  # 17 MB, which most workers never need

        row, columns = rows.start, self.needed.columns
        names = list(dict.fromkeys(column.name for column in columns if column != unread_column))
        try:
            file = open_with(self.footer, pa.BufferReader(data))
            for batch in file.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                arrays = [pa.nulls(len(batch)) if each == unread_column else array_of(batch, each) for each in columns]
                yield from self.needed.rows(arrays, row)
                row += batch.num_rows
            if row != rows.stop:
                raise pa.ArrowInvalid("rows are missing")
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.place(row), "Parquet", error) from error
