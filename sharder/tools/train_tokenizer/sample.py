"""The text that a tokenizer is trained on: a seeded sample, spread over the source, in one pass.

Files, then Parquet chunks, then passages are thinned, each only as far as needed. Two things cap the sample: its
bytes, and the bytes of its distinct words, which is what the trainer's memory and merging time grow with.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import regex

from sharder.building.plan import SourceMap
from sharder.folder.recipe import Cursor, Source
from sharder.sources.chunks import CHUNK_BYTES, Chunk, Unread, documents
from sharder.sources.feed import Feed
from sharder.sources.file_feed import FileFeed
from sharder.sources.readers.text import between_words

MAX_DISTINCT_BYTES = 26_000_000  # rustbpe needs about 55 bytes of memory for each
_PASSAGE_BYTES = 16_000
_RUN_BYTES = 256  # merging takes time in proportion to a word's length, for every merge
_HELD_OUT_BYTES, _HELD_OUT_SHARE = 2_000_000, 0.05
_LEAST_FILES = 16


def _spread_files(source: Source, max_bytes: int, rng: random.Random) -> Source:
    """Of very many files, only some need be opened: one from each of a number of equal stretches."""
    total = len(source.files)
    count = max(_LEAST_FILES, math.ceil(total * 2 * max_bytes / max(1, source.size)))
    if count >= total:
        return source
    return replace(source, files=tuple(source.files[int((at + rng.random()) * total / count)] for at in range(count)))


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
    blocks = np.frombuffer(passage, np.uint8, len(passage) - len(passage) % _RUN_BYTES).reshape(-1, _RUN_BYTES)
    spaces = np.count_nonzero(blocks <= 32, axis=1)
    cuts = [0]
    for end in ((np.flatnonzero(spaces % _RUN_BYTES == 0) + 1) * _RUN_BYTES).tolist():
        while end < len(passage) and passage[end] & 0xC0 == 0x80:
            end += 1
        cuts.append(end)
    return [passage[start:end] for start, end in zip(cuts, [*cuts[1:], len(passage)], strict=True) if start < end]


class _Novelty:
    """Estimates how many bytes of new words each byte of text brings, from a small probe of it."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._words = regex.compile(pattern), set[str]()
        self._probed = self._unprobed = 0
        self._in_probe = 1.0

    def see(self, passages: list[bytes]) -> None:
        """The probe is the first megabyte, and then a 256th of the rest."""
        self._unprobed += sum(map(len, passages))
        for passage in passages:
            if self._probed > 1_000_000 and self._unprobed < 256 * len(passage):
                return
            self._probed += len(passage)
            self._unprobed = max(0, self._unprobed - 256 * len(passage))
            new = set(self._pattern.findall(passage.decode())) - self._words
            if len(self._words) < 1_000_000:
                self._words |= new
            weight = len(passage) / (len(passage) + 3 * _PASSAGE_BYTES)
            self._in_probe += weight * (len("".join(new).encode()) / len(passage) - self._in_probe)

    @property
    def rate(self) -> float:
        # The trainer has seen hundreds of times more than the probe, so far fewer of a language's words are new to
        # it, while all of random text still is. The exponent is fitted to those two ends.
        return float(max(self._in_probe, 0.01) ** 1.8)

    @property
    def later_rate(self) -> float:
        """What to expect of the text to come: a language runs out of new words, and random text does not."""
        return float(self.rate**1.35)


class Sample:
    """Batches of passages to train on, within both caps. Its attributes tell how far the one pass has come."""

    def __init__(self, feed: Feed, max_bytes: int, pattern: str, seed: int) -> None:
        self._rng, self._reading, self._max_bytes = random.Random(seed), feed.reading, max_bytes
        self._feed, self._novelty = feed, _Novelty(pattern)
        if isinstance(feed, FileFeed):
            self._feed = replace(feed, source=_spread_files(feed.source, max_bytes, self._rng))
        self.thinned = self._feed.source != feed.source
        self.too_varied = False  # whether it was the cap on distinct words that thinned it
        self.held_out: list[bytes] = []
        self.num_bytes, self.distinct_bytes = 0, 0.0
        self.expected_bytes = self.expected_distinct_bytes = 0.0
        self.share = 0.0  # of the source, read so far

    def _chunks(self) -> Iterator[Chunk]:
        """Row groups that are passed over are never fetched. A stream must be read all the same."""
        keep = min(1, max(1.5 * self._max_bytes, 32 * CHUNK_BYTES) / max(1, self._feed.source.size))
        credit = 1 - keep * self._rng.random()
        for chunk in self._feed.chunks(Cursor()):
            credit += keep
            if credit >= 1 or not isinstance(chunk.content, Unread):
                if credit >= 1:
                    credit -= 1
                yield chunk
            else:
                self.thinned = True

    def __iter__(self) -> Iterator[list[bytes]]:
        source, seen_bytes, owed = SourceMap(self._feed.source), 0, 0.0
        for chunk in self._feed.fetch(self._chunks()):
            texts = (text for _, text in documents(chunk, self._reading) if isinstance(text, bytes) and text)
            passages = [passage for text in texts for passage in _passages(text)]
            if not (length := sum(map(len, passages))):
                continue
            self._novelty.see(passages)
            seen_bytes += length
            self.share = source.share(chunk.file, chunk.stored_offset) or 1
            coming = length + seen_bytes / self.share - seen_bytes
            room, distinct_room = self._max_bytes - self.num_bytes, MAX_DISTINCT_BYTES - self.distinct_bytes
            allowed = min(room, distinct_room / self._novelty.later_rate)
            planned = max(0, min(coming, allowed))
            self.expected_bytes = self.num_bytes + planned
            self.expected_distinct_bytes = min(MAX_DISTINCT_BYTES, self.distinct_bytes + planned * self._novelty.rate)
            keep, hold = allowed / coming, min(_HELD_OUT_SHARE, _HELD_OUT_BYTES * self.share / seen_bytes)
            if allowed < min(room, coming):
                self.too_varied = True
            batch, left = list[bytes](), min(room, distinct_room / self._novelty.rate)
            for passage in passages:
                owed += hold * len(passage)
                if owed >= len(passage) and (self.num_bytes or batch):
                    owed -= len(passage)
                    self.held_out.append(passage)
                elif len(passage) <= left and (keep >= 1 or self._rng.random() < keep):
                    left -= len(passage)
                    batch += _without_long_runs(passage) if len(passage) > 4 * _RUN_BYTES else [passage]
                else:
                    self.thinned = True
            self.num_bytes += (length := sum(map(len, batch)))
            self.distinct_bytes += length * self._novelty.rate
            yield batch
