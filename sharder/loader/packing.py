"""Pack the documents of a block into full rows, so that few documents are cut.

Each document is divided into zero or more full rows, and one *part* of 1 to `seq_len` tokens. A document that fits in a
row consists only of its part. The rows are filled one at a time with whole parts, and exactly where the sizes allow.
The few parts that are left over are then cut up to fill the gaps. So there is no padding, no token is lost, and a block
has as many rows as it has windows.

A *piece* is a run of consecutive tokens in a row. A piece that does not start with a delimiter is always first in its
row. So the boundaries between documents can be found from x alone.

`pack` does not read any files, and its result is a released format (see docs/reference/format.md). `PackedRows` packs
the blocks that a FolderReader needs, and caches them while their block group is served.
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

Piece = tuple[int, int]  # A piece is the offset of its first token in the stream, and its number of inputs.

# The cache fits two block groups, and the single row that can come before each of them.
_MOST_KEPT = 2 * BLOCKS_PER_GROUP + 2
_MOST_PREPARED_AT_ONCE = 2


@dataclass(frozen=True)
class PackedBlock:
    """Hold the packed rows of one block."""

    pieces: NDArray[np.int64]  # This array has one Piece on each line, ordered by row.
    # This is the index in `pieces` of each row's first piece, followed by the total number of pieces.
    first_pieces: NDArray[np.int64]

    def row(self, number: int) -> list[list[int]]:
        pieces: list[list[int]] = self.pieces[self.first_pieces[number] : self.first_pieces[number + 1]].tolist()
        return pieces


def pack(inputs: range, delimiters: NDArray[np.int64], seq_len: int, key: str) -> PackedBlock:
    """Pack one block, and return its rows.

    `inputs` is the block's range of tokens, and its length must be a multiple of `seq_len`. `delimiters` contains the
    offsets at which documents start. `key` selects the shuffle of the documents.
    """
    edges = np.concatenate([delimiters, [inputs.stop]])
    starts, lengths = _shuffled_documents(edges, seq_len, key)
    sizes = (lengths - 1) % seq_len + 1
    # The tokens before the first delimiter are the end of an earlier document. They are used to fill gaps, like a part
    # that is left over.
    opening_full_rows, opening_size = divmod(int(edges[0]) - inputs.start, seq_len)

    unplaced = _UnplacedParts(sizes.tolist(), seq_len)
    chosen = [unplaced.take_row() for _ in range((int(sizes.sum()) + opening_size) // seq_len)]

    heads = list(zip(starts.tolist(), sizes.tolist(), strict=True))
    spare = deque(heads[number] for number in unplaced.remaining())
    if opening_size:
        spare.appendleft((inputs.start, opening_size))
    rests = lengths - sizes  # This is the number of tokens that each document has in full rows.
    rows, part_is_last = _lay_out(chosen, heads, rests.tolist(), spare, seq_len)

    opening_starts = inputs.start + opening_size + seq_len * np.arange(opening_full_rows)
    full_row_starts = _runs(np.where(part_is_last, starts, starts + sizes), rests // seq_len, step=seq_len)
    return _in_stream_order(rows, np.concatenate([opening_starts, full_row_starts]), seq_len)


def _shuffled_documents(
    edges: NDArray[np.int64], seq_len: int, key: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and the lengths of the documents, in shuffled order.

    Documents that fit in a row come first, so that most of the documents that are cut are long ones.
    """
    lengths = np.diff(edges)
    order = permute(range(len(lengths)), len(lengths), key)
    order = order[np.argsort(lengths[order] > seq_len, kind="stable")]
    return edges[order], lengths[order]


