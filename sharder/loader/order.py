"""Work out which row is served at each position. Nothing here reads a file.

`Order` does that for one folder, and `Schedule` for a mix of folders.

All of this is a released format (docs/reference/format.md). Changing it changes what every saved seed means. It has
four parts.

**The permutation** has any length and needs O(1) memory. It is a Feistel network with cycle walking.

**Groups of shards.** An epoch goes through a split's shards in order, a group at a time, and windows are shuffled
within a group. A window belongs to the group that holds its last token, so adding shards never changes a full group.
With groups of two, and five shards:

    shards    0  1 | 2  3 | 4 || 0  1 | 2  3 | 4 || ...
    epoch     0               || 1               || 2

Suppose that the run is saved within shard 4 of epoch 1, and restored when the split has seven shards. The group that
it has begun keeps its end, the new shards follow in the same epoch, and later epochs have the usual groups:

    shards    0  1 | 2  3 | 4 || 0  1 | 2  3 | 4 | 5 | 6 || 0  1 | 2  3 | 4  5 | 6 || ...

**Block groups.** In a packed run, a window's number stands for a packed row. Rows are packed a *block* at a time:
consecutive windows with about four million tokens. A whole split would take minutes to pack, so the blocks of a group
of shards are shuffled and divided into *block groups* of up to 32. Rows are shuffled within one block group at a time.

    blocks          0  1  2  3  4  5  6  7  8
    block groups    5 0 3 | 7 2 4 | 1 6 8          with groups of three

**The schedule** says which folder of a mix serves each position: exactly in proportion, and as evenly as possible.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sharder.errors import UsageError
from sharder.format.layout import splitmix
from sharder.options import whole_number
from sharder.units import divide_up

_ROUNDS = 8

BLOCKS_PER_GROUP = 32
_BLOCK_TOKENS = 1 << 22  # in smaller ones, fewer rows can be filled to the brim
_FEWEST_BLOCK_ROWS = 256  # each block's end cuts one document
_MOST_BLOCK_ROWS = 16_384

_PAGE_POSITIONS = 4096  # permuted at a time, because numpy takes hardly longer for those than for one


def _lowest(values: NDArray[np.uint64], num_bits: int) -> NDArray[np.uint64]:
    return values & np.uint64((1 << num_bits) - 1)


def permute(indices: range, length: int, key: str) -> NDArray[np.int64]:
    """Return where each of the indices goes, among `length` places."""
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8", _ROUNDS)
    num_bits = max(2, (length - 1).bit_length())
    values = np.arange(indices.start, indices.stop, dtype=np.uint64)
    walking = np.arange(len(values))
    while len(walking):
        current, low_bits = values[walking], num_bits // 2
        for round_key in round_keys:
            high_bits = num_bits - low_bits
            low = _lowest(current, low_bits)
            high = _lowest((current >> np.uint64(low_bits)) ^ splitmix(low ^ round_key), high_bits)
            current, low_bits = (low << np.uint64(high_bits)) | high, high_bits
        values[walking] = current
        walking = walking[current >= length]
    return values.astype(np.int64)


@dataclass(frozen=True)
class Boundaries:
    """Where a split's shards begin. Those that are not made yet are taken to be full."""

    starts: Sequence[int]  # each known shard's first token, and then their total
    shard_size: int
    seq_len: int

    def first_token(self, shard: int) -> int:
        num_known = len(self.starts) - 1
        if shard <= num_known:
            return self.starts[shard]
        return self.starts[-1] + (shard - num_known) * self.shard_size

    def shard_at(self, token: int) -> int:
        if token < self.starts[-1]:
            return bisect_right(self.starts, token) - 1
        return len(self.starts) - 1 + (token - self.starts[-1]) // self.shard_size

    def windows_before(self, shard: int) -> int:
        """Return how many windows end before this shard."""
        return max(0, self.first_token(shard) - 1) // self.seq_len

    def shards_under(self, window: int) -> range:
        first_token = window * self.seq_len
        return range(self.shard_at(first_token), self.shard_at(first_token + self.seq_len) + 1)


@dataclass(frozen=True)
class Group:
    """One group of shards in one epoch. It has as many positions as windows."""

    epoch: int
    shards: range
    windows: range
    positions: range


@dataclass(frozen=True)
class Growth:
    """A run was restored at `position` on a longer split. What it had served until then was of `shards` shards."""

    position: int
    shards: int


