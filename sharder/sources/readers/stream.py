"""Read a text file as a stream of UTF-8, whatever its compression and encoding, and cut it into chunks between records.

A compressed file that is truncated or damaged anywhere raises an error. It never just ends early.
"""

import codecs
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from sharder.errors import SharderError
from sharder.format.recipe import Cursor, Reading
from sharder.sources import file_names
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
from sharder.storage.errors import DamagedFileError
from sharder.storage.files import File, Reader

# The block sizes decide how much of a file a sample has used. A new size would change the default size of validation.
_PACKED_BLOCK_BYTES = 1 << 18
_GZIP_BLOCK_BYTES = 1 << 16
# How compressed files begin, by their usual ending. No text begins like this.
_SIGNATURES = {".gz": rb"\x1f\x8b\x08", ".zst": rb"\x28\xb5\x2f\xfd", ".xz": rb"\xfd7zXZ\0", ".bz2": rb"BZh[1-9]1AY&SY"}
_LONGEST_WINDOW = 31  # as a power of two: zstd --long=31. Arrow's zstd stops at 27

_HEAD_BYTES = 1 << 16
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # what json.detect_encoding calls those with a byte-order mark

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@dataclass(frozen=True)
class Window:
    """A part of a stream that begins at the start of a record."""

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
        self.prefetcher = self._stored.prefetcher
        self._unpacked = _Unpacked(file, self._stored)
        self._offset = 0  # of the buffer's first byte
        self._buffer = b""
        self._has_ended = False
        head = self._unpacked.read(_HEAD_BYTES)
        _refuse_hidden_compression(file.name, head)
        encoding = _encoding_of(file.name, head, reading.encoding)
        self._decoded: io.TextIOWrapper | None = None
        if encoding in ("utf-8", "utf-8-sig"):  # which the workers check, a record at a time
            self._buffer = head.removeprefix(codecs.BOM_UTF8)
        else:
            self._unpacked.push_back(head)
            self._decoded = io.TextIOWrapper(self._unpacked, encoding, newline="")
        self.is_stored_as_read = self._decoded is None and not file_names.compression(file.name)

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
        again = _Unpacked(self._file, Reader(self._file))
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


class _Unpacked(io.BufferedIOBase):
    """A file's content, read in sequence."""

    def __init__(self, file: File, stored: Reader) -> None:
        self.name = file.name
        self._compression = file_names.compression(file.name)
        if self._compression and not file.size:
            raise self._damaged("it is empty")
        self._content = _open(stored, self._compression)
        self._pushed_back = b""

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        if self._pushed_back:
            data, self._pushed_back = self._pushed_back[:size], self._pushed_back[size:]
            return data
        try:
            return bytes(self._content.read(size))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def push_back(self, data: bytes) -> None:
        """Have these bytes read again."""
        self._pushed_back = data

    def _damaged(self, reason: object) -> DamagedFileError:
        message = f"{self.name} is cut short, damaged or not {self._compression} ({reason}). Download or pack it again."
        return DamagedFileError(self.name, message)


def _refuse_hidden_compression(name: str, head: bytes) -> None:
    """Raise if a file's content begins like compressed data, although it should be text by now."""
    for ending, signature in _SIGNATURES.items():
        if re.match(signature, head):
            how = file_names.compression(ending)
            if file_names.compression(name):
                raise SharderError(f"{name} is compressed twice, the first time with {how}. Unpack it once.")
            raise SharderError(
                f"{name} is compressed with {how}, but its name does not say so. An upload with Content-Encoding "
                f"does this. Add {ending} to its name, or unpack it."
            )


def _open(stored: Reader, compression: str | None) -> "Reader | _Streams | pa.CompressedInputStream":
    if compression is None:
        return stored
    if compression == "gzip":
        return _Streams(stored, _GzipDecompressor, padding=b"\0", block_bytes=_GZIP_BLOCK_BYTES)
    if compression == "xz":
        return _Streams(stored, lzma.LZMADecompressor, padding=b"\0")
    if compression == "zstd":
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW}
        return _Streams(stored, partial(zstd.ZstdDecompressor, options=options), padding=b"")
    return pa.CompressedInputStream(pa.PythonFile(stored, "r"), compression)


class _GzipDecompressor:
    """Gives zlib the interface that the decompressors for xz and zstd have."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 accepts the header of either gzip or zlib
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        unpacked = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(unpacked) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return unpacked


class _Streams:
    """Compressed streams that follow one another in a file, as after `cat` or a parallel packer."""

    def __init__(
        self,
        stored: Reader,
        begin: Callable[[], _GzipDecompressor | lzma.LZMADecompressor | zstd.ZstdDecompressor],
        padding: bytes,
        block_bytes: int = _PACKED_BLOCK_BYTES,
    ) -> None:
        self._stored = stored
        self._begin = begin
        self._padding = padding  # the byte that may stand between streams, and after the last stream
        self._block_bytes = block_bytes
        self._stream = begin()

    def read(self, size: int) -> bytes:
        parts = []
        while size and (packed := self._next_input()) is not None:
            parts.append(self._stream.decompress(packed, size))
            size -= len(parts[-1])
        return b"".join(parts)

    def _next_input(self) -> bytes | None:
        """None after the last stream."""
        if self._stream.eof:
            return self._begin_next_stream()
        if not self._stream.needs_input:
            return b""
        if packed := self._stored.read(self._block_bytes):
            return packed
        raise EOFError("it ends within a stream")

    def _begin_next_stream(self) -> bytes | None:
        packed = self._stream.unused_data
        while not (packed := packed.lstrip(self._padding)):
            if not (packed := self._stored.read(self._block_bytes)):
                return None
        self._stream = self._begin()
        return packed