class _UnplacedParts:
    """Hold the parts that are not in a row yet, and choose the parts for each row.

    A part is identified by the number of its document. Among parts of the same size, the lowest number is chosen first.
    """

    def __init__(self, sizes: list[int], seq_len: int) -> None:
        self._sizes = sizes
        self._seq_len = seq_len
        self._is_taken = [False] * len(sizes)
        self._lowest = 0  # All parts with a lower number than this are taken.
        self._by_size: dict[int, list[int]] = {}
        for number in reversed(range(len(sizes))):
            self._by_size.setdefault(sizes[number], []).append(number)
        # These are sets of sizes, stored as bits, so that one AND finds every pair of sizes with a given sum.
        self._present = sum(1 << size for size in self._by_size)
        self._mirrored = sum(1 << (seq_len - size) for size in self._by_size)

    def take_row(self) -> list[int]:
        """Remove parts until no further part fits in one row, and return their numbers."""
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
        if are_all_small and space > half_a_row:  # Every part fits, so the shuffled order decides.
            return self._size_of_lowest()
        is_row_empty = space == self._seq_len
        if is_row_empty or largest_fitting == space:
            return largest_fitting
        return self._larger_of_a_pair(space) or largest_fitting

    def _largest_up_to(self, most: int) -> int | None:
        sizes = self._present & ((2 << most) - 1)
        return sizes.bit_length() - 1 if sizes else None

    def _size_of_lowest(self) -> int:
        """Return the size of the remaining part that has the lowest number."""
        while self._is_taken[self._lowest]:
            self._lowest += 1
        return self._sizes[self._lowest]

    def _larger_of_a_pair(self, space: int) -> int | None:
        """Return the largest size that fills the space exactly together with one other part, or None."""
        pairs = self._present & (self._mirrored >> (self._seq_len - space))
        if not pairs:
            return None
        size = pairs.bit_length() - 1
        if 2 * size == space and len(self._by_size[size]) == 1:  # A part cannot be paired with itself.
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
    """Return the pieces of each row, and a mask of the documents whose part is taken from their end.

    `heads` gives each part as the first tokens of its document. For a long document, the part is taken from the end
    instead, if that piece can come first in its row. Gaps are filled from `spare`.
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
    """Remove `num_tokens` tokens from the front of `spare`, and return them as pieces."""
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
    """Return a block with all the rows, sorted by the offset of their first token.

    The rows need sorting because they were created in order of the size of their parts.
    """
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(rows)), np.int64).reshape(-1, 2)
    full_rows = np.stack([starts_of_full_rows, np.full_like(starts_of_full_rows, seq_len)], axis=1)
    pieces = np.concatenate([flat, full_rows])
    counts = np.array([*map(len, rows), *[1] * len(full_rows)], np.int64)
    firsts = np.cumsum(counts) - counts
    order = np.argsort(pieces[firsts, 0])
    return PackedBlock(pieces[_runs(firsts[order], counts[order])], np.concatenate([[0], np.cumsum(counts[order])]))


def _runs(firsts: NDArray[np.int64], counts: NDArray[np.int64], step: int = 1) -> NDArray[np.int64]:
    """Return `counts[i]` numbers, `step` apart, starting at each `firsts[i]`.

    For example, firsts of [10, 20] and counts of [3, 1] give [10, 11, 12, 20].
    """
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    runs: NDArray[np.int64] = np.repeat(firsts, counts) + step * places
    return runs


class PackedRows:
    """Return the pieces of any packed row, and pack its block when it is needed.

    A few blocks of the next block group are packed with each batch, so that no batch has to wait for the whole group. A
    background thread would not help, because packing holds the GIL.
    """

    def __init__(self, stream: Stream, waiter: ShardWaiter, settings: Settings) -> None:
        self._stream = stream
        self._waiter = waiter
        self._settings = settings
        # The keys are the epoch and the block. The oldest entry comes first.
        self._packed: dict[tuple[int, range], PackedBlock] = {}
        self._span: ShuffleSpan | None = None
        self._block_starts: list[int] = []  # This is the first row of each block of `_span`, in ascending order.
        self._blocks: list[PackedBlock] = []  # These are the packed blocks of `_span`, in the same order.

    def rows(self, span: ShuffleSpan, numbers: list[int]) -> list[list[list[int]]]:
        """Return the pieces of each of these rows. All the rows must be in `span`."""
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
        """Pack a few more blocks of an upcoming span, unless `share` of its blocks are already packed.

        This never waits for a shard, and does not protect any shard from eviction.
        """
        due = upcoming.blocks[: round(share * len(upcoming.blocks))]
        missing = [block for block in due if (upcoming.epoch, block) not in self._packed]
        for block in missing[:_MOST_PREPARED_AT_ONCE]:
            if self._is_on_disk(block):
                # The shard may have been evicted just now. Any damage is reported later, when the rows are read.
                with suppress(SharderError, OSError):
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