class WholeSplit:
    """Each epoch is one group of all the shards."""

    def __init__(self, boundaries: Boundaries, num_shards: int) -> None:
        self._shards = range(num_shards)
        self._windows = range(boundaries.windows_before(num_shards))

    def group_at(self, position: int) -> Group:
        epoch = position // len(self._windows)
        start = epoch * len(self._windows)
        return Group(epoch, self._shards, self._windows, range(start, start + len(self._windows)))

    def num_shards_relied_on(self, position: int) -> int:
        return len(self._shards)


@dataclass(frozen=True)
class _Era:
    """The positions between two growths, during which the split has one length."""

    num_shards: int | None  # None if its end is not known yet
    first_epoch: int = 0  # the one that is under way when the era begins
    epoch_start: int = 0  # the position at which that epoch began
    early_ends: tuple[int, ...] = ()  # in that epoch, a group also ends before each of these shards


class ShardGroups:
    """Each epoch takes the shards in order, `group_size` at a time.

    While `num_shards` is None, the split goes on without end. That gives the same groups as any real end does, up to
    the one that the end falls in.
    """

    def __init__(
        self, boundaries: Boundaries, group_size: int, num_shards: int | None, growths: Sequence[Growth]
    ) -> None:
        self._boundaries = boundaries
        self._group_size = group_size
        self._growths = growths
        lengths = [*(growth.shards for growth in growths), num_shards]
        self._eras = [_Era(lengths[0])]
        for growth, length in zip(growths, lengths[1:], strict=True):
            self._eras.append(self._era_after(self._eras[-1], growth.position, length))

    def group_at(self, position: int) -> Group:
        return self._group_in(self._era_at(position), position)

    def num_shards_relied_on(self, position: int) -> int:
        """Return how many shards decide the order before this position. Later ones need not exist."""
        if position == 0:
            return 1
        era = self._era_at(position - 1)
        group = self._group_in(era, position - 1)
        if group.epoch > era.first_epoch:  # it has come round the end
            assert era.num_shards
            num_shards = era.num_shards
        else:
            num_shards = group.shards.stop
        return max([num_shards, *(growth.shards for growth in self._growths)])

    def _era_at(self, position: int) -> _Era:
        return self._eras[bisect_right(self._growths, position, key=lambda growth: growth.position)]

    def _era_after(self, before: _Era, position: int, num_shards: int | None) -> _Era:
        begun = self._group_in(before, position - 1)
        early_ends = before.early_ends if begun.epoch == before.first_epoch else ()
        epoch_start = begun.positions.start - begun.windows.start
        return _Era(num_shards, begun.epoch, epoch_start, (*early_ends, begun.shards.stop))

    def _group_in(self, era: _Era, position: int) -> Group:
        epoch, epoch_start = era.first_epoch, era.epoch_start
        if era.num_shards is not None:
            num_windows = self._boundaries.windows_before(era.num_shards)
            num_rounds = (position - epoch_start) // num_windows
            epoch += num_rounds
            epoch_start += num_rounds * num_windows
        # Before shuffling, an epoch's n-th position has the n-th window.
        shards = self._shards_grouped_with(self._boundaries.shards_under(position - epoch_start)[-1], era, epoch)
        windows = range(self._boundaries.windows_before(shards.start), self._boundaries.windows_before(shards.stop))
        return Group(epoch, shards, windows, range(epoch_start + windows.start, epoch_start + windows.stop))

    def _shards_grouped_with(self, shard: int, era: _Era, epoch: int) -> range:
        start = shard - shard % self._group_size
        stop = start + self._group_size
        if era.num_shards is not None:
            stop = min(stop, era.num_shards)
        if epoch == era.first_epoch:
            for end in era.early_ends:
                if end <= shard:
                    start = max(start, end)
                else:
                    stop = min(stop, end)
        return range(start, stop)


