"""Packing the blocks that a folder reader needs, and keeping them while their block group is served."""

from bisect import bisect_right
from contextlib import suppress
from functools import partial

from sharder.cache.waiter import ShardWaiter
from sharder.errors import SharderError
from sharder.reading.block_groups import BLOCKS_PER_GROUP
from sharder.reading.documents import delimiters_in
from sharder.reading.order import Settings, ShuffleSpan
from sharder.reading.packing import PackedBlock, pack
from sharder.reading.stream import Stream

_MOST_KEPT = 2 * BLOCKS_PER_GROUP + 2  # two block groups, and the single row that can come before each
_MOST_PREPARED_AT_ONCE = 2


class PackedRows:
    """The pieces of any packed row.

    The next block group is packed a little with each batch, so that no batch waits for all of it. A thread would gain
    nothing, since packing holds the GIL.
    """

    def __init__(self, stream: Stream, waiter: ShardWaiter, settings: Settings) -> None:
        self._stream = stream
        self._waiter = waiter
        self._settings = settings
        self._packed: dict[tuple[int, range], PackedBlock] = {}  # by epoch and block, the oldest first
        self._span: ShuffleSpan | None = None
        self._block_starts: list[int] = []  # of that span, sorted
        self._blocks: list[PackedBlock] = []  # likewise

    def rows(self, span: ShuffleSpan, numbers: list[int]) -> list[list[list[int]]]:
        """Return the pieces of each of these rows, which all lie in that span."""
        if span != self._span:
            self._waiter.while_holding(span.shards, partial(self._open, span))
        rows = []
        for number in numbers:
            at = bisect_right(self._block_starts, number) - 1
            rows.append(self._blocks[at].row(number - self._block_starts[at]))
        return rows

    def _open(self, span: ShuffleSpan) -> None:
        blocks = sorted(span.blocks, key=lambda block: block.start)
        self._blocks = [self._pack(span.epoch, block) for block in blocks]
        self._block_starts = [block.start for block in blocks]
        self._span = span

    def prepare(self, upcoming: ShuffleSpan, share: float) -> None:
        """Pack a few more blocks of the span, until that share of them is packed. This never waits or holds a shard."""
        due = upcoming.blocks[: round(share * len(upcoming.blocks))]
        missing = [block for block in due if (upcoming.epoch, block) not in self._packed]
        for block in missing[:_MOST_PREPARED_AT_ONCE]:
            if self._is_on_disk(block):
                with suppress(SharderError, OSError):  # evicted meanwhile, or damage that is reported when it matters
                    self._pack(upcoming.epoch, block)

    def _is_on_disk(self, block: range) -> bool:
        stream, seq_len = self._stream, self._settings.seq_len
        shards = stream.shards_under(range(block.start * seq_len, block.stop * seq_len + 1))
        return all(stream.files.path(at).exists() for at in shards)

    def _pack(self, epoch: int, block: range) -> PackedBlock:
        if (epoch, block) not in self._packed:
            seq_len = self._settings.seq_len
            inputs = range(block.start * seq_len, block.stop * seq_len)
            delimiters = delimiters_in(self._stream, inputs)
            key = f"{self._settings.seed} {epoch} block {block.start}"
            self._packed[epoch, block] = pack(inputs, delimiters, seq_len, key)
            if len(self._packed) > _MOST_KEPT:
                del self._packed[next(iter(self._packed))]
        return self._packed[epoch, block]
