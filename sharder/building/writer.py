"""Cut the token stream into shards, and write each shard and its index to temporary files."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharder.building.recorder import NewShard
from sharder.folder import files
from sharder.format import layout
from sharder.format.layout import ShardPlan
from sharder.format.manifest import Shard
from sharder.format.recipe import Cursor
from sharder.tokenizer.engine import Ids
from sharder.transforms.tokens import LOST, LeftOut, Tokens

_MOST_PART_TOKENS = 2_000_000  # With this limit, limiting the number of queued parts also limits the memory.


@dataclass(frozen=True)
class ShardPart:
    """Hold consecutive tokens from one chunk that go into one shard."""

    ids: Ids
    entries: NDArray[np.void]  # These are the entries for the shard's index.
    left_out: LeftOut
    num_empty: int  # This counts the empty documents that start in this part.
    end: Cursor
    tokens_so_far: int  # This counts the tokens in the shard, including this part.
    documents_so_far: int
    ends_stream: bool


class TokenStream:
    """Read any number of tokens at a time from a sequence of chunks.

    A dropped or skipped row is counted in the shard that has the next token, or in the last shard if no token follows.
    The counts of a shard therefore never depend on where the chunks end.
    """

    def __init__(self, chunks: Iterator[Tokens], skip: int) -> None:
        """Start the stream after its first `skip` tokens, which belong to an earlier shard."""
        self._chunks = chunks
        self._chunk: Tokens | None = None
        self._offset = 0  # This is the offset of the next token in the current chunk.
        self._left_out = LeftOut()  # These rows were dropped at the ends of chunks, after the last token taken.
        for _ in self.take(lambda: skip):
            pass

    def has_more(self) -> bool:
        """Return whether the stream has another token. Wait for the next chunk if necessary."""
        while self._chunk is None or self._offset == len(self._chunk.ids):
            if self._chunk:
                self._left_out += self._chunk.left_out_before(range(self._offset, self._offset + 1))
            self._chunk, self._offset = next(self._chunks, None), 0
            if self._chunk is None:
                return False
        return True

    def take(self, capacity: Callable[[], int]) -> Iterator[ShardPart]:
        """Yield the parts of one shard, until it has `capacity()` tokens or the stream ends.

        `capacity` is called again for each part, because validation in a shuffled folder can end earlier than expected.
        """
        num_tokens = num_documents = 0
        while num_tokens < capacity() and self.has_more():
            assert self._chunk
            chunk = self._chunk
            taken = range(self._offset, len(chunk.ids))[: min(capacity() - num_tokens, _MOST_PART_TOKENS)]
            self._offset = taken.stop
            left_out = self._pop_left_out() + chunk.left_out_before(taken)
            ends_stream = not self.has_more()
            if ends_stream:
                left_out += self._pop_left_out()
            # Select the documents that start within the taken tokens.
            documents = slice(*np.searchsorted(chunk.starts, [taken.start, taken.stop]))
            entries = _index_entries(chunk, documents, shift=num_tokens - taken.start)
            num_tokens += len(taken)
            num_documents += len(entries)
            yield ShardPart(
                ids=chunk.ids[taken.start : taken.stop],
                entries=entries,
                left_out=left_out,
                num_empty=chunk.num_empty_in(taken),
                end=chunk.cursor_after(taken.stop),
                tokens_so_far=num_tokens,
                documents_so_far=num_documents,
                ends_stream=ends_stream,
            )

    def _pop_left_out(self) -> LeftOut:
        left_out, self._left_out = self._left_out, LeftOut()
        return left_out


def _index_entries(chunk: Tokens, documents: slice, shift: int) -> NDArray[np.void]:
    """Return the index entries of some documents. Adding `shift` turns a chunk offset into a shard offset."""
    entries = np.empty(documents.stop - documents.start, layout.INDEX_DTYPE)
    entries["offset"] = chunk.starts[documents] + shift
    entries["file"] = chunk.files[documents]
    entries["row"] = chunk.rows[documents]
    return entries


@dataclass(frozen=True)
class WrittenShard(NewShard):
    """Describe a shard that was just built.

    Its record has no start cursor yet. The caller takes that cursor from the end of the previous shard.
    """

    examples: dict[str, tuple[str, ...]]  # These describe a few dropped or skipped rows, by reason.


def write_shard(
    shard_plan: ShardPlan, folder: Path, parts: Iterable[ShardPart], keep_cached: bool = False
) -> WrittenShard:
    """Write one or more parts to temporary files, as a shard and its index.

    With `keep_cached`, the shard stays in the page cache for a loader that is waiting for it.
    """
    # Hash the shard while writing it, on the assumption that it will have the header of a full shard.
    digest = hashlib.sha256(shard_plan.header(shard_plan.capacity))
    shard_path, index_path = files.temp_path(folder), files.temp_path(folder)
    left_out = LeftOut()
    num_empty = 0
    with shard_path.open("wb") as shard_file, index_path.open("wb") as index_file:
        shard_file.write(shard_plan.header(shard_plan.capacity))
        index_file.write(layout.index_header(0))
        for part in parts:
            digest.update(part.ids.data)
            shard_file.write(part.ids.data)
            files.start_writeback(shard_file, part.ids.nbytes, keep_cached)
            index_file.write(part.entries.tobytes())
            left_out += part.left_out
            num_empty += part.num_empty
        files.finish(shard_file, shard_plan.header(part.tokens_so_far))
        files.finish(index_file, layout.index_header(part.documents_so_far))
    lost_bytes = left_out.counts.pop(LOST, 0)
    is_full = part.tokens_so_far == shard_plan.capacity
    shard = Shard(
        shard_plan.file,
        shard_plan.split,
        tokens=part.tokens_so_far,
        # A short shard has a different header than was assumed, so it must be hashed again.
        sha256=digest.hexdigest() if is_full else files.sha256(shard_path),
        documents=part.documents_so_far,
        index_sha256=files.sha256(index_path),
        end=part.end,
        skipped=dict(sorted(left_out.counts.items())),
        empty=num_empty,
        lost_bytes=lost_bytes,
    )
    paths = {shard_plan.file: shard_path, layout.index_name(shard_plan.number): index_path}
    return WrittenShard(shard_plan.number, shard, paths, part.ends_stream, left_out.examples)
