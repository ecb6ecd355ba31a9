"""Adding shards to a locked folder, wherever they come from.

The recorder makes room within the budget, gives a shard's temporary files their names, lists the shard in the manifest,
and tells a push about it. Whenever the process is killed, every file that has its name is whole.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sharder import units
from sharder.errors import SharderError
from sharder.folder import files, hashed
from sharder.folder.budget import DiskBudget, OverBudgetError
from sharder.folder.lock import WriteLock
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.format.layout import ShardPlan
from sharder.format.manifest import Shard

if TYPE_CHECKING:
    from sharder.building.pushing import Pusher

_ALWAYS_SAVE_UP_TO_SHARDS = 200
_RUN_TIME_PER_SAVING_TIME = 20


@dataclass(frozen=True)
class NewShard:
    """A shard whose files are written and synced, and have no names yet."""

    number: int
    shard: Shard
    paths: dict[str, Path]  # the temporary file for each name: the shard's, and its index's if it has one
    is_last: bool  # whether the data ends with this shard


class NotAsRecordedError(SharderError):
    """A shard that was got again has another hash."""

    def __init__(self, folder_state: FolderState, number: int) -> None:
        name = folder_state.manifest.shards[number].file
        super().__init__(f"Making {name} again did not give its recorded hash, so nothing was replaced.")


class Recorder:
    """Records the shards that a provider hands over. It is used from one thread."""

    def __init__(
        self,
        write_lock: WriteLock,
        folder_state: FolderState,
        confirm: Callable[[Sequence[int]], None],
        pusher: "Pusher | None" = None,
        replaces_damage: bool = False,
    ) -> None:
        """`confirm` raises unless the provider could get those shards again."""
        self.write_lock = write_lock
        self.folder_state = folder_state
        self.temporary_folder = folder_state.folder
        self.pusher = pusher
        self.replaces_damage = replaces_damage
        self.budget = DiskBudget(folder_state, self._confirm_eviction) if folder_state.max_disk else None
        self.added: list[int] = []  # the numbers of the shards that have got their names
        self._confirm = confirm
        self._num_saved = len(folder_state.manifest.shards)
        self._next_save = 0.0

    def before_write(self, shard_plan: ShardPlan, num_tokens: int, num_documents: int) -> None:
        """Make room for a shard that is being built. Call this with no tokens first, and then before each write."""
        if num_tokens == 0:
            self.write_lock.check()
        while self.budget:
            num_pushed = self.pusher.num_pushed if self.pusher else shard_plan.number
            if self.pusher:
                self.budget.set_priorities(spared=range(num_pushed, shard_plan.number), wanted=())
            try:
                return self.budget.reserve(shard_plan, num_tokens, num_documents)
            except OverBudgetError:  # the shards that are on their way to the remote must stay, so wait for them
                if not self.pusher:
                    raise
                self.save()
                if not self.pusher.wait_beyond(num_pushed):
                    raise

    def check(self, new: NewShard) -> None:
        """Raise if the folder is gone, or if the shard is recorded with another hash."""
        self.write_lock.check()
        manifest = self.folder_state.manifest
        if new.number < len(manifest.shards):
            recorded = manifest.shards[new.number]
            if (new.shard.sha256, new.shard.index_sha256) != (recorded.sha256, recorded.index_sha256):
                raise NotAsRecordedError(self.folder_state, new.number)
        elif manifest.is_complete:  # the data ended with the shard before
            raise NotAsRecordedError(self.folder_state, new.number - 1)

    def add(self, new: NewShard) -> None:
        """Give the files their names, and then list the shard. So a listed shard is always whole."""
        self.check(new)
        paths = {listed: new.paths[listed.name] for listed in hashed.listed_files(new.shard, new.number)}
        hashed.publish(self.folder_state.folder, paths, self.replaces_damage)
        self.added.append(new.number)
        if new.number == len(self.folder_state.manifest.shards):
            self.list_shard(new.shard, new.is_last)
        else:
            self._tell_pusher()

    def list_shard(self, shard: Shard, is_last: bool) -> None:
        """Append a shard to the manifest."""
        manifest = self.folder_state.manifest
        manifest.shards.append(shard)
        if is_last:  # after the shard, because an interrupt saves whatever has been set
            manifest.status = "complete"
        if self._is_save_due():
            self.save()

    def _is_save_due(self) -> bool:
        """Saving a long manifest for each shard would take quadratic time. The next run takes up what a kill leaves."""
        num_shards = len(self.folder_state.manifest.shards)
        if num_shards <= _ALWAYS_SAVE_UP_TO_SHARDS or time.monotonic() >= self._next_save:
            return True
        if self.budget is None:
            return False
        if self.pusher is None:  # a loader is waiting for the shard
            return True
        # Only listed shards can be evicted, so unlisted ones must never fill the budget.
        return (
            2 * (num_shards - self._num_saved) * self.budget.cost(num_shards) >= self.budget.bytes_for_training_shards()
        )

    def save(self) -> None:
        self.write_lock.check()
        started = time.monotonic()
        self.folder_state.save()
        self._num_saved = len(self.folder_state.manifest.shards)
        self._next_save = started + _RUN_TIME_PER_SAVING_TIME * (time.monotonic() - started)
        self._tell_pusher()

    def _tell_pusher(self) -> None:
        if self.pusher:
            self.pusher.offer()

    def wait_for_push(self) -> None:
        if self.pusher:
            self.pusher.catch_up()

    def _confirm_eviction(self, numbers: Sequence[int]) -> None:
        self._confirm(numbers)
        if self.pusher:
            self.pusher.confirm(numbers)

    @contextmanager
    def running(self, bytes_lacking: Callable[[], int | None]) -> Iterator[None]:
        """Keep the folder's record of the last command true, however the block ends."""
        try:
            with files.explaining_disk_errors(self.folder_state.folder, bytes_lacking):
                self._note_run(is_running=True, error=None)
                yield
                self._note_run(is_running=False, error=None)
        except BaseException as error:
            self.write_lock.check()  # if the folder is gone, that is the cause
            with suppress(OSError):
                self._note_run(False, str(error) if isinstance(error, Exception) else "It was interrupted.")
            raise

    def _note_run(self, is_running: bool, error: str | None) -> None:
        self.folder_state.last_run = replace(self.folder_state.last_run, is_running=is_running, error=error)
        self.write_lock.check()
        self.folder_state.save()

    def first_shard_with(self, file_path: str | None) -> int | None:
        """Return the first shard that may hold anything of that source file."""
        folder, manifest = self.folder_state.folder, self.folder_state.manifest
        paths = [file.path for file in manifest.own_recipe.source.files]
        if file_path not in paths:
            return None
        file = paths.index(file_path)

        def may_hold_file(number: int) -> bool:
            if not manifest.is_shuffled:
                return manifest.cursor_before(number + 1).file >= file
            path = folder / layout.index_name(number)
            return not files.has_hash(path, manifest.shards[number].index_sha256) or file in np.load(path)["file"]

        return next(filter(may_hold_file, range(len(manifest.shards))), None)

    def withdraw(self, first: int, cause: str) -> SharderError:
        """Take back that shard and all after it, because a source file was damaged. Return the error to raise.

        A compressed file's checksum, and a download's SHA-256, can be checked only at the file's end. The file's start
        is in recorded shards by then, and a run that went on from their cursor would complete the folder with them.
        """
        folder, manifest = self.folder_state.folder, self.folder_state.manifest
        withdrawn = manifest.shards[first:]
        # The files go first. The other way round, a kill would leave them in the way of the right ones.
        for number, shard in enumerate(withdrawn, first):
            for listed in reversed(hashed.listed_files(shard, number)):
                if files.has_hash(folder / listed.name, listed.sha256):
                    files.retry_while_in_use((folder / listed.name).unlink)
        if first < layout.num_val_shards(manifest):
            manifest.val_end = None
        del manifest.shards[first:]
        self.folder_state.save()
        return SharderError(
            f"{cause} Its damage may be in {units.plural(len(withdrawn), 'shard')} from {withdrawn[0].file} on, which "
            "sharder has withdrawn."
        )


class TrialRecorder(Recorder):
    """Checks each shard against its record, and then deletes it. Its files take no room in the budget."""

    def __init__(self, real: Recorder, temporary_folder: Path) -> None:
        super().__init__(real.write_lock, real.folder_state, real._confirm)
        self.temporary_folder = temporary_folder
        self.budget = None

    def add(self, new: NewShard) -> None:
        self.check(new)
        for path in new.paths.values():
            path.unlink()
