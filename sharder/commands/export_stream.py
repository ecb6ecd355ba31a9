"""Provide the token stream that every export format copies, with the delimiter before or after each document.

The stream holds the tokens of one folder, or a mix of whole documents from several folders. In a mix, every part of the
stream has each folder's share of the tokens. A document is due at the number of tokens before it in its folder, divided
by that folder's share. Documents come in the order in which they are due. So any period of the mix follows from a few
index entries, and no order has to be stored.

    web, 2/3      a a a a b b c c c c      due at 0, 6 and 9
    code, 1/3     x x y y y                due at 0 and 6
    the mix       a a a a x x b b y y y c c c c
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from math import ceil
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import files
from sharder.format import layout
from sharder.format.layout import TokenArray
from sharder.format.manifest import Manifest
from sharder.loader.shards import DocumentIndex, Documents, check_indexed, delimiters_in
from sharder.loader.stream import Stream

BLOCK_TOKENS = 1 << 21

# Opens a new output file by name. It gets that name only when the whole export has been written.
Create = Callable[[str], AbstractContextManager[BinaryIO]]

BLOCK_DOCUMENTS = 1 << 18

_MOST_PASSES = 1000
_MOST_DOCUMENT_TOKENS = 32_000_000


class SourceTokens(Protocol):
    """Validation and then training, as one stream."""

    name: str  # for a message
    manifest: Manifest  # for what its ids are
    val_tokens: int
    shard_starts: Sequence[int]  # and then the end
    source_paths: Sequence[str]  # by the `file` of a document's entry
    ends_with_a_document: bool

    @property
    def documents(self) -> DocumentIndex: ...

    def blocks(self, span: range, delimiter: int | None) -> Iterator[TokenArray]:
        """Those tokens, with that id for each document's delimiter."""


class FolderTokens:
    """Each shard and index is checked against its hash before it is copied."""

    def __init__(self, stream: Stream) -> None:
        if evicted := sorted(stream.files.absent):
            raise stream.files.absence(evicted[0], stream.files.path(evicted[0]))
        if stream.is_unfinished:
            raise stream.unfinished_error()
        self.stream = stream
        self.name = str(stream.folder)
        self.manifest = manifest = stream.manifest
        self.val_tokens = manifest.tokens_in("val")
        self.shard_starts: Sequence[int] = stream.starts
        self.source_paths: Sequence[str] = (
            [file.path for file in manifest.recipe.source.files] if manifest.recipe else [""]
        )
        self.ends_with_a_document = manifest.is_complete
        self._checked: set[str] = set()
        for at, shard in enumerate(stream.shards):
            if shard.index_sha256:
                self._check_hash(at, layout.index_name(stream.numbers[at]), shard.index_sha256)

    @cached_property
    def documents(self) -> Documents:
        check_indexed(self.stream)
        return Documents(self.stream)

    def _check_hash(self, at: int, name: str, sha256: str) -> None:
        folder = self.stream.folder
        if name in self._checked:
            return
        if not (folder / name).exists():
            raise self.stream.files.absence(at, folder / name)
        if not files.has_hash(folder / name, sha256):
            raise DamagedError(f"{folder / name} does not have its recorded hash. {self.stream.folder_state.remedy}")
        self._checked.add(name)

    def blocks(self, span: range, delimiter: int | None) -> Iterator[TokenArray]:
        stream = self.stream
        for at, tokens in stream.by_shard(span):
            self._check_hash(at, stream.shards[at].file, stream.shards[at].sha256)
            delimiters = None
            if delimiter != self.manifest.delimiter:
                check_indexed(stream)
                delimiters = delimiters_in(stream, tokens)
            for start in tokens[::BLOCK_TOKENS]:
                ids = stream.read_unmapped(range(start, min(start + BLOCK_TOKENS, tokens.stop)))
                if delimiters is not None and delimiter is not None:
                    first, stop = np.searchsorted(delimiters, [start, start + len(ids)])
                    ids[delimiters[first:stop] - start] = delimiter
                yield ids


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


@dataclass(frozen=True)
class Share:
    """What a folder has in a split of the mix. The fields are keys of `export --json`."""

    folder: str
    split: str
    tokens: int
    passes: float  # over its own split


