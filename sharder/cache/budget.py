"""Keeping a folder within its budget, by evicting shards that can be had again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sharder import units
from sharder.cache import hashed, sizes
from sharder.cache.in_use import is_in_use
from sharder.cache.leases import live_needs
from sharder.errors import SharderError
from sharder.folder import files, index, layout
from sharder.folder.files import Stamp
from sharder.folder.layout import Slot
from sharder.folder.ledger import MANIFEST, Ledger


class NoRoomError(SharderError):
    """Nothing more can be evicted."""


def refuse_budget_under_readers(ledger: Ledger, max_disk: int | None) -> None:
    """A budget may be changed while the folder is being read, if its readers can go on. The caller holds the lock."""
    folder = ledger.folder
    if max_disk is None or max_disk == ledger.max_disk:
        return
    if is_in_use(ledger):
        raise SharderError(
            f"A Loader, Shards or Windows has {folder} open and counts on all its shards, which --max-disk would "
            "delete. End that program, or drop the object if it is in this one, and run this again."
        )
    loaders = live_needs(folder)
    num_held = len({number for needs in loaders for number in needs.held})
    group_size = max([units.divide_up(num_held, 2), *(needs.group_size for needs in loaders)])
    least = sizes.smallest_for(ledger, group_size)
    if loaders and max_disk < least:
        raise SharderError(
            f"The loaders that are reading {folder} need --max-disk {units.size_at_least(least)}. "
            f"End them before lowering it to {units.size(max_disk)}."
        )


class DiskBudget:
    """Keeps a folder within its budget, by evicting training shards before anything is written.

    It evicts only a shard that has its recorded bytes, that the provider can get again, and that no loader holds.
    """

    def __init__(self, ledger: Ledger, confirm: Callable[[Sequence[int]], None]) -> None:
        """`confirm` raises unless those shards could be got again."""
        assert ledger.max_disk
        self.limit = ledger.max_disk
        self._ledger = ledger
        self._folder = ledger.folder
        self._manifest = manifest = ledger.manifest
        self._confirm = confirm
        self._spared: Sequence[int] = ()
        self._wanted: Sequence[int] = ()
        self._altered: dict[int, Stamp | None] = {}  # shards with a wrong hash, as they were when hashed
        self._used_bytes = 0  # as last measured
        self._new_shard_cost = sizes.shard_cost(manifest, manifest.shard_size)

    def cost(self, number: int) -> int:
        """The bytes that this shard and its index take on disk. For a new one, that is an estimate."""
        if number >= len(self._manifest.shards):
            return self._new_shard_cost
        shard = self._manifest.shards[number]
        return sizes.shard_cost(self._manifest, shard.tokens, shard.documents)

    def training_shards_on_disk(self) -> set[int]:
        """After a kill, that can include the next one to be recorded."""
        numbers = range(layout.num_val_shards(self._manifest), len(self._manifest.shards) + 1)
        return {number for number in layout.numbers_on_disk(self._folder, self._manifest) if number in numbers}

    def recorded_training_shards_on_disk(self) -> set[int]:
        return self.training_shards_on_disk() - {len(self._manifest.shards)}

    def bytes_for_training_shards(self) -> int:
        return self.limit - self._measure() + sum(map(self.cost, self.training_shards_on_disk()))

    def set_priorities(self, spared: Sequence[int], wanted: Sequence[int]) -> None:
        """From now on, never evict the spared shards. The wanted ones go after all others, and the first one last."""
        self._spared = spared
        self._wanted = wanted

    def reserve(self, slot: Slot, num_tokens: int, num_documents: int) -> None:
        """Call this with no tokens before a shard is begun, and before each write, as its index's size is unknown."""
        if slot.number < len(self._manifest.shards):
            cost = self.cost(slot.number)
        else:
            cost = sizes.shard_cost(self._manifest, slot.capacity, num_documents)
            self._new_shard_cost = max(self._new_shard_cost, cost)
        if layout.num_hashed_shards(self._manifest, slot.number + 1) > slot.number:  # a likely number always has room
            cost += max(0, sizes.hashes_cost(self._manifest, num_documents) - sizes.hashes_cost(self._manifest))
        is_first_write = num_tokens == 0
        if is_first_write or self._used_bytes + cost > self.limit:
            self.make_room(cost)

    def make_room(self, num_bytes: int = 0) -> None:
        """Evict until that much more fits."""
        candidates = self._evictable()
        self._used_bytes = self._measure()
        while (bytes_lacking := self._used_bytes + num_bytes - self.limit) > 0:
            chosen = []
            while bytes_lacking > 0 and (number := next(candidates, None)) is not None:
                chosen.append(number)
                bytes_lacking -= self.cost(number)
            if not chosen:
                raise self._no_room(num_bytes)
            self._confirm(chosen)
            for number in chosen:
                self._delete_unless_held(number)
            self._used_bytes = self._measure()

    def confirm_if_too_full(self) -> None:
        """Before a new budget is recorded, so that the folder stays as it was if its shards cannot be had again."""
        if self._measure() > self.limit:
            self._confirm(sorted(self.recorded_training_shards_on_disk()))

    def evict_lone_indexes(self) -> None:
        """A run that is stopped while it records or evicts a shard can leave its index, which would take room for ever.

        Call this while no shard is being made, since a new one's index gets its name first.
        """
        shards = self._manifest.shards
        evicted = {*range(layout.num_val_shards(self._manifest), len(shards))} - self.training_shards_on_disk()
        paths = {number: self._folder / index.name(number) for number in sorted(evicted)}
        if lone := [number for number, path in paths.items() if files.has_hash(path, shards[number].index_sha256)]:
            self._confirm(lone)
            for number in lone:
                with suppress(PermissionError):  # on Windows, someone has it open
                    paths[number].unlink()

    def evict_damaged(self, numbers: list[int]) -> None:
        """Only for a repair, which the user has asked to replace those files."""
        self._confirm(numbers)
        for number in numbers:
            (self._folder / self._manifest.shards[number].file).unlink(missing_ok=True)
            (self._folder / index.name(number)).unlink(missing_ok=True)

    def _measure(self) -> int:
        """The disk in use, and what must stay free besides a shard: room for a second manifest, and some slack."""
        total = sizes.SLACK_BYTES + sizes.on_disk((self._folder / MANIFEST).stat().st_size)
        total += hashed.BYTES_PER_SHARD * len(self._manifest.shards) + sizes.cost_of_all_hashes(self._manifest)
        for folder, subfolders, names in os.walk(self._folder):
            subfolders[:] = [name for name in subfolders if name != files.PRIVATE]
            for name in names:
                with suppress(FileNotFoundError):
                    total += sizes.on_disk(Path(folder, name).lstat().st_size)
        return total

    def _evictable(self) -> Iterator[int]:
        """Those that nobody wants, from the highest number down, and then the least urgent."""
        candidates = self.recorded_training_shards_on_disk() - {*self._spared} - self._held()
        unwanted = sorted(candidates - {*self._wanted}, reverse=True)
        wanted = [number for number in reversed(self._wanted) if number in candidates]
        yield from filter(self._has_recorded_bytes, unwanted + wanted)

    def _has_recorded_bytes(self, number: int) -> bool:
        shard = self._manifest.shards[number]
        stamp = files.stamp(self._folder / shard.file)
        if stamp is None or self._altered.get(number) == stamp:
            return False
        listed = hashed.listed_shard(shard, number)
        with suppress(OSError):
            if hashed.known(self._folder, {listed: stamp}) or hashed.check(self._folder, listed):
                return True
        self._altered[number] = stamp
        return False

    def _delete_unless_held(self, number: int) -> None:
        """leases.py says why the shard loses its name before the leases are read."""
        path, aside = self._folder / self._manifest.shards[number].file, files.draft_path(self._folder)
        with suppress(PermissionError):  # on Windows, someone has it open
            path.rename(aside)
            if number in self._held():
                aside.rename(path)
                return
            aside.unlink()
            (self._folder / index.name(number)).unlink(missing_ok=True)

    def _held(self) -> set[int]:
        return {number for needs in live_needs(self._folder) for number in needs.held}

    def _no_room(self, num_bytes: int) -> NoRoomError:
        problem = f"{self._folder} cannot stay within {units.size(self.limit)}"
        paths = {number: self._folder / self._manifest.shards[number].file for number in self._altered}
        if altered := [path.name for number, path in paths.items() if files.stamp(path) == self._altered[number]]:
            return NoRoomError(
                f"{problem}, because sharder deletes no shard that has been altered: {units.some(altered, 3)}. "
                f"{self._ledger.remedy}"
            )
        return NoRoomError(
            f"{problem}: it needs {units.size_at_least(self._used_bytes + num_bytes)} now, and holds nothing that "
            f"sharder may delete. Run the {self._ledger.command} command with a larger --max-disk, or move any files "
            "of yours out of it."
        )
