"""The builder's side of --max-disk: make the shards that the loaders need, and delete others to make room."""

import _thread
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Protocol

from sharder import threads, units
from sharder.building.decide import ShardRun
from sharder.errors import SharderError
from sharder.folder import budget, files, index, layout, manifests
from sharder.folder.layout import Slot
from sharder.folder.leases import Needs, live_needs
from sharder.folder.manifest import Manifest, Shard
from sharder.folder.manifests import Recorder
from sharder.sources.origins import Origin

_POLL_SECONDS = 0.05
_LOOK_FOR_LOADERS_SECONDS = 0.25
_END_AFTER_IDLE_SECONDS = 1


class NoRoomError(SharderError):
    """Everything that could make room is in use."""


def source_files_of(shard: Shard) -> range:
    assert shard.cursor and shard.end
    return range(shard.cursor.file, shard.end.file + 1)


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
        self._wanted: Sequence[int] = ()  # the most urgent first
        self._used_bytes = 0  # as last measured
        self._new_shard_cost = budget.shard_cost(manifest, manifest.shard_size)

    def cost(self, number: int) -> int:
        if number >= len(self._manifest.shards):
            return self._new_shard_cost
        shard = self._manifest.shards[number]
        return budget.shard_cost(self._manifest, shard.tokens, shard.documents)

    def bytes_for_training_shards(self) -> int:
        return self.limit - self._measure() + sum(map(self.cost, self._training_shards_on_disk()))

    def evict_last(self, wanted: Sequence[int]) -> None:
        """From now on, evict those shards only after all others, and the first of them last of all."""
        self._wanted = wanted

    def reserve(self, slot: Slot, num_tokens: int, num_documents: int) -> None:
        """Call this with no tokens before a shard is begun, and before each write, as its index's size is unknown."""
        if slot.number < len(self._manifest.shards):
            cost = self.cost(slot.number)
        else:
            cost = budget.shard_cost(self._manifest, slot.capacity, num_documents)
            self._new_shard_cost = max(self._new_shard_cost, cost)
        is_first_write = num_tokens == 0
        if is_first_write or self._used_bytes + cost > self.limit:
            self.make_room(cost)

    def make_room(self, num_bytes: int = 0) -> None:
        self._used_bytes = self._measure()
        for number in self._in_order_of_eviction():
            if self._used_bytes + num_bytes <= self.limit:
                break
            self._try_to_evict(number)
            self._used_bytes = self._measure()
        if self._used_bytes + num_bytes > self.limit:
            raise NoRoomError(
                f"{self._folder} cannot stay within {units.size(self.limit)}: it needs "
                f"{units.size_at_least(self._used_bytes + num_bytes)} now, and holds nothing that sharder may delete. "
                "Run the build command again with a larger --max-disk, and check it with `sharder verify`."
            )

    def _measure(self) -> int:
        """The disk in use, and what must stay free besides a shard: room for a second manifest, and some slack."""
        total = budget.SLACK_BYTES + budget.on_disk((self._folder / manifests.NAME).stat().st_size)
        for folder, subfolders, names in os.walk(self._folder):
            subfolders[:] = [name for name in subfolders if name != files.PRIVATE]
            total += sum(budget.on_disk(Path(folder, name).lstat().st_size) for name in names)
        return total

    def _training_shards_on_disk(self) -> list[int]:
        """After a kill, that can include an evicted one, or the next one to be recorded."""
        names = set(layout.entry_names(self._folder))
        numbers = range(layout.num_val_shards(self._manifest), len(self._manifest.shards) + 1)
        return [number for number in numbers if layout.slot(self._manifest, number).file in names]

    def _in_order_of_eviction(self) -> list[int]:
        """Those that nobody wants, from the highest number down, and then the least urgent."""
        recorded = {number for number in self._training_shards_on_disk() if number < len(self._manifest.shards)}
        unwanted = sorted(recorded - set(self._wanted), reverse=True)
        return unwanted + [number for number in reversed(self._wanted) if number in recorded]

    def _try_to_evict(self, number: int) -> None:
        shard = self._manifest.shards[number]
        if self._is_held(number) or not files.has_hash(self._folder / shard.file, shard.sha256):
            return
        self._origin.confirm(source_files_of(shard), trust_ends=True)
        self._recorder.record(number, replace(shard, evicted=True))
        if self._is_held(number):  # a loader took it meanwhile; leases.py says why looking again is enough
            self._recorder.record(number, shard)
            return
        with suppress(PermissionError):  # on Windows, someone without a lease has it mapped
            (self._folder / index.name(number)).unlink(missing_ok=True)
            (self._folder / shard.file).unlink()

    def _is_held(self, number: int) -> bool:
        return any(number in needs.held for needs in live_needs(self._folder))


