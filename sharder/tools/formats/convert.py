"""What the exporters share: one token stream, copied out with the delimiter on either side."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.folder import files
from sharder.tools.formats.folder_tokens import SourceTokens

# Opens a new output file by name. It gets that name only when the whole export has been written.
Create = Callable[[str], AbstractContextManager[BinaryIO]]

BLOCK_DOCUMENTS = 1 << 18


@dataclass(frozen=True)
class FileContent:
    """What goes into one output file: a span of the stream, perhaps with a delimiter put before or after it."""

    span: range
    prepend: bool = False
    append: bool = False


def _splits_at(middle: int, end: int) -> dict[str, range]:
    """Without one that would be empty."""
    both = {"val": range(middle), "train": range(middle, end)}
    return {split: span for split, span in both.items() if span}


class ExportedStream:
    """The tokens of a folder or a mix, as an exporter sees them."""

    def __init__(self, source: SourceTokens, eos: int | None) -> None:
        """`eos` is written in place of each delimiter. With None, the folder's own stays."""
        self.source = source
        self.manifest = manifest = source.manifest
        self.num_tokens = source.shard_starts[-1]
        self.notes: list[str] = []
        self.vocab_size = manifest.vocab_size or 1 << 8 * np.dtype(manifest.dtype).itemsize
        self.delimiter = manifest.delimiter if eos is None else eos

    def is_delimiter(self, token: int) -> bool:
        delimiter = self.manifest.delimiter
        return (
            0 <= token < self.num_tokens
            and next(self.source.blocks(range(token, token + 1), delimiter))[0] == delimiter
        )

    def splits(self) -> dict[str, range]:
        return _splits_at(self.source.val_tokens, self.num_tokens)

    def document_splits(self) -> dict[str, range]:
        """Splits of whole documents. One that runs from val into train belongs to val."""
        documents, end = self.source.documents, self.num_tokens
        if not self.source.ends_with_a_document:
            end = documents.start(len(documents) - 1)
            self.notes.append(
                f"The build of {self.source.name} stops before the source ends, so its last document, which may be "
                "cut, was left out."
            )
        middle = min(end, self.document_start_from(self.source.val_tokens))
        if middle == end:
            raise SharderError(
                f"No whole document begins in the train split of {self.source.name}, and this export needs that. "
                "Build with --lines or --separator, or with --val-tokens 0."
            )
        return _splits_at(middle, end)

    def document_start_from(self, token: int) -> int:
        """The first start of a document at or after a token, or the stream's end."""
        documents = self.source.documents
        return documents.start(documents.at(token - 1) + 1) if token else 0

    def bounds(self, span: range) -> Iterator[tuple[range, NDArray[np.int64]]]:
        """For a run of whole documents, in blocks: their numbers, and each one's start and then the last one's end.

        These are places in a file of that span, with the delimiter last.
        """
        numbers = self.source.documents.under(span)
        part = self.with_delimiter_last(span)
        # With the delimiter first, a document comes to end just after the next one's.
        shift = (1 if self.manifest.delimiter_first else 0) - part.span.start
        for first in numbers[::BLOCK_DOCUMENTS]:
            block = range(first, min(first + BLOCK_DOCUMENTS, numbers.stop))
            starts = self.source.documents.entries(block)["offset"].astype(np.int64)
            bounds = np.append(starts, self.source.documents.start(block.stop)) + shift
            if block.start == numbers.start:
                bounds[0] = 0
            if block.stop == numbers.stop:
                bounds[-1] = len(part.span) + 1 if part.append else len(part.span)
            yield block, bounds

    def with_delimiter_first(self, span: range) -> FileContent:
        if self.manifest.delimiter is None or self.manifest.delimiter_first:
            return FileContent(span)
        if self.is_delimiter(span[-1]):
            span = span[:-1]
        return FileContent(span, prepend=True)

    def with_delimiter_last(self, span: range) -> FileContent:
        if self.manifest.delimiter is None or not self.manifest.delimiter_first:
            return FileContent(span)
        ends_document = span.stop == self.num_tokens or self.is_delimiter(span.stop)
        if self.is_delimiter(span[0]):
            span = span[1:]
        return FileContent(span, append=bool(ends_document))

    def write(self, output: BinaryIO, part: FileContent, dtype: str) -> None:
        target = np.dtype(dtype).newbyteorder("<")
        if part.prepend:
            output.write(np.array([self.delimiter], target).data)
        for ids in self.source.blocks(part.span, self.delimiter):
            files.start_writeback(output, output.write(ids.astype(target, copy=False).data))
        if part.append:
            output.write(np.array([self.delimiter], target).data)

    def narrowest_dtype(self) -> str:
        if self.vocab_size > 1 << 32:
            raise self.refusal("the trainer reads at most uint32")
        return "uint16" if self.vocab_size <= 1 << 16 else "uint32"

    def refusal(self, why: str) -> SharderError:
        advice = "Use another format" if self.manifest.vocab_size else "If they fit, adopt it again with --vocab-size"
        return SharderError(f"The ids in {self.source.name} go up to {self.vocab_size - 1:,}, and {why}. {advice}.")
