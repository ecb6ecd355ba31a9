"""Filling one shard and its index from the token stream, as drafts that nobody sees yet."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sharder.building.tokens import Tokens
from sharder.folder import files, index
from sharder.folder.layout import Slot
from sharder.folder.manifest import Shard
from sharder.folder.recipe import Cursor

# Called before each write, with the shard and the tokens and documents that it will then hold.
OnWrite = Callable[[Slot, int, int], None]


@dataclass(frozen=True)
class Draft:
    number: int
    shard: Shard  # without its first cursor, which is the end of the shard before
    last: bool  # whether the stream ends with it
    shard_name: str  # among the folder's drafts
    index_name: str


class TokenStream:
    """Chunks of tokens, taken in any amounts."""

    def __init__(self, chunks: Iterator[Tokens], skip: int) -> None:
        self._chunks = chunks
        self._current: Tokens | None = None
        self._offset = 0
        self._passed: Counter[str] = Counter()  # rows left out since the last token taken
        while skip and self.has_more():
            skip -= len(self.take(skip)[1])

    def has_more(self) -> bool:
        while self._current is None or self._offset == len(self._current.ids):
            if self._current:
                self._pass(self._offset + 1)
            self._current, self._offset = next(self._chunks, None), 0
            if self._current is None:
                return False
        return True

    def _pass(self, end: int) -> None:
        assert self._current
        for reason, offsets in self._current.skipped.items():
            self._passed[reason] += int(np.searchsorted(offsets, end) - np.searchsorted(offsets, self._offset))

    def take(self, most: int) -> tuple[Tokens, range, Counter[str]]:
        """After has_more(): a chunk, the offsets taken from it, and the rows left out before those tokens."""
        assert self._current
        taken = range(self._offset, min(self._offset + most, len(self._current.ids)))
        self._pass(taken.stop)
        self._offset = taken.stop
        return self._current, taken, self.passed()

    def passed(self) -> Counter[str]:
        passed, self._passed = self._passed, Counter()
        return passed


def write_draft(folder: Path, slot: Slot, stream: TokenStream, on_write: OnWrite) -> Draft:
    """The stream must have more. A full shard is hashed as it is written; a short one is read back."""
    shard_path, index_path = files.draft_path(folder), files.draft_path(folder)
    num_tokens = num_documents = 0
    skipped: Counter[str] = Counter()
    end = Cursor()
    with ExitStack() as stack:
        on_write(slot, 0, 0)
        shard_file, index_file = (stack.enter_context(path.open("wb")) for path in (shard_path, index_path))
        digest = hashlib.sha256(slot.header(slot.capacity))
        shard_file.write(slot.header(slot.capacity))
        index_file.write(index.header(0))
        while num_tokens < slot.capacity and stream.has_more():
            chunk, taken, passed = stream.take(slot.capacity - num_tokens)
            first, stop = np.searchsorted(chunk.starts, [taken.start, taken.stop])
            entries = np.empty(stop - first, index.DTYPE)
            entries["offset"] = chunk.starts[first:stop] + (num_tokens - taken.start)
            entries["file"], entries["row"] = chunk.origin.file, chunk.rows[first:stop]
            num_tokens, num_documents = num_tokens + len(taken), num_documents + len(entries)
            on_write(slot, num_tokens, num_documents)
            ids = chunk.ids[taken.start : taken.stop].data
            digest.update(ids)
            shard_file.write(ids)
            files.start_writeback(shard_file, ids.nbytes, slot.read_soon)
            index_file.write(entries.tobytes())
            skipped += passed
            end = chunk.cursor(taken.stop)
        for file, header in ((shard_file, slot.header(num_tokens)), (index_file, index.header(num_documents))):
            file.seek(0)
            file.write(header)
            files.sync(file)
    if last := not stream.has_more():
        skipped += stream.passed()
    sha256 = digest.hexdigest() if num_tokens == slot.capacity else files.sha256(shard_path)
    counts = dict(sorted(skipped.items()))
    shard = Shard(slot.file, slot.split, num_tokens, sha256, num_documents, files.sha256(index_path), None, end, counts)
    return Draft(slot.number, shard, last, shard_path.name, index_path.name)
