"""Fitting text to the terminal. What goes to a file or a pipe keeps its long lines, which tools can search."""

import os
import re
import textwrap
import unicodedata
from typing import TextIO

_NARROWEST = 40
_OPENING_CHARACTERS = 80
_EXCERPT_CHARACTERS = 400
_NUMBER_BEFORE_ITS_UNIT = re.compile(r"(?<![\w/.])(\d[\d,.]*(?<=\d)[KMBT]?) (?=[a-zA-Z])")
_BEFORE_A_COMMAND = re.compile(r"(?<=:) (?=(?:sharder|pip) )")
_LABEL = re.compile(r" *(?:\S.{0,14}?  +)?")  # a line that goes on is indented past it
_MORE = "..."
_LONGEST_WORD = 15
_GLUE = "\0"  # stands for a space at which no line may break. No printable text has it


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
    glued = _NUMBER_BEFORE_ITS_UNIT.sub(rf"\1{_GLUE}", words)
    lines = textwrap.wrap(glued, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [each.replace(_GLUE, " ") for each in lines] + [f"{indent}  {command}" for command in commands]


def one_line(text: str) -> str:
    """Text from a corpus, safe to print, with one space for each run of white space."""
    return printable(re.sub(r"\s+", " ", text))


def columns(text: str) -> int:
    """Chinese characters and emoji take two each."""
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)


def start_of(text: str, width: int) -> str:
    """As much as fits. If that is not all, it ends with a whole word where it can."""
    if columns(text) <= width:
        return text
    if width < len(_MORE):
        return ""
    start = text[: width - len(_MORE)]
    while columns(start) > width - len(_MORE):
        start = start[:-1]
    if " " in start[-_LONGEST_WORD:] and text[len(start)] != " ":
        start = start.rpartition(" ")[0]
    return start + _MORE


def end_of(text: str, width: int) -> str:
    return start_of(text[::-1], width)[::-1]


def opening_words(text: str) -> str:
    text = text.strip()
    if len(text) <= _OPENING_CHARACTERS:
        return text
    start = text[:_OPENING_CHARACTERS]
    return (start.rpartition(" ")[0] if " " in start[-20:] else start) + " ..."


def excerpt(message: str) -> str:
    """Of what a server has said, which can be a whole page. It is cut between words."""
    return textwrap.shorten(message, _EXCERPT_CHARACTERS, placeholder=" ...")


def printable(text: str) -> str:
    """Spell out the control characters with which text from a corpus could drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)
