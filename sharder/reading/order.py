"""Which window is served at each position: groups.py finds the group, and this shuffles within it.

In a packed run, the group is first divided into block groups, and a window's number stands for a packed row.

Nothing here reads a file, and all of it is a released format (docs/format.md).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sharder.errors import UsageError
from sharder.options import whole_number
from sharder.reading.block_groups import block_group_at
from sharder.reading.groups import Boundaries, Growth, ShardGroups, WholeSplit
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
        number, turns, blocks = block_group_at(position - positions.start, windows, settings.seq_len, key)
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
