"""The builder's side of --max-disk: make the shards that the loaders need, and evict others to make room.

reading/budget.py is the other side. The two meet only in the folder's leases.
"""

import _thread
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Protocol

from sharder import units
from sharder.building.decide import ShardRun
from sharder.cache import sizes
from sharder.cache.in_use import is_in_use
from sharder.cache.leases import Needs, live_needs
from sharder.errors import SharderError
from sharder.folder import files, index, layout, ledger, lock
from sharder.folder.files import Stamp
from sharder.folder.layout import Slot
from sharder.folder.ledger import Recorder
from sharder.folder.manifest import Manifest
from sharder.sources.origins import Origin

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_WATCH_EVERY_SECONDS = 0.1
_END_AFTER_IDLE_SECONDS = 1


class NoRoomError(SharderError):
    """Nothing more can be evicted."""


def source_files_of(manifest: Manifest, shard_numbers: Iterable[int]) -> set[int]:
    """The numbers of the source files that are read to make those shards."""
    file_numbers: set[int] = set()
    for number in shard_numbers:
        if manifest.is_shuffled:  # any shard can draw on every file
            return set(range(len(manifest.own_recipe.source.files)))
        shard = manifest.shards[number]
        assert shard.cursor and shard.end
        file_numbers.update(range(shard.cursor.file, shard.end.file + 1))
    return file_numbers


def warn_of_touched_files(origin: Origin, manifest: Manifest) -> None:
    """Under a budget, a large source file may have a new time, since refusing it would end the training."""
    if doubts := list(origin.differences(manifest.own_recipe.source)):
        log.warning(
            "%s. Its size and both its ends are as they were, so it is taken to be the same.", units.some(doubts, 3)
        )


def refuse_budget_under_readers(folder: Path, manifest: Manifest, max_disk: int | None) -> None:
    """A budget may be changed while the folder is being read, if its readers can go on. The caller holds the lock."""
    if max_disk is None or max_disk == manifest.max_disk or not manifest.shards:
        return
    if is_in_use(folder, manifest):
        raise SharderError(
            f"A Loader, Shards or Windows has {folder} open and counts on all its shards, which --max-disk would "
            "delete. End that program, or drop the object if it is in this one, and run this again."
        )
    loaders = live_needs(folder)
    num_held = len({number for needs in loaders for number in needs.held})
    group_size = max([units.divide_up(num_held, 2), *(needs.group_size for needs in loaders)])
    least = sizes.smallest(manifest, sizes.tokenizer_bytes(folder, manifest), manifest.max_shards, group_size)
    if loaders and max_disk < least:
        raise SharderError(
            f"The loaders that are reading {folder} need --max-disk {units.size_at_least(least)}. "
            f"End them before lowering it to {units.size(max_disk)}."
        )


