"""What a folder holds: the lengths of its documents, where they came from, and how many of them are copies."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder import units
from sharder.errors import SharderError
from sharder.folder.manifest import Split
from sharder.paths import refuse_repeats
from sharder.reading.documents import check_indexed, is_indexed
from sharder.reading.stream import Stream, TokenArray
from sharder.tokenizing.token_texts import token_bytes
from sharder.tokenizing.tokenizer import load_folder_tokenizer
from sharder.tools import scanning
from sharder.tools.copies import MOST_SHORT_TOKENS, Copies, hashes_between, num_passes_for
from sharder.tools.scanning import DocumentRun, Skipped

_SPLITS: tuple[Split, ...] = ("train", "val")
_PERCENTILES = (1, 10, 50, 90, 99)
_NUM_LONGEST = 5
_NUM_EXAMPLES = 10
_CACHED_TOKENS = 1 << 16  # looked up at a time, so that numpy's copy of them stays in the CPU's cache


@dataclass(frozen=True)
class Bin:
    """The documents with lengths from `least` to `most`."""

    least: int
    most: int
    documents: int


@dataclass(frozen=True)
class LongDocument:
    document: int
    tokens: int


@dataclass(frozen=True)
class SplitStats:
    """The fields are keys of `stats --json`. Lengths are in tokens, with the delimiter. None means unknown."""

    tokens: int
    documents: int | None
    duplicates: int | None  # that equal an earlier document of this split
    bytes_per_token: float | None  # without the delimiters
    percentiles: dict[int, int]
    histogram: list[Bin]
    longest: list[LongDocument]
    files: dict[str, int]  # the tokens from each source file, or in an adopted folder of each shard

    def sources(self, most: int) -> Counter[str]:
        """`files`, merged into their folders until there are no more than that, if they have folders."""
        tokens = Counter(self.files)
        while len(tokens) > most:
            merged = _by_deepest_folder(tokens)
            if len(merged) == 1:  # which would say nothing
                break
            tokens = merged
        return tokens


@dataclass(frozen=True)
class Leak:
    """Validation documents that another folder's training has."""

    folder: str
    documents: int
    examples: list[int]  # their numbers in validation


@dataclass(frozen=True)
class Stats:
    """The fields are keys of `stats --json`. All of it is about the shards that are on disk."""

    splits: dict[Split, SplitStats]
    duplicates: int | None  # that equal an earlier document of either split
    val_in_train: int | None
    val_in_train_examples: list[int]  # their numbers in validation
    val_in_other_train: list[Leak]  # of each other folder that was given
    val_largest_share: float | None  # of its tokens, that one document has
    tokens_outside_documents: int | None  # before the first delimiter, or after an evicted shard
    skipped: Skipped


def stats(folders: Sequence[Path]) -> list[Stats]:
    refuse_repeats(folders)
    return scanning.with_whole_streams(folders, _stats_of)


def _stats_of(streams: list[Stream]) -> list[Stats]:
    if len(streams) > 1:
        _refuse_if_not_comparable(streams)
    num_passes = num_passes_for(sum(shard.documents for stream in streams for shard in stream.shards_on_disk))
    dtype = np.result_type(*(stream.dtype for stream in streams))
    folders = [_Folder(stream, dtype, num_passes) for stream in streams]
    for number in range(num_passes):
        for folder in folders:
            folder.scan(number, "reading" if num_passes == 1 else f"pass {number + 1} of {num_passes}")
        Copies.end_pass([folder.copies for folder in folders])
    return [folder.stats([other for other in folders if other is not folder]) for folder in folders]


def _refuse_if_not_comparable(streams: list[Stream]) -> None:
    for stream in streams:
        check_indexed(stream)
    known = {each.manifest.tokenizer.sha256: each.ledger.folder for each in streams if each.manifest.tokenizer}
    if len(known) > 1:
        raise SharderError(
            f"{units.some(known.values())} have different tokenizers, so their documents cannot be compared. "
            "Give each by itself."
        )


