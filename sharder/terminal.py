"""Show messages, the log and progress bars on the terminal.

Control characters in file names and corpus text are escaped wherever a message shows them, so they cannot control the
terminal. Long lines are wrapped only on a terminal. In a file or a pipe they stay whole, so that tools can search them.
The log and the bars go to stderr, for the command line and for callers who pass quiet=False.

rich and tqdm are imported inside functions, because the loader imports this module and needs only numpy.
"""

import logging
import os
import re
import sys
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

if TYPE_CHECKING:
    from tqdm import tqdm

    Bar = tqdm[NoReturn]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_NARROWEST = 40
_OPENING_COLUMNS = 80
_EXCERPT_CHARACTERS = 400
_BEFORE_A_COMMAND = re.compile(r"(?<=:) (?=(?:sharder|pip) )")
_LABEL = re.compile(r" *(?:\S.{0,14}?  +)?")  # a line that goes on is indented past it
_MORE = "..."
_LONGEST_WORD = 15

_log = logging.getLogger("sharder")


def printable(text: str) -> str:
    """With its control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def get_logger(name: str) -> logging.Logger:
    """Its records are printable for any handler, such as a trainer's. A filter holds only for its own logger."""
    logger = logging.getLogger(name)
    logger.addFilter(_make_printable)
    return logger


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def width_of(stream: TextIO) -> int | None:
    """None if it is no terminal, or one that does not say."""
    try:
        width = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return None
    return max(width, _NARROWEST) if width else None


def fit_to_terminal(text: str, stream: TextIO) -> str:
    """Safe to print, and with its lines broken between words."""
    text = printable(text)
    if (width := width_of(stream)) is None:
        return text
    return "\n".join(part for line in text.split("\n") for part in _wrap_line(line, width))


def _wrap_line(line: str, width: int) -> list[str]:
    """A command at the end gets a line of its own, and is never broken, so that it can be copied."""
    if len(line) <= width:
        return [line]
    words, *commands = _BEFORE_A_COMMAND.split(line, maxsplit=1)
    label = _LABEL.match(line)
    indent = " " * (label.end() if label else 0)
    lines = textwrap.wrap(words, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return lines + [f"{indent}  {command}" for command in commands]


def one_line(text: str) -> str:
    """Text from a corpus, safe to print, with one space for each run of white space."""
    return printable(re.sub(r"\s+", " ", text))


def start_of(text: str, width: int) -> str:
    """As many columns as fit. If that is not all, it ends with a whole word where it can."""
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
    """Of what a server has said, which can be a whole page. It is cut between words."""
    return textwrap.shorten(message, _EXCERPT_CHARACTERS, placeholder=" ...")


@cache
def _tqdm() -> "type[Bar]":
    from tqdm import tqdm

    class WithoutSemaphore(tqdm):  # type: ignore[type-arg]
        _lock = threading.RLock()  # its default is a semaphore, which a killed process would leave behind

    return WithoutSemaphore


class _LogHandler(logging.Handler):
    """Prints log records on stderr, above the bars if there are any."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        line = fit_to_terminal(prefix + record.getMessage(), sys.stderr)
        if has_bars():
            _tqdm().write(line, sys.stderr)
        else:
            print(line, file=sys.stderr)


@contextmanager
def showing_log(level: int) -> Iterator[None]:
    """Print what is logged at `level` and above, clear of any bars."""
    old_level, old_handlers, old_propagate = _log.level, _log.handlers, _log.propagate
    _log.setLevel(level)
    _log.handlers, _log.propagate = [_LogHandler()], False
    try:
        yield
    finally:
        _log.setLevel(old_level)
        _log.handlers, _log.propagate = old_handlers, old_propagate


def has_bars() -> bool:
    shown = any(isinstance(each, _LogHandler) for each in _log.handlers) and _log.isEnabledFor(logging.INFO)
    return shown and sys.stderr.isatty()


def progress_bar(name: str, total: float | None, unit: str, **options: Any) -> "Bar":
    """A bar, which shows only on a terminal. The options are tqdm's."""
    shown = has_bars()
    return _tqdm()(desc=name, total=total, unit=unit, unit_scale=True, dynamic_ncols=True, disable=not shown, **options)


def finish_bar(bar: "Bar", done: float) -> None:
    """End at 100%, whatever the estimate was."""
    bar.total = bar.n = done
    bar.close()
