"""Saving a ledger while its shards are being added."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from sharder.folder import files
from sharder.folder.ledger import Ledger
from sharder.folder.lock import Hold

_ALWAYS_SAVE_UP_TO_SHARDS = 200
_RUN_TIME_PER_SAVING_TIME = 20


class Saver:
    """Holds a folder's latest ledger, and saves it less often once saving takes long."""

    def __init__(self, hold: Hold, ledger: Ledger) -> None:
        self._hold = hold
        self._ledger = ledger
        self._next_save = 0.0

    def save(self) -> None:
        self._hold.check()
        started = time.monotonic()
        self._ledger.save()
        self._next_save = started + _RUN_TIME_PER_SAVING_TIME * (time.monotonic() - started)

    def save_when_due(self) -> None:
        """Saving a long manifest for each shard would take quadratic time. The next run takes up what a kill leaves."""
        is_short = len(self._ledger.manifest.shards) <= _ALWAYS_SAVE_UP_TO_SHARDS
        if self._ledger.max_disk or is_short or time.monotonic() >= self._next_save:
            self.save()

    def _note_run(self, is_running: bool, error: str | None) -> None:
        self._ledger.last_run = replace(self._ledger.last_run, is_running=is_running, error=error)
        self.save()

    @contextmanager
    def running(self, bytes_lacking: Callable[[], int | None]) -> Iterator[None]:
        """For a command: keep the record of the last run true, however the work ends."""
        try:
            with files.explaining_disk_errors(self._ledger.folder, bytes_lacking):
                self._note_run(is_running=True, error=None)
                yield
                self._note_run(is_running=False, error=None)
        except BaseException as error:
            self._hold.check()  # if the folder is gone, that is the cause
            with suppress(OSError):
                self._note_run(False, str(error) if isinstance(error, Exception) else "It was interrupted.")
            raise
