"""Which shards a folder lacks, given the limits of a run. Building and pulling follow the same rules."""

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

FIRST_TRAIN_SHARDS = 2  # that a command gets under a budget. The folder's loaders ask for the rest

# The size of each file in a folder, by its path within the folder.
Present = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How far one run goes, and where else its shards go. None of this changes the data."""

    max_shards: int | None = None
    max_tokens: int | None = None
    max_disk: int | None = None
    dry_run: bool = False
    quiet: bool = True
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
        quiet=bool(options["quiet"]),
    )


@dataclass(frozen=True)
class ShardRun:
    """Consecutive shards, by number."""

    first: int
    end: int | None  # None to go on until the data ends
    # Asked before each shard but the first. It may wait for its answer.
    is_wanted: Callable[[int], bool] = field(default=lambda _: True, compare=False, repr=False)


@dataclass(frozen=True)
class Work:
    """What a run does. With no shard to get, it still has a new limit, budget or status to record."""

    remake: tuple[ShardRun, ...] = ()  # shards that are recorded already
    add: ShardRun | None = None
    afresh: bool = False  # the folder gets a new manifest. For a build, the shards are not known until then
    is_trial_wanted: bool = False  # a transform wants recorded shards rebuilt on trial, even with none to add
    replaces_damage: bool = False

    @property
    def runs(self) -> tuple[ShardRun, ...]:
        return (*self.remake, self.add) if self.add else self.remake

    @property
    def remade_numbers(self) -> list[int]:
        return [number for run in self.remake for number in range(run.first, run.end or 0)]


def in_runs(numbers: Iterable[int]) -> tuple[ShardRun, ...]:
    runs: list[ShardRun] = []
    for number in sorted(numbers):
        if runs and runs[-1].end == number:
            runs[-1] = replace(runs[-1], end=number + 1)
        else:
            runs.append(ShardRun(number, number + 1))
    return tuple(runs)


def look_at(folder: Path, folder_state: FolderState | None = None) -> tuple[FolderState | None, Present]:
    """List the folder's files, and load its record unless that is given."""
    # The files are listed first. Otherwise the newest shards of a running build would seem to be unlisted.
    present = _sizes_in(folder, ["", "index/", "tokenizer/"])
    if folder_state := folder_state or FolderState.load_if_present(
        folder
    ):  # ready-made token files can lie in subfolders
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
                with suppress(FileNotFoundError):  # it has just been evicted, or is a broken link
                    sizes[prefix + entry.name] = entry.stat().st_size
    return sizes


def missing_shards(folder_state: FolderState, present: Present, max_shards: int | None, max_disk: int | None) -> Work:
    """Return the shards that the folder lacks within those limits.

    Under a budget, the folder starts with validation and the first shards for training. Once its loaders have moved
    on, those first shards are not got again.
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
    """Return the work of --push under a budget, which goes on to the end and needs the unpushed shards in order."""
    manifest = folder_state.manifest
    num_recorded, num_val = len(manifest.shards), layout.num_val_shards(manifest)
    validation = [number for number in range(min(num_val, num_recorded)) if _is_missing(folder_state, number, present)]
    unpushed = range(max(num_pushed, num_val), num_recorded)
    first = next((number for number in unpushed if _is_missing(folder_state, number, present)), num_recorded)
    add = None if folder_state.is_finished else ShardRun(num_recorded, folder_state.max_shards)
    return Work(in_runs([*validation, *range(first, num_recorded)]), add)


def refuse_to_leave_gaps(before: FolderState, present: Present, max_shards: int | None, max_disk: int | None) -> None:
    """Refuse to take a folder's budget away and get only some of its evicted shards. No loader could read that."""
    if before.max_disk is None or max_disk is not None or max_shards is None:
        return
    shards = before.manifest.shards
    if num_evicted := sum(shard.file not in present for shard in shards[max_shards:]):
        raise SharderError(
            f"{before.folder} lists {units.plural(len(shards), 'shard')}, and without --max-disk it must hold all. "
            f"This limit would leave out {num_evicted:,} that were evicted. Nothing was changed. To get them all, use "
            f"--max-shards {len(shards)}. To keep the budget, add --max-disk {units.size_at_least(before.max_disk)}. "
            "For fewer shards, choose another folder with --out."
        )


def _at_most(number: int, limit: int | None) -> int:
    return number if limit is None else min(number, limit)


def _is_missing(folder_state: FolderState, number: int, present: Present) -> bool:
    """Return whether a recorded shard or its index is absent. Raise if the shard has the wrong size."""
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
            layout.first_token_offset(file, manifest, shard)  # a file that was made elsewhere may have a longer header
    except ValueError as flaw:
        raise DamagedError(f"{path} {flaw}. {folder_state.remedy}") from None
    return False
