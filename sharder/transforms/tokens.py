"""Stretches of the token stream, with where each document came from and which rows were left out among them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sharder.folder.document_hashes import Hashes
from sharder.folder.recipe import Cursor
from sharder.sources.chunks import Chunk, InRound, TextColumn
from sharder.tokenizing.engine import EngineReport, Ids
from sharder.transforms.map.dependencies import Usage

MOST_EXAMPLES = 5
LOST = "lost"  # counted like the rows that are left out: a byte that the tokenizer has dropped


@dataclass(frozen=True)
class Part:
    """Where a chunk stands in a text file that is one long document."""

    is_continued: bool
    is_last: bool
    end_offset: int  # in the file's text
    match: str | None  # with an item of --decontaminate, in words


@dataclass(frozen=True)
class Summary:
    """What is known of a chunk's tokens without having them."""

    num_tokens: int
    num_documents: int
    file: int
    stored_offset: int
    engine: EngineReport
    column: TextColumn | None
    round: InRound | None
    part: Part | None
    text_bytes: int
    lost_bytes: int  # of those, which the tokenizer has dropped
    first_lost: str  # a few of their characters
    has_dropped_rows: bool = False  # by --map
    usage: Usage = field(default_factory=Usage)  # by the function of --map in that worker, so far
    seconds: float = 0  # that the worker took


@dataclass(frozen=True)
class LeftOut:
    """Source rows that are in no shard."""

    counts: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for some reasons, the first few in words

    def __add__(self, later: "LeftOut") -> "LeftOut":
        more = {
            reason: (self.examples.get(reason, ()) + each)[:MOST_EXAMPLES] for reason, each in later.examples.items()
        }
        return LeftOut(self.counts + later.counts, self.examples | more)


@dataclass(frozen=True)
class Outline:
    """What the sieve needs to know of some tokens. On Ray, the driver has only this."""

    num_tokens: int
    starts: NDArray[np.int64]
    hashes: Hashes


@dataclass(frozen=True)
class Tokens:
    """Consecutive tokens of the stream: a chunk's, or under --shuffle a part of a round's."""

    ids: Ids
    starts: NDArray[np.int64]  # the offset of each delimiter
    files: NDArray[np.int64]  # the source file of each
    rows: NDArray[np.int64]  # and its row there
    hashes: Hashes  # of each, under --dedup. Otherwise NO_HASH
    skipped: dict[str, NDArray[np.int64]]  # by reason, the offset of the token that follows each row left out
    examples: dict[str, tuple[str, ...]]  # of the first of those
    beginning: Cursor  # of the chunk
    summary: Summary
    rest: tuple[Chunk, ...] = ()  # of the chunk, where --map has made too many tokens of it for one task

    @property
    def summary_of_whole_chunk(self) -> Summary:
        """Estimate what the chunk comes to with its rest. The chunk must have been read from its first row."""
        if not self.rest:
            return self.summary
        rows, summary = self.rest[0].rows, self.summary
        factor = max(1, len(rows) / (self.rest[0].first_row - rows.start))
        return replace(
            summary, num_tokens=round(summary.num_tokens * factor), num_documents=round(summary.num_documents * factor)
        )

    @property
    def outline(self) -> Outline:
        return Outline(len(self.ids), self.starts, self.hashes)

    def without(self, numbers: NDArray[np.intp], reason: str) -> Self:
        """With those of its documents left out."""
        if not len(numbers):
            return self
        bounds = np.append(self.starts, len(self.ids))
        firsts, stops = bounds[numbers], bounds[numbers + 1]
        removed: NDArray[np.int64] = np.append(
            0, np.cumsum(stops - firsts)
        )  # by how many of them there are before a token

        def moved(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
            return offsets - removed.take(np.searchsorted(firsts, offsets))

        kept = zip([0, *stops.tolist()], [*firsts.tolist(), len(self.ids)], strict=True)
        return replace(
            self,
            ids=np.concatenate([self.ids[:0], *(self.ids[start:stop] for start, stop in kept if start < stop)]),
            starts=moved(np.delete(self.starts, numbers)),
            files=np.delete(self.files, numbers),
            rows=np.delete(self.rows, numbers),
            hashes=np.delete(self.hashes, numbers),
            skipped={each: moved(followers) for each, followers in (self.skipped | {reason: firsts}).items()},
        )

    def cursor_after(self, num_tokens: int) -> Cursor:
        """The place just after its first tokens."""
        last = int(np.searchsorted(self.starts, num_tokens)) - 1  # of the documents that have begun
        if last < 0:
            return replace(self.beginning, token=num_tokens)
        token = num_tokens - int(self.starts[last])
        return replace(self.beginning, file=int(self.files[last]), row=int(self.rows[last]), token=token)

    def left_out_before(self, offsets: range) -> LeftOut:
        """The rows that were left out just before one of those tokens."""
        counts: Counter[str] = Counter()
        examples = {}
        for reason, followers in self.skipped.items():
            first, stop = np.searchsorted(followers, [offsets.start, offsets.stop])
            counts[reason] = int(stop - first)
            if some := self.examples.get(reason, ())[first:stop]:
                examples[reason] = some
        return LeftOut(counts, examples)

    def num_empty_in(self, offsets: range) -> int:
        """Of the documents that begin there, how many are a delimiter alone."""
        first, stop = np.searchsorted(self.starts, [offsets.start, offsets.stop])
        return int(np.count_nonzero(np.diff(self.starts, append=len(self.ids))[first:stop] == 1))
