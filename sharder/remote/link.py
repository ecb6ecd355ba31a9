"""How many connections to use. The Hub's servers limit each one, and a home line limits them all together."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from sharder import threads

FEWEST_CONNECTIONS = 4
_WORTHWHILE_SHARE = 0.25  # of what more connections would add, were each as fast as those before
_SHORTEST_MEASURE_SECONDS = 0.2
_FIRST_REST_SECONDS = 1
_LONGEST_REST_SECONDS = 60


class Climb:
    """Doubles the connections for as long as that raises the rate, and then rests.

    After each rest, which is twice as long as the one before, it climbs again from half as many. So it follows a line
    that gets better or worse, and no wrong measurement counts for long.
    """

    def __init__(self, most: int) -> None:
        self.connections = FEWEST_CONNECTIONS
        self._most = most
        self._before: tuple[int, float] | None = None  # the connections before the last step, and their rate
        self._rest_left = 0.0
        self._next_rest: float = _FIRST_REST_SECONDS

    def note(self, num_bytes: int, seconds: float) -> None:
        """Take a measurement from a time in which all connections were in use."""
        rate = num_bytes / seconds
        if self._rest_left > 0:
            self._rest_left -= seconds
            if self._rest_left <= 0:
                self.connections = max(FEWEST_CONNECTIONS, self.connections // 2)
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


class Link:
    """Makes requests in the order in which they are asked for, as many at a time as the climb allows."""

    def __init__(self, most_connections: int) -> None:
        self.bytes_received = 0  # the requests add to this
        self._climb = Climb(most_connections)
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Future[None], Callable[[], None]]] = deque()
        self._num_running = 0
        self._changed_at = time.monotonic()  # when the number of connections last changed
        self._counted_to = (self._changed_at, 0)  # a time, and the bytes by then
        self._full_seconds, self._full_bytes = 0.0, 0  # while all connections were in use

    @property
    def connections(self) -> int:
        return self._climb.connections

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
        """Count the time and bytes since the last call if all connections were in use. Otherwise the reader is slow."""
        (then, bytes_then), self._counted_to = self._counted_to, (time.monotonic(), self.bytes_received)
        if self._num_running >= self.connections:
            self._full_seconds += self._counted_to[0] - then
            self._full_bytes += self._counted_to[1] - bytes_then

    def _measure(self, began: float) -> None:
        """Pass on a measurement, once it spans a whole request with its wait for the first byte."""
        now, before = self._counted_to[0], self.connections
        if began >= self._changed_at and self._full_seconds >= max(0.9 * (now - began), _SHORTEST_MEASURE_SECONDS):
            self._climb.note(self._full_bytes, self._full_seconds)
            self._full_seconds, self._full_bytes = 0.0, 0
            if self.connections != before:
                self._changed_at = now
