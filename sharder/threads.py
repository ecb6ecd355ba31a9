"""Running ahead in order, with a bound. The threads are daemons, so a stalled read never holds up an exit."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_TICK_SECONDS = 0.1  # Windows delivers Ctrl-C only between waits


def start(function: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def result(future: Future[T]) -> T:
    while not future.done():
        wait([future], _TICK_SECONDS)
    return future.result()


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


def ahead(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Like `buffered`, in a thread of its own, so that a slow source never holds back items that are ready."""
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
