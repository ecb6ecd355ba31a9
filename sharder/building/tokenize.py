"""Do a worker's job for one chunk: decode it, tokenize its documents, and record which row each document came from."""

import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from sharder.errors import SharderError
from sharder.format.layout import BYTE_ROW, NO_HASH
from sharder.format.recipe import Cursor, Reading
from sharder.options import refuse_unless_allowed
from sharder.sources.chunks import Chunk, Decoded, Feed, Run, TextColumn, Unopened, documents_and_runs
from sharder.sources.file_names import file_type
from sharder.sources.text_checks import text_problems
from sharder.tokenizer.engine import BATCH_BYTES, Encoded, Engine, concatenate
from sharder.tokenizer.joined import Joined
from sharder.tokenizer.tokenizer import Tokenizer
from sharder.transforms import WorkerStep, row_steps
from sharder.transforms.tokens import LOST, MOST_ROWS_NAMED, Part, Summary, Tokens

_FIRST_TEXT_BYTES = 1000
_LOST_BYTES_SHOWN = 12
_BATCH_DOCUMENTS = 20_000  # Joining a batch takes 80 bytes of memory for each document, however short it is.
# A transform can turn a short row into a long text. A task then stops after this many tokens, and returns the rest of
# its rows for other tasks.
MOST_TASK_TOKENS = 8_000_000
_MOST_PARTS = 32

_load_engine = lru_cache(maxsize=1)(Engine)  # Each process loads the tokenizer only once.

TextBatch = list[bytes] | Joined


@dataclass(frozen=True)
class TokenizeTask:
    """Tokenize some consecutive chunks. This is the callable that a pool runs."""

    tokenize: "Tokenize"
    feed: Feed | None = None  # This is set if the task downloads its own chunks.

    def __call__(self, chunks: list[Chunk]) -> list[Tokens]:
        """Tokenize at least the first chunk. Return any unfinished chunks in the `rest` of the last result."""
        if isinstance(chunks[0].content, Unopened):  # A bundle is always alone in its task.
            from sharder.building.small_files import Bundle  # Most workers never need the readers that this imports.

            cutter = _load_engine(self.tokenize.tokenizer).cutter
            return Bundle(chunks[0], self.tokenize.reading, cutter, self.tokenize).tokenize(MOST_TASK_TOKENS)
        done: list[Tokens] = []
        fetched = self.feed.fetch(chunks) if self.feed else iter(chunks)
        try:
            for chunk in fetched:
                done.append(self.tokenize(chunk))
                if done[-1].rest:
                    break
        except SharderError:
            # If earlier chunks succeeded, return them. The bad chunk becomes a new task, which raises the error again.
            if not done:
                raise
        return [*done[:-1], replace(done[-1], rest=(*done[-1].rest, *chunks[len(done) :]))]


@dataclass(frozen=True)
class Tokenize:
    """Tokenize one chunk, and apply the worker steps of the transforms to it."""

    tokenizer: Tokenizer
    reading: Reading
    steps: tuple[WorkerStep, ...] = ()

    def __call__(self, chunk: Chunk) -> Tokens:
        engine = _load_engine(self.tokenizer)
        for step in self.steps:
            step.start()
        tokens = self._tokenize(chunk, engine)
        for step in self.steps:
            tokens = step.finish(tokens)
        return tokens

    def _tokenize(self, chunk: Chunk, engine: Engine) -> Tokens:
        started = time.monotonic()
        # The input checks look at all of a text file. For a column, the start of the file is enough.
        is_plain = file_type(chunk.name, self.reading.file_type) == "text"
        is_at_start = not chunk.rows.start % BYTE_ROW and chunk.stop_row is None
        may_grow = any(step.may_enlarge_rows for step in self.steps)
        file_names = chunk.content.file_names if isinstance(chunk.content, Decoded) else ()
        bytes_of_each_file: list[int] = []
        rows = _Rows(chunk)
        parts: list[Encoded] = []
        text_bytes, first_lost, first_text = 0, "", b""
        rest: tuple[Chunk, ...] = ()
        for batch in rows.batches(documents_and_runs(chunk, self.reading, row_steps(self.steps)), is_at_start):
            if file_names:
                for row, text in zip(rows.kept[len(rows.kept) - len(batch) :], batch, strict=True):
                    self._check([text], file_names[row], None, is_plain)
            elif is_plain or (is_at_start and not parts):
                self._check(list(batch), chunk.name, chunk.column, is_plain)
            first_text = first_text or _first_text_in(batch)
            for step in self.steps:
                batch = rows.without(batch, step.leave_out(batch, chunk))
            for number, lost in engine.losses.among(batch):
                rows.left_out[LOST].extend([rows.kept[number - len(batch)]] * len(lost))
                first_lost = first_lost or lost[:_LOST_BYTES_SHOWN].decode(errors="ignore")
            text_bytes += batch.text_bytes if isinstance(batch, Joined) else sum(map(len, batch))
            bytes_of_each_file += map(len, batch) if file_names else ()
            parts.append(engine.encode(batch))
            if may_grow and sum(len(part.ids) for part in parts) >= MOST_TASK_TOKENS:
                rest = chunk.parts_from(rows.latest + 1, _MOST_PARTS)
                break
        encoded, kept = concatenate(parts), np.array(rows.kept, np.int64)
        bounds = np.append(encoded.starts, len(encoded.ids))
        if chunk.continued:  # The chunk continues a document whose delimiter is in an earlier chunk.
            encoded, kept, bounds = Encoded(encoded.ids[1:], encoded.starts[1:]), kept[1:], bounds[:1]

        part = None
        if chunk.is_part:
            part = Part(chunk.continued, not chunk.goes_on, chunk.byte_offset + chunk.num_bytes(), rows.why_dropped)
        byte_row = chunk.rows.start if chunk.byte_offset else 0
        return Tokens(
            ids=encoded.ids,
            starts=encoded.starts,
            files=np.full(len(kept), chunk.file, np.int64),
            rows=kept,
            hashes=np.full(len(kept), NO_HASH, np.uint64),
            skipped={reason: bounds[np.searchsorted(kept, each)] for reason, each in rows.left_out.items()},
            examples={reason: tuple(each) for reason, each in rows.examples.items()},
            beginning=Cursor(chunk.file, chunk.rows.start, token=0, byte_offset=chunk.byte_offset, byte_row=byte_row),
            summary=Summary(
                num_tokens=len(encoded.ids),
                num_documents=len(kept),
                file=chunk.file,
                stored_offset=chunk.stored_offset,
                engine=engine.report,
                column=chunk.column,
                round=replace(chunk.round, is_last=False) if chunk.round and rest else chunk.round,
                part=part,
                text_bytes=text_bytes,
                lost_bytes=len(rows.left_out.get(LOST, ())),
                first_lost=first_lost,
                first_text=first_text,
                has_dropped_rows=rows.has_dropped_rows,
                bytes_of_each_file=tuple(bytes_of_each_file),
                seconds=time.monotonic() - started,
            ),
            rest=rest,
        )

    def _check(self, texts: list[bytes], name: str, column: TextColumn | None, is_plain: bool) -> None:
        """Run the input checks on some texts of the file `name`."""
        refuse_unless_allowed(text_problems(texts, name, column, is_plain, self.tokenizer.markers), self.reading.allow)


