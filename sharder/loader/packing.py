"""Laying a block's documents into full rows, so that few are cut.

A document is some full rows and a *part* of 1 to `seq_len` tokens: one that fits in a row is just its part. Rows are
filled one by one with whole parts, completely where the sizes allow. The few parts that are left over are then cut up
to close the gaps. So there is no padding, no token is lost, and a block has as many rows as it has windows.

A piece that does not begin at a delimiter is always first in its row, so the documents can be told apart from x alone.

`pack` reads no file, and its result is a released format (docs/reference/format.md). PackedRows packs the blocks that a
folder
reader needs, and keeps them while their block group is served.
"""

from bisect import bisect_right
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.loader.order import BLOCKS_PER_GROUP, Settings, ShuffleSpan, permute
from sharder.loader.shards import delimiters_in
from sharder.loader.stream import Stream
from sharder.loader.waiter import ShardWaiter

Piece = tuple[int, int]  # its first token in the stream, and how many inputs it has

_MOST_KEPT = 2 * BLOCKS_PER_GROUP + 2  # two block groups, and the single row that can come before each
_MOST_PREPARED_AT_ONCE = 2


@dataclass(frozen=True)
class PackedBlock:
    """The rows of one block."""

    pieces: NDArray[np.int64]  # a line for each Piece, row after row
    first_pieces: NDArray[np.int64]  # of each row, and then their total

    def row(self, number: int) -> list[list[int]]:
        pieces: list[list[int]] = self.pieces[self.first_pieces[number] : self.first_pieces[number + 1]].tolist()
        return pieces


