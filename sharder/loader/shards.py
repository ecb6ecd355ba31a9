"""A split by token, by document and by window.

The folder's index says where each document begins and where it came from. Shards and Windows are the public classes.
"""

import operator
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from sharder.errors import DamagedError, SharderError
from sharder.format import layout
from sharder.format.layout import TokenArray
from sharder.loader.order import truth_value
from sharder.loader.stream import Stream, open_stream
from sharder.options import choice, whole_number
from sharder.paths import quoted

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


def is_indexed(stream: Stream) -> bool:
    return stream.manifest.delimiter is not None and all(shard.index_sha256 for shard in stream.shards)


def check_indexed(stream: Stream) -> None:
    if not is_indexed(stream):
        raise SharderError(
            f"{stream.folder} has no index of documents, because its delimiter is unknown. "
            f"Run: sharder adopt {quoted(stream.folder)} --delimiter ID"
        )


def _index_of(stream: Stream, at: int) -> NDArray[np.void]:
    count = stream.shards[at].documents
    if not count:
        return np.empty(0, layout.INDEX_DTYPE)
    with stream.files.opened_index(at) as file:
        return np.memmap(file, layout.INDEX_DTYPE, "r", layout.INDEX_HEADER_BYTES, count)


def _damaged_index(stream: Stream, at: int, how: str) -> DamagedError:
    return DamagedError(
        f"{stream.folder / layout.index_name(stream.numbers[at])} is damaged: {how}. {stream.folder_state.remedy}"
    )


def starts_in_shard(stream: Stream, at: int, count: int | None = None) -> NDArray[np.int64]:
    """Return the first token of each document that begins in this shard, or of the first `count`."""
    offsets = np.array(_index_of(stream, at)["offset"][:count], np.int64)
    if np.any(np.diff(offsets, prepend=-1, append=stream.shards[at].tokens) <= 0):
        raise _damaged_index(stream, at, "its documents are out of order")
    return offsets + stream.starts[at]


def files_in_shard(stream: Stream, at: int) -> NDArray[np.uint32]:
    """Return the source file of each document that begins in this shard."""
    files = np.array(_index_of(stream, at)["file"])
    recipe = stream.manifest.recipe
    if files.max(initial=0) >= (len(recipe.source.files) if recipe else 1):
        raise _damaged_index(stream, at, "it names a file that the source does not have")
    return files


def without_delimiter(stream: Stream, tokens: range) -> range:
    """Trim the delimiter from a document or a part of one. A part, or an adopted file's end, may have none."""
    manifest = stream.manifest
    end, rest = (tokens[:1], tokens[1:]) if manifest.delimiter_first else (tokens[-1:], tokens[:-1])
    has_delimiter = end and stream.read_unmapped(end)[0] == manifest.delimiter
    return rest if has_delimiter else tokens


def delimiters_in(stream: Stream, tokens: range) -> NDArray[np.int64]:
    """Return the positions of the documents' delimiters among these tokens.

    This goes by the index, since a delimiter such as a line end also stands within documents.
    """
    lag = 0 if stream.manifest.delimiter_first else 1  # a delimiter that comes last is just before the next document
    shards = stream.shards_under(range(tokens.start + lag, min(tokens.stop + lag, stream.num_tokens)))
    starts = [starts_in_shard(stream, at) for at in shards]
    found: NDArray[np.int64] = np.concatenate([*starts, [stream.num_tokens]]) - lag
    return found[np.searchsorted(found, tokens.start) : np.searchsorted(found, tokens.stop)]


class DocumentIndex:
    """Where documents begin in a stream that is indexed in parts. Number -1 is what comes before the first of them."""

    def __init__(
        self, starts: Sequence[int], counts: Iterable[int], index_of: Callable[[int], NDArray[np.void]]
    ) -> None:
        """Take each part's first token, number of documents and index entries. `starts` also has the stream's end."""
        self._starts = starts
        self._firsts = list(accumulate(counts, initial=0))  # the number of each part's first document, then their total
        self._index_of = index_of

    def __len__(self) -> int:
        return self._firsts[-1]

    def _part_of(self, number: int) -> int:
        return bisect_right(self._firsts, number) - 1

    def start(self, number: int) -> int:
        """Return a document's first token. After the last document, return the stream's end."""
        if number < 0:
            return 0
        if number >= len(self):
            return self._starts[-1]
        at = self._part_of(number)
        return self._starts[at] + int(self._index_of(at)["offset"][number - self._firsts[at]])

    def span(self, number: int) -> range:
        """Return a document's range of tokens."""
        return range(self.start(number), self.start(number + 1))

    def at(self, token: int) -> int:
        """Return the number of the document that holds this token."""
        at = bisect_right(self._starts, token) - 1
        return self._firsts[at] + bisect_right(self._index_of(at)["offset"], token - self._starts[at]) - 1

    def under(self, tokens: range) -> range:
        """Return the numbers of the documents that hold these tokens."""
        return range(self.at(tokens.start), self.at(tokens.stop - 1) + 1)

    def entries(self, numbers: range) -> NDArray[np.void]:
        """Return the index entries of these documents, with offsets that count from the start of the stream."""
        parts = []
        if numbers.start < 0:
            parts.append(np.zeros(1, layout.INDEX_DTYPE))
        for at in range(max(0, self._part_of(numbers.start)), self._part_of(numbers.stop - 1) + 1):
            first = self._firsts[at]
            part = np.array(self._index_of(at)[max(0, numbers.start - first) : numbers.stop - first])
            part["offset"] += self._starts[at]
            parts.append(part)
        return np.concatenate(parts) if parts else np.empty(0, layout.INDEX_DTYPE)


class Documents(DocumentIndex):
    """A split's documents are those that begin in it. Its parts are its shards."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.starts, (shard.documents for shard in stream.shards), partial(_index_of, stream))
        self._stream = stream

    def on_disk(self) -> list[range]:
        """Return the numbers of the documents whose shards are not evicted, and whose end is known."""
        stream = self._stream
        ends_with_a_document = stream.manifest.is_complete or stream.split == "val"  # whose last goes on in training
        found = []
        for run in stream.runs_on_disk():
            numbers = range(self._firsts[run.start], self._firsts[run.stop])
            is_last_whole = run.stop == len(stream.shards) and ends_with_a_document
            found.append(numbers if is_last_whole else numbers[:-1])
        return found

    def shards_of(self, number: int) -> range:
        """Return the shards that are needed to find and read a document. This reads nothing itself."""
        last = min(self._part_of(number + 1), len(self._stream.shards) - 1)
        return range(max(0, self._part_of(number)), last + 1)

    def origin(self, number: int) -> tuple[int, int]:
        """Return a document's source file and row."""
        if number < 0:
            cursor = self._stream.shards[0].cursor
            return (cursor.file, cursor.row) if cursor else (0, 0)
        _, file, row = self.entries(range(number, number + 1))[0].item()
        return file, row
