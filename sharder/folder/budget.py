"""Keep a folder within its --max-disk budget, by evicting shards that can be got again.

`DiskBudget` evicts the shards. The functions after it compute what fits in a budget. The process that fills the folder
and the folder's loaders must agree on that, so both use these functions.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sharder.errors import SharderError, UsageError
from sharder.folder import files, hashed
from sharder.folder.files import Stamp
from sharder.folder.presence import is_in_use, live_needs
from sharder.folder.state import MANIFEST, FolderState
from sharder.format import layout, records
from sharder.format.layout import ShardPlan
from sharder.format.manifest import PRIVATE_FOLDER, Manifest
from sharder.units import divide_up, size, size_at_least, some

_SLACK_BYTES = 100_000  # folders, leases, the small records, and the manifest's growth during one shard
_BLOCK_BYTES = 4096
_MANIFEST_HEAD_BYTES = 2000  # without the recipe
_RECORD_BYTES = 560  # a shard's line in the manifest, and its slots in the record of hashed files
_ROUNDS_BYTES = 1700  # more, in a shuffled folder: its two cursors can name 32 streams each
_MATCHES_BYTES = 3000  # the matches that are shown for one file of benchmark examples
_COUNT_BYTES = 30  # the count of that file's dropped documents, in a shard's line
_DOCUMENTS_MARGIN = 1.25  # for a shard that has more documents than the average


class OverBudgetError(SharderError):
    """Nothing more can be evicted."""


class DiskBudget:
    """Keeps a folder within its budget, by evicting training shards before anything is written.

    It evicts only a shard that has its recorded bytes, that the provider can get again, and that no loader holds.
    """

    def __init__(self, folder_state: FolderState, confirm: Callable[[Sequence[int]], None]) -> None:
        """`confirm` raises unless those shards could be got again."""
        assert folder_state.max_disk
        self.limit = folder_state.max_disk
        self._folder_state = folder_state
        self._folder = folder_state.folder
        self._manifest = manifest = folder_state.manifest
        self._confirm = confirm
        self._spared: Sequence[int] = ()
        self._wanted: Sequence[int] = ()
        self._altered: dict[int, Stamp | None] = {}  # shards with a wrong hash, as they were when hashed
        self._used_bytes = 0  # as last measured
        self._new_shard_cost = shard_cost(manifest, manifest.shard_size)

    def cost(self, number: int) -> int:
        """The bytes that this shard and its index take on disk. For a new one, that is an estimate."""
        if number >= len(self._manifest.shards):
            return self._new_shard_cost
        shard = self._manifest.shards[number]
        return shard_cost(self._manifest, shard.tokens, shard.documents)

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

    def reserve(self, shard_plan: ShardPlan, num_tokens: int, num_documents: int) -> None:
        """Call this with no tokens before a shard is begun, and before each write, as its index's size is unknown."""
        if shard_plan.number < len(self._manifest.shards):
            cost = self.cost(shard_plan.number)
        else:
            cost = shard_cost(self._manifest, shard_plan.capacity, num_documents)
            self._new_shard_cost = max(self._new_shard_cost, cost)
        if layout.num_hashed_shards(self._manifest, shard_plan.number + 1) > shard_plan.number:
            # `_measure` already counts the hashes of a likely number of documents.
            cost += max(0, _hashes_cost(self._manifest, num_documents) - _hashes_cost(self._manifest))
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
                raise self._over_budget_error(num_bytes)
            self._confirm(chosen)
            for number in chosen:
                self._delete_unless_held(number)
            self._used_bytes = self._measure()

    def confirm_if_too_full(self) -> None:
        """Before a new budget is recorded, so that the folder stays as it was if its shards cannot be had again."""
        if self._measure() > self.limit:
            self._confirm(sorted(self.recorded_training_shards_on_disk()))

    def evict_lone_indexes(self) -> None:
        """A run that is stopped while it records or evicts a shard can leave its index, which would then stay for ever.

        Call this while no shard is being made, since a new one's index gets its name first.
        """
        shards = self._manifest.shards
        evicted = {*range(layout.num_val_shards(self._manifest), len(shards))} - self.training_shards_on_disk()
        paths = {number: self._folder / layout.index_name(number) for number in sorted(evicted)}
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
            (self._folder / layout.index_name(number)).unlink(missing_ok=True)

    def _measure(self) -> int:
        """The disk in use, and what must stay free besides a shard: space for a second manifest, and some slack."""
        total = _SLACK_BYTES + on_disk((self._folder / MANIFEST).stat().st_size)
        total += hashed.BYTES_PER_SHARD * len(self._manifest.shards) + _cost_of_all_hashes(self._manifest)
        for folder, subfolders, names in os.walk(self._folder):
            subfolders[:] = [name for name in subfolders if name != PRIVATE_FOLDER]
            for name in names:
                with suppress(FileNotFoundError):
                    total += on_disk(Path(folder, name).lstat().st_size)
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
        """presence.py says why the shard loses its name before the leases are read."""
        path, aside = self._folder / self._manifest.shards[number].file, files.temp_path(self._folder)
        with suppress(PermissionError):  # on Windows, someone has it open
            path.rename(aside)
            if number in self._held():
                aside.rename(path)
                return
            aside.unlink()
            (self._folder / layout.index_name(number)).unlink(missing_ok=True)

    def _held(self) -> set[int]:
        return {number for needs in live_needs(self._folder) for number in needs.held}

    def _over_budget_error(self, num_bytes: int) -> OverBudgetError:
        problem = f"{self._folder} cannot stay within {size(self.limit)}"
        paths = {number: self._folder / self._manifest.shards[number].file for number in self._altered}
        if altered := [path.name for number, path in paths.items() if files.stamp(path) == self._altered[number]]:
            return OverBudgetError(
                f"{problem}, because sharder deletes no shard that has been altered: {some(altered, 3)}. "
                f"{self._folder_state.remedy}"
            )
        return OverBudgetError(
            f"{problem}: it needs {size_at_least(self._used_bytes + num_bytes)} now, and holds nothing that "
            f"sharder may delete. Run the {self._folder_state.command} command with a larger --max-disk, "
            "or move any files "
            "of yours out of it."
        )


