"""The supply of a folder that another process is still writing."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from sharder import units
from sharder.cache.supply import T
from sharder.errors import SharderError
from sharder.folder import layout, ledger, lock
from sharder.folder.manifest import Manifest
from sharder.folder.news import NewsReader
from sharder.reading.stream import Stream

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_POLLS_PER_LOOK = 20  # at who is writing
_FIRST_NOTE_SECONDS = 1
_NOTE_EVERY_SECONDS = 30
_WRITER_SILENT_SECONDS = 60


def no_builder_comes(manifest: Manifest) -> str:
    if manifest.max_disk:
        return "the folder has been put under --max-disk since this loader opened it. Open a new one with its state."
    if manifest.status == "building":
        return "the build has ended without it. It was killed. Run it again."
    return f"the build has ended without it. {manifest.error or 'It was asked for fewer shards.'} Run it again."


class BuildSupply:
    """Waits for shards as long as a living process is writing the folder, and no longer.

    When there is none, `find_writer` is called. It starts one and returns None, or says why none will come.
    """

    def __init__(
        self, stream: Stream, limit: int | None, find_writer: Callable[[Manifest], str | None] = no_builder_comes
    ) -> None:
        self.stream = stream
        self.limit = limit
        self._find_writer = find_writer
        self._first_number = 0 if stream.split == "val" else layout.num_val_shards(stream.manifest)
        self._news = NewsReader(stream.folder)
        self._admitted = range(0)
        self._next_note = 0.0

    @property
    def has_ended(self) -> bool:
        return len(self.stream.shards) == self.limit or self.stream.manifest.is_complete

    def wait_for_records(self, shards: range) -> None:
        if not self.has_records(shards):
            self.wait_for_files(shards)

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        if shards != self._admitted:
            self.wait_for_files(shards)
            self.admit(shards)
        for at in shards:
            self.stream.check_unchanged(at)
        return read()

    def expect(self, shards: range) -> None:
        pass

    def number(self, at: int) -> int:
        """In the manifest, where validation counts too."""
        return self._first_number + at

    def refresh(self) -> None:
        """Learn what has been recorded. Under a budget, this takes the same time however long the manifest is."""
        stream = self.stream
        manifest_stamp = ledger.stamp(stream.folder)
        if manifest_stamp != stream.manifest_stamp:
            if self._news.update(stream.manifest, manifest_stamp.manifest):
                stream.manifest_stamp = manifest_stamp
            else:
                stream.reload_manifest()
        stream.take_new_records(self.limit)

    def has_records(self, shards: range) -> bool:
        if shards.stop > len(self.stream.shards):
            self.refresh()
        return shards.stop <= len(self.stream.shards) or self.has_ended

    def first_missing(self, shards: range) -> int | None:
        """None if they are all on disk, or the data has ended before the last of them."""
        self.refresh()
        if self.has_ended and shards.stop > len(self.stream.shards):
            return None
        for at in shards:
            if at >= len(self.stream.shards) or not self.stream.path(at).exists():
                return at
        return None

    def admit(self, shards: range) -> None:
        for at in shards:
            self.stream.admit(at)
        self.refresh()  # afterwards, so that they cannot be of a folder that was built anew
        self._admitted = shards

    def wait_for_files(self, shards: range, while_waiting: Callable[[], None] = lambda: None) -> None:
        # Time is counted in polls, so that none passes while the machine sleeps.
        pulse = _WritersPulse(self.stream.folder)
        num_polls = 0
        while (missing := self.first_missing(shards)) is not None:
            if num_polls % _POLLS_PER_LOOK == 0:
                while_waiting()
                obstacle = self._find_obstacle(missing, pulse)
                if obstacle and self.first_missing(shards) == missing:  # a writer may have made it, and then ended
                    raise SharderError(f"The loader needs {self._path(missing)}, and {obstacle}")
            if num_polls * _POLL_SECONDS >= _FIRST_NOTE_SECONDS:
                self._note_waiting(missing)
            time.sleep(_POLL_SECONDS)
            num_polls += 1

    def _find_obstacle(self, missing: int, pulse: "_WritersPulse") -> str | None:
        folder = self.stream.folder
        has_writer = lock.has_writer(folder)
        self.refresh()  # for what a writer that has just ended left
        manifest = self.stream.manifest
        if manifest.is_finished and self.number(missing) >= len(manifest.shards) and not self.has_ended:
            return (
                f"the folder has been limited to --max-shards {len(manifest.shards)} since this loader opened it. Run "
                "the build command with a larger number; or, to keep to those shards, open a new loader with its state."
            )
        if not has_writer:
            return self._find_writer(manifest)
        if pulse.has_stopped():
            return (
                f"{lock.holder(folder)}, which holds the folder, has shown no life for {_WRITER_SILENT_SECONDS} s. "
                "If it was suspended, resume it or end it."
            )
        return None

    def _note_waiting(self, missing: int) -> None:
        if time.monotonic() < self._next_note:
            return
        self._next_note = time.monotonic() + _NOTE_EVERY_SECONDS
        if (num_earlier := missing - len(self.stream.shards)) > 0:
            reason = f"the source must first be read through {units.plural(num_earlier, 'earlier shard')}"
        else:
            reason = f"{lock.holder(self.stream.folder)} is starting, or the source is slower than training"
        if self.stream.manifest.max_disk:
            reason += ", or other loaders leave no room"
        log.warning("The loader is waiting for %s: %s.", self._path(missing), reason)

    def _path(self, at: int) -> Path:
        return self.stream.folder / layout.slot(self.stream.manifest, self.number(at)).file


class _WritersPulse:
    """Tells a writer that is suspended from one that is slow. A writer gives up on a silent network by itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last_sign: object = None
        self._silent_seconds = 0.0

    def has_stopped(self) -> bool:
        """Call it at each look."""
        sign = lock.sign_of_life(self._folder), ledger.stamp(self._folder)
        if sign == self._last_sign:
            self._silent_seconds += _POLLS_PER_LOOK * _POLL_SECONDS
        else:
            self._silent_seconds = 0
        self._last_sign = sign
        return self._silent_seconds >= _WRITER_SILENT_SECONDS