class Make(Protocol):
    """Builder.make."""

    def __call__(self, shards: ShardRun, *, go_on: Callable[[int], bool]) -> None: ...


def serve_loaders(folder: Path, manifest: Manifest, room: Room, make: Make) -> None:
    """Make the shards that the loaders ask for, until there has been no loader for a second."""
    demand = _Demand(folder, manifest, room)

    def wait_for_demand() -> int:
        while True:
            if watcher.done():
                watcher.result()  # if it has failed, nothing else would end this process
            if (number := demand.next_shard(live_needs(folder))) is not None:
                return number
            time.sleep(_POLL_SECONDS)

    with suppress(KeyboardInterrupt):
        watcher = threads.start(_interrupt_when_no_loader_is_left, folder)
        while True:
            first = wait_for_demand()
            end = len(manifest.shards) if first < len(manifest.shards) else manifest.max_shards
            try:
                room.make_room(room.cost(first))  # before anything is fetched for it
                # The run stays open while the loaders go on in order, so that the next shard costs no fresh start.
                # Between two shards, it waits in `go_on` until one is needed.
                make(ShardRun(first, end), go_on=lambda number: wait_for_demand() == number)
            except NoRoomError:
                if not any(needs.held for needs in live_needs(folder)):
                    raise
                time.sleep(_POLL_SECONDS)  # until a loader lets go of a shard


class _Demand:
    """Which shard the folder's loaders need next, going by their leases."""

    def __init__(self, folder: Path, manifest: Manifest, room: Room) -> None:
        self._folder = folder
        self._manifest = manifest
        self._room = room

    def next_shard(self, loaders: list[Needs]) -> int | None:
        """The most urgent missing shard, if it fits beside those that are more urgent still."""
        shards = self._manifest.shards
        wanted = self._possible(_by_urgency(loaders))
        missing = [number for number in wanted if number >= len(shards) or shards[number].evicted]
        if not missing:
            return None
        free_bytes = self._room.bytes_for_training_shards()
        for needs in loaders:
            self._refuse_if_too_much(self._possible(needs.awaited), free_bytes)
        fitting = []
        for number in wanted:
            free_bytes -= self._room.cost(number)
            if free_bytes >= 0:
                fitting.append(number)
        self._room.evict_last(fitting)
        if missing[0] not in fitting:
            return None
        return min(missing[0], len(shards))  # a new shard's cursor is known only from the one before

    def _possible(self, numbers: Iterable[int]) -> list[int]:
        """Without those beyond the end of the data."""
        manifest = self._manifest
        end = len(manifest.shards) if manifest.is_finished else manifest.max_shards
        return [number for number in numbers if end is None or number < end]

    def _refuse_if_too_much(self, awaited: list[int], free_bytes: int) -> None:
        cost = sum(map(self._room.cost, awaited))
        if awaited and cost > free_bytes:
            enough = self._room.limit - free_bytes + 2 * cost
            raise SharderError(
                f"A loader needs {units.plural(len(awaited), 'shard')} of {self._folder} at once, which do not fit. "
                f"Run the build command again with --max-disk {units.size_at_least(enough)}."
            )


def _by_urgency(loaders: list[Needs]) -> list[int]:
    """The shards that are being read, then those that are waited for, then each loader's next ones in turn."""
    numbers = [number for needs in loaders for number in needs.held]
    numbers += [number for needs in loaders for number in needs.awaited]
    for turn in zip_longest(*(needs.ahead for needs in loaders)):
        numbers += [number for number in turn if number is not None]
    return list(dict.fromkeys(numbers))


def _interrupt_when_no_loader_is_left(folder: Path) -> None:
    """An interrupt also ends a shard midway, or a wait for the network. Until then, this keeps the log short."""
    idle_seconds = 0.0
    while idle_seconds < _END_AFTER_IDLE_SECONDS:
        time.sleep(_LOOK_FOR_LOADERS_SECONDS)
        idle_seconds = 0 if live_needs(folder) else idle_seconds + _LOOK_FOR_LOADERS_SECONDS
        with suppress(OSError):
            if (folder / budget.LOG).stat().st_size > budget.MAX_LOG_BYTES:
                os.truncate(folder / budget.LOG, 0)
    _thread.interrupt_main(signal.SIGTERM)
