"""Showing progress and sharder's log on stderr, for the command line and for callers who pass quiet=False."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

    Bar = tqdm[NoReturn]

_log = logging.getLogger("sharder")


@cache
def _tqdm() -> "type[Bar]":
    from tqdm import tqdm

    class WithoutSemaphore(tqdm):  # type: ignore[type-arg]
        _lock = threading.RLock()  # its default is a semaphore, which a killed process would leave behind

    return WithoutSemaphore


class _Handler(logging.Handler):
    """Prints log records on stderr, above the bars if there are any."""

    def emit(self, record: logging.LogRecord) -> None:
        from sharder.terminal import fitted  # not earlier: a loader needs numpy alone

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        line = fitted(prefix + record.getMessage(), sys.stderr)
        if has_bars():
            _tqdm().write(line, sys.stderr)
        else:
            print(line, file=sys.stderr)


@contextmanager
def showing(level: int) -> Iterator[None]:
    """Print what is logged at `level` and above, clear of any bars."""
    old_level, old_handlers, old_propagate = _log.level, _log.handlers, _log.propagate
    _log.setLevel(level)
    _log.handlers, _log.propagate = [_Handler()], False
    try:
        yield
    finally:
        _log.setLevel(old_level)
        _log.handlers, _log.propagate = old_handlers, old_propagate


def has_bars() -> bool:
    shown = any(isinstance(each, _Handler) for each in _log.handlers) and _log.isEnabledFor(logging.INFO)
    return shown and sys.stderr.isatty()


def bar(name: str, total: float | None, unit: str, **options: Any) -> "Bar":
    """A bar, which shows only on a terminal. The options are tqdm's."""
    shown = has_bars()
    return _tqdm()(desc=name, total=total, unit=unit, unit_scale=True, dynamic_ncols=True, disable=not shown, **options)


def finish(bar: "Bar", done: float) -> None:
    """End at 100%, whatever the estimate was."""
    bar.total = bar.n = done
    bar.close()
