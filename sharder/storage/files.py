"""Reading an open file of any storage: by byte range, or in sequence through the prefetcher.

The prefetcher downloads ranges before they are needed, and checks a file against the SHA-256 in its listing if all of
its bytes come by. Chunks, streams and pulls all use it.
"""

import errno
import hashlib
import io
import os
import re
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from sharder.concurrency import threads
from sharder.errors import cannot_read
from sharder.storage.errors import ChangedError, DamagedFileError
from sharder.units import divide_up

# The size of a usual request. Larger ones would waste less of a connection's time, and hold more memory.
RANGE_BYTES = 3_000_000
MOST_CONNECTIONS = 32
CONNECTIONS_FOR_A_WORKER = 12  # enough to keep a worker busy, at the rate that the Hub gives each connection

SHA256 = "sha256:"  # the prefix of such a digest in an entry

T = TypeVar("T")

MOST_SKIPPED_BYTES = 8_000_000  # a gap up to this size is downloaded too, because the file's hash needs it
_FIRST_BLOCK_BYTES = 1_000_000  # enough for a reader that wants only a header
_SMALLEST_BLOCK_BYTES = 700_000
_FEWEST_RANGES_AHEAD = 4  # for each file, when many files are read side by side


@dataclass(frozen=True)
class DownloadOptions:
    """How to download. A storage on this disk ignores it."""

    most_connections: int = CONNECTIONS_FOR_A_WORKER
    waits_for_network: bool = False  # whether even the first request is retried for the full time


@dataclass(frozen=True)
class File(ABC):
    """A file of known size, of which any range can be read. It can be pickled, and read in another process."""

    name: str  # for messages
    url: str
    size: int
    sha256: str | None = field(default=None, compare=False, kw_only=True)  # if the storage's listing gives it
    side_by_side: int = field(default=1, compare=False, kw_only=True)  # how many files are being read at once
    is_remote = False

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        """Return how many ranges of that size are worth requesting at a time."""
        return 1

    @abstractmethod
    def read(self, start: int, end: int) -> bytes:
        """Return exactly those bytes. Raises ChangedError if the file is no longer the one that was listed."""

    def view(self, start: int, end: int) -> memoryview:
        """Read those bytes without copying them."""
        return memoryview(self.read(start, end))


