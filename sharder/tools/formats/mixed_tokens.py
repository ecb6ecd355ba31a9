"""Several folders as one stream of whole documents, in which every stretch has each folder's share of the tokens.

A document is due when its folder's tokens before it, over its folder's share, have gone by. The documents come in the
order in which they are due. So a period of the mix follows from a few entries of the indexes, and none is kept.

    web, 2/3      a a a a b b c c c c      due at 0, 6 and 9
    code, 1/3     x x y y y                due at 0 and 6
    the mix       a a a a x x b b y y y c c c c
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from math import ceil

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError, UsageError
from sharder.reading.documents import DocumentIndex
from sharder.reading.stream import TokenArray
from sharder.tools.formats.convert import ExportedStream
from sharder.tools.formats.folder_tokens import BLOCK_TOKENS

_MOST_PASSES = 1000
_MOST_DOCUMENT_TOKENS = 32_000_000


@dataclass(frozen=True)
class Share:
    """What a folder has in a split of the mix. The fields are keys of `export --json`."""

    folder: str
    split: str
    tokens: int
    passes: float  # over its own split


class _Laps:
    """The whole documents of one folder's split, again and again. Tokens and documents count on through the laps."""

    def __init__(self, tokens: ExportedStream, span: range, share: Fraction, first_file: int) -> None:
        self.tokens = tokens
        self.span = span
        self.share = share
        self._numbers = tokens.source.documents.under(span)
        self._first_file = first_file  # among the source files of all folders

    def num_due_before(self, time: Fraction) -> int:
        laps, token = divmod(ceil(time * self.share), len(self.span))
        in_lap = self.tokens.source.documents.at(self.span[token - 1]) + 1 - self._numbers.start if token else 0
        return laps * len(self._numbers) + in_lap

    def start(self, number: int) -> int:
        laps, in_lap = divmod(number, len(self._numbers))
        return laps * len(self.span) + self.tokens.source.documents.start(self._numbers[in_lap]) - self.span.start

    def entries(self, numbers: range) -> Iterator[NDArray[np.void]]:
        for laps, part in _by_lap(numbers, self._numbers):
            entries = self.tokens.source.documents.entries(part)
            entries["offset"] = entries["offset"].astype(np.int64) + laps * len(self.span) - self.span.start
            entries["file"] += self._first_file
            yield entries

    def read(self, tokens: range) -> TokenArray:
        source = self.tokens.source
        parts = [part for _, part in _by_lap(tokens, self.span)]
        return np.concatenate([ids for part in parts for ids in source.blocks(part, source.manifest.delimiter)])


def _by_lap(counted_on: range, lap: range) -> Iterator[tuple[int, range]]:
    """The number of each lap under those places, with its part of them."""
    for laps in range(counted_on.start // len(lap), (counted_on.stop - 1) // len(lap) + 1):
        if part := lap[max(0, counted_on.start - laps * len(lap)) : counted_on.stop - laps * len(lap)]:
            yield laps, part


@dataclass(frozen=True)
class _Period:
    """The documents that are due within BLOCK_TOKENS of time."""

    numbers: list[tuple[_Laps, range]]
    num_tokens: int

    @property
    def num_documents(self) -> int:
        return sum(len(numbers) for _, numbers in self.numbers)


@dataclass(frozen=True)
class _Order:
    """A period's documents, in the order of the mix."""

    index: NDArray[np.void]  # whose offsets count from the period's start
    own_starts: NDArray[np.int64]  # in their own folder's laps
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
            laps = [
                _Laps(folders[at], spans[at][split], Fraction(weights[at], total), first_files[at]) for at in having
            ]
            if laps:
                self._add_split(split, laps, max_tokens if split == "train" else None)
        self._starts = list(accumulate((period.num_tokens for period in self._periods), initial=0))
        counts = (period.num_documents for period in self._periods)
        self.documents = DocumentIndex(self._starts, counts, lambda at: self._order_of(at).index)
        size, end = self.manifest.shard_size, self._starts[-1]
        self.shard_starts: Sequence[int] = [*range(0, self.val_tokens, size), *range(self.val_tokens, end, size), end]
        self._order_of = lru_cache(maxsize=2)(self._work_out_order)

    def _add_split(self, split: str, folders: list[_Laps], max_tokens: int | None) -> None:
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
