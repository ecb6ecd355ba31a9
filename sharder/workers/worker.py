"""What a worker process runs. It imports little, so that its settings come before numpy and Arrow load."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from sharder.errors import SharderError
from sharder.workers import messages


def _forever(step: Callable[[], None]) -> None:
    """Repeat a step in a thread. The pipe closes when the parent dies, however it dies, and that ends the process."""

    def run() -> None:
        try:
            while True:
                step()
        finally:
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def serve(connection: Any) -> None:
    """Answer each (work, decoder, chunk) with (result, error). None stands for the last work or decoder."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and then ends its workers
    sys.setswitchinterval(0.0005)  # the default would leave a finished result waiting for 5 ms at each step
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    tasks: SimpleQueue[Any] = SimpleQueue()
    answers: SimpleQueue[Any] = SimpleQueue()
    _forever(lambda: tasks.put(messages.receive(connection)))
    _forever(lambda: messages.send(connection, answers.get()))
    work: Any = None
    decoder = None
    while True:
        new_work, new_decoder, chunk = tasks.get()
        work, decoder = new_work or work, new_decoder or decoder
        try:
            if chunk is None:
                work.prepare()
            else:
                answers.put((work(chunk.decoded_by(decoder)), None))
        except BaseException as error:  # a panic in Rust is no Exception
            if chunk is not None:  # else the first chunk meets the same failure
                answers.put((None, error if isinstance(error, SharderError) else f"{type(error).__name__}: {error}"))
        del chunk  # not to be held while waiting