class _RepeatedSplit:
    """Repeats the whole documents of one folder's split. Token and document numbers keep growing with each pass."""

    def __init__(self, tokens: ExportedStream, span: range, share: Fraction, first_file: int) -> None:
        self.tokens = tokens
        self.span = span
        self.share = share
        self._numbers = tokens.source.documents.under(span)
        self._first_file = first_file  # among the source files of all folders

    def num_due_before(self, time: Fraction) -> int:
        num_passes, token = divmod(ceil(time * self.share), len(self.span))
        number_in_pass = self.tokens.source.documents.at(self.span[token - 1]) + 1 - self._numbers.start if token else 0
        return num_passes * len(self._numbers) + number_in_pass

    def start(self, number: int) -> int:
        num_passes, number_in_pass = divmod(number, len(self._numbers))
        start_in_pass = self.tokens.source.documents.start(self._numbers[number_in_pass]) - self.span.start
        return num_passes * len(self.span) + start_in_pass

    def entries(self, numbers: range) -> Iterator[NDArray[np.void]]:
        for num_passes, part in _split_by_pass(numbers, self._numbers):
            entries = self.tokens.source.documents.entries(part)
            entries["offset"] = entries["offset"].astype(np.int64) + num_passes * len(self.span) - self.span.start
            entries["file"] += self._first_file
            yield entries

    def read(self, tokens: range) -> TokenArray:
        source = self.tokens.source
        parts = [part for _, part in _split_by_pass(tokens, self.span)]
        return np.concatenate([ids for part in parts for ids in source.blocks(part, source.manifest.delimiter)])


