"""What the exporters share: a folder's one token stream, copied out with the delimiter on either side."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder.errors import DamagedError, SharderError
from sharder.folder import files, index
from sharder.reading.documents import Documents, check_indexed, delimiters_in
from sharder.reading.stream import Stream, TokenArray

# Opens a new output file by name. It gets that name only when the whole export has been written.
Create = Callable[[str], AbstractContextManager[BinaryIO]]

BLOCK_DOCUMENTS = 1 << 18
_BLOCK_TOKENS = 1 << 21


@dataclass(frozen=True)
class Part:
    """What goes into one output file: a span of the stream, perhaps with a delimiter put before or after it."""

    span: range
    prepend: bool = False
    append: bool = False


def _splits_at(middle: int, end: int) -> dict[str, range]:
    """Without one that would be empty."""
    both = {"val": range(middle), "train": range(middle, end)}
    return {split: span for split, span in both.items() if span}


class ExportedStream:
    """A folder's stream as an exporter sees it. Each shard is checked against its hash before it is copied."""

    def __init__(self, stream: Stream, eos: int | None) -> None:
        """`eos` is written in place of each delimiter. With None, the folder's own stays."""
        self.manifest = manifest = stream.manifest
        self.stream = stream
        self.documents = Documents(self.stream)
        self.notes: list[str] = []
        self.vocab_size = manifest.vocab_size or 1 << 8 * self.stream.dtype.itemsize
        self.delimiter = manifest.delimiter if eos is None else eos
        self._val_tokens = self.stream.starts[len(manifest.numbers("val"))]
        self._checked: set[str] = set()

    def check_indexes(self) -> None:
        for at, shard in enumerate(self.stream.shards):
            if shard.index_sha256:
                self._check_hash(at, index.name(self.stream.numbers[at]), shard.index_sha256)

    def _check_hash(self, at: int, name: str, sha256: str) -> None:
        folder = self.stream.folder
        if name in self._checked:
            return
        if not (folder / name).exists():
            raise self.stream.files.absence(at, folder / name)
        if not files.has_hash(folder / name, sha256):
            raise DamagedError(f"{folder / name} does not have its recorded hash. {self.stream.ledger.remedy}")
        self._checked.add(name)

    def _is_delimiter(self, token: int) -> bool:
        return 0 <= token < self.stream.num_tokens and self.stream.read(token, token + 1)[0] == self.manifest.delimiter

    def splits(self) -> dict[str, range]:
        return _splits_at(self._val_tokens, self.stream.num_tokens)

    def document_splits(self) -> dict[str, range]:
        """Splits of whole documents. One that runs from val into train belongs to val."""
        check_indexed(self.stream)
        end = self.stream.num_tokens
        if not self.manifest.is_complete:
            end = self.documents.start(len(self.documents) - 1)
            self.notes.append(
                "The build stops before the source ends, so its last document, which may be cut, was left out."
            )
        middle = min(end, self.document_start_from(self._val_tokens))
        if middle == end:
            raise SharderError(
                f"No whole document begins in the train split of {self.stream.folder}, and this format needs that. "
                "Build with --lines or --separator, or with --val-tokens 0."
            )
        return _splits_at(middle, end)

    def document_start_from(self, token: int) -> int:
        """The first start of a document at or after a token, or the stream's end."""
        return self.documents.start(self.documents.at(token - 1) + 1) if token else 0

    def bounds(self, span: range) -> Iterator[tuple[range, NDArray[np.int64]]]:
        """For a run of whole documents, in blocks: their numbers, and each one's start and then the last one's end.

        These are places in a file of that span, with the delimiter last.
        """
        numbers = self.documents.under(span)
        part = self.with_delimiter_last(span)
        # With the delimiter first, a document comes to end just after the next one's.
        shift = (1 if self.manifest.delimiter_first else 0) - part.span.start
        for first in numbers[::BLOCK_DOCUMENTS]:
            block = range(first, min(first + BLOCK_DOCUMENTS, numbers.stop))
            starts = self.documents.entries(block)["offset"].astype(np.int64)
            bounds = np.append(starts, self.documents.start(block.stop)) + shift
            if block.start == numbers.start:
                bounds[0] = 0
            if block.stop == numbers.stop:
                bounds[-1] = len(part.span) + 1 if part.append else len(part.span)
            yield block, bounds

    def with_delimiter_first(self, span: range) -> Part:
        if self.manifest.delimiter is None or self.manifest.delimiter_first:
            return Part(span)
        if self._is_delimiter(span[-1]):
            span = span[:-1]
        return Part(span, prepend=True)

    def with_delimiter_last(self, span: range) -> Part:
        if self.manifest.delimiter is None or not self.manifest.delimiter_first:
            return Part(span)
        ends_document = span.stop == self.stream.num_tokens or self._is_delimiter(span.stop)
        if self._is_delimiter(span[0]):
            span = span[1:]
        return Part(span, append=bool(ends_document))

    def write(self, output: BinaryIO, part: Part, dtype: str) -> None:
        target = np.dtype(dtype).newbyteorder("<")
        if part.prepend:
            output.write(np.array([self.delimiter], target).data)
        for at, tokens in self.stream.by_shard(part.span):
            for ids in self._blocks(at, tokens):
                files.start_writeback(output, output.write(ids.astype(target, copy=False).data))
        if part.append:
            output.write(np.array([self.delimiter], target).data)

    def _blocks(self, at: int, tokens: range) -> Iterator[TokenArray]:
        """Of tokens within one shard, with the export's delimiter."""
        stream = self.stream
        self._check_hash(at, stream.shards[at].file, stream.shards[at].sha256)
        delimiters = None
        if self.delimiter != self.manifest.delimiter:
            check_indexed(stream)
            delimiters = delimiters_in(stream, tokens)
        for start in tokens[::_BLOCK_TOKENS]:
            ids = stream.read_unmapped(range(start, min(start + _BLOCK_TOKENS, tokens.stop)))
            if delimiters is not None and self.delimiter is not None:
                first, stop = np.searchsorted(delimiters, [start, start + len(ids)])
                ids[delimiters[first:stop] - start] = self.delimiter
            yield ids

    def narrowest_dtype(self) -> str:
        if self.vocab_size > 1 << 32:
            raise self.refusal("the trainer reads at most uint32")
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    def refusal(self, why: str) -> SharderError:
        advice = "Use another format" if self.manifest.vocab_size else "If they fit, adopt it again with --vocab-size"
        return SharderError(f"The ids in {self.stream.folder} go up to {self.vocab_size - 1:,}, and {why}. {advice}.")
