"""What a worker does with a chunk: decode it, tokenize its documents, and say where each one came from."""

import time
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from sharder.doubts import refuse
from sharder.folder.document_hashes import NO_HASH, hashes_of
from sharder.folder.index import BYTE_ROW
from sharder.folder.manifest import item_file_of, match_reason
from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import Chunk, documents, documents_and_runs
from sharder.sources.items.index import ItemIndex
from sharder.sources.kinds import file_type
from sharder.sources.text_doubts import doubts_about
from sharder.tokenizing.engine import BATCH_BYTES, Encoded, Engine, concatenate
from sharder.tokenizing.joined import Joined
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.transforms.map import dependencies
from sharder.transforms.tokens import LOST, MOST_EXAMPLES, Part, Summary, Tokens

_LOST_BYTES_SHOWN = 12
_BATCH_DOCUMENTS = 20_000  # joining takes 80 bytes for each, however short
# --map can turn a short row into a long text. A task ends after this many tokens, and returns the rest of its chunk.
MOST_MAPPED_TOKENS = 8_000_000
_MOST_PARTS = 32

_load_engine = lru_cache(maxsize=1)(Engine)  # once in each process

TextBatch = list[bytes] | Joined


@dataclass(frozen=True)
class Tokenize:
    """The function from a chunk to its tokens, as an object that can be sent to a worker."""

    tokenizer: Tokenizer
    reading: Reading
    items: ItemIndex | None = None

    def __call__(self, chunk: Chunk) -> Tokens:
        engine = _load_engine(self.tokenizer)
        started = time.monotonic()
        # A text file is looked at all through. A column shows what it holds at its start.
        is_plain = file_type(chunk.name, self.reading.file_type) == "text"
        is_at_start = not chunk.rows.start % BYTE_ROW and chunk.stop_row is None
        watcher = dependencies.watcher() if self.reading.function else None
        rows = _Rows(chunk)
        parts: list[Encoded] = []
        text_bytes, first_lost = 0, ""
        rest: tuple[Chunk, ...] = ()
        for batch in rows.batches((documents if is_at_start else documents_and_runs)(chunk, self.reading)):
            if is_plain or (is_at_start and not parts):
                refuse(doubts_about(list(batch), chunk, is_plain, self.tokenizer.markers), self.reading.allow)
            if self.items:
                batch = rows.without_matches(batch, self.items)
            for number, lost in engine.losses.among(batch):
                rows.left_out[LOST].extend([rows.kept[number - len(batch)]] * len(lost))
                first_lost = first_lost or lost[:_LOST_BYTES_SHOWN].decode(errors="ignore")
            text_bytes += batch.text_bytes if isinstance(batch, Joined) else sum(map(len, batch))
            parts.append(engine.encode(batch))
            if self.reading.function and sum(len(part.ids) for part in parts) >= MOST_MAPPED_TOKENS:
                rest = chunk.parts_from(rows.latest + 1, _MOST_PARTS)
                break
        encoded, kept = concatenate(parts), np.array(rows.kept, np.int64)
        bounds = np.append(encoded.starts, len(encoded.ids))
        if chunk.continued:  # its one document has had its delimiter in an earlier chunk
            encoded, kept, bounds = Encoded(encoded.ids[1:], encoded.starts[1:]), kept[1:], bounds[:1]

        part = _part_of(chunk, rows.examples)
        hashes = np.full(len(kept), NO_HASH, np.uint64)
        if self.reading.dedup != "none" and not part:
            hashes = hashes_of(encoded.ids, encoded.starts)
        byte_row = chunk.rows.start if chunk.byte_offset else 0
        return Tokens(
            ids=encoded.ids,
            starts=encoded.starts,
            files=np.full(len(kept), chunk.file, np.int64),
            rows=kept,
            hashes=hashes,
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
                has_dropped_rows="dropped" in rows.left_out,
                usage=watcher.usage() if watcher else dependencies.Usage(),
                seconds=time.monotonic() - started,
            ),
            rest=rest,
        )


class _Rows:
    """What becomes of a chunk's rows, by their numbers."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self.kept = array("q")
        self.latest = 0  # the last row that has been looked at
        self.left_out: dict[str, list[int]] = defaultdict(list)  # by reason
        self.examples: dict[str, list[str]] = defaultdict(list)

    def batches(self, rows: Iterator[tuple[int, bytes | Joined | str]]) -> Iterator[TextBatch]:
        """At least one. Each is of the last rows that have been kept."""
        batch: list[bytes] = []
        num_bytes = 0
        for row, text_or_reason in rows:
            self.latest = row
            if isinstance(text_or_reason, Joined):  # and so is all of the chunk
                for part in text_or_reason.parts(BATCH_BYTES):
                    self.kept.extend(range(row, row + len(part)))
                    row += len(part)
                    yield part
            elif isinstance(text_or_reason, str):
                self.left_out[text_or_reason].append(row)
                if text_or_reason == "bad" and len(self.examples["bad"]) < MOST_EXAMPLES:
                    self.examples["bad"].append(self._chunk.place_of(row))
            else:
                self.kept.append(row)
                batch.append(text_or_reason)
                num_bytes += len(text_or_reason)
                if num_bytes >= BATCH_BYTES or len(batch) == _BATCH_DOCUMENTS:
                    yield batch
                    batch, num_bytes = [], 0
        yield batch

    def without_matches(self, batch: TextBatch, items: ItemIndex) -> TextBatch:
        """A text counts for the first file that has an item of it."""
        texts = list(batch)
        searched = [self._chunk.text_before + text for text in texts]
        firsts = {match.text: match for match in reversed(items.matches(searched))}
        if not firsts:
            return batch
        rows = self.kept[-len(texts) :]
        for number, match in sorted(firsts.items()):
            reason = match_reason(items.file_of(match.field))
            self.left_out[reason].append(rows[number])
            if len(self.examples[reason]) < MOST_EXAMPLES:
                place, shared = self._chunk.place_of(rows[number]), items.shared_text(searched[number], match)
                self.examples[reason].append(f'{place} has "{shared}" of {items.place_of(match.field)}')
        self.kept[-len(texts) :] = array("q", [row for number, row in enumerate(rows) if number not in firsts])
        return [text for number, text in enumerate(texts) if number not in firsts]


def _part_of(chunk: Chunk, examples: dict[str, list[str]]) -> Part | None:
    if not (chunk.continued or chunk.goes_on):
        return None
    match = next((each[0] for reason, each in examples.items() if item_file_of(reason) is not None), None)
    return Part(chunk.continued, not chunk.goes_on, chunk.byte_offset + chunk.num_bytes(), match)
