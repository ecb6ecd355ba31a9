"""Work out which shards a folder lacks, given the limits of a run. A build and a pull follow the same rules."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sharder import units
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.options import LimitOptions

# Under a disk budget, a command gets only this many training shards. The folder's loaders ask for the others.
FIRST_TRAIN_SHARDS = 2

# This maps the relative path of each file in a folder to the file's size.
Present = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Hold the options that say how far one run goes and where it pushes its shards. They never change the data."""

    max_shards: int | None = None
    max_tokens: int | None = None
    max_disk: int | None = None
    dry_run: bool = False
    quiet: bool | None = None
    push: str | None = None
    is_public: bool = False


def parse_limits(options: LimitOptions) -> Limits:
    if options["max_shards"] is not None and options["max_tokens"] is not None:
        raise UsageError("Give --max-shards or --max-tokens, not both.")
    return Limits(
        max_shards=units.parse_optional_count(options["max_shards"], "--max-shards", 1),
        max_tokens=units.parse_optional_count(options["max_tokens"], "--max-tokens", 1),
        max_disk=None if options["max_disk"] is None else units.parse_size(options["max_disk"], "--max-disk"),
        dry_run=bool(options["dry_run"]),
        quiet=options["quiet"],
    )


@dataclass(frozen=True)
class ShardRun:
    """Describe a range of consecutive shard numbers, from `first` up to but not including `end`."""

    first: int
    end: int | None  # None means until the data ends.
    # This is called before each shard except the first, and the run stops if it returns False. The call may block.
    is_wanted: Callable[[int], bool] = field(default=lambda _: True, compare=False, repr=False)


@dataclass(frozen=True)
class Work:
    """Describe what a run has to do.

    A run that has no shard to get may still have to save a new limit, disk budget or status.
    """

    remake: tuple[ShardRun, ...] = ()  # These shards are in the manifest, and must be rebuilt or downloaded again.
    add: ShardRun | None = None  # These shards are new.
    afresh: bool = False  # The folder gets a new manifest. A build does not know its shards until then.
    # A transform needs the recorded shards to be rebuilt and compared with their hashes, even if no shard is added.
    is_trial_wanted: bool = False
    replaces_damage: bool = False  # The run is a repair, so it may overwrite damaged files.

    @property
    def runs(self) -> tuple[ShardRun, ...]:
        return (*self.remake, self.add) if self.add else self.remake

    @property
    def remade_numbers(self) -> list[int]:
        return [number for run in self.remake for number in range(run.first, run.end or 0)]


def in_runs(numbers: Iterable[int]) -> tuple[ShardRun, ...]:
    """Group shard numbers into runs of consecutive numbers."""
    runs: list[ShardRun] = []
    for number in sorted(numbers):
        if runs and runs[-1].end == number:
            runs[-1] = replace(runs[-1], end=number + 1)
        else:
            runs.append(ShardRun(number, number + 1))
    return tuple(runs)


def look_at(folder: Path, folder_state: FolderState | None = None) -> tuple[FolderState | None, Present]:
    """Return the folder's state and the sizes of its files. Load the state unless it is given."""
    # List the files before loading the manifest. In the opposite order, the newest shards of a running build would
    # appear to be missing from the manifest.
    present = _sizes_in(folder, ["", "index/", "tokenizer/"])
    if folder_state := folder_state or FolderState.load_if_present(folder):
        # Ready-made token files can be in subfolders.
        subfolders = {
            shard.file.rpartition("/")[0] + "/" for shard in folder_state.manifest.shards if "/" in shard.file
        }
        present |= _sizes_in(folder, subfolders)
    return folder_state, present


def _sizes_in(folder: Path, prefixes: Iterable[str]) -> dict[str, int]:
    sizes = {}
    for prefix in prefixes:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder / prefix) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # The file has just been evicted, or it is a broken link.
                    sizes[prefix + entry.name] = entry.stat().st_size
    return sizes


def missing_shards(folder_state: FolderState, present: Present, max_shards: int | None, max_disk: int | None) -> Work:
    """Return the shards that the folder lacks within these limits.

    Under a disk budget, the folder starts with the validation shards and the first training shards. If any training
    shard is on disk, the first training shards are not restored, because the loaders may have moved past them.
    """
    manifest = folder_state.manifest
    keep_up_to = add_up_to = max_shards
    if max_disk:
        num_val = layout.num_val_shards(manifest)
        add_up_to = _at_most(num_val + FIRST_TRAIN_SHARDS, max_shards)
        has_training_shard = any(shard.file in present for shard in manifest.shards[num_val:])
        keep_up_to = _at_most(num_val, max_shards) if has_training_shard else add_up_to
    wanted = range(_at_most(len(manifest.shards), keep_up_to))
    missing = [number for number in wanted if _is_missing(folder_state, number, present)]
    add = None if manifest.is_finished_at(add_up_to) else ShardRun(len(manifest.shards), add_up_to)
    return Work(in_runs(missing), add)


def shards_to_push(folder_state: FolderState, present: Present, num_pushed: int) -> Work:
    """Return the work for --push under a disk budget.

    Such a run continues to the end of the data. It needs all the shards that are not pushed yet, in order.
    """
    manifest = folder_state.manifest
    num_recorded, num_val = len(manifest.shards), layout.num_val_shards(manifest)
    validation = [number for number in range(min(num_val, num_recorded)) if _is_missing(folder_state, number, present)]
    unpushed = range(max(num_pushed, num_val), num_recorded)
    first = next((number for number in unpushed if _is_missing(folder_state, number, present)), num_recorded)
    add = None if folder_state.is_finished else ShardRun(num_recorded, folder_state.max_shards)
    return Work(in_runs([*validation, *range(first, num_recorded)]), add)


def refuse_to_leave_gaps(before: FolderState, present: Present, max_shards: int | None, max_disk: int | None) -> None:
    """Raise an error if a run would remove the disk budget but restore only some of the evicted shards.

    No loader could read the resulting folder.
    """
    if before.max_disk is None or max_disk is not None or max_shards is None:
        return
    shards = before.manifest.shards
    if num_evicted := sum(shard.file not in present for shard in shards[max_shards:]):
        raise SharderError(
            f"{before.folder} lists {units.plural(len(shards), 'shard')}, and without --max-disk all of them must be "
            f"on disk. With this limit, {units.plural(num_evicted, 'evicted shard')} would stay missing. Nothing was "
            f"changed. To get all the shards, use --max-shards {len(shards)}. To keep the disk budget, add --max-disk "
            f"{units.size_at_least(before.max_disk)}. For fewer shards, choose another folder with --out."
        )


def _at_most(number: int, limit: int | None) -> int:
    return number if limit is None else min(number, limit)


def _is_missing(folder_state: FolderState, number: int, present: Present) -> bool:
    """Return whether a recorded shard or its index is missing. Raise DamagedError if the shard has the wrong size."""
    manifest = folder_state.manifest
    shard = manifest.shards[number]
    if shard.file not in present or (shard.index_sha256 and layout.index_name(number) not in present):
        return True
    path, found, expected = (
        folder_state.folder / shard.file,
        present[shard.file],
        layout.shard_bytes(manifest, shard.tokens),
    )
    if found == expected:
        return False
    if manifest.recipe:
        raise DamagedError(f"{path} {layout.size_flaw(found, expected)}. {folder_state.remedy}")
    try:
        with path.open("rb") as file:
            layout.first_token_offset(file, manifest, shard)  # A file from another tool may have a longer header.
    except ValueError as flaw:
        raise DamagedError(f"{path} {flaw}. {folder_state.remedy}") from None
    return False
