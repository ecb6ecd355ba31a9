"""Which window is served at each position: groups.py finds the group, and this shuffles within it.

In a packed run, hands.py shuffles, and a window's number stands for a packed row.

Nothing here reads a file, and all of it is a released format (docs/format.md).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sharder.errors import UsageError
from sharder.options import whole_number
from sharder.reading.groups import Boundaries, Group, Growth, ShardGroups, WholeSplit
from sharder.reading.hands import Hand, hand_at
from sharder.reading.permutation import permute

_PAGE_POSITIONS = 4096  # permuted at a time, because numpy takes hardly longer for those than for one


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
        shuffle = split == "train" if shuffle is None else _truth_value(shuffle, "shuffle")
        group = None
        if shuffle and shuffle_group is not None:
            group = whole_number(shuffle_group, "shuffle_group", 1)
        seq_len, seed = whole_number(seq_len, "seq_len", 1), whole_number(seed, "seed", 0)
        return cls(seq_len, seed, shuffle, group, _truth_value(pack, "pack"))

    @property
    def group_size(self) -> int | None:
        """How many shards are read at a time, or None for the whole split."""
        return self.shuffle_group if self.shuffle else 1


def _truth_value(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):  # the text "False" would count as true
        raise UsageError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


@dataclass(frozen=True)
class Stretch:
    """Consecutive positions whose windows all lie within the same shards."""

    epoch: int
    positions: range
    shards: range
    blocks: tuple[range, ...] = ()  # in a packed run, where a stretch is one hand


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

    def stretch_at(self, position: int) -> Stretch:
        """A group, or in a packed run a hand. A first window that reaches back into the group before is one alone."""
        group = self.groups.group_at(position)
        num_straddling = _num_straddling(group)
        shards = group.shards
        positions = group.positions[num_straddling:]
        if position not in positions:
            shards = self._boundaries.shards_under(group.windows[0])
            positions = group.positions[:1]
        if self._settings.pack:
            hand = self._hand_at(group, position)
            return Stretch(group.epoch, hand.positions, shards, hand.blocks)
        return Stretch(group.epoch, positions, shards)

    def windows(self, positions: range) -> list[int]:
        """The number of each position's window, or in a packed run of its row."""
        found: list[int] = []
        position = positions.start
        while position < positions.stop:
            if position not in self._page_positions:
                self._work_out_page_at(position)
            page_start = self._page_positions.start
            found += self._page_windows[position - page_start : positions.stop - page_start]
            position = self._page_positions.stop
        return found

    def _work_out_page_at(self, position: int) -> None:
        group = self.groups.group_at(position)
        hand = self._hand_at(group, position) if self._settings.pack else None
        positions = hand.positions if hand else group.positions
        start = (position - positions.start) // _PAGE_POSITIONS * _PAGE_POSITIONS
        turns = range(start, min(start + _PAGE_POSITIONS, len(positions)))
        if hand:
            self._page_windows = hand.rows(turns)
        elif key := self._key(group):
            self._page_windows = _shuffled(group, turns, key)
        else:
            self._page_windows = list(group.windows[turns.start : turns.stop])
        self._page_positions = positions[turns.start : turns.stop]

    def _hand_at(self, group: Group, position: int) -> Hand:
        num_kept = _num_straddling(group)
        if position in group.positions[:num_kept]:
            return Hand(group.positions[:1], (group.windows[:1],), key=None)
        seq_len = self._settings.seq_len
        return hand_at(position, group.positions[num_kept:], group.windows[num_kept:], seq_len, self._key(group))

    def _key(self, group: Group) -> str | None:
        if not self._settings.shuffle:
            return None
        return f"{self._settings.seed} {group.epoch} {group.shards.start}"


def _num_straddling(group: Group) -> int:
    """A later group's first window begins in the shard before. It is served first, so that that shard can then go."""
    return 1 if group.shards.start > 0 else 0


def _shuffled(group: Group, turns: range, key: str) -> list[int]:
    """The windows that a group serves at those of its turns, which count from 0."""
    num_kept = _num_straddling(group)
    kept, others = group.windows[:num_kept], group.windows[num_kept:]
    turns_of_others = range(max(0, turns.start - num_kept), turns.stop - num_kept)
    places = permute(turns_of_others, len(others), key)
    first = others.start
    return [*kept[turns.start :], *[first + place for place in places]]
