"""Shards and Windows: a split by token, by document and by window."""

import operator
import os
from typing import SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.options import choice, whole_number
from sharder.reading.documents import Documents, check_indexed
from sharder.reading.order import truth_value
from sharder.reading.stream import Stream, TokenArray, open_stream

Int64Array = NDArray[np.int64]


class Shards:
    """One split of a folder as a continuous stream of tokens: `shards[a:b]`, `shards.document(i)`."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train", *, verify: bool = True) -> None:
        stream = open_stream(path, split, verify=truth_value(verify, "verify"))
        if stream.files.is_under_budget and (stream.is_unfinished or stream.files.absent):
            raise SharderError(
                f"{stream.folder} is kept within --max-disk, so it holds only a part of its training split. Read it "
                "with sharder.Loader, which has the rest made; or run the build command without --max-disk."
            )
        if stream.is_unfinished:
            raise stream.unfinished_error()
        self._attach(stream)

    def _attach(self, stream: Stream) -> None:
        stream.files.check_hashes()
        self._stream = stream
        self._documents = Documents(stream)

    @property
    def num_tokens(self) -> int:
        return self._stream.num_tokens

    @property
    def num_documents(self) -> int:
        """The number of documents that begin in this split."""
        check_indexed(self._stream)
        return len(self._documents)

    def __len__(self) -> int:
        return self.num_tokens

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> TokenArray: ...

    def __getitem__(self, index: SupportsIndex | slice) -> int | TokenArray:
        """Return a token, or a slice as a new array of the shards' dtype. A slice is clipped as a list's is."""
        if not isinstance(index, slice):
            at = self._stream.check_index(operator.index(index), self.num_tokens, "token")
            return int(self._stream.read(at, at + 1)[0])
        wanted = range(self.num_tokens)[index]
        if not wanted:
            return np.empty(0, self._stream.dtype)
        first, last = sorted((wanted[0], wanted[-1]))
        return self._stream.read(first, last + 1)[:: wanted.step]

    def document(self, index: int) -> TokenArray:
        """Return a document's tokens, with its delimiter. The split's end may cut its last document short."""
        number = self._stream.check_index(operator.index(index), self.num_documents, "document")
        span = self._documents.span(number)
        return self._stream.read(span.start, span.stop)

    def __getstate__(self) -> tuple[str, str, bool, int, str]:
        stream = self._stream
        return (
            str(stream.folder),
            stream.split,
            stream.files.verify,
            len(stream.shards),
            stream.digest(len(stream.shards)),
        )

    def __setstate__(self, state: tuple[str, str, bool, int, str]) -> None:
        folder, split, verify, num_shards, digest = state
        stream = open_stream(folder, split, verify=verify)
        stream.check_digest(num_shards, digest)
        stream.files.keep_to(num_shards)
        self._attach(stream)

    def __repr__(self) -> str:
        return f"<Shards: {self.num_tokens:,} {self._stream.split} tokens in {self._stream.folder}>"


class Windows:
    """A split as a map-style data set: `windows[i]` is int64 `(x, y)`, starting at token `i * seq_len`.

    With `format="hf"` it is `{"input_ids": x, "labels": x}`, because the models of transformers shift the labels.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        seq_len: int,
        split: str = "train",
        *,
        format: str = "xy",
        verify: bool = True,
    ) -> None:
        self._seq_len = whole_number(seq_len, "seq_len", 1)
        self._format = choice(format, "format", ("xy", "hf"))
        self._shards = Shards(path, split, verify=verify)
        self._shards._stream.check_long_enough(self._seq_len)

    def __len__(self) -> int:
        return (len(self._shards) - 1) // self._seq_len

    def __getitem__(self, index: SupportsIndex) -> tuple[Int64Array, Int64Array] | dict[str, Int64Array]:
        start = self._shards._stream.check_index(operator.index(index), len(self), "window") * self._seq_len
        tokens = self._shards[start : start + self._seq_len + 1]
        x = tokens[:-1].astype(np.int64)
        if self._format == "hf":
            return {"input_ids": x, "labels": x.copy()}
        return x, tokens[1:].astype(np.int64)
