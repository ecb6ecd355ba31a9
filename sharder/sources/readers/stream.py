"""Text files as a stream of UTF-8, whatever their compression and encoding, cut into chunks at record boundaries."""

import codecs
import io
import lzma
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.sources import kinds
from sharder.sources.chunks import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    TOO_LONG,
    Bad,
    Chunk,
    Decoded,
    Decoder,
    Undecoded,
    bad_record,
)
from sharder.sources.storage import File, Reader

_HEAD_BYTES = 1 << 16
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class TextDecoder(Decoder, Protocol):
    """A decoder for a text format, which also knows where the format's records end."""

    def cut(self, data: bytes, final: bool) -> tuple[int, int]:
        """The bytes and rows that the whole records at the start of `data` take up; if `final`, the file ends there."""


class FlawError(Exception):
    """Raised by `cut`, with an offset into its data and a reason, when the file cannot be read any further."""


def unix_lines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def count_lines(data: bytes, end: int) -> int:
    if data.find(b"\r", 0, end) >= 0:
        return data.count(b"\n", 0, end) + data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
    return int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == 10))  # several times as fast as bytes.count


class Lines:
    """The base of formats whose rows are numbered by line."""

    name: str

    def place(self, row: int) -> str:
        return f"{self.name}, line {row + 1}"

    def cut(self, data: bytes, final: bool) -> tuple[int, int]:
        if final:
            return len(data), count_lines(data, len(data)) + (data[-1:] not in b"\r\n")
        end = data.rfind(b"\n") + 1
        end = max(end, data.rfind(b"\r", end, -1) + 1)  # a last \r may be half of \r\n
        return end, count_lines(data, end)


class Stream:
    """Offsets count bytes of UTF-8 after any byte-order mark."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file, self._reading, self._stored = file, reading, Reader(file)
        self._compression = kinds.compression(file.name)
        self._unpacked: Any = self._stored
        if self._compression and not file.size:
            raise self._damaged("it is empty")
        if self._compression == "xz":
            self._unpacked = lzma.LZMAFile(self._stored)  # type: ignore[arg-type]  # noqa: SIM115
        elif self._compression:
            self._unpacked = pa.CompressedInputStream(pa.PythonFile(self._stored, "r"), self._compression)
        head = self._unpack(_HEAD_BYTES)
        mark, encoding = next((each for each in _MARKS if head.startswith(each[0])), (b"", reading.encoding or "utf-8"))
        self._encoding = encoding
        self._transcoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)()
        if not self._transcoder and not reading.encoding and head[:200].count(0) > len(head[:200]) // 4:
            raise SharderError(
                f"{file.name} is binary, or is UTF-16 without a byte-order mark. For that, add --encoding utf-16-le."
            )
        self._offset = self._lines_seen = 0
        self._buffer = self._transcode(head[len(mark) :], final=not head)
        self._ended = not head

    def _damaged(self, reason: object) -> SharderError:
        return SharderError(
            f"{self._file.name} is cut short, damaged or not {self._compression} ({reason}). Download or pack it again."
        )

    def _unpack(self, num_bytes: int) -> bytes:
        try:
            return bytes(self._unpacked.read(num_bytes))
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def _transcode(self, data: bytes, final: bool) -> bytes:
        if not self._transcoder:
            return data
        try:
            text = self._transcoder.decode(data, final)
        except UnicodeError as error:
            before = data[: getattr(error, "start", 0)].decode(self._encoding.removesuffix("-sig"), "replace")
            line = self._lines_seen + before.count("\n") + 1
            raise SharderError(
                f"{self._file.name}, line {line}: the text is cut short or not {self._encoding}. Check --encoding."
            ) from error
        self._lines_seen += text.count("\n")
        return text.encode("utf-8", "surrogatepass")

    def peek(self, num_bytes: int) -> bytes:
        """The next bytes; fewer only at the end of the file."""
        while len(self._buffer) < num_bytes and not self._ended:
            data = self._unpack(max(num_bytes - len(self._buffer), 64))
            self._ended = not data
            self._buffer += self._transcode(data, self._ended)
        return self._buffer[:num_bytes]

    def head(self, enough: Callable[[bytes], object]) -> bytes:
        """As much of the start as it takes to satisfy `enough`, within the limit on a record."""
        length = _HEAD_BYTES
        while len(data := self.peek(length)) == length and length <= MAX_RECORD_BYTES and not enough(data):
            length = min(8 * length, MAX_RECORD_BYTES + 1)
        return data

    def fits_one_chunk(self) -> bool:
        return len(self.peek(CHUNK_BYTES)) < CHUNK_BYTES

    def _advance(self, num_bytes: int) -> None:
        self._offset += num_bytes
        if num_bytes > len(self._buffer) and not (self._compression or self._transcoder):
            self._stored.seek(num_bytes - len(self._buffer), io.SEEK_CUR)
        else:
            while num_bytes > len(self._buffer) and not self._ended:
                num_bytes -= len(self._buffer)
                self._buffer = b""
                self.peek(CHUNK_BYTES)
        self._buffer = self._buffer[num_bytes:]

    def _skip_line(self) -> None:
        while data := self.peek(CHUNK_BYTES):
            line = data.splitlines(keepends=True)[0]
            if len(line) < len(data) or len(data) < CHUNK_BYTES:
                return self._advance(len(line))
            self._advance(len(line) - 1)

    def _line_at(self, offset: int) -> int:
        """Only an error needs this, so the file is read again."""
        again, line = Stream(self._file, self._reading), 1
        while data := again.peek(min(CHUNK_BYTES, offset - again._offset)):
            line += data.count(b"\n")
            again._advance(len(data))
        return line

    def chunks(self, decoder: TextDecoder, start: Cursor, skip_long_lines: bool | None = None) -> Iterator[Chunk]:
        """`skip_long_lines` is None for formats in which nothing can be found again after an oversized record."""
        self._advance(start.byte_offset)
        row, length = start.byte_row, CHUNK_BYTES
        while data := self.peek(length):
            offset = self._offset
            try:
                end, num_rows = decoder.cut(data, len(data) < length)
            except FlawError as flaw:
                place = f"{self._file.name}, line {self._line_at(offset + flaw.args[0])}"
                raise bad_record(place, Bad(flaw.args[1]), skippable=False) from None
            if end:
                data = data[:end]
                self._advance(end)
                unread = 0 if self._compression or self._transcoder else len(self._buffer)
                yield Chunk(Undecoded(decoder, data), range(row, row + num_rows), self._stored.tell() - unread, offset)
                row, length = row + num_rows, CHUNK_BYTES
            elif length <= MAX_RECORD_BYTES:
                length = min(4 * length, MAX_RECORD_BYTES + 3)
            elif skip_long_lines:
                self._skip_line()
                yield Chunk(Decoded(self._file.name, [(row, TOO_LONG, ())]), range(row, row + 1), self._stored.tell())
                row, length = row + 1, CHUNK_BYTES
            else:
                raise bad_record(decoder.place(row), TOO_LONG, skippable=skip_long_lines is not None)
