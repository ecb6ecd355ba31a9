"""Run tasks in worker processes that can be killed at any moment without hanging the build.

Each worker is a `multiprocess` process. It has its own pipe to the parent, and its own thread in the parent that sends
it tasks.

`multiprocess.Pool` is not used, because its workers share their queues. A killed worker can leave a shared queue
locked, or leave half a message in it, and the other workers then wait forever.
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
from sharder.concurrency.resources import reuse_freed_memory
from sharder.errors import SharderError, unexpected
from sharder.terminal import get_logger

log = get_logger(__name__)

# A fork would copy the locks of the caller's threads and the state of the caller's GPU.
_SPAWN = multiprocess.get_context("spawn")
_BLOCK_BYTES = 1 << 18  # Receiving several megabytes as one message takes twice the CPU time.
_END = b""
_starting = threading.Lock()

Item = TypeVar("Item")
Value = TypeVar("Value")

ATTEMPTS = 3
STUCK_SECONDS = 600  # A worker is stuck if it sends no result and reports no progress for this long.
_REPORT_EVERY_SECONDS = 0.5


@dataclass(frozen=True)
class Task(Generic[Item, Value]):
    """Describe one item of work for `Pool.map`."""

    name: str  # Error messages show this name.
    item: Item
    weight: int = 1  # The task counts as this many ordinary tasks toward the limit on tasks in flight.
    known: Value | None = None  # If the result is already known, the task is not sent to a worker.
    # If this is set and the task's process dies, the task is not retried. The result of this function is used instead.
    after_a_crash: Callable[[], Value] | None = None


class WorkerTracebackError(Exception):
    """Carry a worker's traceback. It is set as the cause of an error, so that the parent prints that traceback too."""


class Pool(ABC):
    """Run tasks in other processes, and return their results in order.

    If a task's process dies, the task is retried. If a task raises an ordinary exception, the caller gets the exception
    after the results of all earlier tasks.
    """

    num_workers: int
    is_on_other_machines = False  # If this is True, each task should download its own input.

    @abstractmethod
    def _submit(
        self, function: Callable[[Item], Value], task: Task[Item, Value], abandoned: threading.Event
    ) -> Future[Value]:
        """Start a task, and return a future for its result. `abandoned` is set when the result is no longer needed."""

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
        """Yield `function(task.item)` for each task, in order.

        Only a few tasks are in flight at a time, so a slow caller also slows down the reading of `tasks`.

        With `in_thread`, another thread iterates over `tasks`. `meanwhile` is called in the calling thread before each
        result, and repeatedly while waiting for a result.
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
                    yield None  # This placeholder takes one place among the tasks in flight.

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
    """Run tasks in worker processes on this machine. Replace a worker that dies, panics or is stuck."""

    def __init__(self, num_workers: int, imports: Sequence[str] = ()) -> None:
        """Start the workers. They import the modules in `imports` while they wait for their first task."""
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
            del order  # Free the task's data, which can be large, before waiting for the next task.
        worker.child.close()

    def _kill_stuck_workers(self) -> None:
        """Check once a second for stuck workers, and kill them.

        The seconds are counted instead of read from a clock, so that suspending the machine does not make a worker look
        stuck.
        """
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
    """Raised when the process at the other end of a pipe has ended."""


class Channel:
    """Send and receive Python objects through one end of a pipe.

    This class uses pickle. dill, which `multiprocess` uses, takes a hundred times as long for a list of rows.
    """

    def __init__(self, end: connection.Connection) -> None:
        self._end = end

    def send(self, message: object) -> None:
        """Send an object to the other process.

        Arrays and other buffers are sent after the pickle, which avoids copying them into the pickle and out again.
        """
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
    """Run `serve(channel)` in a child process. The child exits when its parent ends, even if the parent is killed."""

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
        """Return the channel to the child. The first call waits until the child has opened its end of the pipe.

        The wait is needed on Windows, where the pipe stays open if the child dies before that moment.
        """
        if self._channel is None:
            if self._end not in connection.wait([self._end, self._process.sentinel]):
                raise PeerGoneError
            self._channel = Channel(self._end)
            self._channel.receive()
        return self._channel

    def kill(self) -> None:
        """Kill the process. Any thread may call this, and a thread that is using the channel gets PeerGoneError."""
        self._process.kill()

    def close(self) -> None:
        """Kill the process and close the pipe. No other thread may be using the pipe."""
        self.kill()
        self._process.join()
        self._end.close()

    def cause_of_death(self) -> str:
        """Return a phrase for a message that says how the process ended. Call this after the channel has closed."""
        self._process.join(1)
        status = self._process.exitcode or 0
        if status < 0:
            return f"killed by signal {-status}, perhaps for lack of memory"
        return f"it exited with status {status}"


@contextmanager
def _without_the_users_code() -> Iterator[None]:
    """Make the processes that are spawned in the `with` block start without running the caller's script.

    A spawned process normally runs the caller's script again. That would restart training, because many training
    scripts have no `if __name__ == "__main__"` guard.
    """
    caller = multiprocess.current_process()
    is_daemon, prepare, list_flags = caller.daemon, spawn.get_preparation_data, util._args_from_interpreter_flags
    command_line = spawn.get_command_line
    variables = paths.import_path_variables()
    before = {name: os.environ[name] for name in variables if name in os.environ}
    # A daemon process may not have children, because they could outlive it. These children exit with their parent.
    caller.daemon = False
    spawn.get_preparation_data = lambda name: {}
    # Pass no interpreter flags, because -E would make the child ignore the environment variables.
    util._args_from_interpreter_flags = list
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
    """Change a child's command line so that it prints no traceback if the parent ends before its first message."""
    quiet = "import sys; sys.excepthook = lambda kind, *rest: kind is EOFError or sys.__excepthook__(kind, *rest); "
    return [quiet + word if before == "-c" else word for before, word in pairwise(["", *command])]


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Block Ctrl-C while a child is started.

    The child inherits the signal mask, so only the parent handles Ctrl-C, even while the child is starting.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Start the tracker first, because starting it unblocks the signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_child(serve: Callable[[Channel], None], end: connection.Connection) -> None:
    """Set up the child process, tell the parent that it is ready, and call `serve`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Discard stdout, because the parent may be printing JSON.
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
    """Describe an exception that a task raised.

    Only sharder's own exceptions are sure to survive pickling, so other exceptions are sent as text.
    """

    summary: str
    traceback: str
    expected: SharderError | None
    is_crash: bool  # This is True after a panic in Rust or a MemoryError. A new process may then succeed.

    def raise_for(self, task: Task[Item, Value]) -> NoReturn:
        raise self.expected or unexpected(self.summary, task.name) from WorkerTracebackError(self.traceback)


class _Worker:
    """Run tasks in one child process, and replace that process if it fails. Only one thread may call `run`."""

    def __init__(self, imports: Sequence[str], closed: threading.Event) -> None:
        self._imports = imports
        self._closed = closed
        self._seconds_on_task: int | None = None
        self._start()

    def _start(self) -> None:
        self.child = Child(partial(_serve, self._imports))
        self._function: object = None  # This is the function that was last sent to the process.

    def count_a_second(self) -> None:
        """Add one second to the time of the current task, and kill the process if it is stuck."""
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
                log.warning("A worker failed (%s). Starting a new worker to retry its task.", reason)
            if task.after_a_crash:
                return task.after_a_crash()
        raise SharderError(
            f"A worker failed {ATTEMPTS} times on {task.name} ({reason}). If the worker printed an error, read that "
            "first. If memory is low, run the same command with fewer --workers. Otherwise, check that data."
        ) from cause

    def _call(self, function: Callable[[Item], object], item: Item) -> object:
        """Call `function(item)` in the child process, and return its result or a TaskFailure.

        A function can be large, so it is sent only when it differs from the previous function.
        """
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
    """Tell the parent that a worker's task is making progress, and is not stuck."""


