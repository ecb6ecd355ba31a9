"""Run tasks in worker processes that can be killed at any moment without hanging the build.

Each worker is a `multiprocess` process with a pipe that only it and its parent share, and a thread in the parent that
feeds it. `multiprocess.Pool` shares its queues instead. There, one killed worker can leave a lock held or half a
message behind, and the other workers wait for ever.
"""

import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Generic, NoReturn, TypeVar, cast

import multiprocess
from multiprocess import connection, resource_tracker, spawn, util

from sharder import paths
from sharder.concurrency import threads
from sharder.errors import SharderError, unexpected
from sharder.terminal import get_logger

log = get_logger(__name__)

_SPAWN = multiprocess.get_context("spawn")  # a fork would copy the caller's threads' locks, and its GPU's state
_BLOCK_BYTES = 1 << 18  # receiving megabytes as one message takes twice the CPU time
_END = b""
_starting = threading.Lock()

Item = TypeVar("Item")
Value = TypeVar("Value")

ATTEMPTS = 3
STUCK_SECONDS = 600  # without a result or a report of progress
_REPORT_EVERY_SECONDS = 0.5


@dataclass(frozen=True)
class Task(Generic[Item, Value]):
    """One item of work for `Pool.map`."""

    name: str  # for messages
    item: Item
    weight: int = 1  # how many ordinary tasks it counts for among those in flight
    known: Value | None = None  # its result, if that needs no worker


class WorkerTracebackError(Exception):
    """The cause of an error from a worker, so that a traceback goes on into that process."""


class Pool(ABC):
    """Runs tasks somewhere else, and gives their results in order.

    A task whose process dies is tried again. An ordinary exception is raised to the caller, in its task's turn.
    """

    num_workers: int
    is_on_other_machines = False  # if so, a task should download its own input

    @abstractmethod
    def _submit(
        self, function: Callable[[Item], Value], task: Task[Item, Value], abandoned: threading.Event
    ) -> Future[Value]:
        """Start a task. Once `abandoned` is set, nobody waits for its result."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def _most_in_flight(self) -> int:
        return 3 * self.num_workers + 2

    def map(
        self,
        function: Callable[[Item], Value],
        tasks: Iterable[Task[Item, Value]],
        in_thread: bool = True,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Generator[Value, None, None]:
        """`function(task.item)` for each task. Few are in flight, so a slow caller slows `tasks` down.

        With `in_thread`, another thread goes through `tasks`. `meanwhile` is called in this thread before each
        result, and often during a wait for one.
        """
        abandoned = threading.Event()

        def submit() -> Iterator[Future[Value] | None]:
            for task in tasks:
                if task.known is None:
                    future = self._submit(function, task, abandoned)
                else:
                    future = Future()
                    future.set_result(task.known)
                yield future
                for _ in range(task.weight - 1):
                    yield None  # takes up a place in flight

        depth = self._most_in_flight
        if in_thread:
            in_flight = threads.ahead(submit(), depth, meanwhile)
        else:
            in_flight = threads.buffered(submit(), lambda: depth)
        with closing(in_flight):
            try:
                for future in in_flight:
                    if future is not None:
                        meanwhile()
                        yield threads.result(future, meanwhile)
            finally:
                abandoned.set()


class ProcessPool(Pool):
    """Worker processes on this machine. A worker that dies, panics or is stuck is replaced."""

    def __init__(self, num_workers: int, imports: Sequence[str] = ()) -> None:
        """The workers start at once, and import those modules while they wait for a task."""
        self.num_workers = num_workers
        self._orders: queue.SimpleQueue[Callable[[_Worker], None] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._workers = [_Worker(imports, self._closed) for _ in range(num_workers)]
        self._feeders = [threads.start(self._feed, worker) for worker in self._workers]
        threads.start(self._kill_stuck_workers)

    def _submit(
        self, function: Callable[[Item], Value], task: Task[Item, Value], abandoned: threading.Event
    ) -> Future[Value]:
        future: Future[Value] = Future()

        def carry_out(worker: _Worker) -> None:
            if not abandoned.is_set():
                threads.settle(future, partial(worker.run, function, task))

        self._orders.put(carry_out)
        return future

    def _feed(self, worker: "_Worker") -> None:
        while order := self._orders.get():
            order(worker)
            del order  # it can be large, and the wait for the next can be long
        worker.child.close()

    def _kill_stuck_workers(self) -> None:
        """Seconds are counted, and not read from a clock, so that a suspended machine makes no worker look stuck."""
        while not self._closed.wait(1):
            for worker in self._workers:
                worker.count_a_second()

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.child.kill()
            self._orders.put(None)
        wait(self._feeders, 1)


class PeerGoneError(Exception):
    """The process at the other end has ended."""


class Channel:
    """One end of the pipe. It uses pickle, because dill takes a hundred times as long for a list of rows."""

    def __init__(self, end: connection.Connection) -> None:
        self._end = end

    def send(self, message: object) -> None:
        """Arrays and other buffers follow the pickle, which saves copying them into it and out again."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        try:
            for data in (memoryview(pickled), *(buffer.raw() for buffer in buffers)):
                for start in range(0, len(data), _BLOCK_BYTES):
                    self._end.send_bytes(data[start : start + _BLOCK_BYTES])
                self._end.send_bytes(_END)
        except OSError as error:
            raise PeerGoneError from error

    def receive(self) -> object:
        return pickle.loads(self._receive_bytes(), buffers=iter(self._receive_bytes, None))

    def _receive_bytes(self) -> bytes:
        try:
            return b"".join(iter(self._end.recv_bytes, _END))
        except (EOFError, OSError) as error:
            raise PeerGoneError from error


