"""One `multiprocess` process, and a pipe that only it and its parent share."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import multiprocess
from multiprocess import connection, resource_tracker, spawn, util

from sharder import launch
from sharder.errors import SharderError

_SPAWN = multiprocess.get_context("spawn")  # a fork would copy the caller's threads' locks, and its GPU's state
_BLOCK_BYTES = 1 << 18  # receiving megabytes as one message takes twice the CPU time
_END = b""
_starting = threading.Lock()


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
            self._process = _SPAWN.Process(target=_run, args=(serve, theirs), daemon=True)
            with theirs, _starting, _without_the_users_code(), _deaf_to_ctrl_c():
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
    variables = launch.import_variables()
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
def _deaf_to_ctrl_c() -> Iterator[None]:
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


def _run(serve: Callable[[Channel], None], end: connection.Connection) -> None:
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
