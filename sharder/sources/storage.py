"""Source bytes behind one seam, whether they lie on this disk or on the Hub."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from sharder import threads
from sharder.sources.checksum import Checksum

RANGE_BYTES = 21_000_000  # anonymous users get 3,000 requests in five minutes, so each must carry a lot


@dataclass(frozen=True)
class File(ABC):
    """A source file of known size, any part of which can be read."""

    name: str
    url: str
    size: int
    # How much to fetch with each request, when it is remote and is read in sequence.
    range_bytes: int = field(default=RANGE_BYTES, compare=False, kw_only=True)
    checksum: Checksum | None = field(default=None, compare=False, kw_only=True)

    def depth(self) -> int:
        """How many ranges are worth fetching at once: 0 for a local file."""
        return 0

    @abstractmethod
    def read(self, start: int, end: int) -> bytes:
        """Exactly those bytes, or a SharderError."""

    def view(self, start: int, end: int) -> memoryview:
        """The same without a copy."""
        return memoryview(self.read(start, end))


class Reader(io.RawIOBase):
    """A File as a file object. Read in sequence, a remote one is fetched further and further ahead, up to `end`."""

    def __init__(self, file: File, end: int | None = None, ahead: bool = True) -> None:
        self._file = file
        self._end = file.size if end is None else end
        self._fetches_ahead = ahead and file.depth() > 0
        self._position = 0
        self._block = memoryview(b"")  # the fetched bytes that are being read
        self._block_start = 0
        self._following: Iterator[memoryview] | None = None  # the blocks after it

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._end if size < 0 else min(self._end, self._position + size)
        parts = []
        while self._position < end:
            part = self._from_block(end) if self._fetches_ahead else self._file.read(self._position, end)
            self._position += len(part)
            parts.append(part)
        return b"".join(parts)

    def _from_block(self, end: int) -> memoryview:
        """The bytes from the position to `end`, or to the end of their block."""
        block_end = self._block_start + len(self._block)
        if self._following is None or not self._block_start <= self._position <= block_end:
            self._following = _fetch_ahead(self._file, self._position, self._end)
            block_end = self._position
        if self._position == block_end:
            self._block = next(self._following)
            self._block_start = self._position
            if self._file.checksum:
                self._file.checksum.add(self._position, self._block)
        return self._block[self._position - self._block_start : end - self._block_start]


def _fetch_ahead(file: File, start: int, end: int) -> Iterator[memoryview]:
    # A reader that only wants a header or a sample stops within the first two ranges.
    step = file.range_bytes
    first_lengths = [1_000_000, 8_000_000]
    if step < first_lengths[-1]:  # one of many files that are read side by side
        first_lengths = [min(step, first_lengths[0])]
    for length in first_lengths:
        if start < end:
            yield file.view(start, min(start + length, end))
            start += length
    ranges = (threads.start(file.view, at, min(at + step, end)) for at in range(start, end, step))
    yield from map(threads.result, threads.buffered(ranges, lambda: file.depth() - 1))
