"""Which window is served at each position. Nothing here reads a file, and all of it is a released format.

An epoch goes through groups of shards in order. A window belongs to the group that holds its last token, so adding
shards never changes a full group. The whole-split shuffle is one group; reading in order is groups of one shard.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sharder.reading.permutation import permute

_BLOCK = 4096  # positions permuted at a time


@dataclass(frozen=True)
class Growth:
    """Up to `position`, the split had only `shards` shards."""

    position: int
    shards: int


@dataclass(frozen=True)
class Group:
    epoch: int
    shards: range
    windows: range
    positions: range


@dataclass(frozen=True)
class _Era:
    """The positions between two growths. `epoch` began at position `origin`, and has groups that end at `cuts`."""

    shards: int | None
    epoch: int = 0
    origin: int = 0
    cuts: tuple[int, ...] = ()


class Order:
    def __init__(
        self,
        starts: Sequence[int],  # each shard's first token, then the total
        seq_len: int,
        seed: int | None,  # None for reading in order
        group_size: int | None,  # None for the whole split
        growths: Sequence[Growth] = (),
        coming: int | None = None,  # the size of further shards, while the split's end is unknown
    ) -> None:
        self._starts, self._seq_len, self._seed, self._coming = starts, seq_len, seed, coming
        self._group_size = group_size or len(starts)
        self._changes = [growth.position for growth in growths]
        sizes = [*(growth.shards for growth in growths), None if coming else len(starts) - 1]
        self._eras = [_Era(sizes[0])]
        for position, size in zip(self._changes, sizes[1:], strict=True):
            era = self._eras[-1]
            last = self._group_in(era, position - 1)
            cuts = (*(era.cuts if last.epoch == era.epoch else ()), last.shards.stop)  # a begun group stays as it is
            self._eras.append(_Era(size, last.epoch, last.positions.start - last.windows.start, cuts))
        self._cached: tuple[Group, range, list[int]] | None = None

    def first_token(self, shard: int) -> int:
        known = min(shard, len(self._starts) - 1)
        return self._starts[known] + (shard - known) * (self._coming or 0)

    def shard_at(self, token: int) -> int:
        if self._coming and token >= self._starts[-1]:
            return len(self._starts) - 1 + (token - self._starts[-1]) // self._coming
        return bisect_right(self._starts, token) - 1

    def _windows_before(self, shard: int) -> int:
        return max(0, self.first_token(shard) - 1) // self._seq_len

    def group(self, position: int) -> Group:
        return self._group_in(self._eras[bisect_right(self._changes, position)], position)

    def _group_in(self, era: _Era, position: int) -> Group:
        passes, offset = 0, position - era.origin
        if era.shards is not None:
            passes, offset = divmod(offset, self._windows_before(era.shards))
        shard = self.shard_at((offset + 1) * self._seq_len)
        first = shard - shard % self._group_size
        cuts = [*(() if passes else era.cuts), first, first + self._group_size, *filter(None, [era.shards])]
        shards = range(max(cut for cut in cuts if cut <= shard), min(cut for cut in cuts if cut > shard))
        windows = range(self._windows_before(shards.start), self._windows_before(shards.stop))
        start = position - offset
        return Group(era.epoch + passes, shards, windows, range(start + windows.start, start + windows.stop))

    def windows(self, position: int, most: int) -> tuple[Group, list[int]]:
        """The windows at the next few positions: at least one, and all of one group."""
        if not (self._cached and position in self._cached[1]):
            group = self.group(position)
            start = position - (position - group.positions.start) % _BLOCK
            block = range(start, min(start + _BLOCK, group.positions.stop))
            self._cached = group, block, self._block(group, block)
        group, block, windows = self._cached
        return group, windows[position - block.start : position - block.start + most]

    def _block(self, group: Group, positions: range) -> list[int]:
        start, stop = positions.start - group.positions.start, positions.stop - group.positions.start
        if self._seed is None:
            return list(group.windows[start:stop])
        # A later group's first window begins in the shard before. It goes first, so that that shard can be deleted.
        kept = int(group.shards.start > 0)
        shuffled = group.windows[kept:]
        key = f"{self._seed} {group.epoch} {group.shards.start}"
        places = permute(range(max(start, kept) - kept, stop - kept), len(shuffled), key)
        return [*group.windows[start:kept], *(shuffled.start + place for place in places)]

    def run(self, positions: range) -> Iterator[tuple[Group, list[int]]]:
        position = positions.start
        while position < positions.stop:
            group, windows = self.windows(position, positions.stop - position)
            position += len(windows)
            yield group, windows