def on_disk(num_bytes: int) -> int:
    """A file takes whole blocks."""
    return divide_up(num_bytes, _BLOCK_BYTES) * _BLOCK_BYTES


def shard_cost(manifest: Manifest, num_tokens: int, num_documents: int | None = None) -> int:
    """The disk that a shard and its index take."""
    if num_documents is None:
        num_documents = _likely_documents(manifest, num_tokens)
    return on_disk(layout.shard_bytes(manifest, num_tokens)) + on_disk(layout.index_size(num_documents))


def _likely_documents(manifest: Manifest, num_tokens: int) -> int:
    return int(_DOCUMENTS_MARGIN * num_tokens * (manifest.estimated_documents or 0) / (manifest.estimated_tokens or 1))


def _hashes_cost(manifest: Manifest, num_documents: int | None = None) -> int:
    """The disk that the hashes of a shard's documents take under --dedup. Without their number, of a likely shard."""
    if not manifest.can_be_made_again or not layout.num_hashed_shards(manifest, 1):
        return 0
    if num_documents is None:
        num_tokens = manifest.shard_size if manifest.dedup == "all" else layout.plan_shard(manifest, 0).capacity
        num_documents = _likely_documents(manifest, num_tokens)
    return on_disk(layout.hash_file_size(num_documents))


def _cost_of_all_hashes(manifest: Manifest) -> int:
    """Of the recorded shards, evicted or not, and of a likely one that is being made."""
    recorded = manifest.shards[: layout.num_hashed_shards(manifest, len(manifest.shards))]
    return _hashes_cost(manifest) + sum(_hashes_cost(manifest, shard.documents) for shard in recorded)


def smallest_for(folder_state: FolderState, group_size: int) -> int:
    """Return the smallest budget for a folder as it is."""
    tokenizer = folder_state.manifest.tokenizer
    stamp = files.stamp(folder_state.folder / tokenizer.file) if tokenizer else None
    return _smallest_budget(
        folder_state.manifest,
        stamp.size if stamp else 0,
        folder_state.max_shards,
        group_size,
        bool(folder_state.pulled),
    )


