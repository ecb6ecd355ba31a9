"""Worker processes that can be killed at any moment without hanging the build.

Each has a channel of its own and a thread that feeds it. With the queues that the usual pools share, one killed worker
can leave a lock held or half a message behind, and the others wait for ever.
"""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from sharder import threads
from sharder.errors import SharderError, unexpected
from sharder.workers.channel import PeerGoneError
from sharder.workers.messages import Call, Failure, Result
from sharder.workers.process import Child

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Value = TypeVar("Value")

ATTEMPTS = 3
STUCK_SECONDS = 600
_TASKS_IN_A_WORKER = 2  # so that it never idles while a result travels


@dataclass(frozen=True)
class Task(Generic[Item]):
    """One item of work for `Pool.map`."""

    name: str  # for messages
    item: Item
    shared: bytes = b""  # what many tasks in a row need. It is sent to a worker only when it changes
    weight: int = 1  # how many ordinary tasks it counts for among those in flight


class WorkerTracebackError(Exception):
    """The cause of an error from a worker, so that a traceback goes on into that process."""


class Pool:
    """Runs tasks in worker processes, and gives their results in order.

    A worker that dies, panics or is stuck is replaced, and its task is tried again. An ordinary exception is not: it
    is raised to the caller, in its task's turn.
    """

    def __init__(self, num_workers: int, imports: Sequence[str] = ()) -> None:
        """The workers start at once, and import those modules while they wait for a task."""
        self.num_workers = num_workers
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._feeders = [_Feeder(self._orders, self._closed, imports) for _ in range(num_workers)]
        self._threads = [threads.start(feeder.run) for feeder in self._feeders]
        for feeder in self._feeders:
            feeder.has_started.wait(1)  # the caller's own imports would keep those threads from the GIL
        self._threads.append(threads.start(self._kill_stuck_workers))

    def map(
        self,
        function: Callable[[bytes, Item], Value],
        tasks: Iterable[Task[Item]],
        in_thread: bool = True,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Generator[Value, None, None]:
        """`function(task.shared, task.item)` for each task. Few are in flight, so a slow caller slows `tasks` down.

        With `in_thread`, another thread goes through `tasks`. `meanwhile` is called in this thread before each
        result, and often during a wait for one.
        """
        abandoned = threading.Event()

        def submit() -> Iterator[Future[object] | None]:
            for task in tasks:
                future: Future[object] = Future()
                self._orders.put(_Order(function, cast(Task[object], task), future, abandoned))
                yield future
                for _ in range(task.weight - 1):
                    yield None  # takes up a place in flight

        def while_waiting() -> None:
            self._raise_if_a_thread_failed()
            meanwhile()

        depth = 3 * self.num_workers + 2
        if in_thread:
            in_flight = threads.ahead(submit(), depth, while_waiting)
        else:
            in_flight = threads.buffered(submit(), lambda: depth)
        with closing(in_flight):
            try:
                for future in in_flight:
                    if future is not None:
                        meanwhile()
                        yield cast(Value, threads.result(future, while_waiting))
            finally:
                abandoned.set()

    def _raise_if_a_thread_failed(self) -> None:
        for thread in self._threads:
            if thread.done():
                thread.result()

    def _kill_stuck_workers(self) -> None:
        """Seconds are counted, and not read from a clock, so that a suspended machine makes no worker look stuck."""
        while not self._closed.wait(1):
            for feeder in self._feeders:
                feeder.count_a_second()

    def close(self) -> None:
        self._closed.set()
        killed = [feeder.kill_worker() for feeder in self._feeders]  # all of them, before any is waited for
        for worker in killed:
            if worker:
                worker.wait()
        for _ in self._feeders:
            self._orders.put(None)


@dataclass
class _Order:
    """A task on its way through the pool."""

    function: Callable[..., object]
    task: Task[object]
    future: Future[object]
    abandoned: threading.Event  # set once nobody wants the result
    num_crashes: int = 0


class _Feeder:
    """Keeps one worker process busy, from a thread of its own, and replaces the process when it is lost."""

    def __init__(self, orders: "queue.SimpleQueue[_Order | None]", closed: threading.Event, imports: Sequence[str]):
        self.has_started = threading.Event()  # its first worker, or has failed to
        self._orders = orders
        self._closed = closed
        self._imports = imports
        self._unsent: deque[_Order] = deque()
        self._sent: deque[_Order] = deque()
        self._worker: Child | None = None
        self._replacing_worker = threading.Lock()  # so that closing the pool misses no process
        self._last_function: object = None
        self._last_shared: object = None
        self._seconds_waited = 0

    def run(self) -> None:
        try:
            while worker := self._start_worker():
                self.has_started.set()
                self._feed(worker)
                worker.close()
        finally:
            self.has_started.set()
            self.kill_worker()

    def _start_worker(self) -> Child | None:
        """None if the pool has been closed."""
        with self._replacing_worker:
            if self._closed.is_set():
                return None
            try:
                self._worker = Child("sharder.workers.worker", *self._imports)
            except OSError as error:
                raise SharderError(f"Cannot start a worker process ({error}). Try fewer --workers.") from error
            self._last_function = self._last_shared = None
            self._seconds_waited = 0
            return self._worker

    def kill_worker(self) -> Child | None:
        with self._replacing_worker:
            if self._worker:
                self._worker.kill()
            return self._worker

    def count_a_second(self) -> None:
        if self._sent:
            self._seconds_waited += 1
        if self._seconds_waited >= STUCK_SECONDS:
            self.kill_worker()

    def _feed(self, worker: Child) -> None:
        """Returns when that process is of no more use."""
        while self._take_orders():
            try:
                while self._unsent:
                    self._sent.append(self._unsent.popleft())
                    worker.channel.send(self._as_call(self._sent[-1]))
                answer = cast(Result | Failure, worker.channel.receive())
            except PeerGoneError:
                is_stuck = self._seconds_waited >= STUCK_SECONDS
                return self._note_crash("it was stuck" if is_stuck else worker.cause_of_death())
            if isinstance(answer, Failure) and answer.is_crash:
                return self._note_crash(answer.summary, WorkerTracebackError(answer.traceback))
            self._seconds_waited = 0
            _deliver(self._sent.popleft(), answer)
            del answer  # it can be large, and the wait for the next can be long

    def _take_orders(self) -> bool:
        """Wait for an order only if there is none in hand. Returns False once the pool is closed."""
        with suppress(queue.Empty):
            while (in_hand := len(self._sent) + len(self._unsent)) < _TASKS_IN_A_WORKER:
                order = self._orders.get(block=in_hand == 0)
                if order is None:
                    return False
                if not order.abandoned.is_set():
                    self._unsent.append(order)
        return True

    def _as_call(self, order: _Order) -> Call:
        function = None if order.function is self._last_function else order.function
        shared = None if order.task.shared is self._last_shared else order.task.shared
        self._last_function, self._last_shared = order.function, order.task.shared
        return Call(function, shared, order.task.item)

    def _note_crash(self, reason: str, cause: Exception | None = None) -> None:
        """Blame the oldest order, and keep the rest for the next process."""
        if self._closed.is_set():
            return
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        order = self._unsent[0]
        order.num_crashes += 1
        if order.num_crashes < ATTEMPTS:
            log.warning("A worker failed (%s). Starting another, and doing its work again.", reason)
            return
        error = SharderError(
            f"A worker failed {ATTEMPTS} times on {order.task.name} ({reason}). If it printed an error, start "
            "there. If memory is short, run the same command with fewer --workers; otherwise look at that data."
        )
        error.__cause__ = cause
        self._unsent.popleft().future.set_exception(error)


def _deliver(order: _Order, answer: Result | Failure) -> None:
    if isinstance(answer, Result):
        order.future.set_result(answer.value)
        return
    error = answer.expected or unexpected(answer.summary, order.task.name)
    error.__cause__ = WorkerTracebackError(answer.traceback)
    order.future.set_exception(error)
