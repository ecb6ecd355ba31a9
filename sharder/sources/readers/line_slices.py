"""The lines that begin within some bytes of a file. Nothing before them is read, so their numbers are unknown.

A line's row is its byte offset instead, plus index.BYTE_ROW.
"""

import codecs
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from sharder.folder.index import BYTE_ROW
from sharder.remote.storage import File
from sharder.sources.chunks import MAX_RECORD_BYTES, TOO_LONG, Chunk, Decoder, Row, Undecoded

_LINE_END = re.compile(rb"\r\n|\n|\r")
_OVERHANG_BYTES = 1 << 16  # enough for the end of most lines


@dataclass(frozen=True)
class _ByOffset(Decoder):
    """Decodes whole lines with a decoder that counts them, and numbers them by their offsets."""

    by_line: Decoder
    ends_with_a_long_line: bool  # which is left out of the data, and would begin just after it

    def place(self, row: int) -> str:
        return f"{self.name}, the line at byte {row - BYTE_ROW}"

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        starts = _line_starts(data)
        lines = data.removeprefix(codecs.BOM_UTF8) if chunk.rows.start == BYTE_ROW else data
        for line, text, values in self.by_line.rows(lines, replace(chunk, rows=range(len(starts)))):
            yield chunk.rows.start + starts[line], text, values
        if self.ends_with_a_long_line:
            yield chunk.rows.start + len(data), TOO_LONG, ()


def _line_starts(data: bytes) -> "array[int]":
    if b"\r" in data or not data:
        return array("q", accumulate(map(len, data.splitlines(keepends=True)), initial=0))[:-1]
    line_ends = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n"))
    return array("q", np.append(0, line_ends + 1).astype(np.int64).tobytes())


def slice_of_lines(file: File, by_line: Decoder, stored: range) -> Iterator[Chunk]:
    """One chunk, or none if no line begins there."""
    base = max(0, stored.start - 1)  # that byte tells whether a line begins at the start
    data = file.read(base, min(file.size, stored.stop + _OVERHANG_BYTES))
    limit = stored.stop - base
    first = _after_line_end(data, 0) if stored.start else 0
    if first is None or first >= limit:
        return
    data, end = _read_to_line_end(file, base, data, limit)
    is_too_long = end is None
    if end is None:  # the data then stops before that line
        end = max(first, data.rfind(b"\n", 0, limit) + 1, data.rfind(b"\r", 0, limit) + 1)
    content = Undecoded(_ByOffset(file.name, by_line, is_too_long), data[first:end])
    yield Chunk(content, range(BYTE_ROW + base + first, BYTE_ROW + stored.stop), stored.stop)


def _read_to_line_end(file: File, base: int, data: bytes, limit: int) -> tuple[bytes, int | None]:
    """More of the file, until the line that holds the byte before `limit` has ended. None if that line is too long."""
    while True:
        end = _after_line_end(data, limit - 1)
        if end is not None and end < len(data):  # a last \r may be half of \r\n
            return data, end
        if base + len(data) == file.size:
            return data, len(data)
        if len(data) > limit + MAX_RECORD_BYTES:
            return data, None
        data += file.read(base + len(data), min(file.size, base + 2 * len(data)))


def _after_line_end(data: bytes, start: int) -> int | None:
    found = _LINE_END.search(data, start)
    return found.end() if found else None
