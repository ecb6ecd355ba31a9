"""Worker processes that can be killed at any moment without hanging the build.

Each has a pipe of its own and a thread that feeds it. With the queues that the usual pools share, one killed worker
can leave a lock held or half a message behind, and the others wait for ever.
"""

import logging
import os
import queue
import signal
import sys
import threading
import types
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, Generic, Protocol, TypeVar

import multiprocess

from sharder import threads
from sharder.errors import SharderError
from sharder.sources.chunks import CHUNK_BYTES, Chunk
from sharder.workers import messages, worker

log = logging.getLogger(__name__)
T = TypeVar("T", covariant=True)

ATTEMPTS = 3
STUCK_SECONDS = 600
_starting = threading.Lock()


class Work(Protocol[T]):
    """What workers do. It is sent to each of them once."""

    def prepare(self) -> None:
        """Load what can be loaded before the first chunk arrives."""

    def __call__(self, chunk: Chunk) -> T: ...


def start_process(target: Any, *arguments: Any) -> tuple[Any, Any]:
    """A spawned process, and this end of the pipe that it gets as its first argument."""
    context = multiprocess.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    with _starting:
        if os.name == "posix":  # the child inherits the mask, so Ctrl-C cannot reach it before it ignores that
            from multiprocess import resource_tracker

            resource_tracker.ensure_running()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        # Spawning runs the main script again in the child, and trainers have no `if __name__ == "__main__"`.
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main
            if os.name == "posix":
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    theirs.close()
    return process, ours


def ending(process: Any) -> str:
    """Why a process whose pipe has closed is gone."""
    process.join(1)
    code = process.exitcode or 0
    return f"killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"it ended with status {code}"


class _WorkerLostError(Exception):
    pass


class _Worker:
    def __init__(self) -> None:
        self.process, self._connection = start_process(worker.serve)
        self._work = self._decoder = object()

    def send(self, work: object, chunk: Chunk | None) -> None:
        # A decoder holds a Parquet footer, which can be larger than a chunk, so it is sent once for each file.
        decoder = chunk.decoder if chunk and chunk.decoder is not self._decoder else None
        message = None if work is self._work else work, decoder, chunk and chunk.decoded_by(None)
        self._work, self._decoder = work, decoder or self._decoder
        with suppress(OSError):  # receive() reports that it is gone
            messages.send(self._connection, message)

    def receive(self) -> Any:
        try:
            if not self._connection.poll(STUCK_SECONDS):
                raise _WorkerLostError("it was stuck")
            result, error = messages.receive(self._connection)
        except (EOFError, OSError):
            raise _WorkerLostError(ending(self.process)) from None
        if error:
            raise error if isinstance(error, SharderError) else _WorkerLostError(error)
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


class Pool(Generic[T]):
    def __init__(self, work: Work[T], num_workers: int) -> None:
        self._work, self._num_workers = work, num_workers
        self._tasks: queue.SimpleQueue[tuple[Chunk, Future[T]] | None] = queue.SimpleQueue()
        self._workers: dict[int, _Worker] = {}
        self._closed, self._changing = False, threading.Lock()
        for number in range(num_workers):
            threads.start(self._feed, number)

    def map(self, chunks: Iterable[Chunk], in_thread: bool = True) -> Generator[T, None, None]:
        """Results in the chunks' order. A bounded number are in flight, so a slow disk slows the source down."""
        depth = 3 * self._num_workers + 2
        futures = (future for chunk in chunks for future in self._submit(chunk))
        waiting = threads.ahead(futures, depth) if in_thread else threads.buffered(futures, lambda: depth)
        with closing(waiting):
            yield from map(threads.result, filter(None, waiting))

    def _submit(self, chunk: Chunk) -> list[Future[T] | None]:
        """An outsize chunk takes up several places among those in flight."""
        future: Future[T] = Future()
        self._tasks.put((chunk, future))
        return [future, *[None] * max(0, chunk.num_bytes() // CHUNK_BYTES - 1)]

    def _worker(self, number: int) -> _Worker:
        with self._changing:
            if self._closed:
                raise SharderError("The workers were stopped.")
            if number not in self._workers:
                self._workers[number] = _Worker()
            return self._workers[number]

    def _feed(self, number: int) -> None:
        """Keep a second chunk waiting in the worker, so that it never idles while a result travels."""
        held: deque[tuple[Chunk, Future[T]]] = deque()
        num_sent = failures = 0
        with suppress(Exception):  # the first chunk meets the same failure, and reports it
            self._worker(number).send(self._work, None)
        while not self._closed:
            with suppress(queue.Empty):
                while len(held) < 2 and (task := self._tasks.get(block=not held)):
                    held.append(task)
                    del task
            try:
                while num_sent < len(held):
                    self._worker(number).send(self._work, held[num_sent][0])
                    num_sent += 1
                held[0][1].set_result(self._worker(number).receive())
            except _WorkerLostError as lost:
                with self._changing:
                    self._workers.pop(number).stop()
                num_sent, failures = 0, failures + 1
                if failures < ATTEMPTS:
                    if not self._closed:
                        log.warning("A worker failed (%s). Starting another, and doing its chunk again.", lost)
                    continue
                held[0][1].set_exception(_given_up(held[0][0], lost))
            except BaseException as error:
                if not held:
                    return
                held[0][1].set_exception(error)
            held.popleft()
            num_sent, failures = max(0, num_sent - 1), 0

    def close(self) -> None:
        with self._changing:
            self._closed = True
            for each in self._workers.values():
                each.process.kill()
            for each in self._workers.values():
                each.stop()
        for _ in range(self._num_workers):
            self._tasks.put(None)


def _given_up(chunk: Chunk, reason: object) -> SharderError:
    return SharderError(
        f"A worker failed {ATTEMPTS} times on {chunk.place()} ({reason}). If memory is short, run the same "
        "command with fewer --workers; otherwise look at those rows."
    )
