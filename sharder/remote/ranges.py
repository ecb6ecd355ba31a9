"""What all storages behind a network share: downloading a range in parts, and going on where a request broke."""

import mmap
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sharder import threads
from sharder.remote.link import Link
from sharder.remote.remote import Remote
from sharder.remote.retry import RetryPolicy
from sharder.remote.storage import RANGE_BYTES, Fetching, File
from sharder.units import divide_up

_USUAL_LENGTHS = range(RANGE_BYTES * 2 // 3, RANGE_BYTES * 4 // 3)
_MOST_SPARE_BUFFERS = 3


@dataclass(frozen=True)
class RemoteFile(File):
    """A file that is downloaded."""

    storage: "NetworkStorage"
    version: str = ""  # each answer must show this version, if the address alone does not pin the bytes
    is_remote = True

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        return self.storage.ranges_ahead(range_bytes)

    def read(self, start: int, end: int) -> bytes:
        return self.view(start, end).tobytes() if start < end else b""

    def view(self, start: int, end: int) -> memoryview:
        return self.storage.download(self, range(start, end))


class _Buffers:
    """Memory for ranges. Buffers of the usual size are reused, because fresh pages take longer than receiving does.

    The memory is mapped, because the allocator would keep large blocks in each downloading thread's own arena.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_MOST_SPARE_BUFFERS)

    def take(self, num_bytes: int) -> memoryview:
        if num_bytes not in _USUAL_LENGTHS:
            return memoryview(mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY))
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = mmap.mmap(-1, _USUAL_LENGTHS.stop, access=mmap.ACCESS_COPY)
        owner = np.frombuffer(memory, np.uint8, num_bytes)  # which lives as long as any view of it
        weakref.finalize(owner, self._spare.append, memory)
        return owner.data


class NetworkStorage(Remote):
    """A storage whose files are downloaded. A subclass makes single requests, and this class runs and repeats them."""

    is_remote = True

    def __init__(self, url: str, fetching: Fetching, retry: RetryPolicy) -> None:
        self.url = url
        self.retry = retry
        self._fetching = fetching
        self._link = Link(fetching.most_connections)
        self._buffers = _Buffers()

    @abstractmethod
    def _blocks(self, file: RemoteFile, wanted: range) -> Iterator[bytes]:
        """Yield those bytes from one request. After a TransientError, the rest is requested again."""

    def _more_arguments(self) -> tuple[Hashable, ...]:
        """Return what the constructor needs after `url` and `fetching` to open the same storage again."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A storage is sent once the network is known to work, so the copy waits even for its first answer.
        fetching = replace(self._fetching, waits_for_network=True)
        return _open_copy, (type(self), self.url, fetching, *self._more_arguments())

    def close(self) -> None:
        self.retry.cancel()

    @property
    def _sends_whole_files(self) -> bool:
        return False

    def bytes_received(self) -> int:
        return self._link.bytes_received

    def ranges_ahead(self, range_bytes: int) -> int:
        """Return a few more than there are connections, so that no connection waits for the reader."""
        if self._sends_whole_files:
            return 1
        usual = self._link.connections * 9 // 8 + 2
        return max(2, usual * RANGE_BYTES // max(range_bytes, RANGE_BYTES * 3 // 4))

    def download(self, file: RemoteFile, wanted: range) -> memoryview:
        """Return exactly those bytes. A long range comes in parts, each on a connection of its own."""
        data = self._buffers.take(len(wanted))
        num_parts = 1 if self._sends_whole_files else max(1, round(len(wanted) / RANGE_BYTES))
        step = divide_up(len(wanted), num_parts)
        parts = [slice(start, start + step) for start in range(0, len(wanted), step)]
        for fetching in [self._link.start(partial(self._fill, data[part], file, wanted[part])) for part in parts]:
            threads.result(fetching)
        return data

    def _fill(self, data: memoryview, file: RemoteFile, wanted: range) -> None:
        num_filled = 0

        def read_the_rest() -> None:
            nonlocal num_filled
            for block in self._blocks(file, wanted[num_filled:]):
                self.retry.raise_if_cancelled()
                data[num_filled : num_filled + len(block)] = block
                num_filled += len(block)

        self.retry.run(read_the_rest, progress=lambda: num_filled)


_copies: dict[tuple[Hashable, ...], NetworkStorage] = {}


def _open_copy(make: Callable[..., NetworkStorage], *arguments: Hashable) -> NetworkStorage:
    """Open an unpickled storage once in each process, so that its tasks share connections and signed addresses."""
    key = (make, *arguments)
    if key not in _copies or _copies[key].retry.is_cancelled:
        _copies[key] = make(*arguments)
    return _copies[key]
