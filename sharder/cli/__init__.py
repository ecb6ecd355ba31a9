"""The command line. Each command parses, calls and prints, and imports what it needs only when it runs."""

import os
import signal
import sys
from typing import NoReturn

from sharder.errors import SharderError, UsageError
from sharder.units import printable


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def _fail(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr, flush=True)
    sys.exit(status)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin at import, and do nothing after
    signal.signal(signal.SIGTERM, _terminate)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        from sharder.cli.app import run

        run()
    except KeyboardInterrupt as interrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        status = 143 if isinstance(interrupt, _Terminated) else 130
        _fail("Interrupted. Finished shards are kept; run the same command again to continue.", status)
    except Exception as error:
        if "--debug" in sys.argv:
            raise
        if isinstance(error, SharderError):
            _fail(f"error: {error}", 2 if isinstance(error, UsageError) else 1)
        _fail(f"error: {type(error).__name__}: {error}. Run it with --debug to see where.", 1)
