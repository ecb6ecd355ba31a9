"""Refusing a Parquet page that would fill the memory, before Arrow unpacks it whole. footers.py explains Thrift."""

import io
from contextlib import suppress

from sharder import units
from sharder.doubts import Doubt, refuse
from sharder.sources.chunks import MAX_RECORD_BYTES
from sharder.sources.storage import File, Reader

_MAX_PAGE_BYTES = 1_000_000_000  # a thousand books in one page, as `datasets` writes them, have half of that
_MAX_HIGHLY_PACKED_PAGE_BYTES = 256_000_000
_HIGH_PACKING = 10  # text packs to a third or a fifth
_MOST_HEADER_BYTES = 1 << 16
_UNPACKED_SIZE, _STORED_SIZE = 2, 3  # fields of a page's header
_INTEGERS, _BYTES, _STRUCT, _BOOLEANS = (4, 5, 6), 8, 12, (1, 2)


class PageReader(Reader):
    """Reads one column of a row group for Arrow, and looks at each page's header as it goes by."""

    def __init__(self, file: File, span: range, end: int, place: str, allowed: tuple[str, ...]) -> None:
        super().__init__(file, end)
        self._unseen = span  # from the next header on
        self._place = place
        self._allowed = allowed

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        data = super().read(size)
        while self._unseen and start <= self._unseen.start < start + len(data):
            header = data[self._unseen.start - start : self._header_end() - start]
            sizes = _page_sizes(header) or _page_sizes(self._file.read(self._unseen.start, self._header_end()))
            if sizes is None:  # Arrow will say what is wrong with it
                self._unseen = range(0)
                break
            header_bytes, stored_bytes, unpacked_bytes = sizes
            self._refuse_if_huge(stored_bytes, unpacked_bytes)
            self._unseen = self._unseen[header_bytes + stored_bytes :]
        return data

    def _header_end(self) -> int:
        return min(self._unseen.stop, self._unseen.start + _MOST_HEADER_BYTES)

    def _refuse_if_huge(self, stored_bytes: int, unpacked_bytes: int) -> None:
        limit = _MAX_HIGHLY_PACKED_PAGE_BYTES if unpacked_bytes > _HIGH_PACKING * stored_bytes else _MAX_PAGE_BYTES
        if unpacked_bytes > limit:
            message = (
                f"{self._place}: a page of {units.size(stored_bytes)} unpacks to {units.size(unpacked_bytes)}, over "
                f"the limit of {units.size(limit)}. Write the file again with smaller row groups, and with no record "
                f"over {units.size(MAX_RECORD_BYTES)}."
            )
            refuse([Doubt("large-pages", message)], self._allowed)


def _page_sizes(data: bytes) -> tuple[int, int, int] | None:
    """Of the header at its start, and of the page as stored and as unpacked. None if there is no whole header."""
    stream = io.BytesIO(data)
    with suppress(LookupError, ValueError, RecursionError):
        fields = _integers_of_struct(stream)
        return stream.tell(), fields[_STORED_SIZE], fields[_UNPACKED_SIZE]
    return None


def _integers_of_struct(stream: io.BytesIO) -> dict[int, int]:
    """By field. The other fields are passed over."""
    found = {}
    field = 0
    while first := stream.read(1)[0]:
        step, kind = divmod(first, 16)
        field = field + step if step else _varint(stream) // 2
        if kind in _INTEGERS:
            found[field] = _varint(stream) // 2  # its last bit is the sign
        elif kind == _BYTES:
            stream.read(min(_varint(stream), _MOST_HEADER_BYTES))
        elif kind == _STRUCT:
            _integers_of_struct(stream)
        elif kind not in _BOOLEANS:
            raise ValueError("no page's header has a field of that type")
    return found


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("the number has no end")
