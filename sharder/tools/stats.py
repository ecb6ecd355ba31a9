"""What a folder holds: the lengths of its documents, where they came from, and how many of them are copies."""

import heapq
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder.folder.manifest import Split
from sharder.reading.documents import is_indexed
from sharder.reading.stream import Stream, TokenArray
from sharder.tokenizing.token_texts import token_bytes
from sharder.tokenizing.tokenizer import load_folder_tokenizer
from sharder.tools import scanning
from sharder.tools.copies import MOST_SHORT_TOKENS, Copies, hashes_of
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
class Stats:
    """The fields are keys of `stats --json`. All of it is about the shards that are on disk."""

    splits: dict[Split, SplitStats]
    duplicates: int | None  # that equal an earlier document of either split
    val_in_train: int | None
    val_in_train_examples: list[int]  # their numbers in validation
    tokens_outside_documents: int | None  # before the first delimiter, or after an evicted shard
    skipped: Skipped


def stats(folder: Path) -> Stats:
    return scanning.with_whole_stream(folder, _stats_of)


def _stats_of(stream: Stream) -> Stats:
    splits = [split for split in _SPLITS if stream.manifest.numbers(split)]
    tallies = {split: _Tally() for split in splits}
    skipped = scanning.skipped_in(stream)
    if not is_indexed(stream):
        of_splits = {split: _split_stats(stream, split, tallies[split], duplicates=None) for split in splits}
        return Stats(of_splits, None, None, [], None, skipped)
    copies = _scan(stream, tallies)
    return Stats(
        splits={split: _split_stats(stream, split, tallies[split], copies.within[split]) for split in splits},
        duplicates=sum(copies.within.values()) + copies.num_shared_texts,
        val_in_train=len(copies.val_in_train),
        val_in_train_examples=sorted(copies.val_in_train)[:_NUM_EXAMPLES],
        tokens_outside_documents=sum(tally.tokens_outside_documents for tally in tallies.values()),
        skipped=skipped,
    )


@dataclass(frozen=True)
class _Measured:
    """What a thread finds in a batch. Delimiters count in none of it."""

    hashes: NDArray[np.uint64]
    text_tokens: int
    text_bytes: int


def _scan(stream: Stream, tallies: dict[Split, "_Tally"]) -> Copies:
    """The first pass fills the tallies, and any others only look for copies."""
    copies = Copies(sum(shard.documents for shard in stream.shards_on_disk))
    lengths = None
    if stream.manifest.tokenizer:
        lengths = token_bytes(load_folder_tokenizer(stream.ledger)).astype(np.uint16)
    for number in range(copies.num_passes):
        title = "reading" if copies.num_passes == 1 else f"pass {number + 1} of {copies.num_passes}"
        for batch, measured in scanning.scan(stream, partial(_measure, stream, lengths), title):
            if number == 0:
                tallies[batch.split].add(batch, measured)
            if batch.first_number is not None:
                copies.add(batch.split, batch.first_number, measured.hashes)
        copies.end_pass()
        lengths = None  # which saves counting the bytes again
    return copies


def _measure(stream: Stream, lengths: NDArray[np.uint16] | None, batch: DocumentRun) -> _Measured:
    if batch.is_one_document:
        digest, opening = xxhash.xxh3_64(), np.empty(0, stream.dtype)
        num_tokens = num_bytes = 0
        for ids in scanning.read_text_in_parts(stream, batch.tokens):
            digest.update(ids.data)
            opening = np.append(opening, ids[: MOST_SHORT_TOKENS - len(opening)])
            num_tokens += len(ids)
            num_bytes += _text_bytes(ids, lengths)
        if num_tokens <= MOST_SHORT_TOKENS:
            return _Measured(hashes_of(opening, np.array([0]), np.array([num_tokens])), num_tokens, num_bytes)
        return _Measured(np.array([digest.intdigest()], np.uint64), num_tokens, num_bytes)
    texts = scanning.read_texts(stream, batch)
    hashes = hashes_of(texts.ids, texts.starts, texts.stops)
    num_bytes = _text_bytes(texts.ids, lengths) - _text_bytes(texts.ids[texts.delimiters], lengths)
    return _Measured(hashes, len(texts.ids) - len(texts.delimiters), num_bytes)


def _text_bytes(ids: TokenArray, lengths: NDArray[np.uint16] | None) -> int:
    if lengths is None:
        return 0
    starts = range(0, len(ids), _CACHED_TOKENS)
    return sum(int(lengths.take(ids[start : start + _CACHED_TOKENS]).sum(dtype=np.uint32)) for start in starts)


class _Tally:
    """The running counts of one split."""

    def __init__(self) -> None:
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
