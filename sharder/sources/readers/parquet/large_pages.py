"""Refusing a Parquet page that would fill the memory, before Arrow unpacks it whole."""

from sharder import units
from sharder.doubts import Doubt, refuse
from sharder.remote.read_ahead import Reader
from sharder.remote.storage import File
from sharder.sources.chunks import MAX_RECORD_BYTES
from sharder.sources.readers.parquet.page_headers import MOST_HEADER_BYTES, parse_header

_MAX_PAGE_BYTES = 1_000_000_000  # a thousand books in one page, as `datasets` writes them, have half of that
_MAX_HIGHLY_PACKED_PAGE_BYTES = 256_000_000
_HIGH_PACKING = 10  # text packs to a third or a fifth


class PageReader(Reader):
    """Reads one column of a row group for Arrow, and looks at each page's header as it goes by.

    The bytes come from `source`, which others may use between two reads. Nothing from `end` on is read.
    """

    def __init__(self, file: File, source: Reader, span: range, end: int, place: str, allowed: tuple[str, ...]) -> None:
        super().__init__(file, spans=())
        self._source, self._end = source, end
        self._unseen = span  # from the next header on
        self._place = place
        self._allowed = allowed

    def read(self, size: int = -1) -> bytes:
        start = self._source.seek(self.tell())
        num_left = max(0, self._end - start)
        data = self._source.read(num_left if size < 0 else min(size, num_left))
        self.seek(start + len(data))
        while self._unseen and start <= self._unseen.start < start + len(data):
            header = parse_header(data[self._unseen.start - start : self._header_end() - start])
            header = header or parse_header(self._file.read(self._unseen.start, self._header_end()))
            if header is None:  # Arrow will say what is wrong with it
                self._unseen = range(0)
                break
            self._refuse_if_huge(header.stored_bytes, header.unpacked_bytes)
            self._unseen = self._unseen[header.num_bytes + header.stored_bytes :]
        return data

    def _header_end(self) -> int:
        return min(self._unseen.stop, self._unseen.start + MOST_HEADER_BYTES)

    def _refuse_if_huge(self, stored_bytes: int, unpacked_bytes: int) -> None:
        limit = _MAX_HIGHLY_PACKED_PAGE_BYTES if unpacked_bytes > _HIGH_PACKING * stored_bytes else _MAX_PAGE_BYTES
        if unpacked_bytes > limit:
            message = (
                f"{self._place}: a page of {units.size(stored_bytes)} unpacks to {units.size(unpacked_bytes)}, over "
                f"the limit of {units.size(limit)}. Write the file again with smaller row groups, and with no record "
                f"over {units.size(MAX_RECORD_BYTES)}."
            )
            refuse([Doubt("large-pages", message)], self._allowed)