def pack(inputs: range, delimiters: NDArray[np.int64], seq_len: int, key: str) -> PackedBlock:
    """Pack a block. `inputs` are the tokens of a whole number of rows, and `delimiters` are where documents begin."""
    edges = np.concatenate([delimiters, [inputs.stop]])
    starts, lengths = _shuffled_documents(edges, seq_len, key)
    sizes = (lengths - 1) % seq_len + 1
    # What comes before the first delimiter is the end of an earlier document. It counts as left over.
    opening_full_rows, opening_size = divmod(int(edges[0]) - inputs.start, seq_len)

    unplaced = _UnplacedParts(sizes.tolist(), seq_len)
    chosen = [unplaced.take_row() for _ in range((int(sizes.sum()) + opening_size) // seq_len)]

    heads = list(zip(starts.tolist(), sizes.tolist(), strict=True))
    spare = deque(heads[number] for number in unplaced.remaining())
    if opening_size:
        spare.appendleft((inputs.start, opening_size))
    rests = lengths - sizes  # what the long documents have beside their parts
    rows, part_is_last = _lay_out(chosen, heads, rests.tolist(), spare, seq_len)

    opening_starts = inputs.start + opening_size + seq_len * np.arange(opening_full_rows)
    full_row_starts = _runs(np.where(part_is_last, starts, starts + sizes), rests // seq_len, step=seq_len)
    return _in_stream_order(rows, np.concatenate([opening_starts, full_row_starts]), seq_len)


def _shuffled_documents(
    edges: NDArray[np.int64], seq_len: int, key: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the documents' starts and lengths. Short ones come first, so that mostly long ones get cut."""
    lengths = np.diff(edges)
    order = permute(range(len(lengths)), len(lengths), key)
    order = order[np.argsort(lengths[order] > seq_len, kind="stable")]
    return edges[order], lengths[order]


class _UnplacedParts:
    """The parts that have no row yet, by the numbers of their documents. Of equal ones it gives the lowest number."""

    def __init__(self, sizes: list[int], seq_len: int) -> None:
        self._sizes = sizes
        self._seq_len = seq_len
        self._is_taken = [False] * len(sizes)
        self._lowest = 0  # all below it are taken
        self._by_size: dict[int, list[int]] = {}
        for number in reversed(range(len(sizes))):
            self._by_size.setdefault(sizes[number], []).append(number)
        # Sets of sizes as bits, so that one AND finds every pair of sizes with a given sum.
        self._present = sum(1 << size for size in self._by_size)
        self._mirrored = sum(1 << (seq_len - size) for size in self._by_size)

    def take_row(self) -> list[int]:
        numbers = []
        space = self._seq_len
        while space and (size := self._best_size_for(space)):
            numbers.append(self._take(size))
            space -= size
        return sorted(numbers)

    def remaining(self) -> list[int]:
        return sorted(chain.from_iterable(self._by_size.values()))

    def _best_size_for(self, space: int) -> int | None:
        """Return the size of the part to add to a row, or None if no part fits."""
        largest_fitting = self._largest_up_to(space)
        if largest_fitting is None:
            return None
        half_a_row = self._seq_len // 2
        are_all_small = self._present >> half_a_row == 0
        if are_all_small and space > half_a_row:  # any will do, so chance decides
            return self._size_of_lowest()
        is_row_empty = space == self._seq_len
        if is_row_empty or largest_fitting == space:
            return largest_fitting
        return self._larger_of_a_pair(space) or largest_fitting

    def _largest_up_to(self, most: int) -> int | None:
        sizes = self._present & ((2 << most) - 1)
        return sizes.bit_length() - 1 if sizes else None

    def _size_of_lowest(self) -> int:
        while self._is_taken[self._lowest]:
            self._lowest += 1
        return self._sizes[self._lowest]

    def _larger_of_a_pair(self, space: int) -> int | None:
        """Return the largest size that fills the space exactly together with one other part."""
        pairs = self._present & (self._mirrored >> (self._seq_len - space))
        if not pairs:
            return None
        size = pairs.bit_length() - 1
        if 2 * size == space and len(self._by_size[size]) == 1:  # it cannot pair with itself
            return None
        return size

    def _take(self, size: int) -> int:
        number = self._by_size[size].pop()
        self._is_taken[number] = True
        if not self._by_size[size]:
            self._present ^= 1 << size
            self._mirrored ^= 1 << (self._seq_len - size)
        return number


def _lay_out(
    chosen: list[list[int]], heads: list[Piece], rests: list[int], spare: deque[Piece], seq_len: int
) -> tuple[list[list[Piece]], NDArray[np.bool_]]:
    """Return the pieces of each row, and for each document whether its part is its end.

    A long document's part is its last tokens where that piece can come first in the row, and else its first tokens,
    which `heads` has.
    """
    rows = []
    part_is_last = np.zeros(len(heads), bool)
    for numbers in chosen:
        row = [heads[number] for number in numbers]
        gap = seq_len - sum(size for _, size in row)
        if gap:
            row = _cut_off(spare, gap) + row
        elif rest := rests[numbers[-1]]:
            start, size = row.pop()
            row.insert(0, (start + rest, size))
            part_is_last[numbers[-1]] = True
        rows.append(row)
    return rows, part_is_last


def _cut_off(spare: deque[Piece], num_tokens: int) -> list[Piece]:
    """Take that many tokens from the front."""
    pieces = []
    while num_tokens:
        start, size = spare.popleft()
        if size > num_tokens:
            spare.appendleft((start + num_tokens, size - num_tokens))
            size = num_tokens
        pieces.append((start, size))
        num_tokens -= size
    return pieces


def _in_stream_order(rows: list[list[Piece]], starts_of_full_rows: NDArray[np.int64], seq_len: int) -> PackedBlock:
    """Sort all rows by their first token. They were made in order of the size of their parts."""
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(rows)), np.int64).reshape(-1, 2)
    full_rows = np.stack([starts_of_full_rows, np.full_like(starts_of_full_rows, seq_len)], axis=1)
    pieces = np.concatenate([flat, full_rows])
    counts = np.array([*map(len, rows), *[1] * len(full_rows)], np.int64)
    firsts = np.cumsum(counts) - counts
    order = np.argsort(pieces[firsts, 0])
    return PackedBlock(pieces[_runs(firsts[order], counts[order])], np.concatenate([[0], np.cumsum(counts[order])]))


def _runs(firsts: NDArray[np.int64], counts: NDArray[np.int64], step: int = 1) -> NDArray[np.int64]:
    """Return `counts[i]` numbers from each `firsts[i]`: [10, 20] and [3, 1] give [10, 11, 12, 20]."""
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    runs: NDArray[np.int64] = np.repeat(firsts, counts) + step * places
    return runs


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
