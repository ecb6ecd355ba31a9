"""The main job's tuned path: a column of text, from its pages straight to the form that the engine takes.

A plain page holds a length of 4 bytes and a text, again and again. The engine's marker has 4 bytes too, and is written
over each length. Snappy is unpacked twice as fast as by Arrow, and no text is copied out on its own, but for --map.

Whatever is unusual or wrong is left to Arrow, which reads it or names the fault: nulls, other encodings, bad UTF-8.
"""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cramjam
import numpy as np
from numpy.typing import NDArray

from sharder.sources.readers.arrow import is_utf8
from sharder.sources.readers.parquet import page_headers as headers
from sharder.sources.readers.parquet.page_headers import DATA_V1, DATA_V2, DICTIONARY, PageHeader
from sharder.tokenizing.joined import MARKER, MARKER_BYTES, Joined

CODECS = ("SNAPPY", "ZSTD", "UNCOMPRESSED")
_MOST_UNPACKED_BYTES = 50_000_000  # a chunk's pages, and the texts that their indices stand for
_MOST_VALUES = 200_000  # in a page
_LENGTH = struct.Struct("<I")
_LEVEL_ENCODING = 3  # of a page of version 1, whose header also has the fields 1, 2 and 4
_NUM_NULLS, _LEVEL_BYTES, _REPETITION_BYTES, _IS_PACKED = 2, 5, 6, 7  # of version 2, which also has 1, 3 and 4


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
                _expect(number == 0 and header.encoding in (headers.PLAIN, headers.PLAIN_DICTIONARY))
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
                _expect(header.encoding == headers.PLAIN)
                yield _marked(values, header.num_values)
        _expect(rows_left == 0)


def _pages(data: memoryview) -> Iterator[tuple[PageHeader, memoryview]]:
    while data:
        header = headers.parse_header(data)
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
        _expect(details[_LEVEL_ENCODING] == headers.RLE and end <= len(values))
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
        length, is_packed = divmod(headers.varint(stream), 2)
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
