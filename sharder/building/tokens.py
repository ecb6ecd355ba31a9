"""What a worker does with a chunk: decode it, tokenize its documents, and say where each one came from."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sharder.doubts import refuse
from sharder.folder.index import BYTE_ROW
from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import Chunk, InRound, TextColumn, documents, documents_and_runs
from sharder.sources.kinds import file_type
from sharder.sources.text_doubts import doubts_about
from sharder.tokenizing.engine import BATCH_BYTES, Encoded, Engine, EngineReport, Ids, concatenate
from sharder.tokenizing.joined import Joined
from sharder.tokenizing.tokenizer import Tokenizer

MOST_BAD_PLACES = 5
_LOST_BYTES_SHOWN = 12
_BATCH_DOCUMENTS = 20_000  # joining takes 80 bytes for each, however short
LOST = "lost"  # counted like the rows that are left out: a byte that the tokenizer has dropped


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
    text_bytes: int
    lost_bytes: int  # of those, which the tokenizer has dropped
    first_lost: str  # a few of their characters


@dataclass(frozen=True)
class LeftOut:
    """Source rows that are in no shard."""

    counts: Counter[str] = field(default_factory=Counter)  # by reason
    first_bad: tuple[str, ...] = ()  # the places of a few that could not be read

    def __add__(self, later: "LeftOut") -> "LeftOut":
        return LeftOut(self.counts + later.counts, (self.first_bad + later.first_bad)[:MOST_BAD_PLACES])


@dataclass(frozen=True)
class Tokens:
    """Consecutive tokens of the stream: a chunk's, or under --shuffle a part of a round's."""

    ids: Ids
    starts: NDArray[np.int64]  # the offset of each delimiter
    files: NDArray[np.int64]  # the source file of each
    rows: NDArray[np.int64]  # and its row there
    skipped: dict[str, NDArray[np.int64]]  # by reason, the offset of the token that follows each row left out
    first_bad: list[str]  # the places of the first of those that are "bad"
    beginning: Cursor  # of the chunk
    summary: Summary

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
        first_bad: list[str] = []
        for reason, followers in self.skipped.items():
            first, stop = np.searchsorted(followers, [offsets.start, offsets.stop])
            counts[reason] = int(stop - first)
            if reason == "bad":
                first_bad = self.first_bad[first:stop]
        return LeftOut(counts, tuple(first_bad))

    def num_empty_in(self, offsets: range) -> int:
        """Of the documents that begin there, how many are a delimiter alone."""
        first, stop = np.searchsorted(self.starts, [offsets.start, offsets.stop])
        return int(np.count_nonzero(np.diff(self.starts, append=len(self.ids))[first:stop] == 1))


_load_engine = lru_cache(maxsize=1)(Engine)  # once in each process


@dataclass(frozen=True)
class Tokenize:
    """The function from a chunk to its tokens, as an object that can be sent to a worker."""

    tokenizer: Tokenizer
    reading: Reading

    def __call__(self, chunk: Chunk) -> Tokens:
        engine = _load_engine(self.tokenizer)
        rows = array("q")
        skipped: dict[str, list[int]] = defaultdict(list)  # by reason, how many documents come before each
        first_bad: list[str] = []

        # A text file is looked at all through. A column shows what it holds at its start.
        is_plain = file_type(chunk.name, self.reading.file_type) == "text"
        is_at_start = not chunk.rows.start % BYTE_ROW
        read = documents if is_at_start else documents_and_runs

        def batches() -> Iterator[list[bytes] | Joined]:
            batch: list[bytes] = []
            num_bytes = 0
            for row, text_or_reason in read(chunk, self.reading):
                if isinstance(text_or_reason, Joined):  # and so is all of the chunk
                    for part in text_or_reason.parts(BATCH_BYTES):
                        rows.extend(range(row, row + len(part)))
                        row += len(part)
                        yield part
                    continue
                if isinstance(text_or_reason, str):
                    skipped[text_or_reason].append(len(rows))
                    if text_or_reason == "bad" and len(first_bad) < MOST_BAD_PLACES:
                        first_bad.append(chunk.place_of(row))
                    continue
                rows.append(row)
                batch.append(text_or_reason)
                num_bytes += len(text_or_reason)
                if num_bytes >= BATCH_BYTES or len(batch) == _BATCH_DOCUMENTS:
                    yield batch
                    batch, num_bytes = [], 0
            yield batch

        parts: list[Encoded] = []
        text_bytes, first_lost = 0, ""
        for batch in batches():
            if is_plain or (is_at_start and not parts):
                refuse(doubts_about(list(batch), chunk, is_plain, self.tokenizer.markers), self.reading.allow)
            for number, lost in engine.losses.among(batch):
                skipped[LOST] += [len(rows) - len(batch) + number] * len(lost)
                first_lost = first_lost or lost[:_LOST_BYTES_SHOWN].decode(errors="ignore")
            text_bytes += batch.text_bytes if isinstance(batch, Joined) else sum(map(len, batch))
            parts.append(engine.encode(batch))
        encoded = concatenate(parts)
        if chunk.continued:  # its one document has had its delimiter in an earlier chunk
            encoded, rows = Encoded(encoded.ids[1:], encoded.starts[1:]), array("q")

        bounds = np.append(encoded.starts, len(encoded.ids))
        byte_row = chunk.rows.start if chunk.byte_offset else 0
        return Tokens(
            ids=encoded.ids,
            starts=encoded.starts,
            files=np.full(len(rows), chunk.file, np.int64),
            rows=np.array(rows, np.int64),
            skipped={reason: bounds[num_before] for reason, num_before in skipped.items()},
            first_bad=first_bad,
            beginning=Cursor(chunk.file, chunk.rows.start, token=0, byte_offset=chunk.byte_offset, byte_row=byte_row),
            summary=Summary(
                num_tokens=len(encoded.ids),
                num_documents=len(rows),
                file=chunk.file,
                stored_offset=chunk.stored_offset,
                engine=engine.report,
                column=chunk.column,
                round=chunk.round,
                text_bytes=text_bytes,
                lost_bytes=len(skipped.get(LOST, ())),
                first_lost=first_lost,
            ),
        )