class _Folder:
    """What the passes over one folder find."""

    def __init__(self, stream: Stream, dtype: np.dtype[np.unsignedinteger], num_passes: int) -> None:
        """The ids are hashed as `dtype`, so that equal documents are equal in every folder."""
        self.copies = Copies(num_passes)
        self._stream = stream
        self._dtype = dtype
        ends = {"val": stream.manifest.tokens_in("val"), "train": stream.num_tokens}
        self._tallies = {split: _Tally(ends[split]) for split in _SPLITS if stream.manifest.numbers(split)}

    def scan(self, number: int, title: str) -> None:
        """The first pass fills the tallies, and any others only look for copies."""
        stream, lengths = self._stream, None
        if not is_indexed(stream):
            return
        if number == 0 and stream.manifest.tokenizer:
            lengths = token_bytes(load_folder_tokenizer(stream.ledger)).astype(np.uint16)
        for batch, measured in scanning.scan(stream, partial(_measure, stream, self._dtype, lengths), title):
            if number == 0:
                self._tallies[batch.split].add(batch, measured)
            if batch.first_number is not None:
                self.copies.add(batch.split, batch.first_number, measured.hashes)

    def stats(self, others: "list[_Folder]") -> Stats:
        stream, copies, tallies = self._stream, self.copies, self._tallies
        skipped = scanning.skipped_in(stream)
        if not is_indexed(stream):
            splits = {split: _split_stats(stream, split, tally, duplicates=None) for split, tally in tallies.items()}
            return Stats(splits, None, None, [], [], None, None, skipped)
        own, *leaks = (self._leak_into(folder) for folder in (self, *others))
        val = tallies.get("val")
        return Stats(
            splits={
                split: _split_stats(stream, split, tally, copies.within[split]) for split, tally in tallies.items()
            },
            duplicates=sum(copies.within.values()) + copies.num_shared_texts,
            val_in_train=own.documents,
            val_in_train_examples=own.examples,
            val_in_other_train=leaks,
            val_largest_share=val.most_tokens_of_one / val.end if val else None,
            tokens_outside_documents=sum(tally.tokens_outside_documents for tally in tallies.values()),
            skipped=skipped,
        )

    def _leak_into(self, other: "_Folder") -> Leak:
        numbers = self.copies.val_in_train[other.copies]
        return Leak(str(other._stream.ledger.folder), len(numbers), sorted(numbers)[:_NUM_EXAMPLES])


@dataclass(frozen=True)
class _Measured:
    """What a thread finds in a batch. Delimiters count in none of it."""

    hashes: NDArray[np.uint64]
    text_tokens: int
    text_bytes: int


def _measure(
    stream: Stream, dtype: np.dtype[np.unsignedinteger], lengths: NDArray[np.uint16] | None, batch: DocumentRun
) -> _Measured:
    if batch.is_one_document:
        digest, opening = xxhash.xxh3_64(), np.empty(0, dtype)
        num_tokens = num_bytes = 0
        for ids in scanning.read_text_in_parts(stream, batch.tokens):
            digest.update(ids.astype(dtype, copy=False).data)
            opening = np.append(opening, ids[: MOST_SHORT_TOKENS - len(opening)])
            num_tokens += len(ids)
            num_bytes += _text_bytes(ids, lengths)
        if num_tokens <= MOST_SHORT_TOKENS:
            return _Measured(hashes_between(opening, np.array([0]), np.array([num_tokens])), num_tokens, num_bytes)
        return _Measured(np.array([digest.intdigest()], np.uint64), num_tokens, num_bytes)
    texts = scanning.read_texts(stream, batch)
    hashes = hashes_between(texts.ids.astype(dtype, copy=False), texts.starts, texts.stops)
    num_bytes = _text_bytes(texts.ids, lengths) - _text_bytes(texts.ids[texts.delimiters], lengths)
    return _Measured(hashes, len(texts.ids) - len(texts.delimiters), num_bytes)


