"""The text that a tokenizer is trained on: a seeded sample, spread over the source, in one pass.

Files, then Parquet chunks, then passages are thinned, each only as far as needed. Two things cap the sample: its
bytes, and the bytes of its distinct words, which is what the trainer's memory and merging time grow with.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sharder.building.plan import SourceMap
from sharder.folder.recipe import Source
from sharder.sources.chunks import CHUNK_BYTES, Chunk, RowStep, Unread, documents
from sharder.sources.feed import Feed
from sharder.sources.file_feed import FileFeed
from sharder.sources.readers.text import between_words
from sharder.tools.train_tokenizer.novelty import Novelty

MAX_DISTINCT_BYTES = 26_000_000  # rustbpe needs about 55 bytes of memory for each
_PASSAGE_BYTES = 16_000
_RUN_BYTES = 256  # merging takes time in proportion to a word's length, for every merge
_CONTINUATION_BYTES = range(0x80, 0xC0)  # in UTF-8, those within a character
_HELD_OUT_BYTES = 2_000_000
_HELD_OUT_SHARE = 0.05
_LEAST_FILES = 16
_LEAST_CHUNKS = 32


def _spread_files(source: Source, max_bytes: int, rng: random.Random) -> Source:
    """Of very many files, only some need be opened: one from each of a number of equal stretches."""
    total = len(source.files)
    count = max(_LEAST_FILES, math.ceil(total * 2 * max_bytes / max(1, source.size)))
    if count >= total:
        return source
    numbers = [int((stretch + rng.random()) * total / count) for stretch in range(count)]
    return replace(source, files=tuple(source.files[number] for number in numbers))


def _passages(text: bytes) -> Iterator[bytes]:
    start = 0
    while len(text) - start > _PASSAGE_BYTES:
        length = between_words(text[start : start + _PASSAGE_BYTES])
        assert length  # valid UTF-8 of that length has a place to cut
        yield text[start : start + length]
        start += length
    yield text[start:]


def _without_long_runs(passage: bytes) -> list[bytes]:
    """Cut wherever a whole block has no white space, or nothing else."""
    if len(passage) <= 4 * _RUN_BYTES:
        return [passage]
    blocks = np.frombuffer(passage, np.uint8, len(passage) - len(passage) % _RUN_BYTES).reshape(-1, _RUN_BYTES)
    num_spaces = np.count_nonzero(blocks <= ord(" "), axis=1)
    cuts = [0]
    for block in np.flatnonzero((num_spaces == 0) | (num_spaces == _RUN_BYTES)).tolist():
        end = (block + 1) * _RUN_BYTES
        while end < len(passage) and passage[end] in _CONTINUATION_BYTES:
            end += 1
        cuts.append(end)
    return [passage[start:end] for start, end in pairwise([*cuts, len(passage)]) if start < end]


@dataclass(frozen=True)
class Passages:
    """Passages to train on, and how far the pass has come with them."""

    passages: list[bytes]
    share: float  # of the source, read so far
    num_bytes: int  # of the sample so far
    expected_bytes: float  # of the whole sample
    expected_distinct_bytes: float


class TrainingText:
    """The batches of one pass over the source, within both caps. Its attributes are final once the pass is over."""

    def __init__(self, feed: Feed, steps: list[RowStep], max_bytes: int, pattern: str, seed: int) -> None:
        self._steps = steps
        self._rng = random.Random(seed)
        self._max_bytes = max_bytes
        self._novelty = Novelty(pattern)
        self._feed = feed
        if isinstance(feed, FileFeed):
            self._feed = replace(feed, source=_spread_files(feed.source, max_bytes, self._rng))
        self._seen_bytes = 0
        self._distinct_bytes = 0.0
        self._bytes_to_hold_out = 0.0  # that are due, and wait for a passage that is no longer
        self.num_bytes = 0
        self.held_out: list[bytes] = []
        self.is_thinned = self._feed.source != feed.source
        self.is_too_varied = False  # whether it was the cap on distinct words that thinned it

    def __iter__(self) -> Iterator[Passages]:
        source = SourceMap(self._feed.source)
        for chunk in self._feed.fetch(self._chunks()):
            rows = documents(chunk, self._feed.reading, self._steps)
            texts = (text for _, text in rows if isinstance(text, bytes) and text)
            if passages := [passage for text in texts for passage in _passages(text)]:
                yield self._batch_of(passages, share=source.share(chunk.file, chunk.stored_offset) or 1)

    def _chunks(self) -> Iterator[Chunk]:
        """Row groups that are passed over are never fetched. A stream must be read all the same."""
        wanted_bytes = max(1.5 * self._max_bytes, _LEAST_CHUNKS * CHUNK_BYTES)
        share_kept = min(1, wanted_bytes / max(1, self._feed.source.size))
        credit = 1 - share_kept * self._rng.random()
        for chunk in self._feed.chunks_with_fixed_cuts():
            credit += share_kept
            if credit >= 1:
                credit -= 1
                yield chunk
            elif isinstance(chunk.content, Unread):
                self.is_thinned = True
            else:
                yield chunk

    def _batch_of(self, passages: list[bytes], share: float) -> Passages:
        """Keep as much of the passages as would fill the caps just at the source's end."""
        self._novelty.see(passages)
        length = sum(map(len, passages))
        self._seen_bytes += length
        coming_bytes = length + self._seen_bytes / share - self._seen_bytes  # these passages, and all after them

        room = self._max_bytes - self.num_bytes
        distinct_room = MAX_DISTINCT_BYTES - self._distinct_bytes
        allowed_bytes = min(room, distinct_room / self._novelty.later_rate)
        if allowed_bytes < min(room, coming_bytes):
            self.is_too_varied = True
        planned_bytes = max(0, min(coming_bytes, allowed_bytes))
        expected_bytes = self.num_bytes + planned_bytes
        expected_distinct_bytes = min(MAX_DISTINCT_BYTES, self._distinct_bytes + planned_bytes * self._novelty.rate)

        kept = self._choose(
            passages,
            chance=allowed_bytes / coming_bytes,
            most_bytes=min(room, distinct_room / self._novelty.rate),
            held_out_share=min(_HELD_OUT_SHARE, _HELD_OUT_BYTES * share / self._seen_bytes),
        )
        kept_bytes = sum(map(len, kept))
        self.num_bytes += kept_bytes
        self._distinct_bytes += kept_bytes * self._novelty.rate
        return Passages(kept, share, self.num_bytes, expected_bytes, expected_distinct_bytes)

    def _choose(self, passages: list[bytes], chance: float, most_bytes: float, held_out_share: float) -> list[bytes]:
        """Each passage is held out, kept or dropped."""
        kept: list[bytes] = []
        for passage in passages:
            self._bytes_to_hold_out += held_out_share * len(passage)
            has_training_text = bool(self.num_bytes or kept)
            if self._bytes_to_hold_out >= len(passage) and has_training_text:
                self._bytes_to_hold_out -= len(passage)
                self.held_out.append(passage)
            elif len(passage) <= most_bytes and (chance >= 1 or self._rng.random() < chance):
                most_bytes -= len(passage)
                kept += _without_long_runs(passage)
            else:
                self.is_thinned = True
        return kept
