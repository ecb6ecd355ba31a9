"""Which window is served at each position: groups.py finds the group, and this shuffles within it.

Nothing here reads a file, and all of it is a released format (docs/format.md).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sharder.errors import UsageError
from sharder.options import whole_number
from sharder.reading.groups import Boundaries, Group, Growth, ShardGroups, WholeSplit
from sharder.reading.permutation import permute

_BLOCK_POSITIONS = 4096  # permuted at a time, because numpy takes hardly longer for those than for one


@dataclass(frozen=True)
class Settings:
    """The loader's arguments that decide the order. A saved state holds them under these names."""

    seq_len: int
    seed: int
    shuffle: bool
    shuffle_group: int | None

    @classmethod
    def checked(cls, split: str, seq_len: int, seed: int, shuffle: bool | None, shuffle_group: int | None) -> Self:
        if shuffle is None:
            shuffle = split == "train"
        elif not isinstance(shuffle, int | np.bool_ | np.integer):  # the text "False" would count as true
            raise UsageError(f"shuffle must be True or False; got {shuffle!r}.")
        group = None
        if shuffle and shuffle_group is not None:
            group = whole_number(shuffle_group, "shuffle_group", 1)
        return cls(whole_number(seq_len, "seq_len", 1), whole_number(seed, "seed", 0), bool(shuffle), group)

    @property
    def group_size(self) -> int | None:
        """How many shards are read at a time, or None for the whole split."""
        return self.shuffle_group if self.shuffle else 1


@dataclass(frozen=True)
class Stretch:
    """Consecutive positions whose windows all lie within the same shards."""

    epoch: int
    positions: range
    shards: range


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
        self._block_positions = range(0)
        self._block_windows: list[int] = []

    def stretch_at(self, position: int) -> Stretch:
        """A group is one stretch, or two if its first window reaches back into the group before."""
        group = self.groups.group_at(position)
        num_straddling = _num_straddling(group)
        if position in group.positions[:num_straddling]:
            return Stretch(group.epoch, group.positions[:1], self._boundaries.shards_under(group.windows[0]))
        return Stretch(group.epoch, group.positions[num_straddling:], group.shards)

    def windows(self, positions: range) -> list[int]:
        found: list[int] = []
        position = positions.start
        while position < positions.stop:
            if position not in self._block_positions:
                self._work_out_block_at(position)
            block_start = self._block_positions.start
            found += self._block_windows[position - block_start : positions.stop - block_start]
            position = self._block_positions.stop
        return found

    def _work_out_block_at(self, position: int) -> None:
        group = self.groups.group_at(position)
        start = (position - group.positions.start) // _BLOCK_POSITIONS * _BLOCK_POSITIONS
        turns = range(start, min(start + _BLOCK_POSITIONS, len(group.windows)))
        if self._settings.shuffle:
            self._block_windows = _shuffled(group, turns, self._settings.seed)
        else:
            self._block_windows = list(group.windows[turns.start : turns.stop])
        self._block_positions = group.positions[turns.start : turns.stop]


def _num_straddling(group: Group) -> int:
    """A later group's first window begins in the shard before. It is served first, so that that shard can then go."""
    return 1 if group.shards.start > 0 else 0


def _shuffled(group: Group, turns: range, seed: int) -> list[int]:
    """The windows that a group serves at those of its turns, which count from 0."""
    num_kept = _num_straddling(group)
    kept, others = group.windows[:num_kept], group.windows[num_kept:]
    turns_of_others = range(max(0, turns.start - num_kept), turns.stop - num_kept)
    places = permute(turns_of_others, len(others), key=f"{seed} {group.epoch} {group.shards.start}")
    first = others.start
    return [*kept[turns.start :], *[first + place for place in places]]