_channel_to_parent: Channel | None = None  # This is set only in a worker process.
_next_report = 0.0


def report_progress() -> None:
    """Tell the pool that the running task has finished another step, such as a row. Outside a worker, do nothing."""
    global _next_report
    if _channel_to_parent and time.monotonic() >= _next_report:
        _next_report = time.monotonic() + _REPORT_EVERY_SECONDS
        _channel_to_parent.send(_Progress())


def _serve(imports: Sequence[str], channel: Channel) -> None:
    """Receive tasks from the parent, run them, and send back the results. This is the main loop of a worker."""
    global _channel_to_parent
    _channel_to_parent = channel
    # Workers create few reference cycles, and garbage collection would take a tenth of their startup time.
    gc.set_threshold(100_000)
    reuse_freed_memory()
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    # The system allocator is as fast as Arrow's own allocator, which keeps 40 MB more memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    for module in imports:
        with suppress(Exception):  # A task that needs the module gets the same exception, and reports it.
            importlib.import_module(module)
    function = None
    while True:
        new_function, item = cast(tuple[Callable[[object], object] | None, object], channel.receive())
        function = new_function or function
        assert function
        channel.send(result_or_failure(function, item))
        del item  # Free the task's data, which can be large, before waiting for the next task.


def result_or_failure(function: Callable[[object], object], item: object) -> object:
    """Return `function(item)`, or a TaskFailure if the call raises an exception."""
    try:
        return function(item)
    except BaseException as error:  # A panic in Rust is not a subclass of Exception.
        return TaskFailure(
            summary=f"{type(error).__name__}: {error}",
            traceback=traceback.format_exc(),
            expected=error if isinstance(error, SharderError) else None,
            is_crash=isinstance(error, MemoryError) or not isinstance(error, Exception),
        )
