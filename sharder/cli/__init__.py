"""Run the command line. Each command parses, calls and prints, and imports what it needs only when it runs."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from sharder.errors import SharderError, UsageError
from sharder.terminal import fit_to_terminal

_CONTINUING_COMMANDS = {"fineweb", "fineweb-edu", "build", "resume", "push", "pull", "--repair"}
_HOW_TO_CONTINUE = " What was finished is kept; run the same command to continue."
_GRACE_SECONDS = 1.5


class _Signals:
    """Ctrl-C and SIGTERM unwind the command. If that stalls, the process just ends, which a folder always survives."""

    def __init__(self) -> None:
        self.status = 0
        self.command_has_ended = False
        self._reporting = threading.Lock()
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        sys.unraisablehook = self._unraisable

    def _handle(self, number: int, _: object) -> None:
        if not self.status:
            self.status = 128 + number
            if self.command_has_ended:  # there is nothing left to unwind, or to catch the interrupt
                self.leave()
            timer = threading.Timer(_GRACE_SECONDS, self.leave)
            timer.daemon = True
            timer.start()
            raise KeyboardInterrupt

    def _unraisable(self, event: "sys.UnraisableHookArgs") -> None:
        if not self.status:  # an interrupt inside a __del__ is swallowed; the timer takes care of it
            sys.__unraisablehook__(event)

    def leave(self) -> NoReturn:
        with self._reporting:
            advice = _HOW_TO_CONTINUE if _CONTINUING_COMMANDS.intersection(sys.argv) else ""
            os.write(2, f"Interrupted.{advice}\n".encode())
            os._exit(self.status)


def run(arguments: list[str], is_interrupted: Callable[[], bool] = lambda: False) -> int:
    """Run one command, print its error if it has one, and return its exit status."""
    try:
        from sharder.cli.app import app

        # On Windows it would expand globs, in an order of its own.
        app(arguments, prog_name="sharder", windows_expand_args=False)
    except SystemExit as end:
        return int(end.code or 0)
    except Exception as error:
        if is_interrupted() or "--debug" in arguments:
            raise
        expected = isinstance(error, SharderError)
        message = str(error) if expected else f"{type(error).__name__}: {error}. Run it with --debug to see where."
        print(fit_to_terminal(f"error: {message}", sys.stderr), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin at import, and do nothing after
    # Collecting garbage would take a tenth of the start, and most of the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signals = _Signals()
    try:
        status = run(sys.argv[1:], lambda: bool(signals.status))
        signals.command_has_ended = True
    finally:
        if signals.status:  # whatever libraries have made of the interrupt on its way up
            signals.leave()
    sys.exit(status)
