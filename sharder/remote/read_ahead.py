"""Reading a file in sequence. A remote one is fetched ahead, and the next file's start after its end."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Protocol, TypeVar

from sharder import threads
from sharder.remote.storage import RANGE_BYTES, File, begin_fetching
from sharder.units import divide_up

MOST_SKIPPED_BYTES = 8_000_000  # that are fetched all the same, since the file's hash needs them
_FIRST_BLOCK_BYTES = 1_000_000  # enough for a reader that wants only a header
_SMALLEST_BLOCK_BYTES = 700_000
_FEWEST_BLOCKS_AHEAD = 4  # of each file, when many are read side by side


class ReadAhead:
    """The spans of a remote file that will be read, in order. Once it is being read, one thread uses it."""

    def __init__(self, file: File, spans: Iterable[range]) -> None:
        self.following: ReadAhead | None = None  # which gets the room that this no longer needs
        self.is_all_wanted = False  # or else no more is fetched ahead than twice what has been read
        self._file = file
        self._spans = [span for span in spans if span]
        self._block_bytes = max(RANGE_BYTES // file.side_by_side, _SMALLEST_BLOCK_BYTES)
        self._unbegun = deque(self._spans)
        self._begun: deque[tuple[range, Future[memoryview]]] = deque()
        self._block, self._data = range(0), memoryview(b"")  # that is being read
        self._bytes_read = 0

    def view_from(self, position: int) -> memoryview:
        """The bytes from there, which is within a span, to the end of their block."""
        while position not in self._block:
            if not self._leads_to(position):
                self._begin_again_at(position)
            self._take_block()
        return self._data[position - self._block.start :]

    def finish(self) -> None:
        """Let the rest come by, for the file's hash."""
        while self._begun or self._unbegun:
            self._take_block()

    def _leads_to(self, position: int) -> bool:
        upcoming = self._begun[0][0] if self._begun else next(iter(self._unbegun), None)
        return upcoming is not None and 0 <= position - upcoming.start <= MOST_SKIPPED_BYTES

    def _begin_again_at(self, position: int) -> None:
        number = [position in span for span in self._spans].index(True)
        self._begun.clear()
        self._unbegun = deque([range(position, self._spans[number].stop), *self._spans[number + 1 :]])

    def _take_block(self) -> None:
        self._fill(self._room())
        self._block, fetching = self._begun.popleft()
        self._data = threads.result(fetching)
        self._bytes_read += len(self._block)

    def _room(self) -> int:
        """How many blocks to have on their way."""
        most = self._file.ranges_ahead(self._block_bytes)
        share = max(most // self._file.side_by_side, min(most, _FEWEST_BLOCKS_AHEAD))
        return share if self.is_all_wanted else min(share, 1 + divide_up(2 * self._bytes_read, self._block_bytes))

    def _fill(self, room: int) -> None:
        while self._unbegun and len(self._begun) < room:
            span = self._unbegun.popleft()
            is_first = not (self._begun or self._bytes_read or self.is_all_wanted)
            block = span[: min(self._block_bytes, _FIRST_BLOCK_BYTES) if is_first else self._block_bytes]
            if len(block) < len(span):
                self._unbegun.appendleft(span[len(block) :])
            self._begun.append((block, begin_fetching(self._file, block, self._begun[-1][1] if self._begun else None)))
        if self.following and len(self._begun) < room:
            self.following._fill(room - len(self._begun))


class HasAhead(Protocol):
    @property
    def ahead(self) -> ReadAhead | None: ...


Opened = TypeVar("Opened", bound=HasAhead)


def opened_in_line(openers: Iterable[Callable[[], Opened]], num_early: Callable[[], int]) -> Iterator[Opened]:
    """Files that are read in full, one after another. They are opened early, so that fetching never pauses."""

    def open_after(open_file: Callable[[], Opened], before: Future[Opened] | None) -> Opened:
        opened = open_file()
        if opened.ahead:
            opened.ahead.is_all_wanted = True
            if before and not before.exception() and (earlier := before.result().ahead):
                earlier.following = opened.ahead
        return opened

    def begin_opening() -> Iterator[Future[Opened]]:
        opening = None
        for open_file in openers:
            yield (opening := threads.start(open_after, open_file, opening))

    return map(threads.result, threads.buffered(begin_opening(), num_early))


class Reader(io.RawIOBase):
    """A File as a file object, up to `end`. A remote one comes through `ahead`, or by default through its own."""

    def __init__(
        self, file: File, end: int | None = None, ahead: ReadAhead | None = None, is_in_sequence: bool = True
    ) -> None:
        self._file = file
        self._end = file.size if end is None else end
        self.ahead = ahead
        if ahead is None and file.is_remote and is_in_sequence:
            self.ahead = ReadAhead(file, [range(self._end)])
        self._position = 0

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
        parts: list[bytes | memoryview] = []
        while self._position < end:
            if self.ahead:
                parts.append(self.ahead.view_from(self._position)[: end - self._position])
            else:
                parts.append(self._file.read(self._position, end))
            self._position += len(parts[-1])
        return b"".join(parts)
