"""What a worker process runs: `python -m sharder.workers.worker MODULE...`, which are the modules to import first."""

import gc
import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import cast

from sharder.errors import SharderError
from sharder.workers.channel import PeerGoneError
from sharder.workers.messages import Call, Failure, Result
from sharder.workers.process import connect_to_parent


def serve(modules: list[str]) -> None:
    """Answer each call in turn. Threads receive and send, so that the work goes on meanwhile."""
    sys.setswitchinterval(0.0005)  # the default would leave a finished result waiting for 5 ms at each step
    gc.set_threshold(100_000)  # little here makes cycles, and collecting would take a tenth of the start
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # as fast as Arrow's own, which holds 40 MB more
    channel = connect_to_parent()
    calls: SimpleQueue[Call] = SimpleQueue()
    answers: SimpleQueue[Result | Failure] = SimpleQueue()
    _import_ahead(modules)
    _repeat_in_thread(lambda: calls.put(cast(Call, channel.receive())))
    _repeat_in_thread(lambda: channel.send(answers.get()))
    function: Callable[..., object] | None = None
    shared = b""
    while True:
        call = calls.get()
        if call.function is not None:
            function = call.function
        if call.shared is not None:
            shared = call.shared
        assert function
        answers.put(_answer(function, shared, call.item))
        del call  # it can be large, and the wait for the next can be long


def _import_ahead(modules: list[str]) -> None:
    """Use the time before the first call."""
    for module in modules:
        with suppress(Exception):  # a call that needs the module meets the same failure, and reports it
            importlib.import_module(module)


def _repeat_in_thread(step: Callable[[], None]) -> None:
    """The channel closes when the parent dies, however it dies, and that ends this process even in mid-call."""

    def repeat() -> None:
        try:
            while True:
                step()
        except PeerGoneError:
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    threading.Thread(target=repeat, daemon=True).start()


def _answer(function: Callable[..., object], shared: bytes, item: object) -> Result | Failure:
    try:
        return Result(function(shared, item))
    except BaseException as error:  # a panic in Rust is no Exception
        return Failure(
            summary=f"{type(error).__name__}: {error}",
            traceback=traceback.format_exc(),
            expected=error if isinstance(error, SharderError) else None,
            is_crash=isinstance(error, MemoryError) or not isinstance(error, Exception),
        )


if __name__ == "__main__":
    serve(sys.argv[1:])
