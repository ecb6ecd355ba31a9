"""What the exporters share: a folder's one token stream, copied out with the delimiter on either side."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder.errors import DamagedError, SharderError
from sharder.folder import files, index
from sharder.reading.documents import Documents, check_indexed
from sharder.reading.stream import Stream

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
    ends_with_eos: bool = False  # whether its delimiters end documents, and so are written as EOS


def _splits_at(middle: int, end: int) -> dict[str, range]:
    """Without one that would be empty."""
    both = {"val": range(middle), "train": range(middle, end)}
    return {split: span for split, span in both.items() if span}


class ExportedStream:
    """A folder's stream as an exporter sees it. Each shard is checked against its hash before it is copied."""

    def __init__(self, stream: Stream, eos: int | None) -> None:
        """`eos` is the id that ends a document in the export. With None, the folder's delimiter does."""
        self.manifest = manifest = stream.manifest
        self.stream = stream
        self.documents = Documents(self.stream)
        self.notes: list[str] = []
        self.vocab_size = manifest.vocab_size or 1 << 8 * self.stream.dtype.itemsize
        self.eos = manifest.delimiter if eos is None else eos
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
            end = self.documents.span(len(self.documents) - 1).start
            self.notes.append("The build has not finished, so its last document, which may be cut, was left out.")
        middle = min(end, self.document_start_from(self._val_tokens))
        if middle == end:
            raise SharderError(
                f"No whole document begins in the train split of {self.stream.folder}, and this format needs that. "
                "Build with --lines or --separator, or with --val-tokens 0."
            )
        return _splits_at(middle, end)

    def document_start_from(self, token: int) -> int:
        """The first start of a document at or after a token, or the stream's end."""
        return self.documents.span(self.documents.at(token - 1)).stop if token else 0

    def entries(self, span: range) -> Iterator[tuple[NDArray[np.int64], NDArray[np.void]]]:
        """For a run of whole documents, in blocks: where each ends once its delimiter is last, and its index entry."""
        first = self.documents.at(span.start)
        last = self.documents.at(span.stop - 1)
        part = self.with_delimiter_last(span)
        num_tokens = len(part.span) + 1 if part.append else len(part.span)
        # With the delimiter first, a document comes to end just after the next one's.
        shift = (1 if self.manifest.delimiter_first else 0) - part.span.start
        for start in range(first, last + 1, BLOCK_DOCUMENTS):
            stop = min(last + 1, start + BLOCK_DOCUMENTS)
            with_next = self.documents.entries(range(start, min(stop + 1, last + 1)))
            ends = with_next["offset"][1:].astype(np.int64) + shift
            if stop > last:  # which has no next
                ends = np.append(ends, num_tokens)
            yield ends, with_next[: stop - start]

    def with_delimiter_first(self, span: range) -> Part:
        if self.manifest.delimiter is None or self.manifest.delimiter_first:
            return Part(span)
        if self._is_delimiter(span[-1]):
            span = span[:-1]
        return Part(span, prepend=True)

    def with_delimiter_last(self, span: range) -> Part:
        if self.manifest.delimiter is None or not self.manifest.delimiter_first:
            return Part(span, ends_with_eos=True)
        ends_document = span.stop == self.stream.num_tokens or self._is_delimiter(span.stop)
        if self._is_delimiter(span[0]):
            span = span[1:]
        return Part(span, append=bool(ends_document), ends_with_eos=True)

    def write(self, output: BinaryIO, part: Part, dtype: str) -> None:
        target = np.dtype(dtype).newbyteorder("<")
        delimiter = self.eos if part.ends_with_eos else self.manifest.delimiter
        if part.prepend:
            output.write(np.array([delimiter], target).data)
        for start, ids in self._blocks(part.span):
            if delimiter is not None and delimiter != self.manifest.delimiter:
                ids[self._delimiters_in(range(start, start + len(ids))) - start] = delimiter
            files.start_writeback(output, output.write(ids.astype(target, copy=False).data))
        if part.append:
            output.write(np.array([delimiter], target).data)

    def _blocks(self, span: range) -> Iterator[tuple[int, NDArray[np.unsignedinteger]]]:
        """Each with its place in the stream."""
        stream = self.stream
        for start in span[::_BLOCK_TOKENS]:
            block = range(start, min(start + _BLOCK_TOKENS, span.stop))
            for at in range(stream.shard_at(block[0]), stream.shard_at(block[-1]) + 1):
                self._check_hash(at, stream.shards[at].file, stream.shards[at].sha256)
            yield start, stream.read_unmapped(block)

    def _delimiters_in(self, span: range) -> NDArray[np.int64]:
        """By the index, since a delimiter such as a line end also stands within documents."""
        documents = self.documents
        check_indexed(self.stream)
        numbers = range(max(0, documents.at(span.start)), documents.at(span.stop - 1) + 1)
        places = documents.entries(numbers)["offset"].astype(np.int64)
        if not self.manifest.delimiter_first:
            places = np.append(places, documents.span(numbers.stop - 1).stop) - 1
        return places[(places >= span.start) & (places < span.stop)]

    def narrowest_dtype(self) -> str:
        if self.vocab_size > 1 << 32:
            raise self.refusal("the trainer reads at most uint32")
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    def refusal(self, why: str) -> SharderError:
        advice = "Use another format" if self.manifest.vocab_size else "If they fit, adopt it again with --vocab-size"
        return SharderError(f"The ids in {self.stream.folder} go up to {self.vocab_size - 1:,}, and {why}. {advice}.")