def _split_by_pass(wanted: range, one_pass: range) -> Iterator[tuple[int, range]]:
    """Yield each pass that the range touches: how many passes come before it, and the touched part of `one_pass`."""
    for num_passes in range(wanted.start // len(one_pass), (wanted.stop - 1) // len(one_pass) + 1):
        offset = num_passes * len(one_pass)
        if part := one_pass[max(0, wanted.start - offset) : wanted.stop - offset]:
            yield num_passes, part


@dataclass(frozen=True)
class _Period:
    """The documents that are due within BLOCK_TOKENS of time."""

    numbers: list[tuple[_RepeatedSplit, range]]
    num_tokens: int

    @property
    def num_documents(self) -> int:
        return sum(len(numbers) for _, numbers in self.numbers)


@dataclass(frozen=True)
class _Order:
    """A period's documents, in the order of the mix."""

    index: NDArray[np.void]  # whose offsets count from the period's start
    own_starts: NDArray[np.int64]  # in their own folder's repeated split
    owners: NDArray[np.intp]  # places in the period's `numbers`
    bounds: NDArray[np.int64]  # in the mix: the start of each, and then the last one's end


class MixedTokens:
    """The SourceTokens of a mix. Validation is mixed like training, and ends when the first folder's does."""

    def __init__(self, folders: Sequence[ExportedStream], weights: Sequence[int], max_tokens: int | None) -> None:
        self.name = " and ".join(each.source.name for each in folders)
        self.manifest = replace(folders[0].manifest, recipe=None)
        self.source_paths: Sequence[str] = [path for each in folders for path in each.source.source_paths]
        self.ends_with_a_document = True
        self.shares: list[Share] = []
        self.share_errors: dict[str, float] = {}  # by split, the largest
        self._periods: list[_Period] = []
        first_files = list(accumulate((len(each.source.source_paths) for each in folders), initial=0))
        spans = list(map(_whole_documents, folders))
        for split in ("val", "train"):
            self.val_tokens = sum(period.num_tokens for period in self._periods)
            having = [at for at in range(len(folders)) if split in spans[at]]
            total = sum(weights[at] for at in having)
            repeated = [
                _RepeatedSplit(folders[at], spans[at][split], Fraction(weights[at], total), first_files[at])
                for at in having
            ]
            if repeated:
                self._add_split(split, repeated, max_tokens if split == "train" else None)
        self._starts = list(accumulate((period.num_tokens for period in self._periods), initial=0))
        counts = (period.num_documents for period in self._periods)
        self.documents = DocumentIndex(self._starts, counts, lambda at: self._order_of(at).index)
        size, end = self.manifest.shard_size, self._starts[-1]
        self.shard_starts: Sequence[int] = [*range(0, self.val_tokens, size), *range(self.val_tokens, end, size), end]
        self._order_of = lru_cache(maxsize=2)(self._work_out_order)

    def _add_split(self, split: str, folders: list[_RepeatedSplit], max_tokens: int | None) -> None:
        first_to_end = min(folders, key=lambda each: len(each.span) / each.share)
        one_pass = len(first_to_end.span) / first_to_end.share
        end = one_pass if max_tokens is None else Fraction(max_tokens)
        if end > _MOST_PASSES * one_pass:
            raise UsageError(
                f"That would repeat {first_to_end.tokens.source.name} over {_MOST_PASSES:,} times, which is the limit. "
                "Lower its weight, or --max-tokens."
            )
        times = [*map(Fraction, range(0, ceil(end), BLOCK_TOKENS)), end]
        due = [[each.num_due_before(time) for time in times] for each in folders]
        starts = [list(map(each.start, counts)) for each, counts in zip(folders, due, strict=True)]
        for at in range(len(times) - 1):
            numbers = [(each, range(*counts[at : at + 2])) for each, counts in zip(folders, due, strict=True)]
            if num_tokens := sum(own[at + 1] - own[at] for own in starts):
                self._periods.append(_Period([pair for pair in numbers if pair[1]], num_tokens))
        total = sum(own[-1] for own in starts)
        self.share_errors[split] = max(
            abs(own[-1] / total - each.share) for each, own in zip(folders, starts, strict=True)
        )
        for each, own in zip(folders, starts, strict=True):
            if len(folders) > 1 and np.diff(own).max() > _MOST_DOCUMENT_TOKENS:
                raise SharderError(
                    f"{each.tokens.source.name} has a document of over {_MOST_DOCUMENT_TOKENS:,} tokens, so whole ones "
                    "cannot be mixed evenly. Build it with --lines or --separator."
                )
            self.shares.append(Share(each.tokens.source.name, split, own[-1], own[-1] / len(each.span)))

    def _work_out_order(self, at: int) -> _Order:
        entries, lengths, times = [], [], []
        for folder, numbers in self._periods[at].numbers:
            entries.append(np.concatenate(list(folder.entries(numbers))))
            starts = entries[-1]["offset"].astype(np.int64)
            lengths.append(np.diff(starts, append=folder.start(numbers.stop)))
            times.append(starts / float(folder.share))
        order = np.argsort(np.concatenate(times), kind="stable")
        owners = np.repeat(np.arange(len(entries)), list(map(len, entries)))
        bounds = np.append(0, np.cumsum(np.concatenate(lengths)[order]))
        index = np.concatenate(entries)[order]
        own_starts = index["offset"].astype(np.int64)
        index["offset"] = bounds[:-1]
        return _Order(index, own_starts, owners[order], self._starts[at] + bounds)

    def blocks(self, span: range, delimiter: int | None) -> Iterator[TokenArray]:
        assert delimiter is not None
        start = span.start
        while start < span.stop:
            at = bisect_right(self._starts, start) - 1
            stop = min(span.stop, self._starts[at + 1], start + 2 * BLOCK_TOKENS)
            order = self._order_of(at)
            ids = self._read(self._periods[at], order, range(start, stop))
            places = (order.bounds[:-1] if self.manifest.delimiter_first else order.bounds[1:] - 1) - start
            ids[places[(places >= 0) & (places < len(ids))]] = delimiter
            yield ids
            start = stop

    def _read(self, period: _Period, order: _Order, span: range) -> TokenArray:
        """What a folder has of any span of the mix is consecutive in that folder, so it is read at once."""
        cut = order.bounds.clip(span.start, span.stop)
        within = np.flatnonzero(np.diff(cut))
        owners, lengths = order.owners[within], np.diff(cut)[within]
        starts = order.own_starts[within] + (cut - order.bounds)[within]
        read = {}
        for owner, (folder, _) in enumerate(period.numbers):
            if len(own := np.flatnonzero(owners == owner)):
                read[owner] = folder.read(range(starts[own[0]], starts[own[-1]] + lengths[own[-1]]))
                starts[own] -= starts[own[0]]
        pieces = zip(owners.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([read[owner][start:stop] for owner, start, stop in pieces])


def _whole_documents(tokens: ExportedStream) -> dict[str, range]:
    """By split. Files that were made elsewhere can begin or end within a document."""
    documents, spans = tokens.source.documents, {}
    for split, span in tokens.document_splits().items():
        start, stop = max(span.start, documents.start(0)), span.stop
        if not tokens.manifest.delimiter_first and not tokens.is_delimiter(stop - 1):
            stop = documents.start(documents.at(stop - 1))
        if start < stop:
            spans[split] = range(start, stop)
    if "train" not in spans:
        raise SharderError(f"The train split of {tokens.source.name} has no whole document, so it cannot be mixed.")
    return spans
