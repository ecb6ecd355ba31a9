"""Read a text file as a stream of UTF-8, and split it into chunks between records.

The file can be compressed, and can have any encoding. A compressed file that is truncated or damaged always raises an
error. It never ends early without an error.
"""

import codecs
import io
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, cast

import numpy as np
import pyarrow as pa
from zlib_ng import zlib_ng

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

# The block sizes affect how much of a file a sample appears to have read. Changing them would change the default size
# of validation.
_PACKED_BLOCK_BYTES = 1 << 18
_GZIP_BLOCK_BYTES = 1 << 16
# Compressed files start with these bytes, listed by their usual extension. No text starts with them.
_SIGNATURES = {".gz": rb"\x1f\x8b\x08", ".zst": rb"\x28\xb5\x2f\xfd", ".xz": rb"\xfd7zXZ\0", ".bz2": rb"BZh[1-9]1AY&SY"}
_ANY_SIGNATURE = re.compile(b"|".join(_SIGNATURES.values()))
_LONGEST_WINDOW = 31  # This is a power of two, as in zstd --long=31. Arrow's zstd supports only up to 27.

_GzipError = cast(type[Exception], zlib_ng.error)  # The type hints of zlib-ng describe it as an instance.

_HEAD_BYTES = 1 << 16
_LINE_BLOCK_BYTES = 1 << 17
# json.detect_encoding returns these names for data that has a byte-order mark.
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@dataclass(frozen=True)
class Window:
    """Hold a part of a stream. The part starts at the start of a record."""

    data: bytes
    offset: int
    is_last: bool  # This is true if the window reaches the end of the file.


@dataclass(frozen=True)
class Cut:
    """Hold the size and number of the complete records at the start of a window."""

    num_bytes: int
    num_rows: int


class FlawError(Exception):
    """Raised by `cut` when the file cannot be read any further."""

    def __init__(self, offset: int, bad: Bad) -> None:
        super().__init__(offset, bad)
        self.offset = offset  # The offset is relative to the start of the window.
        self.bad = bad


def unix_lines(data: bytes) -> bytes:
    """Replace each CRLF or CR line break with LF."""
    if b"\r" not in data:
        return data
    if not _count_lone_returns(data, len(data)):  # Searching for one byte is faster than searching for two.
        return data.replace(b"\r", b"")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def count_lines(data: bytes, end: int) -> int:
    """Count the line breaks before the offset `end`."""
    # This is several times as fast as bytes.count.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord("\n"))) + _count_lone_returns(data, end)


def _count_lone_returns(data: bytes, end: int) -> int:
    """Count the CR bytes before the offset `end` that are not the first half of a CRLF."""
    if data.find(b"\r", 0, end) < 0:
        return 0
    codes = np.frombuffer(data, np.uint8, end)
    returns = np.flatnonzero(codes == ord("\r"))
    return int(np.count_nonzero(codes.take(returns + 1, mode="clip") != ord("\n")))


def line_blocks(data: bytes) -> Iterator[list[bytes]]:
    """Yield the lines of `data`, whose line breaks must be LF, in lists of a limited size.

    A chunk can have millions of lines, and each line in a list takes about 50 bytes more than its text.
    """
    return iter(partial(io.BytesIO(data).readlines, _LINE_BLOCK_BYTES), [])


class TextDecoder(Decoder):
    """Decode a text format, and find where its records end. By default, each line is a row."""

    too_long: ClassVar[Bad] = TOO_LONG  # This is reported if no record ends within the size limit.

    def place(self, row: int) -> str:
        return f"{self.name}, line {row + 1}"

    def cut(self, window: Window) -> Cut:
        """Measure the complete records at the start of a window. The result has 0 bytes if no record is complete."""
        data = window.data
        if window.is_last:
            num_rows = count_lines(data, len(data))
            return Cut(len(data), num_rows if data.endswith((b"\r", b"\n")) else num_rows + 1)
        end = data.rfind(b"\n") + 1
        end = max(end, data.rfind(b"\r", end, -1) + 1)  # A final \r could be the first half of \r\n.
        return Cut(end, count_lines(data, end))


