"""Run work ahead of the caller in threads, limit how far ahead it gets, and return the results in order.

The threads are daemon threads, so a stalled read never delays the exit of the program.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Generic, NamedTuple, ParamSpec, TypeVar

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
_TICK_SECONDS = 0.1  # Waits are short, because Windows does not deliver Ctrl-C during a wait.
# A thread gets this long to end, because the process aborts if a thread is still inside Arrow when Python exits.
_CLOSING_SECONDS = 0.3


def start(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
    """Call a function in a new thread, and return a future for its result.

    An exception is stored in the future and is not printed, so the caller must check the future.
    """
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, partial(function, *arguments, **keywords)), daemon=True).start()
    return future


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Call `work`, and store its result or its exception in `future`."""
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def result(future: Future[T], meanwhile: Callable[[], None] = lambda: None) -> T:
    """Wait for a future and return its result. Call `meanwhile` ten times a second during the wait."""
    while not future.done():
        if not wait([future], _TICK_SECONDS).done:
            meanwhile()
    return future.result()


@contextmanager
def every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` at this interval from another thread, until the `with` block ends."""
    has_ended = threading.Event()

    def repeat() -> None:
        while not has_ended.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def buffered(items: Iterable[T], depth: Callable[[], int]) -> Generator[T, None, None]:
    """Yield the items, while reading `depth()` items ahead in the calling thread.

    If `items` raises an exception, the buffered items are yielded before the exception is raised.
    """
    waiting: deque[T] = deque()
    try:
        for item in items:
            waiting.append(item)
            while len(waiting) > depth():
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    while waiting:
        yield waiting.popleft()


def mapped(function: Callable[[T], R], items: Iterable[T], depth: Callable[[], int]) -> Iterator[R]:
    """Return the results of calling `function` on each item, in order.

    Each call runs in its own thread, and `depth()` calls are started ahead.
    """
    return map(result, buffered((start(function, item) for item in items), depth))


def ahead(items: Iterable[T], depth: int, meanwhile: Callable[[], None] = lambda: None) -> Generator[T, None, None]:
    """Yield the items, while another thread reads up to `depth` items ahead.

    Unlike with `buffered`, a slow source never delays the items that are ready. `meanwhile` is called ten times a
    second while no item is ready.
    """
    # Each item is wrapped in a tuple, so that None can mark the end.
    waiting: queue.Queue[tuple[T] | None] = queue.Queue(depth)
    closed = threading.Event()

    def feed() -> None:
        try:
            for item in items:
                waiting.put((item,))
                if closed.is_set():
                    return
        finally:
            if not closed.is_set():
                waiting.put(None)

    feeder = start(feed)
    try:
        while True:
            try:
                entry = waiting.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                meanwhile()
                continue
            if entry is None:
                return feeder.result()
            yield entry[0]
    finally:
        closed.set()
        with suppress(queue.Empty):
            while True:
                waiting.get_nowait()
        wait([feeder], _CLOSING_SECONDS)


class Series(NamedTuple, Generic[T]):
    """Describe some items that can only be produced in sequence, such as the chunks of a compressed file."""

    items: Iterable[T]
    is_due: Callable[[], bool] = lambda: True  # Until this returns True, the items are not produced early.


def chained(
    all_series: Iterable[Series[T]], num_threads: int, size_of: Callable[[T], int], most_size: int
) -> Generator[T, None, None]:
    """Yield the items of one series after another, while threads produce the items of `num_threads` series at once.

    The later series pause while the waiting items have a total size of `most_size` or more. If a series raises an
    exception, the exception is raised after all earlier items.
    """
    producers = _Producers(size_of, most_size)
    try:
        for _ in buffered(map(producers.begin, all_series), lambda: num_threads - 1):
            yield from producers.items_of_first()
    finally:
        producers.close()


class _Producers(Generic[T]):
    """Run a thread for each series of `chained`, and hold the items that wait for their turn."""

    def __init__(self, size_of: Callable[[T], int], most_size: int) -> None:
        self._size_of = size_of
        self._free_size = most_size
        self._changed = threading.Condition()
        self._running: deque[tuple[Future[None], deque[T]]] = deque()  # Each series has a thread and a queue of items.
        self._is_closed = False

    def begin(self, series: Series[T]) -> None:
        with self._changed:
            own: deque[T] = deque()
            self._running.append((producer := start(self._produce, series, own), own))
        producer.add_done_callback(self._notify)

    def _produce(self, series: Series[T], own: deque[T]) -> None:
        def may_continue() -> bool:
            if own is self._running[0][1]:  # The first series never waits for the others, so it cannot be blocked.
                return len(own) < 2
            return series.is_due() and self._free_size > 0

        items = iter(series.items)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or may_continue())
            if self._is_closed or not (produced := list(islice(items, 1))):
                return
            with self._changed:
                own.append(produced.pop())
                self._free_size -= self._size_of(own[-1])
                self._changed.notify_all()

    def items_of_first(self) -> Iterator[T]:
        """Yield the items of the first series, and then forget that series."""
        producer, waiting = self._running[0]
        while True:
            with self._changed:
                self._changed.wait_for(lambda: waiting or producer.done())
                self._changed.notify_all()  # The threads wake up after the change below.
                if not waiting:
                    self._running.popleft()
                    return producer.result()
                item = waiting.popleft()
                self._free_size += self._size_of(item)
            yield item

    def _notify(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self._is_closed = True
        self._notify()
        wait([producer for producer, _ in self._running], _CLOSING_SECONDS)


def hand_over(items: Iterable[T], consume: Callable[[Iterator[T]], R], depth: int) -> Future[R]:
    """Read the items in this thread, and pass them to `consume`, which runs in another thread.

    `consume` may fall at most `depth` items behind. This function returns a future for the result of `consume` as soon
    as the last item is queued. If either thread fails before then, both stop and the exception is raised.
    """
    # Each item is wrapped in a tuple, so that None can mark the end.
    waiting: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()
    free_places = threading.Semaphore(depth)
    cancelled = threading.Event()

    def handed_over() -> Iterator[T]:
        while (entry := waiting.get()) is not None and not cancelled.is_set():
            yield entry[0]
            free_places.release()
        if cancelled.is_set():
            raise CancelledError

    consumer = start(consume, handed_over())
    try:
        for item in items:
            while not consumer.done() and not free_places.acquire(timeout=_TICK_SECONDS):
                pass
            if consumer.done():
                consumer.result()
            waiting.put((item,))
    except BaseException:
        cancelled.set()
        waiting.put(None)
        wait([consumer])
        raise
    waiting.put(None)
    return consumer
