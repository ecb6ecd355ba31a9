"""Which group of shards each position falls in. Nothing here reads a file, and all of it is a released format.

An epoch goes through a split's shards in order, a group at a time. A window belongs to the group that holds its last
token, so adding shards never changes a full group. With groups of two, and five shards:

    shards    0  1 | 2  3 | 4 || 0  1 | 2  3 | 4 || ...
    epoch     0               || 1               || 2

Suppose that the run is saved within shard 4 of epoch 1, and restored when the split has seven shards. The group that
it has begun keeps its end, the new shards follow in the same epoch, and later epochs have the usual groups:

    shards    0  1 | 2  3 | 4 || 0  1 | 2  3 | 4 | 5 | 6 || 0  1 | 2  3 | 4  5 | 6 || ...
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass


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