def refuse_small_budget(
    manifest: Manifest, max_disk: int, tokenizer_bytes: int, max_shards: int | None, counts_recorded: bool
) -> None:
    if max_disk < (least := _smallest_budget(manifest, tokenizer_bytes, max_shards, 1, counts_recorded)):
        other_way = "; or choose a smaller --shard-size" if manifest.can_be_made_again else ""
        raise UsageError(
            f"--max-disk {size(max_disk)} cannot hold validation and two training shards. "
            f"The smallest that works is --max-disk {size_at_least(least)}{other_way}."
        )


def _smallest_budget(
    manifest: Manifest, tokenizer_bytes: int, max_shards: int | None, group_size: int, counts_recorded: bool
) -> int:
    """Return the budget that holds validation, the group of shards that is being read, and the next group.

    The size of an index is estimated. With `counts_recorded`, the recorded shards count where they are larger. That is
    left out for a budget that a build has accepted already, so that later shards cannot make a running job invalid.
    """
    num_val = layout.num_val_shards(manifest)
    if manifest.recipe:
        val_bytes = sum(shard_cost(manifest, layout.plan_shard(manifest, number).capacity) for number in range(num_val))
    else:  # whose files may have any size
        val_bytes = num_val * shard_cost(manifest, divide_up(manifest.val_tokens, num_val or 1))
    two_shards_bytes = 2 * shard_cost(manifest, manifest.shard_size)
    if counts_recorded:
        costs = [shard_cost(manifest, shard.tokens, shard.documents) for shard in manifest.shards]
        val_bytes = max(val_bytes, sum(costs[:num_val]))
        two_shards_bytes = max(two_shards_bytes, sum(sorted(costs[num_val:])[-2:]))
    train_bytes = group_size * two_shards_bytes
    num_shards = _final_num_shards(manifest, max_shards)
    manifest_bytes = 2 * on_disk(_manifest_bytes(manifest, num_shards))  # there are two while it is saved
    hashes_bytes = (layout.num_hashed_shards(manifest, num_shards) + 1) * _hashes_cost(manifest)
    return val_bytes + train_bytes + manifest_bytes + hashes_bytes + on_disk(tokenizer_bytes) + _SLACK_BYTES


def _final_num_shards(manifest: Manifest, max_shards: int | None) -> int:
    num_shards = 2 + (manifest.estimated_tokens or 0) // manifest.shard_size  # the last of each split may be short
    if max_shards is None:
        return num_shards
    return min(num_shards, max_shards) if manifest.recipe else max_shards


def _manifest_bytes(manifest: Manifest, num_shards: int) -> int:
    record_bytes = _RECORD_BYTES + _ROUNDS_BYTES if manifest.is_shuffled else _RECORD_BYTES
    of_example_files = len(manifest.example_files) * (_MATCHES_BYTES + _COUNT_BYTES * num_shards)
    return _MANIFEST_HEAD_BYTES + len(records.dumps(manifest.recipe)) + record_bytes * num_shards + of_example_files


def refuse_budget_under_readers(folder_state: FolderState, max_disk: int | None) -> None:
    """A budget may be changed while the folder is being read, if its readers can go on. The caller holds the lock."""
    folder = folder_state.folder
    if max_disk is None or max_disk == folder_state.max_disk:
        return
    if is_in_use(folder_state):
        raise SharderError(
            f"A Loader, Shards or Windows has {folder} open and counts on all its shards, which --max-disk would "
            "delete. End that program, or drop the object if it is in this one, and run this again."
        )
    loaders = live_needs(folder)
    num_held = len({number for needs in loaders for number in needs.held})
    group_size = max([divide_up(num_held, 2), *(needs.group_size for needs in loaders)])
    least = smallest_for(folder_state, group_size)
    if loaders and max_disk < least:
        raise SharderError(
            f"The loaders that are reading {folder} need --max-disk {size_at_least(least)}. "
            f"End them before lowering it to {size(max_disk)}."
        )