class Room:
    """Keeps a folder within its budget, by evicting training shards before anything is written.

    It evicts only what it can make again: a shard with its recorded bytes, whose source is still there, and which no
    loader holds.
    """

    def __init__(self, folder: Path, manifest: Manifest, origin: Origin, recorder: Recorder) -> None:
        assert manifest.max_disk
        self.limit = manifest.max_disk
        self._folder = folder
        self._manifest = manifest
        self._origin = origin
        self._recorder = recorder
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
        """After a kill, that can include one that is marked as evicted, or the next one to be recorded."""
        numbers = range(layout.num_val_shards(self._manifest), len(self._manifest.shards) + 1)
        found = (layout.number_of(self._manifest, name) for name in layout.entry_names(self._folder))
        return {number for number in found if number is not None and number in numbers}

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
        is_first_write = num_tokens == 0
        if is_first_write or self._used_bytes + cost > self.limit:
            self.make_room(cost)

    def make_room(self, num_bytes: int = 0) -> None:
        """All that must go is evicted together, with one save of the manifest, however many shards that is."""
        candidates = self._evictable()
        self._used_bytes = self._measure()
        while (bytes_lacking := self._used_bytes + num_bytes - self.limit) > 0:
            chosen = []
            while bytes_lacking > 0 and (number := next(candidates, None)) is not None:
                chosen.append(number)
                bytes_lacking -= self.cost(number)
            if not chosen:
                raise self._no_room(num_bytes)
            self._evict(chosen)
            self._used_bytes = self._measure()

    def evict_damaged(self, numbers: list[int]) -> None:
        """Only for a repair, which the user has asked to replace those files, and which has confirmed their source."""
        self._mark(numbers, evicted=True)
        for number in numbers:
            (self._folder / self._manifest.shards[number].file).unlink(missing_ok=True)
            (self._folder / index.name(number)).unlink(missing_ok=True)

    def _measure(self) -> int:
        """The disk in use, and what must stay free besides a shard: room for a second manifest, and some slack."""
        total = sizes.SLACK_BYTES + sizes.on_disk((self._folder / ledger.NAME).stat().st_size)
        for folder, subfolders, names in os.walk(self._folder):
            subfolders[:] = [name for name in subfolders if name != files.PRIVATE]
            for name in names:
                with suppress(FileNotFoundError):
                    total += sizes.on_disk(Path(folder, name).lstat().st_size)
        return total

    def _evictable(self) -> Iterator[int]:
        """Those that nobody wants, from the highest number down, and then the least urgent."""
        candidates = self.training_shards_on_disk() - {len(self._manifest.shards)} - {*self._spared} - self._held()
        unwanted = sorted(candidates - {*self._wanted}, reverse=True)
        wanted = [number for number in reversed(self._wanted) if number in candidates]
        yield from filter(self._has_recorded_bytes, unwanted + wanted)

    def _has_recorded_bytes(self, number: int) -> bool:
        shard = self._manifest.shards[number]
        stamp = files.stamp(self._folder / shard.file)
        if stamp is None or self._altered.get(number) == stamp:
            return False
        if files.has_hash(self._folder / shard.file, shard.sha256):
            return True
        self._altered[number] = stamp
        return False

    def _evict(self, numbers: list[int]) -> None:
        self._origin.confirm(source_files_of(self._manifest, numbers), trust_ends=True)
        self._mark(numbers, evicted=True)
        if kept := [number for number in numbers if not self._delete_unless_held(number)]:
            self._mark(kept, evicted=False)

    def _mark(self, numbers: list[int], evicted: bool) -> None:
        for number in numbers:
            self._manifest.put(number, replace(self._manifest.shards[number], evicted=evicted))
        self._recorder.save()

    def _delete_unless_held(self, number: int) -> bool:
        """folder/leases.py says why the shard loses its name before the leases are read."""
        path, aside = self._folder / self._manifest.shards[number].file, files.draft_path(self._folder)
        try:
            path.rename(aside)
        except PermissionError:  # on Windows, someone has it open
            return False
        if number in self._held():
            aside.rename(path)
            return False
        with suppress(PermissionError):
            (self._folder / index.name(number)).unlink(missing_ok=True)
        aside.unlink()
        return True

    def _held(self) -> set[int]:
        return {number for needs in live_needs(self._folder) for number in needs.held}

    def _no_room(self, num_bytes: int) -> NoRoomError:
        problem = f"{self._folder} cannot stay within {units.size(self.limit)}"
        paths = {number: self._folder / self._manifest.shards[number].file for number in self._altered}
        if altered := [path.name for number, path in paths.items() if files.stamp(path) == self._altered[number]]:
            return NoRoomError(
                f"{problem}, because sharder deletes no shard that has been altered: {units.some(altered, 3)}. "
                f"{self._manifest.remedy(self._folder)}"
            )
        return NoRoomError(
            f"{problem}: it needs {units.size_at_least(self._used_bytes + num_bytes)} now, and holds nothing that "
            "sharder may delete. Run the build command with a larger --max-disk, or move any files of yours out of it."
        )


class Make(Protocol):
    """Builder.make."""

    def __call__(self, shards: ShardRun, *, go_on: Callable[[int], bool]) -> None: ...


