"""Decode the bytes of Parquet row groups in a worker.

A text column uses a fast path, which converts its pages directly to the input format of the fast tokenizer. In a plain
page, each text follows its length, which has 4 bytes. The marker that the tokenizer expects between texts also has 4
bytes, so the fast path overwrites each length with the marker. It also decompresses Snappy twice as fast as Arrow does,
and it copies individual texts only for --map.

Anything unusual or invalid, such as nulls, other encodings or bad UTF-8, falls back to Arrow. Arrow then reads the data
or reports the error. Page headers use Thrift's compact protocol, which parquet_footer.py explains.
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

from sharder.sources.chunks import Chunk, Decoder, Row, Run, one_by_one
from sharder.sources.readers.arrow import BATCH_ROWS, NeededColumns, array_of, is_utf8, unreadable
from sharder.sources.readers.columns import Column
from sharder.tokenizer.joined import MARKER, MARKER_BYTES, Joined, as_words

MOST_HEADER_BYTES = 1 << 16
DATA_V1, DICTIONARY, DATA_V2 = 0, 2, 3  # These are Parquet's numbers for the kinds of page.
PLAIN, PLAIN_DICTIONARY, RLE, DELTA_LENGTH, RLE_DICTIONARY = 0, 2, 3, 6, 8  # These are its numbers for encodings.

_TRUE, _FALSE, _INT16, _INT32, _INT64, _BYTES, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_DETAILS = {DATA_V1: 5, DICTIONARY: 7, DATA_V2: 8}  # For each kind of page, this header field contains the details.

_Fields = dict[int, "int | _Fields"]

CODECS = ("SNAPPY", "ZSTD", "UNCOMPRESSED")
# This limits the decompressed pages of a chunk, plus the texts that dictionary indices expand to.
_MOST_UNPACKED_BYTES = 50_000_000
_MOST_VALUES = 200_000  # This limit applies to one page.
_SHORT_BYTES = 600  # If the mean text is longer than this, a loop over the texts is faster than a search of all bytes.
_LENGTH = struct.Struct("<I")
_LEVEL_ENCODING = 3  # This is a field number in the details of a version 1 data page. Its other fields are 1, 2 and 4.
# These are field numbers in the details of a version 2 data page. Its other fields are 1, 3 and 4.
_NUM_NULLS, _LEVEL_BYTES, _REPETITION_BYTES, _IS_PACKED = 2, 5, 6, 7


@dataclass(frozen=True)
class PageHeader:
    """Hold the parsed header of a Parquet page."""

    num_bytes: int  # This is the size of the header itself.
    kind: int
    unpacked_bytes: int
    stored_bytes: int
    crc: int | None
    details: dict[int, int]  # The keys are field numbers, whose meaning depends on the kind of page.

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
    """Parse the page header at the start of `data`. Return None if the header is incomplete or invalid."""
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
    """Return only the integer and boolean fields of a parsed struct."""
    if isinstance(struct, int):
        raise ValueError("expected a struct, but found a number")
    return {field: value for field, value in struct.items() if isinstance(value, int)}


def _struct(stream: io.BytesIO) -> _Fields:
    """Parse a Thrift struct, and return its 32-bit integers, booleans and nested structs by field number.

    Fields of other types are skipped. In a page header, they occur only in the statistics.
    """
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
            raise ValueError("a page header cannot have a field of this type")
    return found


def _integer(stream: io.BytesIO) -> int:
    number = _varint(stream)
    return number >> 1 ^ -(number & 1)  # The lowest bit is the sign.


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("the varint is too long")


@dataclass(frozen=True)
class PlainColumn:
    """Describe a string column that is not nested, in one row group or in some pages of a row group."""

    span: range  # This byte range is relative to the start of the chunk.
    num_rows: int
    codec: str
    has_levels: bool  # Definition levels record whether each row is null.


def texts_of(data: bytes, columns: Sequence[PlainColumn]) -> list[Joined] | None:
    """Decode the columns with the fast path, and return the texts of each page as valid UTF-8.

    Return None if the fast path cannot decode the data, so that Arrow must read it.
    """
    try:
        return list(_texts_by_page(memoryview(data), columns))
    except (ValueError, LookupError, struct.error, cramjam.DecompressionError):
        return None


def _expect(condition: object) -> None:
    """Leave the fast path, by raising ValueError, if the condition is false."""
    if not condition:
        raise ValueError("the fast path cannot decode this page")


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
    """Return the decompressed values of a data page. Raise ValueError if its definition levels contain a null."""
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
    """Overwrite each length in plain-encoded values with the marker, and return the texts."""
    words = as_words(values)
    bounds = _bounds_of_short_texts(values, words, num_texts) if len(values) < _SHORT_BYTES * num_texts else None
    if bounds is None:
        offsets, end = [0], 0
        for _ in range(num_texts):
            end += MARKER_BYTES + _LENGTH.unpack_from(values, end)[0]
            offsets.append(end)
        _expect(end == len(values))
        bounds = np.array(offsets, np.int64)
    words[bounds[:-1]] = _LENGTH.unpack(MARKER.encode())[0]
    # One check covers all texts. If a text ends in the middle of a character, the marker after it makes the check fail.
    _expect(is_utf8(values))
    return Joined(values, bounds)


def _bounds_of_short_texts(values: memoryview, words: NDArray[np.uint32], num_texts: int) -> NDArray[np.int64] | None:
    """Find the offset of each length without a loop over the texts, or return None if that fails.

    The last two bytes of a short length are 0, and the first byte of a text usually is not. The offsets that this
    suggests are right if each length leads exactly to the next offset.
    """
    is_zero = np.frombuffer(values, np.uint8)[MARKER_BYTES - 1 :] == 0
    starts = np.flatnonzero(is_zero[:-1] > is_zero[1:])
    bounds = np.append(starts[words[starts] < 1 << 16], len(values))
    if len(bounds) != num_texts + 1 or bounds[0] != 0:
        return None
    return bounds if np.array_equal(np.diff(bounds) - MARKER_BYTES, words[bounds[:-1]]) else None


def _numbers(data: memoryview, num_bits: int, count: int) -> NDArray[np.int64]:
    """Decode `count` definition levels or dictionary indices of `num_bits` bits each.

    They are stored in runs. A run either repeats one number, or contains bit-packed numbers in groups of eight.
    """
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
    """Return the texts for dictionary indices.

    A text that is new gets the next index, so most indices are consecutive. Their texts are copied in one piece.
    """
    _expect(indices.max() < len(dictionary))
    breaks = np.flatnonzero(np.diff(indices) != 1)
    if not len(breaks):
        return dictionary.part(indices[0], indices[-1] + 1)
    starts, ends = dictionary.bounds[indices], dictionary.bounds[indices + 1]
    bounds = np.append(0, np.cumsum(ends - starts))
    _expect(bounds[-1] <= most_bytes)
    pieces = map(slice, starts[np.append(0, breaks + 1)].tolist(), ends[np.append(breaks, -1)].tolist())
    return Joined(b"".join(map(dictionary.data.__getitem__, pieces)), bounds)


@dataclass(frozen=True)
class GroupDecoder(Decoder):
    """Decode consecutive row groups, or some pages of one row group."""

    needed: NeededColumns
    footer: bytes  # This small footer describes only the chunk's own data.
    main: Column  # This is the text column, or the largest column if whole rows are read.
    # This describes the main column in each row group. It is empty if the fast path does not apply.
    plain: tuple[PlainColumn, ...]

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row | Run]:
        pages = texts_of(data, self.plain) if self.plain else None
        if pages is None:
            yield from self._rows_by_arrow(data, chunk.rows, unread_column=None)
        elif self.needed.text:
            row = chunk.rows.start
            for texts in pages:
                yield Run.of(texts, row)
                row += len(texts)
        else:
            others = one_by_one(self._rows_by_arrow(data, chunk.rows, unread_column=self.main))
            name, strings = self.main.name, chain.from_iterable(map(Joined.strings, pages))
            for (row, record, tested), text in zip(others, strings, strict=True):
                if isinstance(record, dict):  # Otherwise the record is a Bad.
                    record[name] = text
                yield row, record, tested

    def _rows_by_arrow(self, data: bytes, rows: range, unread_column: Column | None) -> Iterator[Row | Run]:
        """Decode the rows with Arrow. `unread_column` is filled with nulls, which keeps its position among the keys."""
        # This import takes 17 MB of memory, and most workers never need it.
        from sharder.sources.readers.parquet_footer import open_with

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
            raise unreadable(self.place(row), "valid Parquet", error) from error
