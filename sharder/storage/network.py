"""Download byte ranges for all network storages, in parallel parts, and resume a request that fails partway.

The number of connections adapts to the network. The Hub's servers limit the speed of each connection, so a fast network
needs many connections. A home network limits the total speed, so extra connections only delay the range that is needed
first.
"""

import mmap
import threading
import time
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sharder.concurrency import threads
from sharder.storage.files import RANGE_BYTES, DownloadOptions, File
from sharder.storage.interface import Storage
from sharder.storage.retry import RetryPolicy
from sharder.units import divide_up

_FEWEST_CONNECTIONS = 4
# Extra connections are kept if they add more than this share of the ideal gain. In the ideal case, each new connection
# is as fast as the existing connections.
_WORTHWHILE_SHARE = 0.25
_SHORTEST_MEASURE_SECONDS = 0.2
_FIRST_REST_SECONDS = 1
_LONGEST_REST_SECONDS = 60

_USUAL_LENGTHS = range(RANGE_BYTES * 2 // 3, RANGE_BYTES * 4 // 3)
_MOST_SPARE_BUFFERS = 3


@dataclass(frozen=True)
class RemoteFile(File):
    """Read a file by downloading byte ranges from a network storage."""

    storage: "NetworkStorage"
    version: str = ""  # If the URL alone does not identify the content, each response must report this version.
    is_remote = True

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        return self.storage.ranges_ahead(range_bytes)

    def read(self, start: int, end: int) -> bytes:
        return self.view(start, end).tobytes() if start < end else b""

    def view(self, start: int, end: int) -> memoryview:
        return self.storage.download(self, range(start, end))


class NetworkStorage(Storage):
    """Download files over a network. A subclass makes single requests, and this class schedules and retries them."""

    is_remote = True

    def __init__(self, url: str, download_options: DownloadOptions, retry: RetryPolicy) -> None:
        self.url = url
        self.retry = retry
        self._download_options = download_options
        self._request_queue = RequestQueue(download_options.most_connections)
        self._buffers = _Buffers()

    @abstractmethod
    def _blocks(self, file: RemoteFile, wanted: range) -> Iterator[bytes]:
        """Yield the bytes in `wanted` from one request.

        After a TransientError, this method is called again for the bytes that are still missing.
        """

    def _more_arguments(self) -> tuple[Hashable, ...]:
        """Return the constructor arguments, after `url` and `download_options`, that reopen this storage."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A storage is sent to another process only after the network has worked, so the unpickled storage gives even
        # its first request the full retry time.
        download_options = replace(self._download_options, waits_for_network=True)
        return _open_copy, (type(self), self.url, download_options, *self._more_arguments())

    def close(self) -> None:
        self.retry.cancel()

    @property
    def _sends_whole_files(self) -> bool:
        return False

    def bytes_received(self) -> int:
        return self._request_queue.bytes_received

    def ranges_ahead(self, range_bytes: int) -> int:
        """Return how many ranges to request at the same time.

        The result is slightly more than the number of connections, so that no connection waits for the reader.
        """
        if self._sends_whole_files:
            return 1
        usual = self._request_queue.connections * 9 // 8 + 2
        return max(2, usual * RANGE_BYTES // max(range_bytes, RANGE_BYTES * 3 // 4))

    def download(self, file: RemoteFile, wanted: range) -> memoryview:
        """Download the bytes in `wanted`. A long range is split into parts, and each part uses its own connection."""
        data = self._buffers.take(len(wanted))
        num_parts = 1 if self._sends_whole_files else max(1, round(len(wanted) / RANGE_BYTES))
        step = divide_up(len(wanted), num_parts)
        parts = [slice(start, start + step) for start in range(0, len(wanted), step)]
        requests = [self._request_queue.start(partial(self._fill, data[part], file, wanted[part])) for part in parts]
        for request in requests:
            threads.result(request)
        return data

    def _fill(self, data: memoryview, file: RemoteFile, wanted: range) -> None:
        """Download the bytes in `wanted` into `data`. A retry requests only the bytes that are still missing."""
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
    """Open an unpickled storage once per process, so that the process's tasks share connections and signed URLs."""
    key = (make, *arguments)
    if key not in _copies or _copies[key].retry.is_cancelled:
        _copies[key] = make(*arguments)
    return _copies[key]


class ConnectionTuner:
    """Choose the number of connections by measuring the download rate.

    The tuner doubles the number of connections while that increases the rate, and then rests. After a rest, it halves
    the number and starts doubling again. Each rest is twice as long as the previous rest. In this way the tuner follows
    a network that becomes faster or slower, and a wrong measurement has only a short effect.
    """

    def __init__(self, most: int) -> None:
        self.connections = _FEWEST_CONNECTIONS
        self._most = most
        # This holds the number of connections before the last increase, and the rate that they reached.
        self._before: tuple[int, float] | None = None
        self._rest_left = 0.0
        self._next_rest: float = _FIRST_REST_SECONDS

    def note(self, num_bytes: int, seconds: float) -> None:
        """Adjust the number of connections, given a measurement from a period when all connections were busy."""
        rate = num_bytes / seconds
        if self._rest_left > 0:
            self._rest_left -= seconds
            if self._rest_left <= 0:
                self.connections = max(_FEWEST_CONNECTIONS, self.connections // 2)
        elif self._before and not self._has_gained(*self._before, rate):
            self.connections = self._before[0]
            self._rest(self._next_rest)
        elif self.connections == self._most:
            self._rest(_LONGEST_REST_SECONDS)
        else:
            self._before = (self.connections, rate)
            self.connections = min(2 * self.connections, self._most)

    def _has_gained(self, connections_before: int, rate_before: float, rate: float) -> bool:
        most_to_gain = rate_before * (self.connections / connections_before - 1)
        return rate - rate_before > _WORTHWHILE_SHARE * most_to_gain

    def _rest(self, seconds: float) -> None:
        self._before = None
        self._rest_left, self._next_rest = seconds, min(2 * seconds, _LONGEST_REST_SECONDS)


class RequestQueue:
    """Run requests in the order of submission, with as many at the same time as the tuner allows."""

    def __init__(self, most_connections: int) -> None:
        self.bytes_received = 0  # The requests themselves increase this counter.
        self._tuner = ConnectionTuner(most_connections)
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Future[None], Callable[[], None]]] = deque()
        self._num_running = 0
        self._changed_at = time.monotonic()  # The number of connections last changed at this time.
        # This holds the time of the last count, and the bytes received by then.
        self._counted_to = (self._changed_at, 0)
        # These totals cover only the periods when all connections were busy.
        self._full_seconds, self._full_bytes = 0.0, 0

    @property
    def connections(self) -> int:
        return self._tuner.connections

    def start(self, request: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            self._count()
            self._waiting.append((future, request))
            self._fill()
        return future

    def _fill(self) -> None:
        while self._waiting and self._num_running < self.connections:
            self._num_running += 1
            threads.start(self._make, *self._waiting.popleft())

    def _make(self, future: Future[None], request: Callable[[], None]) -> None:
        began = time.monotonic()
        threads.settle(future, request)
        with self._lock:
            self._count()
            self._num_running -= 1
            self._measure(began)
            self._fill()

    def _count(self) -> None:
        """Add the time and the bytes since the last call to the totals, if all connections were busy.

        If a connection was idle, the reader limited the speed, so the period says nothing about the network.
        """
        (then, bytes_then), self._counted_to = self._counted_to, (time.monotonic(), self.bytes_received)
        if self._num_running >= self.connections:
            self._full_seconds += self._counted_to[0] - then
            self._full_bytes += self._counted_to[1] - bytes_then

    def _measure(self, began: float) -> None:
        """Give the totals to the tuner once they cover a whole request, including its wait for the first byte."""
        now, before = self._counted_to[0], self.connections
        if began >= self._changed_at and self._full_seconds >= max(0.9 * (now - began), _SHORTEST_MEASURE_SECONDS):
            self._tuner.note(self._full_bytes, self._full_seconds)
            self._full_seconds, self._full_bytes = 0.0, 0
            if self.connections != before:
                self._changed_at = now


class _Buffers:
    """Allocate memory for downloaded ranges.

    Buffers of the usual size are reused, because getting new pages takes longer than receiving the data. The buffers
    use mmap, because the normal allocator would keep large freed blocks in each downloading thread's arena.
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
        owner = np.frombuffer(memory, np.uint8, num_bytes)  # This array stays alive as long as any view of it exists.
        weakref.finalize(owner, self._spare.append, memory)
        return owner.data