class Child:
    """A process that calls `serve(channel)`. It ends with its parent, however that ends."""

    def __init__(self, serve: Callable[[Channel], None]) -> None:
        try:
            self._end, theirs = _SPAWN.Pipe()
            self._process = _SPAWN.Process(target=_run_child, args=(serve, theirs), daemon=True)
            with theirs, _starting, _without_the_users_code(), _ignoring_ctrl_c():
                self._process.start()
        except OSError as error:
            raise SharderError(f"Cannot start a worker process ({error}). Try fewer --workers.") from error
        self.pid: int = self._process.pid
        self._channel: Channel | None = None

    def channel(self) -> Channel:
        """This waits until the process has its end. On Windows, one that dies sooner leaves the pipe open."""
        if self._channel is None:
            if self._end not in connection.wait([self._end, self._process.sentinel]):
                raise PeerGoneError
            self._channel = Channel(self._end)
            self._channel.receive()
        return self._channel

    def kill(self) -> None:
        """Any thread may call this. One that is using the channel then gets PeerGoneError."""
        self._process.kill()

    def close(self) -> None:
        """End the process and free the pipe, which no other thread may be using."""
        self.kill()
        self._process.join()
        self._end.close()

    def cause_of_death(self) -> str:
        """For a message, once the channel has closed."""
        self._process.join(1)
        status = self._process.exitcode or 0
        if status < 0:
            return f"killed by signal {-status}, perhaps for lack of memory"
        return f"it ended with status {status}"


@contextmanager
def _without_the_users_code() -> Iterator[None]:
    """A spawned process is usually prepared by running the caller's script again, and trainers have no guard."""
    caller = multiprocess.current_process()
    is_daemon, prepare, list_flags = caller.daemon, spawn.get_preparation_data, util._args_from_interpreter_flags
    command_line = spawn.get_command_line
    variables = paths.import_path_variables()
    before = {name: os.environ[name] for name in variables if name in os.environ}
    caller.daemon = False  # a daemon may have no children, lest they outlive it. These do not
    spawn.get_preparation_data = lambda name: {}
    util._args_from_interpreter_flags = list  # none, since -E would have it ignore the variables
    spawn.get_command_line = lambda **options: _ending_quietly(command_line(**options))
    os.environ.update(variables)
    try:
        yield
    finally:
        caller.daemon, spawn.get_preparation_data, util._args_from_interpreter_flags = is_daemon, prepare, list_flags
        spawn.get_command_line = command_line
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _ending_quietly(command: list[str]) -> list[str]:
    """Change a new process's program to print no traceback if its parent ends before it has sent the first message."""
    quiet = "import sys; sys.excepthook = lambda kind, *rest: kind is EOFError or sys.__excepthook__(kind, *rest); "
    return [quiet + word if before == "-c" else word for before, word in pairwise(["", *command])]


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A process inherits the mask, so Ctrl-C is left to its parent from its very start."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # which would lift the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_child(serve: Callable[[Channel], None], end: connection.Connection) -> None:
    """In the child."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the parent's output may be JSON
    threading.Thread(target=_end_with_parent, daemon=True).start()
    channel = Channel(end)
    try:
        channel.send("ready")
        serve(channel)
    except PeerGoneError:
        os._exit(1)


def _end_with_parent() -> None:
    multiprocess.parent_process().join()
    os._exit(1)


@dataclass(frozen=True)
class TaskFailure:
    """A call has raised an exception. Only sharder's own are sure to survive pickling, so others travel as text."""

    summary: str
    traceback: str
    expected: SharderError | None
    is_crash: bool  # a panic in Rust or a lack of memory, after which a fresh process may do better

    def raise_for(self, task: Task[Item, Value]) -> NoReturn:
        raise self.expected or unexpected(self.summary, task.name) from WorkerTracebackError(self.traceback)