def _text_bytes(ids: TokenArray, lengths: NDArray[np.uint16] | None) -> int:
    if lengths is None:
        return 0
    starts = range(0, len(ids), _CACHED_TOKENS)
    return sum(int(lengths.take(ids[start : start + _CACHED_TOKENS]).sum(dtype=np.uint32)) for start in starts)


class _Tally:
    """The running counts of one split."""

    def __init__(self, end: int) -> None:
        self.end = end  # of the split, in the stream. Its last document may run on
        self.most_tokens_of_one = 0  # within the split
        self.documents_by_length: Counter[int] = Counter()
        self.tokens_by_file: Counter[int] = Counter()
        self.longest: list[LongDocument] = []
        self.text_tokens = 0
        self.text_bytes = 0
        self.tokens_outside_documents = 0

    def add(self, batch: DocumentRun, measured: _Measured) -> None:
        if batch.first_number is None:
            self.tokens_outside_documents += len(batch.tokens)
            return
        self.text_tokens += measured.text_tokens
        self.text_bytes += measured.text_bytes
        lengths = np.diff(batch.edges)
        self.most_tokens_of_one = max(self.most_tokens_of_one, int(np.diff(batch.edges.clip(max=self.end)).max()))
        values, counts = np.unique(lengths, return_counts=True)
        self.documents_by_length.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        tokens = np.bincount(batch.files, lengths)
        self.tokens_by_file.update({file: int(tokens[file]) for file in np.flatnonzero(tokens).tolist()})
        least = self.longest[-1].tokens if len(self.longest) == _NUM_LONGEST else 0
        longest_here = np.flatnonzero(lengths > least).tolist()
        candidates = [LongDocument(batch.first_number + at, int(lengths[at])) for at in longest_here]
        self.longest = heapq.nlargest(_NUM_LONGEST, self.longest + candidates, key=lambda each: each.tokens)


def _split_stats(stream: Stream, split: Split, tally: _Tally, duplicates: int | None) -> SplitStats:
    shards = [shard for shard in stream.shards_on_disk if shard.split == split]
    recipe = stream.manifest.recipe
    files: Counter[str] = Counter()
    if recipe:
        for number, tokens in sorted(tally.tokens_by_file.items()):
            files[recipe.source.files[number].path] += tokens
    else:
        files.update({shard.file: shard.tokens for shard in shards})
    counts = tally.documents_by_length
    return SplitStats(
        tokens=sum(shard.tokens for shard in shards),
        documents=counts.total() if is_indexed(stream) else None,
        duplicates=duplicates,
        bytes_per_token=tally.text_bytes / tally.text_tokens if tally.text_bytes else None,
        percentiles=_percentiles(counts),
        histogram=_histogram(counts),
        longest=tally.longest,
        files=dict(files),
    )


def _by_deepest_folder(tokens_by_path: Counter[str]) -> Counter[str]:
    """With the deepest paths merged into their folders."""
    depth = max(len(PurePath(name).parts) for name in tokens_by_path)
    merged: Counter[str] = Counter()
    for name, tokens in tokens_by_path.items():
        path = PurePath(name)
        merged[f"{path.parent.as_posix()}/" if len(path.parts) == depth else name] += tokens
    return merged


def _percentiles(counts: Counter[int]) -> dict[int, int]:
    """For each, the least length that at least that share of the documents keep within."""
    if not counts:
        return {}
    lengths = sorted(counts)
    up_to = np.cumsum([counts[length] for length in lengths])
    return {percent: lengths[np.searchsorted(100 * up_to, percent * up_to[-1])] for percent in _PERCENTILES}


def _histogram(counts: Counter[int]) -> list[Bin]:
    """Each bin ends at a power of two, as context lengths do."""
    by_power: Counter[int] = Counter()
    for length, count in counts.items():
        by_power[(length - 1).bit_length()] += count
    if not by_power:
        return []
    return [Bin(2**power // 2 + 1, 2**power, by_power[power]) for power in range(min(by_power), max(by_power) + 1)]
