"""The two runs that take everything from the manifest: a repair, and the background builder of a budget."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sharder import threads
from sharder.building import drafters, folder_tokenizer
from sharder.building.builder import Builder
from sharder.building.decide import Work, in_runs, refuse_if_distrusted
from sharder.cache import room
from sharder.errors import SharderError
from sharder.folder import files, ledger, tokenizer_copy
from sharder.folder.lock import Hold, ReplacedError, locked
from sharder.folder.manifest import Manifest, RunOptions
from sharder.sources.origins import Origin, origin_of
from sharder.tokenizing.tokenizer import load_folder_tokenizer


def repair(folder: Path, numbers: Iterable[int]) -> None:
    """Make those shards and their indexes again, and the copy of the tokenizer if it needs it."""
    numbers = sorted(numbers)
    with files.explaining_disk_errors(folder), locked(folder) as hold:
        manifest = ledger.load(folder)
        if not numbers:
            _restore_tokenizer(folder, manifest)
            return
        _refuse_if_unrepairable(folder, manifest)
        needed = room.source_files_of(manifest, numbers)
        # The shards' recorded hashes are the final check, so a file's ends are enough here.
        origin = origin_of(manifest.own_recipe.source).confirm(sorted(needed), trust_ends=True)
        _restore_tokenizer(folder, manifest)
        with _open_builder(hold, manifest, origin, RunOptions(), patient=False) as builder:
            try:
                builder.carry_out(Work(remake=in_runs(numbers), over_damage=True))
            except room.NoRoomError:
                _repair_without_room(builder, manifest, [number for number in numbers if number not in builder.made])


def _repair_without_room(builder: Builder, manifest: Manifest, numbers: list[int]) -> None:
    """Damaged shards can fill a small budget. The training ones are evicted, to be made when a loader needs them."""
    assert builder.room
    builder.room.evict_damaged([number for number in numbers if manifest.shards[number].split == "train"])
    validation = [number for number in numbers if manifest.shards[number].split == "val"]
    builder.carry_out(Work(remake=in_runs(validation), over_damage=True))


def build_for_loaders(hold: Hold) -> None:
    """Make shards for as long as the folder has loaders. The caller turns SIGTERM into Ctrl-C."""
    with suppress(KeyboardInterrupt, ReplacedError):
        watch = threads.start(room.interrupt_when_unneeded, hold.folder, hold)
        manifest = ledger.load(hold.folder)
        if not (manifest.max_disk and manifest.recipe):
            return
        _refuse_if_unrepairable(hold.folder, manifest)
        origin = _confirm_source(manifest)
        while True:
            try:
                return _serve(hold, manifest, origin, watch)
            except SharderError:
                # Reading stops at a file that has a new time. If it was only touched, the work goes on.
                hold.check()
                before, origin = origin, _confirm_source(manifest)
                if origin.source == before.source:
                    raise


def _confirm_source(manifest: Manifest) -> Origin:
    source = manifest.own_recipe.source
    origin = origin_of(source).confirm(range(len(source.files)), trust_ends=True)
    room.warn_of_touched_files(origin, manifest)
    manifest.recipe = replace(manifest.own_recipe, source=origin.source)
    return origin


def _serve(hold: Hold, manifest: Manifest, origin: Origin, watch: Future[None]) -> None:
    def check_watch() -> None:
        if watch.done():
            watch.result()  # if it has failed, nothing else would end this process

    with _open_builder(hold, manifest, origin, manifest.standing_options, patient=True) as builder:
        assert builder.room
        with builder.running(), suppress(KeyboardInterrupt):  # which is its usual end, and no error to record
            room.serve_loaders(hold.folder, manifest, builder.room, builder.make, check_watch)


@contextmanager
def _open_builder(
    hold: Hold, manifest: Manifest, origin: Origin, options: RunOptions, patient: bool
) -> Iterator[Builder]:
    reading = manifest.own_recipe.reading
    load_tokenizer = partial(load_folder_tokenizer, hold.folder, manifest)
    with drafters.on_this_machine(origin, reading, load_tokenizer, options.workers, patient) as drafter:
        yield Builder(hold, manifest, origin, drafter, options.on_error)


def _refuse_if_unrepairable(folder: Path, manifest: Manifest) -> None:
    refuse_if_distrusted(folder, manifest)
    if manifest.recipe is None:
        raise SharderError(f"{folder} cannot be repaired. {manifest.remedy(folder)}")
    if not manifest.recipe.source.can_be_read_again:
        raise SharderError(
            f"{folder} cannot be repaired. {manifest.remedy(folder)} "
            "If it was a Dataset, delete the damaged shards and call sharder.build again."
        )


def _restore_tokenizer(folder: Path, manifest: Manifest) -> None:
    record = manifest.tokenizer
    assert record
    if not files.has_hash(folder / record.file, record.sha256):
        tokenizer_copy.restore(folder, record, folder_tokenizer.load_again(folder, manifest).data)
