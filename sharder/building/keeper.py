"""Keeping a folder within --max-disk: make the shards that its loaders need, and delete others to make room."""

import _thread
import os
import signal
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate, chain, zip_longest
from pathlib import Path

from sharder import threads, units
from sharder.building.pipeline import Pipeline, marked_as_building, source_again
from sharder.building.runner import working
from sharder.building.tokens import Tokenize
from sharder.errors import SharderError
from sharder.folder import budget, files, index, layout, manifests
from sharder.folder.budget import shard_cost
from sharder.folder.layout import Slot
from sharder.folder.leases import Needs, live_needs
from sharder.tokenizing.tokenizer import load_folder_tokenizer

_POLL_SECONDS = 0.05


class NoRoomError(SharderError):
    """Everything that could make room is in use."""


class Keeper:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._folder, self._manifest = pipeline, pipeline.folder, pipeline.manifest
        self._limit = self._manifest.max_disk or 0
        self._wanted: Sequence[int] = ()  # the most urgent first
        self._used = 0
        self._new_cost = shard_cost(self._manifest, self._manifest.shard_size)
        self._run: Generator[int, None, None] | None = None  # left open, so that the next shard costs no fresh start
        self._run_at = -1

    def _measure(self) -> int:
        """The disk in use, and what must stay free besides a shard."""
        total = budget.SLACK_BYTES + budget.on_disk((self._folder / manifests.NAME).stat().st_size)
        for folder, inside, names in os.walk(self._folder):
            inside[:] = [name for name in inside if name != files.PRIVATE]
            total += sum(budget.on_disk(Path(folder, name).lstat().st_size) for name in names)
        return total

    def _cost(self, number: int) -> int:
        shards = self._manifest.shards
        return (
            shard_cost(self._manifest, shards[number].tokens, shards[number].documents)
            if number < len(shards)
            else self._new_cost
        )

    def _on_disk(self) -> list[int]:
        """The training shards that are there. After a kill, that can include an evicted or an unrecorded one."""
        names = {path.name for path in self._folder.iterdir()}
        numbers = range(layout.num_val_shards(self._manifest), len(self._manifest.shards) + 1)
        return [number for number in numbers if layout.slot(self._manifest, number).file in names]

    def make_room(self, num_bytes: int = 0) -> None:
        self._used = self._measure()
        urgency = {number: at for at, number in enumerate(self._wanted)}
        for number in sorted(self._on_disk(), key=lambda number: (-urgency.get(number, len(urgency)), -number)):
            if self._used + num_bytes > self._limit and number < len(self._manifest.shards):
                self._evict(number)
                self._used = self._measure()
        if self._used + num_bytes > self._limit:
            raise NoRoomError(
                f"{self._folder} cannot stay within {units.size(self._limit)}: it needs "
                f"{units.size_at_least(self._used + num_bytes)} now, and holds nothing that sharder may delete. "
                "Run the build command again with a larger --max-disk, and check it with `sharder verify`."
            )

    def _evict(self, number: int) -> None:
        def is_held() -> bool:
            return any(number in needs.held for needs in live_needs(self._folder))

        shard = self._manifest.shards[number]
        if is_held() or files.sha256(self._folder / shard.file) != shard.sha256:  # then it is not what sharder wrote
            return
        source_again(self._folder, self._manifest, [number])  # it must be possible to make it again
        self._pipeline.recorder.record(number, replace(shard, evicted=True))
        if is_held():
            self._pipeline.recorder.record(number, shard)
            return
        with suppress(PermissionError):  # on Windows, someone without a lease has it mapped
            (self._folder / index.name(number)).unlink(missing_ok=True)
            (self._folder / shard.file).unlink()

    def reserve(self, slot: Slot, num_tokens: int, num_documents: int) -> None:
        """Called before each write. An index's size is known only as it is written."""
        recorded = slot.number < len(self._manifest.shards)
        cost = self._cost(slot.number) if recorded else shard_cost(self._manifest, slot.capacity, num_documents)
        if not recorded:
            self._new_cost = max(self._new_cost, cost)
        if not num_tokens or self._used + cost > self._limit:
            self.make_room(cost)

    def make(self, number: int) -> None:
        if self._run is None or self._run_at != number:
            self.close()
            self.make_room(self._cost(number))  # before anything is fetched for it
            self._run = self._pipeline.make(number, self._manifest.max_shards, on_write=self.reserve)
        self._run_at = -1
        self._run_at = next(self._run, -2) + 1

    def close(self) -> None:
        if self._run:
            self._run.close()
        files.clear_drafts(self._folder)

    def serve(self, everyone: list[Needs]) -> bool:
        """Make the most urgent missing shard that fits, if there is one."""
        manifest = self._manifest
        ahead = chain.from_iterable(zip_longest(*(needs.ahead for needs in everyone)))
        asked = chain(*(needs.held for needs in everyone), *(needs.awaited for needs in everyone), ahead)
        end = len(manifest.shards) if manifest.is_finished else manifest.max_shards or 2**62
        wanted = [number for number in dict.fromkeys(asked) if number is not None and number < end]
        missing = [number for number in wanted if number >= len(manifest.shards) or manifest.shards[number].evicted]
        if not missing:
            return False
        room = self._limit - self._measure() + sum(map(self._cost, self._on_disk()))
        for needs in everyone:
            if (cost := sum(self._cost(number) for number in needs.awaited if number < end)) > room:
                raise SharderError(
                    f"A loader needs {units.plural(len(needs.awaited), 'shard')} of {self._folder} at once, "
                    "which do not fit. "
                    f"Run the build command again with --max-disk {units.size_at_least(self._limit - room + 2 * cost)}."
                )
        self._wanted = [
            number for number, total in zip(wanted, accumulate(map(self._cost, wanted)), strict=True) if total <= room
        ]
        if missing[0] not in self._wanted:
            return False
        try:
            self.make(min(missing[0], len(manifest.shards)))  # a new shard's cursor is known only from the one before
        except NoRoomError:
            self.close()
            if not any(needs.held for needs in live_needs(self._folder)):
                raise
            return False
        return True


def _end_with_the_loaders(folder: Path) -> None:
    """Also in the middle of a shard, or of a wait for the network."""
    idle = 0
    while idle < 4:
        time.sleep(0.25)
        idle = 0 if live_needs(folder) else idle + 1
        with suppress(OSError):
            if (folder / budget.LOG).stat().st_size > budget.MAX_LOG_BYTES:
                os.truncate(folder / budget.LOG, 0)
    _thread.interrupt_main(signal.SIGTERM)


def keep(folder: Path) -> None:
    """The background process that loaders start. The caller holds the folder's lock, and turns SIGTERM into Ctrl-C."""
    manifest = manifests.load(folder)
    if not (manifest.max_disk and manifest.recipe):
        return
    source, work = (
        source_again(folder, manifest, None),
        Tokenize(load_folder_tokenizer(folder, manifest), manifest.recipe.reading),
    )
    with (
        working(source, work, manifest.workers, patient=True) as (_, runner),
        marked_as_building(folder, manifest),
        closing(Keeper(Pipeline(folder, manifest, runner))) as keeper,
        suppress(KeyboardInterrupt),
    ):
        threads.start(_end_with_the_loaders, folder)
        while True:
            if not keeper.serve(live_needs(folder)):
                time.sleep(_POLL_SECONDS)
