"""The supply of a folder that another process is still writing."""

import time
from collections.abc import Callable
from pathlib import Path

from sharder import units
from sharder.cache.shard_files import ShardFiles
from sharder.cache.supply import Supply, T
from sharder.errors import SharderError
from sharder.folder import layout, lock
from sharder.safe_text import get_logger

log = get_logger(__name__)

_POLL_SECONDS = 0.01
_POLLS_PER_LOOK = 20  # at who is writing
_FIRST_NOTE_SECONDS = 1
_NOTE_EVERY_SECONDS = 30
_WRITER_SILENT_SECONDS = 60


class BuildSupply(Supply):
    """Waits for shards as long as a living process is writing the folder, and no longer."""

    def __init__(self, files: ShardFiles, limit: int | None) -> None:
        super().__init__(files, limit)
        self._first_number = 0 if files.split == "val" else layout.num_val_shards(self._ledger.manifest)
        self._found = range(0)  # the shards that were last seen on disk
        self._next_note = 0.0

    @property
    def has_ended(self) -> bool:
        self._files.take_new_records(self._limit)  # the ledger is also refreshed elsewhere
        return super().has_ended

    def has_records(self, shards: range) -> bool:
        if shards.stop > len(self._files.shards):
            self._refresh()
        return super().has_records(shards)

    def wait_for_records(self, shards: range) -> None:
        if not self.has_records(shards):
            self._wait_for_files(shards)

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        if shards != self._found:
            self._wait_for_files(shards)
            self._found = shards
        return read()

    def _number(self, at: int) -> int:
        """In the manifest, where validation counts too."""
        return self._first_number + at

    def _refresh(self) -> None:
        self._ledger.refresh()
        self._ledger.refuse_if_distrusted()
        self._files.take_new_records(self._limit)

    def _first_missing(self, shards: range) -> int | None:
        """None if they are all on disk, or the data has ended before the last of them."""
        self._refresh()
        if self.has_ended and shards.stop > len(self._files.shards):
            return None
        for at in shards:
            if at >= len(self._files.shards) or not self._files.path(at).exists():
                return at
        return None

    def _wait_for_files(self, shards: range) -> None:
        # Time is counted in polls, so that none passes while the machine sleeps.
        pulse = _WritersPulse(self._ledger.folder)
        num_polls = 0
        while (missing := self._first_missing(shards)) is not None:
            if num_polls % _POLLS_PER_LOOK == 0:
                obstacle = self._find_obstacle(missing, pulse)
                if obstacle and self._first_missing(shards) == missing:  # a writer may have made it, and then ended
                    raise SharderError(f"The loader needs {self._path(missing)}, and {obstacle}")
            if num_polls * _POLL_SECONDS >= _FIRST_NOTE_SECONDS:
                self._note_waiting(missing)
            time.sleep(_POLL_SECONDS)
            num_polls += 1

    def _find_obstacle(self, missing: int, pulse: "_WritersPulse") -> str | None:
        folder = self._ledger.folder
        has_writer = lock.has_writer(folder)
        self._refresh()  # for what a writer that has just ended left
        self._while_waiting()
        num_recorded = len(self._ledger.manifest.shards)
        if self._ledger.is_finished and self._number(missing) >= num_recorded and not self.has_ended:
            return (
                f"the folder has been limited to --max-shards {num_recorded} since this loader opened it. Run the "
                "build command with a larger number; or, to keep to those shards, open a new loader with its state."
            )
        if not has_writer:
            return self._find_writer()
        if pulse.has_stopped():
            return (
                f"{lock.holder(folder)}, which holds the folder, has shown no life for {_WRITER_SILENT_SECONDS} s. "
                "If it was suspended, resume it or end it."
            )
        return None

    def _while_waiting(self) -> None:
        """Called five times a second."""

    def _find_writer(self) -> str | None:
        """When there is none: start one and return None, or say why none will come."""
        last_run = self._ledger.last_run
        if self._ledger.max_disk:
            return (
                "the folder has been put under --max-disk since this loader opened it. Open a new one with its state."
            )
        if last_run.is_running:
            return "the build has ended without it. It was killed. Run it again."
        return f"the build has ended without it. {last_run.error or 'It was asked for fewer shards.'} Run it again."

    def _note_waiting(self, missing: int) -> None:
        if time.monotonic() < self._next_note:
            return
        self._next_note = time.monotonic() + _NOTE_EVERY_SECONDS
        if self._ledger.pulled:
            reason = "the download is slower than training, or the shard has not been pushed yet"
        elif (num_earlier := missing - len(self._files.shards)) > 0:
            reason = f"the source must first be read through {units.plural(num_earlier, 'earlier shard')}"
        else:
            reason = f"{lock.holder(self._ledger.folder)} is starting, or the source is slower than training"
        if self._ledger.max_disk:
            reason += ", or other loaders leave no room"
        log.warning("The loader is waiting for %s: %s.", self._path(missing), reason)

    def _path(self, at: int) -> Path:
        ledger, number = self._ledger, self._number(at)
        if number < len(ledger.manifest.shards):
            return ledger.folder / ledger.manifest.shards[number].file
        if ledger.pulled and ledger.pulled.token_files:
            return ledger.folder / ledger.pulled.token_files[min(number, len(ledger.pulled.token_files) - 1)].path
        if ledger.manifest.recipe:
            return ledger.folder / layout.slot(ledger.manifest, number).file
        return ledger.folder / f"shard {number}"


class _WritersPulse:
    """Tells a writer that is suspended from one that is slow. A writer gives up on a silent network by itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last_sign: object = None
        self._silent_seconds = 0.0

    def has_stopped(self) -> bool:
        """Call it at each look."""
        sign = lock.sign_of_life(self._folder)
        if sign == self._last_sign:
            self._silent_seconds += _POLLS_PER_LOOK * _POLL_SECONDS
        else:
            self._silent_seconds = 0
        self._last_sign = sign
        return self._silent_seconds >= _WRITER_SILENT_SECONDS
