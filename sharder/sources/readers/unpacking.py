"""Compressed files as their unpacked bytes. One that is cut or damaged anywhere is an error, never an early end."""

import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from sharder.errors import SharderError
from sharder.remote.file_errors import DamagedFileError
from sharder.remote.read_ahead import Reader
from sharder.remote.storage import File
from sharder.sources import kinds

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# The block sizes decide how much of a file a sample has used. A new size would change the default size of validation.
_PACKED_BLOCK_BYTES = 1 << 18
_GZIP_BLOCK_BYTES = 1 << 16
# How compressed files begin, by their usual ending. No text begins like this.
_SIGNATURES = {".gz": rb"\x1f\x8b\x08", ".zst": rb"\x28\xb5\x2f\xfd", ".xz": rb"\xfd7zXZ\0", ".bz2": rb"BZh[1-9]1AY&SY"}
_LONGEST_WINDOW = 31  # as a power of two: zstd --long=31. Arrow's zstd stops at 27


class Unpacked(io.BufferedIOBase):
    """A file's content, read in sequence."""

    def __init__(self, file: File, stored: Reader) -> None:
        self.name = file.name
        self._compression = kinds.compression(file.name)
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


def refuse_hidden_compression(name: str, head: bytes) -> None:
    """Raise if a file's content begins like compressed data, although it should be text by now."""
    for ending, signature in _SIGNATURES.items():
        if re.match(signature, head):
            how = kinds.compression(ending)
            if kinds.compression(name):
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