def _first_text_in(batch: TextBatch) -> bytes:
    """Return the start of the first text that is not blank."""
    for number in range(len(batch)):
        if start := batch[number].lstrip()[:_FIRST_TEXT_BYTES]:
            return start
    return b""


class _Rows:
    """Track which rows of a chunk are kept, and which are dropped or skipped."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self.kept = array("q")
        self.latest = 0  # This is the number of the last row that was read.
        self.left_out: dict[str, list[int]] = defaultdict(list)  # This maps each reason to its row numbers.
        self.examples: dict[str, list[str]] = defaultdict(list)
        self.has_dropped_rows = False  # This is True if a transform's `rows` method dropped a row.
        self.why_dropped: str | None = None  # This describes the first text that a transform's `leave_out` dropped.

    def batches(self, rows: Iterator[tuple[int, bytes | str] | Run], is_checked: bool) -> Iterator[TextBatch]:
        """Yield the texts of the rows in batches. There is always at least one batch, which may be empty.

        When a batch is yielded, its row numbers are the last entries of `kept`. Texts that a reader has already joined
        stay joined, unless `is_checked` is set. The input checks must see the same batches with every reader.
        """
        for each in rows:
            if not isinstance(each, Run):
                self._add(*each)
                if self._is_full():
                    yield self._take_batch()
            elif isinstance(each.texts, Joined) and not is_checked and not self._batch:
                first = 0
                for part in each.texts.parts(BATCH_BYTES):
                    self.kept.frombytes(each.numbers[first : first + len(part)].tobytes())
                    first += len(part)
                    yield part
            else:
                while each := self._add_start_of(each):
                    yield self._take_batch()
                if self._is_full():
                    yield self._take_batch()
        yield self._take_batch()

    def _add(self, row: int, text_or_reason: bytes | str) -> None:
        self.latest = row
        if isinstance(text_or_reason, bytes):
            self.kept.append(row)
            self._batch.append(text_or_reason)
            self._batch_bytes += len(text_or_reason)
            return
        self.left_out[text_or_reason].append(row)
        if text_or_reason not in ("bad", "null"):
            self.has_dropped_rows = True
        elif text_or_reason == "bad" and len(self.examples["bad"]) < MOST_ROWS_NAMED:
            self.examples["bad"].append(self._chunk.place_of(row))

    def _add_start_of(self, run: Run) -> Run:
        """Add rows from the start of a run until the batch is full, and return the remaining rows."""
        stop = run.num_rows_to_reach(BATCH_BYTES - self._batch_bytes, _BATCH_DOCUMENTS - len(self._batch))
        added = run.part(0, stop)
        self.latest = int(added.numbers[-1])
        self.kept.frombytes(added.numbers.tobytes())
        self._batch += added.texts
        self._batch_bytes += int(added.lengths.sum())
        return run.part(stop)

    def _is_full(self) -> bool:
        return self._batch_bytes >= BATCH_BYTES or len(self._batch) == _BATCH_DOCUMENTS

    def _take_batch(self) -> list[bytes]:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        return batch

    def without(self, batch: TextBatch, dropped: Mapping[int, tuple[str, str | None]]) -> TextBatch:
        """Return the latest batch without the texts at the positions in `dropped`, and record why they were dropped."""
        if not dropped:
            return batch
        rows = self.kept[-len(batch) :]
        for position, (reason, example) in sorted(dropped.items()):
            self.left_out[reason].append(rows[position])
            if example and len(self.examples[reason]) < MOST_ROWS_NAMED:
                self.examples[reason].append(f"{self._chunk.place_of(rows[position])} {example}")
            self.why_dropped = self.why_dropped or f"{self._chunk.place_of(rows[position])} {example or reason}"
        self.kept[-len(batch) :] = array("q", [row for position, row in enumerate(rows) if position not in dropped])
        return [text for position, text in enumerate(batch) if position not in dropped]
