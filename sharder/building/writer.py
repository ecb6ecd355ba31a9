"""Cutting the token stream into shards, and writing each shard and its index to temporary files."""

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

_MOST_PART_TOKENS = 2_000_000  # so that a bound on the parts in flight is a bound on memory


@dataclass(frozen=True)
class ShardPart:
    """The part of one chunk's tokens that goes into one shard."""

    ids: Ids
    entries: NDArray[np.void]  # for the shard's index
    left_out: LeftOut
    num_empty: int  # of the documents that begin in it
    end: Cursor
    tokens_so_far: int  # in the shard, with this part
    documents_so_far: int
    ends_stream: bool


class TokenStream:
    """Chunks of tokens, taken in any amounts.

    A row that was left out is counted with the token that follows it, or else with the stream's last. So the counts
    of a shard never depend on where chunks end.
    """

    def __init__(self, chunks: Iterator[Tokens], skip: int) -> None:
        """The first `skip` tokens are in an earlier shard."""
        self._chunks = chunks
        self._chunk: Tokens | None = None
        self._offset = 0  # of the next token in that chunk
        self._left_out = LeftOut()  # at the ends of the chunks since the last token taken
        for _ in self.take(lambda: skip):
            pass

    def has_more(self) -> bool:
        """This waits for the next chunk if it must."""
        while self._chunk is None or self._offset == len(self._chunk.ids):
            if self._chunk:
                self._left_out += self._chunk.left_out_before(range(self._offset, self._offset + 1))
            self._chunk, self._offset = next(self._chunks, None), 0
            if self._chunk is None:
                return False
        return True

    def take(self, capacity: Callable[[], int]) -> Iterator[ShardPart]:
        """The parts of a shard of that many tokens, or of fewer if the stream ends.

        The capacity is asked again for each part, since a shuffled folder's validation may turn out to end sooner.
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
            documents = slice(*np.searchsorted(chunk.starts, [taken.start, taken.stop]))  # that begin there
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
    """`shift` turns an offset in the chunk into one in the shard."""
    entries = np.empty(documents.stop - documents.start, layout.INDEX_DTYPE)
    entries["offset"] = chunk.starts[documents] + shift
    entries["file"] = chunk.files[documents]
    entries["row"] = chunk.rows[documents]
    return entries


@dataclass(frozen=True)
class WrittenShard(NewShard):
    """A shard that was built. Its record lacks the first cursor, which is the end of the shard before."""

    examples: dict[str, tuple[str, ...]]  # of the rows that were left out, by reason


def write_shard(
    shard_plan: ShardPlan, folder: Path, parts: Iterable[ShardPart], keep_cached: bool = False
) -> WrittenShard:
    """Write one or more parts as a shard. With `keep_cached` it stays in the page cache, for a loader that waits."""
    digest = hashlib.sha256(
        shard_plan.header(shard_plan.capacity)
    )  # it is hashed as it is written, with the header of a full one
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
        sha256=digest.hexdigest() if is_full else files.sha256(shard_path),  # a short shard has got another header
        documents=part.documents_so_far,
        index_sha256=files.sha256(index_path),
        end=part.end,
        skipped=dict(sorted(left_out.counts.items())),
        empty=num_empty,
        lost_bytes=lost_bytes,
    )
    paths = {shard_plan.file: shard_path, layout.index_name(shard_plan.number): index_path}
    return WrittenShard(shard_plan.number, shard, paths, part.ends_stream, left_out.examples)