def serve_loaders(folder: Path, manifest: Manifest, room: Room, make: Make, check_watch: Callable[[], None]) -> None:
    """Make the shards that the loaders ask for. Only an interrupt or an error ends it."""
    demand = _Demand(folder, manifest, room)

    def wait_for_demand() -> int:
        while (number := demand.next_shard(live_needs(folder))) is None:
            check_watch()
            time.sleep(_POLL_SECONDS)
        return number

    while True:
        first = wait_for_demand()
        end = len(manifest.shards) if first < len(manifest.shards) else manifest.max_shards
        try:
            room.make_room(room.cost(first))  # before anything is fetched for it
            # The run stays open while the loaders go on in order, so that the next shard costs no fresh start.
            # Between two shards, it waits in `go_on` until one is needed.
            make(ShardRun(first, end), go_on=lambda number: wait_for_demand() == number)
        except NoRoomError:
            if demand.is_hopeless(live_needs(folder)):
                raise
            time.sleep(_POLL_SECONDS)


class _Demand:
    """Which shard the folder's loaders need next, going by their leases."""

    def __init__(self, folder: Path, manifest: Manifest, room: Room) -> None:
        self._folder = folder
        self._manifest = manifest
        self._room = room
        self._loaders_when_chosen: list[Needs] = []

    def next_shard(self, loaders: list[Needs]) -> int | None:
        """The most urgent missing shard. One that nobody waits for yet must fit beside the more urgent ones."""
        self._loaders_when_chosen = loaders
        num_recorded = len(self._manifest.shards)
        on_disk = self._room.training_shards_on_disk()
        wanted = self._possible(_by_urgency(loaders))
        missing = next((number for number in wanted if number >= num_recorded or number not in on_disk), None)
        if missing is None:
            return None
        if num_recorded in on_disk and not self._manifest.is_finished:
            # A kill has left it unrecorded. It cannot be evicted until it has been made again and compared.
            self._room.set_priorities(spared=(), wanted=wanted)
            return num_recorded
        more_urgent = wanted[: wanted.index(missing)]
        is_awaited = any(missing in needs.awaited for needs in loaders)
        cost = sum(map(self._room.cost, [*more_urgent, missing]))
        if not is_awaited and cost > self._room.bytes_for_training_shards():
            return None
        self._room.set_priorities(spared=more_urgent, wanted=wanted)
        return min(missing, num_recorded)  # a new shard's cursor is known only from the one before

    def is_hopeless(self, loaders: list[Needs]) -> bool:
        """Given that there was no room: whether someone waits for that shard, and nobody can let go of another."""
        if loaders != self._loaders_when_chosen or any(needs.held for needs in loaders):
            return False
        on_disk = self._room.training_shards_on_disk() - {len(self._manifest.shards)}
        waiting = [needs for needs in loaders if needs.awaited]
        for needs in waiting:
            if on_disk.issuperset(needs.awaited) or len(self._possible(needs.awaited)) < len(needs.awaited):
                return False  # that loader is about to go on
        return bool(waiting)

    def _possible(self, numbers: Iterable[int]) -> list[int]:
        """Without those beyond the end of the data."""
        manifest = self._manifest
        end = len(manifest.shards) if manifest.is_finished else manifest.max_shards
        return [number for number in numbers if end is None or number < end]


def _by_urgency(loaders: list[Needs]) -> list[int]:
    """The shards that are being read, then those that are waited for, then each loader's next ones in turn."""
    numbers = [number for needs in loaders for number in needs.held]
    numbers += [number for needs in loaders for number in needs.awaited]
    for turn in zip_longest(*(needs.ahead for needs in loaders)):
        numbers += [number for number in turn if number is not None]
    return list(dict.fromkeys(numbers))


def interrupt_when_unneeded(folder: Path, hold: lock.Hold) -> None:
    """Once the folder has had no loader for a second, is wanted by a command, or is gone.

    An interrupt also ends a shard midway, or a wait for the network. Until then, this keeps the log short.
    """
    idle_seconds = 0.0
    with suppress(lock.ReplacedError):
        while idle_seconds < _END_AFTER_IDLE_SECONDS and not lock.is_wanted(folder):
            time.sleep(_WATCH_EVERY_SECONDS)
            hold.check()
            idle_seconds = 0 if live_needs(folder) else idle_seconds + _WATCH_EVERY_SECONDS
            with suppress(OSError):
                if (folder / sizes.LOG).stat().st_size > sizes.MAX_LOG_BYTES:
                    os.truncate(folder / sizes.LOG, 0)
    _thread.interrupt_main(signal.SIGTERM)