def _block_group_at(turn: int, windows: range, seq_len: int, key: str | None) -> tuple[int, range, tuple[range, ...]]:
    """Return the block group that serves this turn of the windows: its number, its turns and its blocks.

    Turns count from 0. A block's rows have the numbers of its windows. With no key, the blocks come in order.
    """
    block_rows = min(max(_BLOCK_TOKENS // seq_len, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    num_blocks = max(1, len(windows) // block_rows)
    num_groups = divide_up(num_blocks, BLOCKS_PER_GROUP)
    place = min(turn // block_rows, num_blocks - 1)
    group = ((place + 1) * num_groups - 1) // num_blocks
    places = range(group * num_blocks // num_groups, (group + 1) * num_blocks // num_groups)

    # The last block also has the windows that fill no further one. It stays last, so that the others are alike.
    last = num_blocks - 1
    movable = range(places.start, min(places.stop, last))
    numbers = movable if key is None else permute(movable, last, f"{key} blocks").tolist()
    blocks = [windows[number * block_rows : (number + 1) * block_rows] for number in numbers]
    if last in places:
        blocks.append(windows[last * block_rows :])
    first_turn = places.start * block_rows
    return group, range(first_turn, first_turn + sum(map(len, blocks))), tuple(blocks)


@dataclass(frozen=True)
class Settings:
    """The loader's arguments that decide the order. A saved state holds them under these names."""

    seq_len: int
    seed: int
    shuffle: bool
    shuffle_group: int | None
    pack: bool = False

    @classmethod
    def checked(
        cls, split: str, seq_len: int, seed: int, shuffle: bool | None, shuffle_group: int | None, pack: bool
    ) -> Self:
        shuffle = split == "train" if shuffle is None else truth_value(shuffle, "shuffle")
        group = None
        if shuffle and shuffle_group is not None:
            group = whole_number(shuffle_group, "shuffle_group", 1)
        seq_len, seed = whole_number(seq_len, "seq_len", 1), whole_number(seed, "seed", 0)
        return cls(seq_len, seed, shuffle, group, truth_value(pack, "pack"))

    @property
    def group_size(self) -> int | None:
        """How many shards are read at a time, or None for the whole split."""
        return self.shuffle_group if self.shuffle else 1


def truth_value(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):  # the text "False" would count as true
        raise UsageError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


@dataclass(frozen=True)
class ShuffleSpan:
    """Consecutive positions whose windows are shuffled together, and all lie within the same shards."""

    epoch: int
    positions: range
    shards: range
    blocks: tuple[range, ...]  # its windows. A block group has several, all of one length but the last
    key: str | None = None  # None to serve them in order

    def windows(self, turns: range) -> list[int]:
        """Return the windows that are served at these turns of the span, which count from 0."""
        if self.key is None:
            places = np.arange(turns.start, turns.stop, dtype=np.int64)
        else:
            places = permute(turns, len(self.positions), self.key)
        starts, block_rows = np.array([block.start for block in self.blocks], np.int64), len(self.blocks[0])
        numbers = np.minimum(places // block_rows, len(self.blocks) - 1)
        windows: list[int] = (starts[numbers] + places - numbers * block_rows).tolist()
        return windows


class Order:
    """The order of one split, as a pure function of its settings and its shards' sizes.

    `num_shards` is None while the split's end is not known, which needs an order that reads a group at a time.
    """

    def __init__(
        self, settings: Settings, boundaries: Boundaries, num_shards: int | None, growths: Sequence[Growth] = ()
    ) -> None:
        self._settings = settings
        self._boundaries = boundaries
        self.groups: WholeSplit | ShardGroups
        if settings.group_size is None:
            assert num_shards is not None
            self.groups = WholeSplit(boundaries, num_shards)
        else:
            self.groups = ShardGroups(boundaries, settings.group_size, num_shards, growths)
        self._page_positions = range(0)
        self._page_windows: list[int] = []

    def span_at(self, position: int) -> ShuffleSpan:
        """Return the span that holds this position: a group of shards, or in a packed run a block group.

        A later group's first window begins in the shard before. It is served first, as a span by itself, so that
        that shard can then go.
        """
        settings, group = self._settings, self.groups.group_at(position)
        positions, windows = group.positions, group.windows
        if group.shards.start > 0:
            if position == positions.start:
                return ShuffleSpan(
                    group.epoch, positions[:1], self._boundaries.shards_under(windows[0]), (windows[:1],)
                )
            positions, windows = positions[1:], windows[1:]
        key = f"{settings.seed} {group.epoch} {group.shards.start}" if settings.shuffle else None
        if not settings.pack:
            return ShuffleSpan(group.epoch, positions, group.shards, (windows,), key)
        number, turns, blocks = _block_group_at(position - positions.start, windows, settings.seq_len, key)
        span_key = key and f"{key} hand {number}"  # the word is part of the released order
        return ShuffleSpan(group.epoch, positions[turns.start : turns.stop], group.shards, blocks, span_key)

    def windows(self, span: ShuffleSpan, positions: range) -> list[int]:
        """Return the window of each of these positions in the span, or in a packed run its row."""
        found: list[int] = []
        position = positions.start
        while position < positions.stop:
            if position not in self._page_positions:
                start = (position - span.positions.start) // _PAGE_POSITIONS * _PAGE_POSITIONS
                turns = range(start, min(start + _PAGE_POSITIONS, len(span.positions)))
                self._page_windows = span.windows(turns)
                self._page_positions = span.positions[turns.start : turns.stop]
            page_start = self._page_positions.start
            found += self._page_windows[position - page_start : positions.stop - page_start]
            position = self._page_positions.stop
        return found


def whole_weights(weights: Sequence[object]) -> tuple[int, ...]:
    """Return the same proportions in lowest terms: 0.7 and 0.3 become 7 and 3."""
    if not all(map(_is_weight, weights)) or not any(weights):
        raise UsageError(
            "A mix needs a positive weight or 0 for each folder, and not 0 for all. A positive one must lie between "
            f"1e-9 and 1e18; got {list(weights)}."
        )
    fractions = [Fraction(str(weight)).limit_denominator(10**9) for weight in weights]
    scale = math.lcm(*(each.denominator for each in fractions))
    numbers = [int(each * scale) for each in fractions]
    if (total := sum(numbers) // math.gcd(*numbers)) >= 2**62:  # unrelated irrational weights
        return tuple(max(1, round(each / sum(fractions) * 10**12)) if each else 0 for each in fractions)
    return tuple(number * total // sum(numbers) for number in numbers)


def _is_weight(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return float(value) == 0 or 1e-9 < float(value) < 1e18


def _counts(weights: Sequence[int], position: int) -> list[int]:
    """Count each folder's rows among the first `position`. Each takes its share of what earlier folders left."""
    served = []
    positions_left, weight_left = position, sum(weights)
    for weight in weights:
        share = divide_up(positions_left * weight, weight_left) if weight else 0
        served.append(share)
        positions_left -= share
        weight_left -= weight
    return served


@dataclass(frozen=True)
class Phase:
    """The weights from one position on."""

    position: int
    weights: tuple[int, ...]


class Schedule:
    """A run's weights over time. The first phase has those that it was opened with, even if they were changed at 0.

    Each phase takes its turns as if its weights had held from the start. If it began its pattern afresh, weights that
    change at every step would always round in favour of the first folder.
    """

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = tuple(phases)
        # For each phase and folder: the positions that it has really served, less those that these weights would give.
        self._leads = [[0] * len(phases[0].weights)]
        for before, phase in pairwise(phases):
            self._leads.append(_lead_after(self._leads[-1], before.weights, phase))

    def _number_at(self, position: int) -> int:
        return bisect_right(self.phases, position, key=lambda phase: phase.position) - 1

    def weights_at(self, position: int) -> tuple[int, ...]:
        return self.phases[self._number_at(position)].weights

    def counts(self, position: int) -> list[int]:
        """Return how many of the positions before this one each folder serves."""
        number = self._number_at(position)
        due = _counts(self.phases[number].weights, position)
        return [lead + count for lead, count in zip(self._leads[number], due, strict=True)]

    def turns(self, positions: range) -> list[int]:
        """Return the folder of each position."""
        found, before = [], self.counts(positions.start)
        for position in positions:
            after = self.counts(position + 1)
            found.append(next(at for at, count in enumerate(after) if count > before[at]))
            before = after
        return found

    def changed(self, position: int, weights: tuple[int, ...]) -> "Schedule":
        """Return a schedule that has these weights from this position on."""
        if weights == self.weights_at(position):
            return self
        earlier = [self.phases[0], *(phase for phase in self.phases[1:] if phase.position < position)]
        if earlier[-1].weights == weights:
            return Schedule(earlier)
        return Schedule([*earlier, Phase(position, weights)])

    def with_folders(self, num_folders: int) -> "Schedule":
        """Return a schedule for this many folders, in which the added ones have always had the weight 0."""
        zeros = (0,) * (num_folders - len(self.phases[0].weights))
        return Schedule([Phase(phase.position, phase.weights + zeros) for phase in self.phases])


def _lead_after(leads: list[int], weights_before: tuple[int, ...], phase: Phase) -> list[int]:
    by_old, by_new = _counts(weights_before, phase.position), _counts(phase.weights, phase.position)
    return [lead + old - new for lead, old, new in zip(leads, by_old, by_new, strict=True)]
