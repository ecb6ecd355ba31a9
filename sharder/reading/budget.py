"""A loader's side of a folder that is still being written: by a running build, or on demand within --max-disk."""

import logging
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from sharder import launch, units
from sharder.errors import SharderError, UsageError
from sharder.folder import budget, journal, layout, manifests
from sharder.folder.leases import Lease, Needs, live_needs
from sharder.folder.lock import has_writer, holder
from sharder.folder.manifest import Manifest

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_MOST_DEATHS = 5  # in a row, without a shard in between


def is_final(manifest: Manifest, split: str) -> bool:
    """Whether the split will get no further shard."""
    has_all_val = split == "val" and len(manifest.shards) >= layout.num_val_shards(manifest)
    return has_all_val or manifest.is_finished


def largest_group(folder: Path, manifest: Manifest, group_size: int | None) -> int:
    """The largest shuffle_group that the folder's budget holds, if `group_size` is within it."""
    assert manifest.tokenizer and manifest.max_disk
    tokenizer = folder / manifest.tokenizer.file
    tokenizer_bytes = tokenizer.stat().st_size if tokenizer.exists() else 0
    base, one = (budget.smallest(manifest, tokenizer_bytes, manifest.max_shards, size) for size in (0, 1))
    most = max(1, (manifest.max_disk - base) // (one - base))
    if group_size is None or group_size > most:
        problem = (
            "the whole split cannot be shuffled" if group_size is None else f"two groups of {group_size} do not fit"
        )
        larger = (
            f", or build with --max-disk {units.size_at_least(base + (one - base) * group_size)}" if group_size else ""
        )
        raise UsageError(
            f"{folder} is kept within {units.size(manifest.max_disk)}, so {problem}. "
            f"Pass shuffle_group={most} (the most that fits) or shuffle=False{larger}."
        )
    return most


class Supply:
    def __init__(self, folder: Path, manifest: Manifest, split: str) -> None:
        self._folder, self.manifest, self._split = folder, manifest, split
        self._stamp: object = None
        self._lease: Lease | None = None
        self._builder: subprocess.Popen[bytes] | None = None
        self._deaths = 0
        self._next_look = self._next_note = 0.0

    def announce(self, needs: Needs) -> None:
        if self.manifest.max_disk:
            try:
                self._lease = self._lease or Lease(self._folder)
                self._lease.write(needs)
            except OSError as error:
                raise SharderError(f"A loader must be able to write in {self._folder}: {error.strerror}.") from error

    def _reload(self) -> None:
        """Only if the manifest or its journal has changed."""
        stamp = []
        for name in (manifests.NAME, journal.NAME):
            with suppress(FileNotFoundError):
                status = (self._folder / name).stat()
                stamp.append((status.st_ino, status.st_mtime_ns, status.st_size))
        if stamp != self._stamp:
            self._stamp, before = stamp, self.manifest.shards
            self.manifest = manifests.load(self._folder)
            self._deaths *= self.manifest.shards == before

    def _has(self, numbers: tuple[int, ...]) -> bool:
        shards = self.manifest.shards
        if numbers[-1] >= len(shards):
            return is_final(self.manifest, self._split)  # the caller must think again
        return not any(shards[number].evicted for number in numbers)

    def hold(self, numbers: tuple[int, ...], ahead: tuple[int, ...]) -> None:
        """Return when those shards are there and safe from deletion, or the data has ended before them."""
        while True:
            self.announce(Needs(held=numbers, ahead=ahead))
            self._stamp = None
            self._reload()
            if self._has(numbers):
                return
            self.announce(Needs(awaited=numbers, ahead=ahead, since_ns=time.time_ns()))
            self._wait(numbers)

    def _wait(self, numbers: tuple[int, ...]) -> None:
        began = time.time()
        if self._builder and self._builder.poll() is not None:  # what failed while nobody waited may work by now
            self._builder, self._deaths = None, 0
        self._next_look = 0
        while not self._has(numbers):
            failure = self.tend(seconds=0.2)
            self._reload()
            if failure and not self._has(numbers):
                raise SharderError(f"The loader needs {self._first_missing(numbers)}, and {failure}")
            if time.time() > max(began + 1, self._next_note):
                self._next_note = time.time() + 30
                log.warning("The loader is waiting for %s: %s", self._first_missing(numbers), self._why(numbers, began))
            time.sleep(_POLL_SECONDS)

    def _first_missing(self, numbers: tuple[int, ...]) -> Path:
        number = next((each for each in numbers if not self._has((each,))), numbers[-1])
        return self._folder / layout.slot(self.manifest, number).file

    def _log_since(self, moment: float) -> str:
        with suppress(OSError, IndexError):
            if (self._folder / budget.LOG).stat().st_mtime >= moment:
                return (self._folder / budget.LOG).read_text("utf-8", "replace").splitlines()[-1].partition(": ")[2]
        return ""

    def _why(self, numbers: tuple[int, ...], began: float) -> str:
        passing = numbers[0] - len(self.manifest.shards)
        held = {number for needs in live_needs(self._folder) for number in needs.held} - set(numbers)
        reason = f"{holder(self._folder)} has not made it yet; it is starting, or the source is slower than training."
        if passing > 0:
            reason = f"the source must first be read through {units.plural(passing, 'earlier shard')}."
        others = f" Other loaders hold {units.plural(len(held), 'shard')}, which may leave no room." * (
            len(held) > len(numbers)
        )
        return f"{reason}{others} {self._log_since(began - 30)}".strip()

    def tend(self, seconds: float = 1) -> str | None:
        """Every so often, see that the folder has a builder. Returns why it cannot have one."""
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + seconds
        if (self._builder and self._builder.poll() is None) or has_writer(self._folder):
            return None
        if not self.manifest.max_disk:
            self._reload()
            return f"the build has ended without it. {self.manifest.error or 'It was killed.'} Run it again."
        if self._builder and self._builder.returncode in (1, 2):
            return f"its builder failed: {self._log_since(0)}"
        if self._deaths >= _MOST_DEATHS:
            return (
                f"its builder was killed {self._deaths} times in a row. If memory is short, build with fewer --workers."
            )
        self._deaths += bool(self._builder and self._builder.returncode)
        with (self._folder / budget.LOG).open("ab") as output:
            nowhere = subprocess.DEVNULL
            self._builder = launch.start_module(
                "sharder", "keep", str(self._folder), stdin=nowhere, stdout=nowhere, stderr=output
            )
        return None
