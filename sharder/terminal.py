"""Fitting text to the terminal. What goes to a file or a pipe keeps its long lines, which tools can search."""

import os
import re
import textwrap
from typing import TextIO

from rich.cells import cell_len, set_cell_size

from sharder.safe_text import printable

_NARROWEST = 40
_OPENING_COLUMNS = 80
_EXCERPT_CHARACTERS = 400
_BEFORE_A_COMMAND = re.compile(r"(?<=:) (?=(?:sharder|pip) )")
_LABEL = re.compile(r" *(?:\S.{0,14}?  +)?")  # a line that goes on is indented past it
_MORE = "..."
_LONGEST_WORD = 15


def width_of(stream: TextIO) -> int | None:
    """None if it is no terminal, or one that does not say."""
    try:
        width = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return None
    return max(width, _NARROWEST) if width else None


def fitted(text: str, stream: TextIO) -> str:
    """Safe to print, and with its lines broken between words."""
    text = printable(text)
    if (width := width_of(stream)) is None:
        return text
    return "\n".join(part for line in text.split("\n") for part in _broken(line, width))


def _broken(line: str, width: int) -> list[str]:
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
