"""Text files as a stream of UTF-8, whatever their compression and encoding, cut into chunks at record boundaries."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.remote.read_ahead import Reader
from sharder.remote.storage import File
from sharder.sources import kinds
from sharder.sources.chunks import (
    CHUNK_BYTES,
    ENCODING_CAVEAT,
    MAX_RECORD_BYTES,
    TOO_LONG,
    Bad,
    Chunk,
    Decoded,
    Decoder,
    Undecoded,
    bad_record,
)
from sharder.sources.readers.unpacking import Unpacked, refuse_hidden_compression

_HEAD_BYTES = 1 << 16
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # what json.detect_encoding calls those with a byte-order mark


@dataclass(frozen=True)
class Window:
    """A stretch of a stream that begins where a record does."""

    data: bytes
    offset: int
    is_last: bool  # whether the file ends with it


@dataclass(frozen=True)
class Cut:
    """What the whole records at the start of a window take up."""

    num_bytes: int
    num_rows: int


class FlawError(Exception):
    """Raised by `cut` when the file cannot be read any further."""

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(offset, reason)
        self.offset = offset  # within the window
        self.reason = reason


def unix_lines(data: bytes) -> bytes:
    if b"\r" not in data:
        return data
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def count_lines(data: bytes, end: int) -> int:
    """The line ends before that offset."""
    if data.find(b"\r", 0, end) >= 0:
        return data.count(b"\n", 0, end) + data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
    # This is several times as fast as bytes.count.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord("\n")))


class TextDecoder(Decoder):
    """A decoder for a text format, which also knows where its records end. By default, rows are lines."""

    def place(self, row: int) -> str:
        return f"{self.name}, line {row + 1}"

    def cut(self, window: Window) -> Cut:
        data = window.data
        if window.is_last:
            num_rows = count_lines(data, len(data))
            return Cut(len(data), num_rows if data.endswith((b"\r", b"\n")) else num_rows + 1)
        end = data.rfind(b"\n") + 1
        end = max(end, data.rfind(b"\r", end, -1) + 1)  # a last \r may be half of \r\n
        return Cut(end, count_lines(data, end))


def _encoding_of(name: str, head: bytes, given: str | None) -> str:
    """A byte-order mark, or else --encoding, or else UTF-8."""
    detected = json.detect_encoding(head)
    if detected in _MARKED_ENCODINGS:
        return detected
    if given is None and detected != "utf-8" and json.detect_encoding(head[4:] or head) != "utf-8":  # not one stray NUL
        raise SharderError(
            f"{name} is binary, or is {detected.upper()} without a byte-order mark. "
            f"Convert the file to UTF-8, leave it out with --exclude, or add --encoding {detected} ({ENCODING_CAVEAT})."
        )
    return given or "utf-8"


class TextStream:
    """One pass over a text file. Offsets count bytes of UTF-8, after any byte-order mark."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._stored = Reader(file)
        self.ahead = self._stored.ahead
        self._unpacked = Unpacked(file, self._stored)
        self._offset = 0  # of the buffer's first byte
        self._buffer = b""
        self._has_ended = False
        head = self._unpacked.read(_HEAD_BYTES)
        refuse_hidden_compression(file.name, head)
        encoding = _encoding_of(file.name, head, reading.encoding)
        self._decoded: io.TextIOWrapper | None = None
        if encoding in ("utf-8", "utf-8-sig"):  # which the workers check, a record at a time
            self._buffer = head.removeprefix(codecs.BOM_UTF8)
        else:
            self._unpacked.push_back(head)
            self._decoded = io.TextIOWrapper(self._unpacked, encoding, newline="")
        self.is_stored_as_read = self._decoded is None and not kinds.compression(file.name)

    def _read(self, amount: int) -> bytes:
        if self._decoded is None:
            return self._unpacked.read(amount)
        encoding = self._decoded.encoding
        try:
            return self._decoded.read(amount).encode("utf-8", "surrogatepass")
        except UnicodeError as error:
            place = f"{self._file.name}, line {self._undecodable_line(encoding)}"
            raise SharderError(
                f"{place}: the text is cut short or not {encoding}. Convert this file, leave it out with --exclude, or "
                f"check --encoding ({ENCODING_CAVEAT})."
            ) from error

    def _undecodable_line(self, encoding: str) -> int:
        """Only an error needs this, so the file is read again."""
        again = Unpacked(self._file, Reader(self._file))
        with suppress(UnicodeError):  # UTF-16 without its mark fails at once
            for number, line in enumerate(io.TextIOWrapper(again, encoding, "replace"), 1):
                if "\ufffd" in line:
                    return number
        return 1

    def peek(self, num_bytes: int) -> bytes:
        """The next bytes; fewer only at the end of the file."""
        while len(self._buffer) < num_bytes and not self._has_ended:
            data = self._read(num_bytes - len(self._buffer))
            self._has_ended = not data
            self._buffer += data
        return self._buffer[:num_bytes]

    def head(self, is_enough: Callable[[bytes], object]) -> bytes:
        """As much of the start as it takes, within the limit on a record."""
        length = _HEAD_BYTES
        while True:
            data = self.peek(length)
            is_whole_file = len(data) < length
            if is_whole_file or length > MAX_RECORD_BYTES or is_enough(data):
                return data
            length = min(8 * length, MAX_RECORD_BYTES + 1)

    def fits_one_chunk(self) -> bool:
        return len(self.peek(CHUNK_BYTES)) < CHUNK_BYTES

    def _advance(self, num_bytes: int) -> None:
        self._offset += num_bytes
        if num_bytes > len(self._buffer) and self.is_stored_as_read:
            self._stored.seek(num_bytes - len(self._buffer), io.SEEK_CUR)
        else:
            while num_bytes > len(self._buffer) and not self._has_ended:
                num_bytes -= len(self._buffer)
                self._buffer = b""
                self.peek(CHUNK_BYTES)
        self._buffer = self._buffer[num_bytes:]

    def _stored_offset(self) -> int:
        if self.is_stored_as_read:
            return self._stored.tell() - len(self._buffer)
        return self._stored.tell()

    def _skip_line(self) -> None:
        while data := self.peek(CHUNK_BYTES):
            line = data.splitlines(keepends=True)[0]
            if len(line) < len(data) or len(data) < CHUNK_BYTES:
                self._advance(len(line))
                return
            self._advance(len(line) - 1)  # its last byte may be half of \r\n

    def _line_at(self, offset: int) -> int:
        """Only an error needs this, so the file is read again."""
        again = TextStream(self._file, self._reading)
        line = 1
        while data := again.peek(min(CHUNK_BYTES, offset - again._offset)):
            line += data.count(b"\n")
            again._advance(len(data))
        return line

    def _cut(self, decoder: TextDecoder, window: Window) -> Cut:
        try:
            return decoder.cut(window)
        except FlawError as flaw:
            place = f"{self._file.name}, line {self._line_at(window.offset + flaw.offset)}"
            raise bad_record(self._file.name, place, Bad(flaw.reason), skippable=False) from None

    def chunks(
        self, decoder: TextDecoder, start: Cursor, chunk_bytes: int | None = None, by_line: bool = False
    ) -> Iterator[Chunk]:
        """With `by_line`, each line is a record, so that reading can go on after an oversized one."""
        self._advance(start.byte_offset)
        row = start.byte_row
        length = chunk_bytes = chunk_bytes or CHUNK_BYTES
        while data := self.peek(length):
            offset = self._offset
            cut = self._cut(decoder, Window(data, offset, is_last=len(data) < length))
            if cut.num_bytes:
                self._advance(cut.num_bytes)
                rows = range(row, row + cut.num_rows)
                yield Chunk(Undecoded(decoder, data[: cut.num_bytes]), rows, self._stored_offset(), offset)
            elif length <= MAX_RECORD_BYTES:  # no record ends in the window
                length = min(4 * length, MAX_RECORD_BYTES + 3)
                continue
            elif by_line and self._reading.on_error == "skip":
                self._skip_line()
                rows = range(row, row + 1)
                yield Chunk(
                    Decoded(self._file.name, [(row, TOO_LONG, ())], by_line=True), rows, self._stored_offset(), offset
                )
            else:
                raise bad_record(self._file.name, decoder.place(row), TOO_LONG, skippable=by_line)
            row = rows.stop
            length = chunk_bytes


def bytes_holding(chunks: Iterator[Chunk], row: int) -> tuple[bytes, range]:
    """Of a text file's chunks, the bytes and rows of the one that holds that row."""
    chunk = next(chunk for chunk in chunks if row in chunk.rows)
    assert isinstance(chunk.content, Undecoded)
    return bytes(chunk.content.data), chunk.rows