def _encoding_of(name: str, head: bytes, given: str | None) -> str:
    """Return the encoding of a file. A byte-order mark takes priority over --encoding, and the default is UTF-8."""
    detected = json.detect_encoding(head)
    if detected in _MARKED_ENCODINGS:
        return detected
    # The second test prevents a single stray NUL byte from being mistaken for UTF-16.
    if given is None and detected != "utf-8" and json.detect_encoding(head[4:] or head) != "utf-8":
        raise SharderError(
            f"{name} is a binary file, or is {detected.upper()} without a byte-order mark. Convert the file to UTF-8, "
            f"exclude it with --exclude, or add --encoding {detected}. {ENCODING_CAVEAT}"
        )
    return given or "utf-8"


def as_plain_utf8(data: bytes) -> bytes | None:
    """Return the text of a whole file if it is ordinary UTF-8. Return None if a TextStream must read the file."""
    if json.detect_encoding(data) not in ("utf-8", "utf-8-sig") or _ANY_SIGNATURE.match(data):
        return None
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError:
        return None
    return data.removeprefix(codecs.BOM_UTF8)


class TextStream:
    """Read a text file in a single pass. Offsets count bytes of UTF-8, after any byte-order mark."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._stored = Reader(file)
        self.prefetcher = self._stored.prefetcher
        self._unpacked = _Unpacked(file, self._stored)
        self._offset = 0  # This is the offset of the buffer's first byte.
        self._buffer = b""
        self._has_ended = False
        head = self._unpacked.read(_HEAD_BYTES)
        _refuse_hidden_compression(file.name, head)
        encoding = _encoding_of(file.name, head, reading.encoding)
        self._decoded: io.TextIOWrapper | None = None
        if encoding in ("utf-8", "utf-8-sig"):  # The workers validate UTF-8, one record at a time.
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
                f"{place}: the text is truncated or is not valid {encoding}. Convert the file to UTF-8, exclude it "
                f"with --exclude, or check --encoding. {ENCODING_CAVEAT}"
            ) from error

    def _undecodable_line(self, encoding: str) -> int:
        """Return the number of the first undecodable line. This rereads the file, so use it only for errors."""
        again = _Unpacked(self._file, Reader(self._file))
        with suppress(UnicodeError):  # UTF-16 without a byte-order mark fails immediately.
            for number, line in enumerate(io.TextIOWrapper(again, encoding, "replace"), 1):
                if "\ufffd" in line:
                    return number
        return 1

    def peek(self, num_bytes: int) -> bytes:
        """Return the next `num_bytes` bytes without consuming them. Return fewer only at the end of the file."""
        while len(self._buffer) < num_bytes and not self._has_ended:
            data = self._read(num_bytes - len(self._buffer))
            self._has_ended = not data
            self._buffer += data
        return self._buffer[:num_bytes]

    def head(self, is_enough: Callable[[bytes], object]) -> bytes:
        """Return the start of the file, reading more until `is_enough` accepts it or it exceeds the record limit."""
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
        """Return how many bytes of the stored file have been consumed. This is approximate for a converted file."""
        if self.is_stored_as_read:
            return self._stored.tell() - len(self._buffer)
        return self._stored.tell()

    def _skip_line(self) -> None:
        while data := self.peek(CHUNK_BYTES):
            line = data.splitlines(keepends=True)[0]
            if len(line) < len(data) or len(data) < CHUNK_BYTES:
                self._advance(len(line))
                return
            self._advance(len(line) - 1)  # The last byte could be the first half of \r\n.

    def _line_at(self, offset: int) -> int:
        """Return the number of the line that contains an offset. This rereads the file, so use it only for errors."""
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
            raise bad_record(self._file.name, place, flaw.bad, skippable=False) from None

    def chunks(
        self, decoder: TextDecoder, start: Cursor, chunk_bytes: int | None = None, by_line: bool = False
    ) -> Iterator[Chunk]:
        """Yield chunks of complete records, starting at a cursor.

        `by_line` says that each line is one record. With --on-error skip, a line over the size limit can then be
        skipped.
        """
        self._advance(start.byte_offset)
        row = start.byte_row
        length = chunk_bytes = chunk_bytes or CHUNK_BYTES
        while data := self.peek(length):
            offset = self._offset
            cut = self._cut(decoder, Window(data, offset, is_last=len(data) < length))
            if cut.num_bytes:
                is_on_disk = self.is_stored_as_read and not self._file.is_remote
                on_disk = (self._file, self._stored_offset()) if is_on_disk else None
                self._advance(cut.num_bytes)
                rows = range(row, row + cut.num_rows)
                content = Undecoded(decoder, memoryview(data)[: cut.num_bytes], on_disk)
                yield Chunk(content, rows, self._stored_offset(), offset)
            elif length <= MAX_RECORD_BYTES:  # No record ends in this window, so try a larger window.
                length = min(4 * length, MAX_RECORD_BYTES + 3)
                continue
            elif by_line and self._reading.on_error == "skip":
                self._skip_line()
                rows = range(row, row + 1)
                yield Chunk(
                    Decoded(self._file.name, [(row, TOO_LONG, ())], by_line=True), rows, self._stored_offset(), offset
                )
            else:
                raise bad_record(self._file.name, decoder.place(row), decoder.too_long, skippable=by_line)
            row = rows.stop
            length = chunk_bytes


def bytes_holding(chunks: Iterator[Chunk], row: int) -> tuple[bytes, range]:
    """Return the bytes and the range of rows of the text chunk that contains `row`."""
    chunk = next(chunk for chunk in chunks if row in chunk.rows)
    assert isinstance(chunk.content, Undecoded)
    return bytes(chunk.content.data), chunk.rows


class _Unpacked(io.BufferedIOBase):
    """Read the content of a file in sequence, and decompress it if necessary."""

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
        except (OSError, EOFError, _GzipError, lzma.LZMAError, zstd.ZstdError, pa.ArrowException) as error:
            raise self._damaged(error) from error

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def push_back(self, data: bytes) -> None:
        """Make the next reads return these bytes again."""
        self._pushed_back = data

    def _damaged(self, reason: object) -> DamagedFileError:
        message = (
            f"{self.name} is truncated, damaged or not in {self._compression} format ({reason}). Download or compress "
            "the file again."
        )
        return DamagedFileError(self.name, message)


def _refuse_hidden_compression(name: str, head: bytes) -> None:
    """Raise an error if content that should be text starts with the signature of a compression format."""
    for ending, signature in _SIGNATURES.items():
        if re.match(signature, head):
            how = file_names.compression(ending)
            if file_names.compression(name):
                raise SharderError(
                    f"{name} is compressed twice, first with {how}. Decompress it once, "
                    f"and add {ending} to the name of the result."
                )
            raise SharderError(
                f"{name} is compressed with {how}, but its name does not end in {ending}. This can happen after an "
                f"upload with Content-Encoding. Add {ending} to its name, or decompress it."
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
    """Give zlib-ng, which is over twice as fast as zlib, the same interface as the decompressors for xz and zstd."""

    def __init__(self) -> None:
        self._zlib = zlib_ng.decompressobj(zlib_ng.MAX_WBITS | 32)  # With 32, it accepts gzip and zlib headers.
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        unpacked = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(unpacked) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return unpacked


class _Streams:
    """Decompress a file that can contain several compressed streams, as `cat` or a parallel compressor writes."""

    def __init__(
        self,
        stored: Reader,
        begin: Callable[[], _GzipDecompressor | lzma.LZMADecompressor | zstd.ZstdDecompressor],
        padding: bytes,
        block_bytes: int = _PACKED_BLOCK_BYTES,
    ) -> None:
        self._stored = stored
        self._begin = begin
        self._padding = padding  # This byte can occur between streams and after the last stream.
        self._block_bytes = block_bytes
        self._stream = begin()

    def read(self, size: int) -> bytes:
        parts = []
        while size and (packed := self._next_input()) is not None:
            parts.append(self._stream.decompress(packed, size))
            size -= len(parts[-1])
        return b"".join(parts)

    def _next_input(self) -> bytes | None:
        """Return the next bytes for the decompressor, which can be empty. Return None after the last stream."""
        if self._stream.eof:
            return self._begin_next_stream()
        if not self._stream.needs_input:
            return b""
        if packed := self._stored.read(self._block_bytes):
            return packed
        raise EOFError("the compressed data ends too early")

    def _begin_next_stream(self) -> bytes | None:
        """Skip any padding and start a new decompressor. Return its first input, or None at the end of the file."""
        packed = self._stream.unused_data
        while not (packed := packed.lstrip(self._padding)):
            if not (packed := self._stored.read(self._block_bytes)):
                return None
        self._stream = self._begin()
        return packed
