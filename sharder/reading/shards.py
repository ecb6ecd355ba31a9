"""Shards and Windows: a split by token, by document and by window."""

import operator
import os
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from sharder.errors import RangeError, SharderError, UsageError
from sharder.folder import manifests
from sharder.options import choice
from sharder.reading.documents import Documents
from sharder.reading.stream import Stream
from sharder.units import parse_path


def open_stream(path: str | os.PathLike[str], split: str, num_shards: int | None = None) -> Stream:
    folder = parse_path(path, "the folder").absolute()
    stream = Stream(folder, manifests.load(folder), choice(split, "split", ("train", "val")), num_shards)
    stream.check()
    return stream


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or not least <= operator.index(value) < 2**63:
        raise UsageError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return operator.index(value)


def in_range(index: SupportsIndex, length: int, noun: str, stream: Stream) -> int:
    """Negative indices count from the end."""
    if not -length <= (number := operator.index(index)) < length:
        valid = f"{noun}s 0 to {length - 1:,}" if length else f"no {noun}s"
        raise RangeError(f"There is no {noun} {number:,}: the {stream.split} split of {stream.folder} has {valid}.")
    return number % length


def check_long_enough(stream: Stream, seq_len: int) -> None:
    if stream.num_tokens <= seq_len:
        more = "a larger --val-tokens" if stream.split == "val" else "more data or a smaller --val-tokens"
        raise SharderError(
            f"The {stream.split} split of {stream.folder} has {stream.num_tokens:,} tokens, and one window needs "
            f"{seq_len + 1:,}. Use a smaller seq_len, or build with {more}."
        )


class Shards:
    """One split of a folder as a continuous stream of tokens: `shards[a:b]`, `shards.document(i)`."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train") -> None:
        self._attach(open_stream(path, split))

    def _attach(self, stream: Stream) -> None:
        self._stream, self._documents = stream, Documents(stream)

    @property
    def num_tokens(self) -> int:
        return self._stream.num_tokens

    @property
    def num_documents(self) -> int:
        """How many begin in this split."""
        self._documents.check_indexed()
        return len(self._documents)

    def __len__(self) -> int:
        return self.num_tokens

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> NDArray[Any]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> int | NDArray[Any]:
        """A slice is a new array of the shards' dtype, and is clipped to the stream as a list's would be."""
        if not isinstance(index, slice):
            at = in_range(index, self.num_tokens, "token", self._stream)
            return int(self._stream.read(at, at + 1)[0])
        wanted = range(self.num_tokens)[index]
        first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        return self._stream.read(first, last + 1)[:: wanted.step]

    def document(self, index: int) -> NDArray[Any]:
        """A document's tokens, with its delimiter. The split's last may be cut short by the split's end."""
        span = self._documents.span(in_range(index, self.num_documents, "document", self._stream))
        return self._stream.read(span.start, span.stop)

    def __getstate__(self) -> tuple[str, str, int, str]:
        stream = self._stream
        return str(stream.folder), stream.split, len(stream.shards), stream.digest(len(stream.shards))

    def __setstate__(self, state: tuple[str, str, int, str]) -> None:
        folder, split, num_shards, digest = state
        self._attach(open_stream(folder, split, num_shards))
        if self._stream.digest(num_shards) != digest:
            raise SharderError(f"{folder} holds other shards than when this was pickled. Open it afresh.")

    def __repr__(self) -> str:
        return f"<Shards: {self.num_tokens:,} {self._stream.split} tokens in {self._stream.folder}>"


class Windows:
    """A split as a map-style data set: `windows[i]` is int64 `(x, y)`, starting at token `i * seq_len`."""

    def __init__(self, path: str | os.PathLike[str], seq_len: int, split: str = "train") -> None:
        self._seq_len, self._shards = whole_number(seq_len, "seq_len", 1), Shards(path, split)
        check_long_enough(self._shards._stream, self._seq_len)

    def __len__(self) -> int:
        return (len(self._shards) - 1) // self._seq_len

    def __getitem__(self, index: SupportsIndex) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        start = in_range(index, len(self), "window", self._shards._stream) * self._seq_len
        tokens = self._shards[start : start + self._seq_len + 1]
        return tokens[:-1].astype(np.int64), tokens[1:].astype(np.int64)
