"""Pieces of the token stream, as they travel from the workers through the transforms to the writer.

A piece knows where each of its documents came from, and which source rows were left out between them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.format.layout import Hashes, hash_documents
from sharder.format.recipe import Cursor
from sharder.sources import chunks
from sharder.sources.chunks import Chunk, InRound, TextColumn
from sharder.tokenizer.engine import EngineReport, Ids

MOST_ROWS_NAMED = 5  # in the manifest, for each reason to leave a row out
LOST = "lost"  # counted like the rows that are left out: a byte that the tokenizer has dropped


@dataclass(frozen=True)
class Part:
    """Where a chunk stands in a text file that is one long document."""

    is_continued: bool
    is_last: bool
    end_offset: int  # in the file's text
    why_dropped: str | None  # in words, if a transform has dropped this part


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
    first_text: bytes = b""  # the start of the first document that is not blank
    has_dropped_rows: bool = False  # by a transform's `rows`
    seconds: float = 0  # that the worker took
    reports: dict[str, object] = field(default_factory=dict)  # from a transform's worker step, by its name


@dataclass(frozen=True)
class LeftOut:
    """Source rows that are in no shard."""

    counts: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for some reasons, the first few in words

    def __add__(self, later: "LeftOut") -> "LeftOut":
        more = {
            reason: (self.examples.get(reason, ()) + each)[:MOST_ROWS_NAMED] for reason, each in later.examples.items()
        }
        return LeftOut(self.counts + later.counts, self.examples | more)


@dataclass(frozen=True)
class Tokens:
    """Consecutive tokens of the stream: a chunk's, or under --shuffle a part of a round's."""

    ids: Ids
    starts: NDArray[np.int64]  # the offset of each delimiter
    files: NDArray[np.int64]  # the source file of each
    rows: NDArray[np.int64]  # and its row there
    hashes: Hashes  # of each document, if a transform has filled them in. Otherwise NO_HASH
    skipped: dict[str, NDArray[np.int64]]  # by reason, the offset of the token that follows each row left out
    examples: dict[str, tuple[str, ...]]  # of the first of those
    beginning: Cursor  # of the chunk
    summary: Summary
    rest: tuple[Chunk, ...] = ()  # what the task has left for other tasks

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


class StreamState:
    """How far the stream has come, in a run that makes shards from the number `first` on."""

    def __init__(self, folder_state: FolderState, first: int, temporary_folder: Path, save: Callable[[], None]) -> None:
        self.folder_state = folder_state
        self.first = first
        self.temporary_folder = temporary_folder
        self.start = folder_state.manifest.cursor_before(first)
        # Where the next piece that leaves the transforms begins, in tokens from the start of the whole stream.
        self.position = layout.tokens_before(folder_state.manifest, first) - self.start.token
        self._save = save

    def following(self, pieces: Iterable[Tokens]) -> Iterator[Tokens]:
        """Count the pieces that leave the last transform."""
        for piece in pieces:
            self.find_end_of_validation(piece)
            self.position += len(piece.ids)
            yield piece

    def find_end_of_validation(self, next_piece: Tokens) -> None:
        """Record where validation ends, if that is within the next piece and is not known from the recipe.

        Validation of a shuffled folder ends before the document in which --val-tokens falls, or after the very first
        document. That changes the sizes and the names of the shards around it, so it is saved at once.
        """
        manifest = self.folder_state.manifest
        if not manifest.is_shuffled or manifest.val_end is not None or not manifest.val_tokens:
            return
        lengths = np.diff(next_piece.starts, append=len(next_piece.ids))
        bounds = self.position + np.append(0, np.cumsum(lengths))
        number = int(np.searchsorted(bounds, manifest.val_tokens, "right")) - 1
        if number < len(lengths):
            manifest.val_end = int(bounds[number] or bounds[number + 1])
            self._save()


def with_whole_documents(pieces: Iterable[Tokens]) -> Iterator[Tokens]:
    """Join the parts in which a long text file was tokenized. A document over the limit on a record stays in parts."""
    parts: list[Tokens] = []
    for piece in pieces:
        part = piece.summary.part
        if not part:
            yield piece
        elif part.end_offset <= chunks.MAX_RECORD_BYTES and not (part.is_continued and not parts):
            parts.append(piece)
            if part.is_last:
                whole, parts = _joined(parts), []
                yield whole
        else:
            for each in (*parts, piece):
                if why := _why_dropped(each):
                    raise SharderError(
                        f"{why}. That file is one document of over {chunks.MAX_RECORD_BYTES // 10**6} MB, which "
                        "sharder will not leave out whole. Split it with --lines or --separator, in a new folder."
                    )
                yield each
            parts = []


def _why_dropped(piece: Tokens) -> str | None:
    return piece.summary.part.why_dropped if piece.summary.part else None


def _joined(parts: list[Tokens]) -> Tokens:
    first, last = parts[0], parts[-1]
    if dropped := list(filter(_why_dropped, parts)):
        # Reasons can be numbered. The lowest number counts, as it would if the document had come in one piece.
        counted = min(dropped, key=lambda part: [(len(reason), reason) for reason in part.skipped])
        return replace(counted, summary=last.summary)
    ids = np.concatenate([part.ids for part in parts])
    return replace(
        first,
        ids=ids,
        hashes=hash_documents(ids, first.starts),
        skipped={LOST: np.zeros(sum(part.summary.lost_bytes for part in parts), np.int64)},
        summary=last.summary,
    )
