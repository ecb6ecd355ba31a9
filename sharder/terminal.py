"""Show messages, the log and progress bars on the terminal.

Control characters in file names and corpus text are escaped wherever a message shows them, so they cannot control the
terminal. Long lines are wrapped only on a terminal. In a file or a pipe they stay whole, so that tools can search them.
The log and the bars go to stderr. Bars are drawn only on a terminal or in a notebook.

rich and tqdm are imported inside functions, because the loader imports this module and needs only numpy.
"""

import logging
import os
import re
import sys
import textwrap
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TextIO
from weakref import WeakSet

if TYPE_CHECKING:
    from tqdm import tqdm

    Bar = tqdm[NoReturn]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_NARROWEST = 40
_OPENING_COLUMNS = 80
_EXCERPT_CHARACTERS = 400
_BEFORE_A_COMMAND = re.compile(r"(?<=:) (?=(?:sharder|pip) )")
_LABEL = re.compile(r" *(?:\S.{0,14}?  +)?")  # A wrapped line is indented to the end of this label.
_MORE = "..."
_LONGEST_WORD = 15

# A stream can be None, closed, or a trainer's own object that has only `write` and `flush`.
_NOT_A_REAL_STREAM = (AttributeError, OSError, ValueError)

_log = logging.getLogger("sharder")
_bars: "WeakSet[Bar]" = WeakSet()
_bars_lock = threading.Lock()
_calls_with_bars: list[object] = []  # There is an entry for each running call that wants progress bars.


def printable(text: str) -> str:
    r"""Return the text with each control character written as an escape, such as \x1b."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def get_logger(name: str) -> logging.Logger:
    """Return a logger whose records are safe for any handler. It escapes control characters, and erases any bars first.

    Each module's logger needs its own filters, because a logger does not inherit the filters of its parent.
    """
    logger = logging.getLogger(name)
    logger.addFilter(_make_printable)
    logger.addFilter(_erase_bars)
    return logger


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def _erase_bars(record: logging.LogRecord) -> bool:
    """Erase the bars, so that a handler does not print into the middle of a bar. A bar returns at its next update."""
    if record.name != progress_log.name and has_bars():
        with _bars_lock:
            bars = list(_bars)
        for bar in bars:
            bar.clear()
    return True


# Lines that say the same as a progress bar go to this logger. While bars are shown, sharder does not print these lines,
# but the handlers of a calling program still get them.
progress_log = get_logger("sharder.progress")


def width_of(stream: TextIO) -> int | None:
    """Return the terminal's width in columns, or None if the stream is not a terminal or its width is unknown."""
    try:
        width = os.get_terminal_size(stream.fileno()).columns
    except _NOT_A_REAL_STREAM:
        return None
    return max(width, _NARROWEST) if width else None


def fit_to_terminal(text: str, stream: TextIO) -> str:
    """Escape control characters and, if the stream is a terminal, wrap long lines between words."""
    text = printable(text)
    if (width := width_of(stream)) is None:
        return text
    return "\n".join(part for line in text.split("\n") for part in _wrap_line(line, width))


def _wrap_line(line: str, width: int) -> list[str]:
    """Wrap one line. A command at its end gets a whole line of its own, so that the user can copy it."""
    if len(line) <= width:
        return [line]
    words, *commands = _BEFORE_A_COMMAND.split(line, maxsplit=1)
    label = _LABEL.match(line)
    indent = " " * (label.end() if label else 0)
    lines = textwrap.wrap(words, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return lines + [f"{indent}  {command}" for command in commands]


def one_line(text: str) -> str:
    """Make text from a corpus safe to print on one line. Each run of white space becomes one space."""
    return printable(re.sub(r"\s+", " ", text))


def start_of(text: str, width: int) -> str:
    """Shorten text to a width in columns. Shortened text ends with "...", if possible after a whole word."""
    from rich.cells import cell_len, set_cell_size

    if cell_len(text) <= width:
        return text
    if width < len(_MORE):
        return ""
    start = set_cell_size(text, width - len(_MORE)).rstrip()
    if " " in start[-_LONGEST_WORD:] and text[len(start)] != " ":
        start = start.rpartition(" ")[0]
    return start + _MORE


def end_of(text: str, width: int) -> str:
    return start_of(text[::-1], width)[::-1]


def opening_words(text: str) -> str:
    return start_of(text.strip(), _OPENING_COLUMNS)


def excerpt(message: str) -> str:
    """Shorten a server's error message, which can be a whole web page, without cutting a word."""
    return textwrap.shorten(message, _EXCERPT_CHARACTERS, placeholder=" ...")


@cache
def _tqdm() -> "type[Bar]":
    from tqdm import tqdm

    class WithoutSemaphore(tqdm):  # type: ignore[type-arg]
        _lock = threading.RLock()  # tqdm's default lock is a semaphore, which a killed process would leave behind.

    return WithoutSemaphore


class _LogHandler(logging.Handler):
    """Print log records on stderr, above the bars if there are any."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == progress_log.name and has_bars():
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        line = fit_to_terminal(prefix + record.getMessage(), sys.stderr)
        if has_bars():
            _tqdm().write(line, sys.stderr)
        else:
            print(line, file=sys.stderr)


@contextmanager
def showing_progress(quiet: bool | None) -> Iterator[None]:
    """Show the progress of a call, as its `quiet` keyword asks.

    True shows nothing. None shows progress bars, and leaves the log to the caller's own logging setup. False shows the
    bars and also prints the log, as the command line does.
    """
    with ExitStack() as stack:
        if not quiet:
            _calls_with_bars.append(stack)
            stack.callback(_calls_with_bars.remove, stack)
        if quiet is False:
            stack.enter_context(showing_log(logging.INFO))
        yield


@contextmanager
def showing_log(level: int) -> Iterator[None]:
    """Print log records of `level` and above on stderr, instead of passing them to other handlers."""
    old_level, old_handlers, old_propagate = _log.level, _log.handlers, _log.propagate
    _log.setLevel(level)
    _log.handlers, _log.propagate = [_LogHandler()], False
    try:
        yield
    finally:
        _log.setLevel(old_level)
        _log.handlers, _log.propagate = old_handlers, old_propagate


def has_bars() -> bool:
    """Return whether progress bars are shown: a running call wants them, and stderr is a terminal or a notebook."""
    try:
        return bool(_calls_with_bars) and (is_in_notebook() or sys.stderr.isatty())
    except _NOT_A_REAL_STREAM:
        return False


def is_in_notebook() -> bool:
    """Return whether stderr goes to a cell of a Jupyter notebook."""
    return type(sys.stderr).__module__.startswith("ipykernel.")


def progress_bar(name: str, total: float | None, unit: str, **options: Any) -> "Bar":
    """Return a tqdm bar, which is disabled unless `has_bars()` is true. The options are passed to tqdm."""
    options.setdefault("disable", not has_bars())
    if is_in_notebook():  # A notebook cannot move the cursor up, so tqdm must not put this bar below another bar.
        options["position"] = 0
    bar = _tqdm()(desc=name, total=total, unit=unit, unit_scale=True, dynamic_ncols=True, **options)
    if not bar.disable:
        with _bars_lock:
            _bars.add(bar)
    return bar


def finish_bar(bar: "Bar", done: float) -> None:
    """Close a bar at 100%, even if its total was a wrong estimate."""
    bar.total = bar.n = done
    bar.close()
