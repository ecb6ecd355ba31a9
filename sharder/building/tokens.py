"""The chunk function: decode a chunk, tokenize its documents, and say where each one came from."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import Chunk, documents
from sharder.tokenizing.engine import BATCH_BYTES, Encoded, Engine, concatenate
from sharder.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True)
class Summary:
    """What is known of a chunk's tokens without having them."""

    num_tokens: int
    num_documents: int
    file: int
    stored_offset: int
    libraries: list[str]
    objection: str | None
    broken: bool


@dataclass(frozen=True)
class Tokens:
    """A chunk's stretch of the token stream."""

    ids: NDArray[Any]
    starts: NDArray[np.int64]  # the offset of each delimiter
    rows: NDArray[np.int64]  # the source row of each
    skipped: dict[str, NDArray[np.int64]]  # by reason, the offset of the token that follows each row left out
    origin: Cursor  # the chunk's start
    summary: Summary

    def cursor(self, offset: int) -> Cursor:
        """The place just after the first `offset` tokens."""
        at = int(np.searchsorted(self.starts, offset)) - 1
        row, start = (int(self.rows[at]), int(self.starts[at])) if at >= 0 else (self.origin.row, 0)
        return Cursor(self.origin.file, row, offset - start, self.origin.byte_offset, self.origin.byte_row)


_engine = lru_cache(maxsize=1)(Engine)  # loaded once in each process


@dataclass(frozen=True)
class Tokenize:
    tokenizer: Tokenizer
    reading: Reading

    def sent(self, _: bytes, chunk: Chunk) -> Tokens:
        return self(chunk)

    def __call__(self, chunk: Chunk) -> Tokens:
        engine = _engine(self.tokenizer)
        rows: list[int] = []
        parts: list[Encoded] = []
        skipped = defaultdict(list)
        batch: list[bytes] = []
        num_bytes = 0
        for row, text in documents(chunk, self.reading):
            if isinstance(text, str):
                skipped[text].append(len(rows))
                continue
            rows.append(row)
            batch.append(text)
            num_bytes += len(text) + 16
            if num_bytes >= BATCH_BYTES:
                parts.append(engine.encode(batch))
                batch, num_bytes = [], 0
        encoded = concatenate([*parts, engine.encode(batch)])
        ids = encoded.ids[1:] if chunk.continued else encoded.ids
        bounds = np.append(encoded.starts, len(ids))
        begun = 0 if chunk.continued else len(rows)
        summary = Summary(
            int(bounds[-1]), begun, chunk.file, chunk.stored_offset, engine.libraries, engine.objection, engine.broken
        )
        origin = Cursor(
            chunk.file, chunk.rows.start, 0, chunk.byte_offset, chunk.rows.start if chunk.byte_offset else 0
        )
        gaps = {reason: bounds[before] for reason, before in skipped.items()}
        return Tokens(ids, bounds[:begun], np.array(rows[:begun], np.int64), gaps, origin, summary)
