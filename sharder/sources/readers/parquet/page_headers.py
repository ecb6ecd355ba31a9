"""The header of a Parquet page. footers.py explains Thrift's compact protocol, in which it is written."""

import io
from dataclasses import dataclass

MOST_HEADER_BYTES = 1 << 16
DATA_V1, DICTIONARY, DATA_V2 = 0, 2, 3  # kinds of page
PLAIN, PLAIN_DICTIONARY, RLE, DELTA_LENGTH, RLE_DICTIONARY = 0, 2, 3, 6, 8  # encodings

_TRUE, _FALSE, _INT16, _INT32, _INT64, _BYTES, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_DETAILS = {DATA_V1: 5, DICTIONARY: 7, DATA_V2: 8}  # the field that has them

Fields = dict[int, "int | Fields"]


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


def _numbers_of(struct: "int | Fields") -> dict[int, int]:
    if isinstance(struct, int):
        raise ValueError("a number stands for a struct")
    return {field: value for field, value in struct.items() if isinstance(value, int)}


def _struct(stream: io.BytesIO) -> Fields:
    """Its 32-bit integers, truth values and structs. Only its statistics have other fields."""
    found: Fields = {}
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
            varint(stream)
        elif kind == _BYTES:
            stream.read(min(varint(stream), MOST_HEADER_BYTES))
        else:
            raise ValueError("no page's header has a field of that type")
    return found


def _integer(stream: io.BytesIO) -> int:
    number = varint(stream)
    return number >> 1 ^ -(number & 1)  # its last bit is the sign


def varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("the number has no end")