class _Worker:
    """One process after another, as far as they are lost. One thread gives it tasks."""

    def __init__(self, imports: Sequence[str], closed: threading.Event) -> None:
        self._imports = imports
        self._closed = closed
        self._seconds_on_task: int | None = None
        self._start()

    def _start(self) -> None:
        self.child = Child(partial(_serve, self._imports))
        self._function: object = None  # that the process has

    def count_a_second(self) -> None:
        if (seconds := self._seconds_on_task) is not None:
            self._seconds_on_task = seconds + 1
            if seconds >= STUCK_SECONDS:
                self.child.kill()

    def run(self, function: Callable[[Item], Value], task: Task[Item, Value]) -> Value:
        for attempt in range(1, ATTEMPTS + 1):
            answer = self._call(function, task.item)
            if not isinstance(answer, TaskFailure):
                return cast(Value, answer)
            reason, cause = answer.summary, WorkerTracebackError(answer.traceback)
            if not answer.is_crash:
                answer.raise_for(task)
            self.child.close()
            if self._closed.is_set():
                raise CancelledError
            self._start()
            if attempt < ATTEMPTS:
                log.warning("A worker failed (%s). Starting another, and doing its work again.", reason)
        raise SharderError(
            f"A worker failed {ATTEMPTS} times on {task.name} ({reason}). If it printed an error, start "
            "there. If memory is short, run the same command with fewer --workers; otherwise look at that data."
        ) from cause

    def _call(self, function: Callable[[Item], object], item: Item) -> object:
        """A function can be large, so it is sent only when it changes."""
        self._seconds_on_task = 0
        try:
            self.child.channel().send((None if function is self._function else function, item))
            self._function = function
            while isinstance(answer := self.child.channel().receive(), _Progress):
                self._seconds_on_task = 0
            return answer
        except PeerGoneError:
            reason = "it was stuck" if self._seconds_on_task > STUCK_SECONDS else self.child.cause_of_death()
            return TaskFailure(reason, "", None, is_crash=True)
        finally:
            self._seconds_on_task = None


class _Progress:
    """A worker's message that its task is slow, and not stuck."""


_channel_to_parent: Channel | None = None  # in a worker process
_next_report = 0.0


def report_progress() -> None:
    """Tell the pool that the running task has done a further step, such as a row. Outside a worker, do nothing."""
    global _next_report
    if _channel_to_parent and time.monotonic() >= _next_report:
        _next_report = time.monotonic() + _REPORT_EVERY_SECONDS
        _channel_to_parent.send(_Progress())


def _serve(imports: Sequence[str], channel: Channel) -> None:
    """In a worker process: answer each call in turn."""
    global _channel_to_parent
    _channel_to_parent = channel
    gc.set_threshold(100_000)  # little here makes cycles, and collecting would take a tenth of the start
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # as fast as Arrow's own, which holds 40 MB more
    for module in imports:
        with suppress(Exception):  # a call that needs the module meets the same failure, and reports it
            importlib.import_module(module)
    function = None
    while True:
        new_function, item = cast(tuple[Callable[[object], object] | None, object], channel.receive())
        function = new_function or function
        assert function
        channel.send(result_or_failure(function, item))
        del item  # it can be large, and the wait for the next can be long


def result_or_failure(function: Callable[[object], object], item: object) -> object:
    try:
        return function(item)
    except BaseException as error:  # a panic in Rust is no Exception
        return TaskFailure(
            summary=f"{type(error).__name__}: {error}",
            traceback=traceback.format_exc(),
            expected=error if isinstance(error, SharderError) else None,
            is_crash=isinstance(error, MemoryError) or not isinstance(error, Exception),
        )
