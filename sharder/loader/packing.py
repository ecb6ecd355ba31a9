"""Pack the documents of a block into full rows, so that few documents are cut.

Each document is divided into zero or more full rows, and one *part* of 1 to `seq_len` tokens. A document that fits in a
row consists only of its part. The rows are filled one at a time with whole parts, and exactly where the sizes allow.
The few parts that are left over are then cut up to fill the gaps. So there is no padding, no token is lost, and a block
has as many rows as it has windows.

A *piece* is a run of consecutive tokens in a row. A piece that does not start with a delimiter is always first in its
row. So the boundaries between documents can be found from x alone.

A block of single sentences has over 150,000 documents. So only `_RowFiller` loops over the parts in Python, and it
handles only their sizes. Everything else works on whole arrays.

`pack` does not read any files, and its result is a released format (see docs/reference/format.md). `PackedRows` packs
the blocks that a FolderReader needs, and caches them while their block group is served.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.loader.order import BLOCKS_PER_GROUP, Int64Array, Settings, ShuffleSpan, permute
from sharder.loader.shards import delimiters_in
from sharder.loader.stream import Stream
from sharder.loader.waiter import ShardWaiter

# The cache fits two block groups, and the single row that can come before each of them.
_MOST_KEPT = 2 * BLOCKS_PER_GROUP + 2
_MOST_PREPARED_AT_ONCE = 2


class _Pieces(NamedTuple):
    """Hold the stream offset, the number of inputs and the row of some pieces."""

    starts: Int64Array
    sizes: Int64Array
    rows: Int64Array

    def where(self, mask: NDArray[np.bool_]) -> "_Pieces":
        chosen = np.flatnonzero(mask)
        return _Pieces(self.starts[chosen], self.sizes[chosen], self.rows[chosen])


@dataclass(frozen=True)
class PackedBlock:
    """Hold the packed rows of one block."""

    # Each line is a piece: the offset of its first token in the stream, and its number of inputs.
    pieces: Int64Array
    bounds: NDArray[np.int32]  # Each line is a row: the start and the stop of its lines in `pieces`.

    def row(self, number: int) -> list[list[int]]:
        start, stop = self.bounds[number].tolist()
        pieces: list[list[int]] = self.pieces[start:stop].tolist()
        return pieces


def pack(inputs: range, delimiters: Int64Array, seq_len: int, key: str) -> PackedBlock:
    """Pack one block, and return its rows.

    `inputs` is the block's range of tokens, and its length must be a multiple of `seq_len`. `delimiters` contains the
    offsets at which documents start. `key` selects the shuffle of the documents.
    """
    edges = np.concatenate([delimiters, [inputs.stop]])
    starts, lengths = _shuffled_documents(edges, seq_len, key)
    num_full_rows = (lengths - 1) // seq_len
    sizes = lengths - num_full_rows * seq_len
    # The tokens before the first delimiter are the end of an earlier document. They are used to fill gaps, like a part
    # that is left over.
    opening_full_rows, opening_size = divmod(int(edges[0]) - inputs.start, seq_len)
    num_rows = (int(sizes.sum()) + opening_size) // seq_len
    rows, gaps = _choose_rows(sizes, num_rows, seq_len)

    # A part is the start of its document, unless it is moved to the front of its row. Then it is the document's end.
    long = np.flatnonzero(num_full_rows)
    is_moved = _moved_parts(long, rows, gaps)
    parts = _Pieces(np.where(is_moved, starts + lengths - sizes, starts), sizes, rows)
    full_starts = _runs(
        np.append(inputs.start + opening_size, np.where(is_moved[long], starts[long], starts[long] + sizes[long])),
        np.append(opening_full_rows, num_full_rows[long]),
        step=seq_len,
    )
    full_rows = _Pieces(full_starts, np.full_like(full_starts, seq_len), num_rows + np.arange(len(full_starts)))

    is_spare = rows == num_rows
    fillers = _fill_gaps(gaps, np.append(inputs.start, starts[is_spare]), np.append(opening_size, sizes[is_spare]))
    return _in_stream_order([fillers, parts.where(is_moved), parts.where(~is_moved & ~is_spare), full_rows])


def _shuffled_documents(edges: Int64Array, seq_len: int, key: str) -> tuple[Int64Array, Int64Array]:
    """Return the starts and the lengths of the documents, in shuffled order.

    Documents that fit in a row come first, so that most of the documents that are cut are long ones.
    """
    lengths = np.diff(edges)
    order = permute(range(len(lengths)), len(lengths), key)
    is_long = (lengths > seq_len)[order]
    order = np.concatenate([order[~is_long], order[is_long]])
    return edges[order], lengths[order]


def _choose_rows(sizes: Int64Array, num_rows: int, seq_len: int) -> tuple[Int64Array, Int64Array]:
    """Return the row of each part, and the free space in each row. A part that is left over has the row `num_rows`."""
    filler = _RowFiller(sizes, seq_len)
    filler.fill(num_rows)
    taken = np.append(np.fromiter(filler.taken, np.int64), filler.remaining())
    taken_rows = np.repeat(np.arange(num_rows + 1), np.diff(np.array([0, *filler.row_ends, len(sizes)])))
    # Among parts of one size, the lowest number is taken first. So sorting both lists by size matches them up.
    rows = np.empty(len(sizes), np.int64)
    rows[_stable_order(sizes)] = taken_rows[_stable_order(taken)]
    return rows, np.array(filler.gaps, np.int64)


class _RowFiller:
    """Choose the sizes of the parts for each row, by the five rules in step 4 of the packed order."""

    def __init__(self, sizes: Int64Array, seq_len: int) -> None:
        self.taken: list[int] = []  # These are the sizes of the parts that have been chosen, row after row.
        self.row_ends: list[int] = []  # This is where each row ends in `taken`.
        self.gaps: list[int] = []  # This is the free space in each row.
        self._seq_len = seq_len
        self._half = seq_len // 2
        counts = np.bincount(sizes, minlength=seq_len + 1)
        self._counts: list[int] = counts.tolist()  # This is the number of remaining parts of each size.
        self._in_order: Iterator[int] = iter(sizes.tolist())
        # For each size, this many of the next parts in `_in_order` have already been taken by another rule.
        self._to_skip = [0] * (seq_len + 1)
        # These are sets of sizes, stored as bits, so that one AND finds every pair of sizes with a given sum.
        self._present = _as_bits(counts > 0)
        self._mirrored = _as_bits(counts[::-1] > 0)

    def remaining(self) -> Int64Array:
        """Return the sizes of the parts that are in no row."""
        return np.repeat(np.arange(self._seq_len + 1), self._counts)

    def fill(self, num_rows: int) -> None:
        while rows_left := num_rows - len(self.gaps):
            largest = self._present.bit_length() - 1
            if largest > self._half and self._counts[self._seq_len - largest]:
                self._fill_with_pairs(largest, self._seq_len - largest, rows_left)
            else:
                self._fill_one_row()

    def _fill_with_pairs(self, large: int, small: int, most_rows: int) -> None:
        """Fill as many rows as possible with one part of each size. Rules 2 and 3 would choose the same, row by row."""
        count = min(self._counts[large], self._counts[small], most_rows)
        self.row_ends += range(len(self.taken) + 2, len(self.taken) + 2 * count + 1, 2)
        self.gaps += [0] * count
        self.taken += [large, small] * count
        self._remove(large, count)
        self._remove(small, count)

    def _fill_one_row(self) -> None:
        space = self._seq_len
        while space and self._present:
            largest = self._present.bit_length() - 1
            if largest < self._half < space:
                space = self._take_in_order(space)
                continue
            if space == self._seq_len:
                size, count = largest, 1
            elif space > 2 * largest:  # Rule 5 takes the largest size, until two parts could fill the space.
                size, count = largest, min(self._counts[largest], (space - 1) // largest - 1)
            else:
                size, count = self._best_size_for(space), 1
            if not size:
                break
            self.taken += [size] * count
            self._remove(size, count)
            space -= size * count
        self.row_ends.append(len(self.taken))
        self.gaps.append(space)

    def _take_in_order(self, space: int) -> int:
        """Take parts in their shuffled order until at most half of the row is free (rule 1). Return the free space."""
        to_skip, counts, taken, half = self._to_skip, self._counts, self.taken, self._half
        for size in self._in_order:
            if to_skip[size]:
                to_skip[size] -= 1
                continue
            taken.append(size)
            counts[size] -= 1
            if not counts[size]:
                self._forget(size)
            space -= size
            if space <= half:
                break
        return space

    def _best_size_for(self, space: int) -> int:
        """Return the size that rules 3 to 5 choose for this free space, or 0 if no part fits."""
        if self._counts[space]:
            return space
        if pairs := self._present & (self._mirrored >> (self._seq_len - space)):
            size = pairs.bit_length() - 1
            if 2 * size != space or self._counts[size] > 1:  # A part cannot be paired with itself.
                return size
        fitting = self._present & ((2 << space) - 1)
        return fitting.bit_length() - 1 if fitting else 0

    def _remove(self, size: int, count: int) -> None:
        """Remove the `count` parts of this size that have the lowest numbers."""
        self._to_skip[size] += count
        self._counts[size] -= count
        if not self._counts[size]:
            self._forget(size)

    def _forget(self, size: int) -> None:
        self._present ^= 1 << size
        self._mirrored ^= 1 << (self._seq_len - size)


def _as_bits(flags: NDArray[np.bool_]) -> int:
    """Return an integer in which bit i is `flags[i]`."""
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _moved_parts(long: NDArray[np.intp], rows: Int64Array, gaps: Int64Array) -> NDArray[np.bool_]:
    """Return a mask of the parts that move to the front: the last part of a long document in each row without a gap.

    `long` contains the numbers of the documents that are longer than a row.
    """
    last_long = np.full(len(gaps) + 1, -1)  # The extra entry is for the parts that are left over.
    np.maximum.at(last_long, rows[long], long)
    candidates = last_long[:-1][gaps == 0]
    is_moved = np.zeros(len(rows), bool)
    is_moved[candidates[candidates >= 0]] = True
    return is_moved


def _fill_gaps(gaps: Int64Array, starts: Int64Array, sizes: Int64Array) -> _Pieces:
    """Cut the spare parts, which have these starts and sizes, into pieces that fill the gaps in order.

    Imagine the spare parts end to end, beside the gaps end to end. A piece ends wherever a part or a gap ends.
    """
    part_ends, gap_ends = np.cumsum(sizes), np.cumsum(gaps)
    cuts = np.union1d(part_ends, np.append(0, gap_ends[gaps > 0]))
    parts, rows = np.searchsorted(part_ends, cuts[1:]), np.searchsorted(gap_ends, cuts[1:])
    return _Pieces((starts + sizes - part_ends)[parts] + cuts[:-1], np.diff(cuts), rows)


def _in_stream_order(kinds: list[_Pieces]) -> PackedBlock:
    """Return a block with all these pieces, in which the rows are sorted by the offset of their first token.

    The pieces within a row keep the order in which they are given.
    """
    starts, sizes, rows = map(np.concatenate, zip(*kinds, strict=True))
    by_row = _stable_order(rows)
    pieces = np.stack([starts[by_row], sizes[by_row]], axis=1)
    counts = np.bincount(rows)
    stops = np.cumsum(counts)
    bounds = np.stack([stops - counts, stops], axis=1).astype(np.int32)
    return PackedBlock(pieces, bounds.take(np.argsort(pieces[bounds[:, 0], 0]), axis=0))


def _stable_order(values: Int64Array) -> NDArray[np.intp]:
    """Return the indices that sort these values, none of which is negative. Equal values keep their order."""
    # numpy sorts 16-bit integers in linear time.
    return np.argsort(values.astype(np.min_scalar_type(values.max(initial=0))), kind="stable")


def _runs(firsts: NDArray[np.int64], counts: NDArray[np.int64], step: int = 1) -> NDArray[np.int64]:
    """Return `counts[i]` numbers, `step` apart, starting at each `firsts[i]`.

    For example, firsts of [10, 20] and counts of [3, 1] give [10, 11, 12, 20].
    """
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    runs: NDArray[np.int64] = np.repeat(firsts, counts) + step * places
    return runs


class PackedRows:
    """Return the pieces of any packed row, and pack a block when the first of its rows is needed.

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
        self._blocks: list[range] = []  # These are the blocks of `_span`, in ascending order.
        self._block_starts: list[int] = []
        self._packed_blocks: list[PackedBlock | None] = []  # A block that is not packed yet has None.

    def rows(self, span: ShuffleSpan, numbers: list[int]) -> list[list[list[int]]]:
        """Return the pieces of each of these rows. All the rows must be in `span`."""
        if span != self._span:
            self._open(span)
        rows = []
        for number in numbers:
            at = bisect_right(self._block_starts, number) - 1
            if (packed := self._packed_blocks[at]) is None:
                pack_block = partial(self._pack, span.epoch, self._blocks[at])
                packed = self._packed_blocks[at] = self._waiter.while_holding(span.shards, pack_block)
            rows.append(packed.row(number - self._block_starts[at]))
        return rows

    def _open(self, span: ShuffleSpan) -> None:
        self._blocks = sorted(span.blocks, key=lambda block: block.start)
        self._block_starts = [block.start for block in self._blocks]
        self._packed_blocks = [self._packed.get((span.epoch, block)) for block in self._blocks]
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
