"""Run work ahead in threads, with a limit on how far ahead, and return the results in order.

The threads are daemons, so a stalled read never delays the exit.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import ParamSpec, TypeVar

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
_TICK_SECONDS = 0.1  # Windows delivers Ctrl-C only between waits


def start(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
    """Call the function in a new thread. Its exception is in the future alone, so the caller must look at that."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, partial(function, *arguments, **keywords)), daemon=True).start()
    return future


def settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def result(future: Future[T], meanwhile: Callable[[], None] = lambda: None) -> T:
    """Wait for it, and call `meanwhile` ten times a second until then."""
    while not future.done():
        if not wait([future], _TICK_SECONDS).done:
            meanwhile()
    return future.result()


@contextmanager
def every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call it that often from another thread, for as long as the block lasts."""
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
    """Pull `depth` items early, in this thread. An error is raised only after the items before it."""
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
    """The results in order. Each call has a thread of its own, and `depth` of them are begun early."""
    return map(result, buffered((start(function, item) for item in items), depth))


def ahead(items: Iterable[T], depth: int, meanwhile: Callable[[], None] = lambda: None) -> Generator[T, None, None]:
    """Like `buffered`, in a thread of its own, so that a slow source never holds back items that are ready."""
    waiting: queue.Queue[tuple[T] | None] = queue.Queue(depth)  # each item in a tuple, and None for the end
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
        wait([feeder], 0.3)  # a thread that is inside Arrow when Python exits aborts the process


def hand_over(items: Iterable[T], consume: Callable[[Iterator[T]], R], depth: int) -> Future[R]:
    """Pull the items in this thread, for `consume` to go through in another, at most `depth` items behind.

    Returns once the last item is handed over. If either side fails before that, both stop and the error is raised.
    """
    waiting: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()  # each item in a tuple, and None for the end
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
