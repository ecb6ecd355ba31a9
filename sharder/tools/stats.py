"""What a folder holds: the lengths of its documents, where they came from, and which of them are copies.

Documents are compared by a 64-bit hash of their tokens. Among 100 million, the chance that any two are wrongly taken
for equal is 1 in 3,700.
"""

import heapq
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder.folder.manifest import Split
from sharder.reading.documents import is_indexed
from sharder.reading.stream import Stream, TokenArray
from sharder.tokenizing.token_texts import token_bytes
from sharder.tokenizing.tokenizer import load_folder_tokenizer
from sharder.tools import scanning
from sharder.tools.scanning import Batch, Skipped

_SPLITS: tuple[Split, ...] = ("train", "val")
_PERCENTILES = (1, 10, 50, 90, 99)
_NUM_LONGEST = 5
_NUM_EXAMPLES = 10
_MOST_HASHES = 50_000_000  # 400 MB. With more documents, each pass keeps only its share of the hashes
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


@dataclass(frozen=True)
class Stats:
    """The fields are keys of `stats --json`. All of it is about the shards that are on disk."""

    splits: dict[Split, SplitStats]
    duplicates: int | None  # that equal an earlier document of either split
    val_in_train: int | None
    val_in_train_examples: list[int]  # their numbers in validation
    skipped: Skipped


def stats(folder: Path) -> Stats:
    return scanning.with_whole_stream(folder, _stats_of)


def _stats_of(stream: Stream) -> Stats:
    tallies = {split: _Tally() for split in _SPLITS}
    copies = _Copies() if is_indexed(stream) else None
    if copies:
        _scan(stream, tallies, copies)
    splits = {
        split: _split_stats(stream, split, tallies[split], copies)
        for split in _SPLITS
        if stream.manifest.numbers(split)
    }
    if not copies:
        return Stats(splits, None, None, [], scanning.skipped_in(stream))
    duplicates = sum(copies.within.values()) + copies.num_shared_texts
    examples = sorted(copies.val_in_train)[:_NUM_EXAMPLES]
    return Stats(splits, duplicates, len(copies.val_in_train), examples, scanning.skipped_in(stream))


@dataclass(frozen=True)
class _Measured:
    """What a thread finds in a batch."""

    hashes: NDArray[np.uint64]
    text_bytes: int


def _scan(stream: Stream, tallies: dict[Split, "_Tally"], copies: "_Copies") -> None:
    lengths = None
    if stream.manifest.tokenizer:
        lengths = token_bytes(load_folder_tokenizer(stream.folder, stream.manifest)).astype(np.uint16)
    num_documents = sum(shard.documents for shard in stream.shards if not shard.evicted)
    num_passes = max(1, -(-num_documents // _MOST_HASHES))
    for number in range(num_passes):
        title = "reading" if num_passes == 1 else f"pass {number + 1} of {num_passes}"
        hashes = {split: bytearray() for split in _SPLITS}
        val_numbers = bytearray()
        measure = partial(_measure, stream, lengths if number == 0 else None)
        for batch, measured in scanning.scan(stream, measure, title):
            if batch.first_number is None:
                continue
            if number == 0:
                tallies[batch.split].add(batch, measured.text_bytes)
            own = np.flatnonzero(measured.hashes % np.uint64(num_passes) == number)
            hashes[batch.split] += measured.hashes[own].tobytes()
            if batch.split == "val":
                val_numbers += (own + batch.first_number).astype(np.int64).tobytes()
        train, val = (np.frombuffer(hashes[split], np.uint64) for split in _SPLITS)
        copies.add(train, val, np.frombuffer(val_numbers, np.int64))
        del train, val


def _measure(stream: Stream, lengths: NDArray[np.uint16] | None, batch: Batch) -> _Measured:
    if batch.is_one_document:
        digest, text_bytes = xxhash.xxh3_64(), 0
        for ids in scanning.read_in_parts(stream, batch.tokens):
            digest.update(ids.data)
            text_bytes += _text_bytes(ids, lengths)
        return _Measured(np.array([digest.intdigest()], np.uint64), text_bytes)
    ids = scanning.read_ids(stream, batch.tokens)
    data = ids.data
    edges = (batch.edges - batch.edges[0]).tolist()
    hashes = [xxhash.xxh3_64_intdigest(data[start:stop]) for start, stop in pairwise(edges)]
    return _Measured(np.array(hashes, np.uint64), _text_bytes(ids, lengths))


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
        self.text_bytes = 0

    def add(self, batch: Batch, text_bytes: int) -> None:
        assert batch.first_number is not None
        lengths = np.diff(batch.edges)
        self.text_bytes += text_bytes
        values, counts = np.unique(lengths, return_counts=True)
        self.documents_by_length.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        tokens = np.bincount(batch.files, lengths)
        self.tokens_by_file.update({file: int(tokens[file]) for file in np.flatnonzero(tokens).tolist()})
        least = self.longest[-1].tokens if len(self.longest) == _NUM_LONGEST else 0
        longest_here = np.flatnonzero(lengths > least).tolist()
        candidates = [LongDocument(batch.first_number + at, int(lengths[at])) for at in longest_here]
        self.longest = heapq.nlargest(_NUM_LONGEST, self.longest + candidates, key=lambda each: each.tokens)


class _Copies:
    """Which documents are equal. It is given the hashes in shares, and equal hashes are always in the same share."""

    def __init__(self) -> None:
        self.within: dict[Split, int] = {"train": 0, "val": 0}
        self.val_in_train: list[int] = []
        self.num_shared_texts = 0  # distinct ones that both splits have

    def add(self, train: NDArray[np.uint64], val: NDArray[np.uint64], val_numbers: NDArray[np.int64]) -> None:
        train.sort()  # in place, as it is by far the largest thing in memory
        self.within["train"] += int(np.count_nonzero(train[1:] == train[:-1]))
        self.within["val"] += len(val) - len(np.unique(val))
        is_in_train = np.searchsorted(train, val, "right") > np.searchsorted(train, val, "left")
        self.val_in_train += val_numbers[is_in_train].tolist()
        self.num_shared_texts += len(np.unique(val[is_in_train]))


def _split_stats(stream: Stream, split: Split, tally: _Tally, copies: _Copies | None) -> SplitStats:
    shards = [shard for shard in stream.shards if shard.split == split and not shard.evicted]
    recipe = stream.manifest.recipe
    files: Counter[str] = Counter()
    if recipe:
        for number, tokens in sorted(tally.tokens_by_file.items()):
            files[recipe.source.files[number].path] += tokens
    else:
        files.update({shard.file: shard.tokens for shard in shards})
    counts = tally.documents_by_length
    text_tokens = sum((length - 1) * count for length, count in counts.items())
    return SplitStats(
        tokens=sum(shard.tokens for shard in shards),
        documents=counts.total() if copies else None,
        duplicates=copies.within[split] if copies else None,
        bytes_per_token=tally.text_bytes / text_tokens if tally.text_bytes and text_tokens else None,
        percentiles=_percentiles(counts),
        histogram=_histogram(counts),
        longest=tally.longest,
        files=dict(files),
    )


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
