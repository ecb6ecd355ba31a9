"""Read plain text. A file is one document, has one document on each line, or is split at a separator."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, repeat

import numpy as np

from sharder.errors import SharderError
from sharder.format.recipe import Cursor, Reading
from sharder.sources.chunks import (
    MAX_RECORD_BYTES,
    NOT_UTF8,
    TOO_LONG,
    Bad,
    Chunk,
    Decoder,
    Row,
    Run,
    Undecoded,
    as_text,
)
from sharder.sources.readers.arrow import is_utf8
from sharder.sources.readers.stream import Cut, FlawError, TextDecoder, TextStream, Window, line_blocks, unix_lines
from sharder.storage.files import File

_OVERLAP_BYTES = 1 << 14
_ADVICE_TO_SPLIT = "Split the file into documents with --lines or --separator."

# A FindCut returns the last offset at which a text can be split without changing its tokens, or 0 if there is none.
FindCut = Callable[[bytes], int]


class TextFile:
    """Read a plain text file, and split it into documents according to --lines or --separator."""

    column = None

    def __init__(self, file: File, reading: Reading, cutter: FindCut) -> None:
        if reading.where:
            raise SharderError(
                f"{file.name} is plain text, so it has no columns for --where to test. Remove --where, or exclude the "
                "file with --exclude."
            )
        self._name = file.name
        self._reading = reading
        self._cutter = cutter
        self._stream = TextStream(file, reading)
        self.prefetcher = self._stream.prefetcher

    @property
    def line_decoder(self) -> Decoder | None:
        """Return the decoder for lines, or None if reading cannot start at an arbitrary byte of the stored file."""
        return _EachLine(self._name) if self._reading.lines and self._stream.is_stored_as_read else None

    def chunks(self, start: Cursor, chunk_bytes: int | None = None) -> Iterator[Chunk]:
        skip = self._reading.on_error == "skip"
        if self._reading.lines:
            return self._stream.chunks(_EachLine(self._name), start, chunk_bytes, by_line=True)
        if self._reading.separator:
            return self._stream.chunks(
                _Separated(self._name, unix_lines(self._reading.separator.encode())), start, chunk_bytes
            )
        if self._reading.whole_rows:
            return self._as_one_document(self._stream.chunks(_Uncut(self._name), start))
        # A document with several parts cannot be skipped, because its first part may already be in a shard.
        parts = _Parts(self._name, self._cutter, skippable=skip and self._stream.fits_one_chunk())
        return self._as_one_document(self._stream.chunks(parts, start))

    def _as_one_document(self, parts: Iterator[Chunk]) -> Iterator[Chunk]:
        """Mark the chunks as consecutive parts of a single document."""
        text_before = b""
        for part in parts:
            assert isinstance(part.content, Undecoded)
            yield replace(
                part,
                content=replace(part.content, decoder=_Whole(self._name)),
                rows=range(1),
                continued=part.byte_offset > 0,
                goes_on=bool(self._stream.peek(1)),
                text_before=text_before,
            )
            text_before = overlap_of(text_before + part.content.data[-_OVERLAP_BYTES:])

    def record(self, at: Cursor) -> dict[str, object]:
        return {}  # Plain text has no other columns.


def between_words(data: bytes) -> int:
    """Return an offset at which to split a text when there is no tokenizer. This function is a FindCut.

    Split at the last space or line break in the second half of the text. If there is none, split before the last
    character.
    """
    middle = len(data) // 2
    if late := max(data.rfind(b" ", middle), data.rfind(b"\n", middle) + 1):
        return late
    for at in range(len(data) - 1, 0, -1):
        is_within_a_character = data[at] & 0xC0 == 0x80
        if not is_within_a_character and data[at - 1 : at + 1] != b"\r\n":
            return at
    return 0


def overlap_of(part: bytes) -> bytes:
    """Return the end of one part of a long text.

    This end is searched again together with the next part, because a match can cross the boundary between the parts.
    """
    return part[-_OVERLAP_BYTES:].decode(errors="ignore").encode()


def _first_invalid(data: bytes) -> int | None:
    """Return the offset of the first byte that is not UTF-8, or None. Unlike `is_utf8`, this accepts surrogates."""
    try:
        data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        return error.start
    return None


def _repaired_or_bad(text: bytes) -> bytes | Bad | None:
    """Repair the surrogates in a text that is not strictly UTF-8. Return a Bad if it has any other invalid bytes."""
    return as_text(text) if _first_invalid(text) is None else NOT_UTF8


class _EachLine(TextDecoder):
    """Decode each line as a document, for --lines. Blank lines are ignored."""

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row | Run]:
        is_usual, first = len(data) <= MAX_RECORD_BYTES and is_utf8(data), chunk.rows.start
        for lines in line_blocks(unix_lines(data)):
            yield from _without_blanks(list(map(bytes.rstrip, lines, repeat(b"\n"))), first, is_usual)
            first += len(lines)


def _without_blanks(texts: list[bytes], first_row: int, is_usual: bool) -> Iterator[Row | Run]:
    """Yield the texts that are not blank. `is_usual` says that all texts are valid UTF-8 and within the size limit."""
    has_text = np.fromiter(map(bool, map(bytes.strip, texts)), np.bool_, len(texts))
    numbers, texts = first_row + np.flatnonzero(has_text), list(compress(texts, has_text.tolist()))
    if is_usual:
        return iter([Run.of(texts, numbers)])
    return zip(numbers.tolist(), map(_repaired_or_bad, texts), repeat(()), strict=False)


@dataclass(frozen=True)
class _Separated(TextDecoder):
    """Decode the text between two separators as a document, for --separator. Blank documents are ignored."""

    separator: bytes

    def place(self, row: int) -> str:
        return f"{self.name}, document {row + 1}"

    def cut(self, window: Window) -> Cut:
        data = window.data
        line_end = rb"(?:\r\n|\r(?!\n)|\n)" if b"\r" in data else b"\n"
        pattern = line_end.join(map(re.escape, self.separator.split(b"\n")))
        ends = [match.end() for match in re.finditer(pattern, data)]
        if window.is_last:
            return Cut(len(data), len(ends) + 1)
        ends = [end for end in ends if end < len(data)]  # A final \r could be the first half of \r\n.
        return Cut(ends[-1] if ends else 0, len(ends))

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row | Run]:
        texts = unix_lines(data).split(self.separator)
        texts[-1] = texts[-1].removesuffix(b"\n")  # The file's final line break is not part of the document.
        return _without_blanks(texts, chunk.rows.start, len(data) <= MAX_RECORD_BYTES and is_utf8(data))


class _Whole(TextDecoder):
    """Decode a file that is one document. A chunk may contain only a part of the document."""

    def place(self, row: int) -> str:
        return self.name

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        text = unix_lines(data)
        yield 0, text if is_utf8(text) else _repaired_or_bad(text), ()


class _Uncut(_Whole):
    """Keep a file that is one document in a single chunk, because --map needs the whole text."""

    too_long = Bad(TOO_LONG.reason, f"--map gets the whole file as one record. {_ADVICE_TO_SPLIT}")

    def cut(self, window: Window) -> Cut:
        return Cut(len(window.data) if window.is_last else 0, 0)


@dataclass(frozen=True)
class _Parts(_Whole):
    """Split a file that is one document into chunks. This needs the tokenizer, so it is never sent to a worker."""

    cutter: FindCut
    skippable: bool

    too_long = Bad(
        f"{TOO_LONG.reason}, and there is no place to split it without changing its tokens", _ADVICE_TO_SPLIT
    )

    def cut(self, window: Window) -> Cut:
        data = window.data
        end = len(data) if window.is_last else self.cutter(data)
        if not self.skippable and not is_utf8(data[:end]):
            invalid_at = _first_invalid(data[:end])
            if invalid_at is not None:  # Otherwise the text only has surrogates, which `as_text` repairs.
                raise FlawError(invalid_at, NOT_UTF8)
        return Cut(end, 0)