@dataclass(frozen=True)
class LocalFile(File):
    """A file on this disk. Each read checks its size and its modification time."""

    mtime_ns: int

    def read(self, start: int, end: int) -> bytes:
        try:
            with Path(self.name).open("rb") as file:
                file.seek(start)
                data = file.read(end - start)
                now = os.fstat(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            raise ChangedError(self.name) from None
        except OSError as error:
            if error.errno == errno.ESTALE:  # on NFS, it has been replaced or deleted
                raise ChangedError(self.name) from None
            raise cannot_read(self.name, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.mtime_ns):
            raise ChangedError(self.name)
        return data


def is_sha256(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


class _Checksum:
    """Hashes one pass over a file. The hash is checked only if all of the file's bytes come by in order."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._position = 0
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()

    def add(self, start: int, data: memoryview) -> None:
        with self._lock:
            if start <= self._position < start + len(data):
                self._digest.update(data[self._position - start :])
                self._position = start + len(data)
        if self._position == self.file.size and self._digest.hexdigest() != self.file.sha256:
            raise DamagedFileError(
                self.file.name,
                f"{self.file.name} has arrived with another SHA-256 than the Hub lists. Run the same command again; "
                "if this comes back, the mirror or proxy is at fault.",
            )


class Prefetcher(Generic[T]):
    """Yields each item with its bytes, in order, while the bytes of the next items are being downloaded.

    `locate` gives an item's file and byte range. Items are taken from `items` only when there is room for their
    download. If `items` raises, the items before the error are still yielded. A file that has a SHA-256 is checked
    against it, if the ranges cover all of that file in order. One thread at a time may iterate.
    """

    def __init__(
        self, items: Iterable[T], locate: Callable[[T], tuple[File, range]], is_all_wanted: bool = True
    ) -> None:
        self.is_all_wanted = is_all_wanted  # if not, it stays at most twice as far ahead as has been read
        self.following: Prefetcher[Any] | None = None  # downloads next, once all items here have been started
        self._locate = locate
        self._checksum: _Checksum | None = None
        self._latest: tuple[File, range] | None = None  # the last download that was started
        self._bytes_taken = 0
        self.restart(items)

    def restart(self, items: Iterable[T]) -> None:
        """Drop the downloads that have been started, and go on with those items."""
        self._items = iter(items)
        self._started: deque[tuple[T, Future[memoryview]]] = deque()
        self._error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[T, memoryview]:
        self._fill()
        if not self._started:
            raise self._error or StopIteration
        item, download = self._started.popleft()
        data = threads.result(download)
        self._bytes_taken += len(data)
        return item, data

    def _most_pending(self) -> int:
        """Return how many downloads should be under way or waiting to be read."""
        if self._latest is None:
            return 1
        file, wanted = self._latest
        most = file.ranges_ahead(len(wanted))
        share = max(most // file.side_by_side, min(most, _FEWEST_RANGES_AHEAD))
        if self.is_all_wanted:
            return share
        return min(share, 1 + divide_up(2 * self._bytes_taken, max(len(wanted), _block_bytes(file))))

    def _fill(self) -> None:
        """Start downloads up to the limit: first for these items, and then for those that follow."""
        num_started = 0
        prefetcher: Prefetcher[Any] | None = self
        while prefetcher:
            while num_started + len(prefetcher._started) < self._most_pending() and prefetcher._start_next():
                pass
            num_started += len(prefetcher._started)
            prefetcher = prefetcher.following if num_started < self._most_pending() else None

    def _start_next(self) -> bool:
        """Start the next item's download, and return whether there was an item."""
        try:
            item = next(self._items)
        except StopIteration:
            return False
        except Exception as error:  # the reader may stop before it gets this far
            self._items, self._error = iter(()), error
            return False
        file, wanted = self._latest = self._locate(item)
        if not (self._checksum and self._checksum.file == file):
            self._checksum = _Checksum(file) if file.sha256 else None
        before = [self._started[-1][1]] if self._started else []
        self._started.append((item, threads.start(_download, file, wanted, self._checksum, before)))
        return True


def _download(file: File, wanted: range, checksum: _Checksum | None, before: list[Future[memoryview]]) -> memoryview:
    """Download a range. Its own thread hashes it, once the range before it has been hashed."""
    data = file.view(wanted.start, wanted.stop)
    if checksum:
        wait(before)
        checksum.add(wanted.start, data)
    return data


def _block_bytes(file: File) -> int:
    return max(RANGE_BYTES // file.side_by_side, _SMALLEST_BLOCK_BYTES)


class Reader(io.RawIOBase):
    """A File as a Python file object.

    `spans` are the parts of the file that will be read, in order. By default that is the whole file. Of a remote file
    they are prefetched in blocks, and nothing outside them may be read. With `spans=()`, each read is one request.
    Without `is_all_wanted`, the download begins slowly, in case only the start is read.
    """

    def __init__(self, file: File, spans: Sequence[range] | None = None, is_all_wanted: bool = False) -> None:
        self._file = file
        self._spans = [span for span in ([range(file.size)] if spans is None else spans) if span]
        self._position = 0
        self._block, self._data = range(0), memoryview(b"")  # the block that is being read
        self._next_offset = 0  # where the prefetcher's next block begins
        self.prefetcher: Prefetcher[range] | None = None
        if file.is_remote and self._spans:
            self.prefetcher = Prefetcher((), lambda block: (file, block), is_all_wanted)
            self._prefetch_from(self._spans[0].start, may_be_header=not is_all_wanted)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._file.size if size < 0 else min(self._file.size, self._position + size)
        parts = []
        while self._position < end:
            parts.append(self.read_block(end - self._position))
        return b"".join(parts)

    def read_block(self, most_bytes: int) -> bytes | memoryview:
        """Read up to that many bytes without copying them. A prefetched block may end sooner."""
        start = self._position
        data: bytes | memoryview
        if self.prefetcher is None:
            data = self._file.read(start, min(self._file.size, start + most_bytes))
        else:
            while start not in self._block:
                if not 0 <= start - self._next_offset <= MOST_SKIPPED_BYTES:
                    self._prefetch_from(start)
                self._block, self._data = next(self.prefetcher)
                self._next_offset = self._first_wanted_from(self._block.stop)
            data = self._data[start - self._block.start :][:most_bytes]
        self._position += len(data)
        return data

    def finish(self) -> None:
        """Download the rest of the spans, so that the file's hash is checked."""
        for _ in self.prefetcher or ():
            pass

    def _first_wanted_from(self, offset: int) -> int:
        return next((max(offset, span.start) for span in self._spans if offset < span.stop), self._file.size)

    def _prefetch_from(self, offset: int, may_be_header: bool = False) -> None:
        assert self.prefetcher and any(offset in span for span in self._spans)
        spans = [range(max(offset, span.start), span.stop) for span in self._spans]
        block_bytes = _block_bytes(self._file)
        first_block_bytes = min(block_bytes, _FIRST_BLOCK_BYTES) if may_be_header else block_bytes
        self.prefetcher.restart(_blocks(spans, block_bytes, first_block_bytes))
        self._next_offset = offset


def _blocks(spans: list[range], block_bytes: int, first_block_bytes: int) -> Iterator[range]:
    length = first_block_bytes
    for span in spans:
        while span:
            yield span[:length]
            span, length = span[length:], block_bytes


class _HasPrefetcher(Protocol):
    @property
    def prefetcher(self) -> Prefetcher[range] | None: ...


Opened = TypeVar("Opened", bound=_HasPrefetcher)


def open_in_order(openers: Iterable[Callable[[], Opened]], num_early: Callable[[], int]) -> Iterator[Opened]:
    """Open files that will be read in full, one after another, and yield them in order.

    They are opened early and their prefetchers are chained, so that the download does not pause between two files.
    """

    def open_after(open_file: Callable[[], Opened], before: Future[Opened] | None) -> Opened:
        opened = open_file()
        if opened.prefetcher:
            opened.prefetcher.is_all_wanted = True
            if before and not before.exception() and (earlier := before.result().prefetcher):
                earlier.following = opened.prefetcher
        return opened

    def begin_opening() -> Iterator[Future[Opened]]:
        opening = None
        for open_file in openers:
            yield (opening := threads.start(open_after, open_file, opening))

    return map(threads.result, threads.buffered(begin_opening(), num_early))
