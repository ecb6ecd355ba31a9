"""Waiting for shards that are not on this disk yet.

A loader settles its *limit* when it opens a folder or restores a state. The limit is the number of shards that it goes
through, or None for all that the source fills. Whatever is built afterwards, the loader's batches are those of a
finished folder of that length.

In a finished folder there is nothing to wait for. In any other folder, the waiter polls for as long as a living
process is writing there. Under --max-disk, and in an unfinished pull, the waiter also starts that process itself, and
writes a lease to tell it which shards are needed.

Reading a finished folder needs only numpy, so the modules for locks, budgets and processes are imported on use.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sharder import units
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder.presence import RENEW_EVERY_SECONDS, EvictedError, Lease, Needs, is_being_built, live_needs
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.loader.stream import ShardFiles
from sharder.paths import quoted
from sharder.terminal import get_logger

if TYPE_CHECKING:
    from sharder.folder.background import BackgroundBuilder

log = get_logger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 0.01
_POLLS_PER_WRITER_CHECK = 20
_FIRST_NOTE_SECONDS = 1
_NOTE_EVERY_SECONDS = 30
_WRITER_SILENT_SECONDS = 60
_IDLE_AFTER_SECONDS = 1.0
_MOST_SHARDS_AHEAD = 256
_NUM_RETRIES = 2
_NO_SHARDS = range(0)


def choose_limit(files: ShardFiles, group_size: int | None) -> int | None:
    """Return the number of recorded shards, unless more are coming and the order can continue into them."""
    folder_state = files.folder_state
    if folder_state.is_finished or not (
        _needs_a_builder(files, group_size) or (group_size and is_being_built(folder_state))
    ):
        return len(files.shards)
    num_val = layout.num_val_shards(folder_state.manifest)
    if folder_state.max_shards is None:
        return num_val if files.split == "val" else None
    if files.split == "val":
        return min(num_val, folder_state.max_shards)
    return max(0, folder_state.max_shards - num_val)


def _needs_a_builder(files: ShardFiles, group_size: int | None) -> bool:
    """Return whether this loader has its missing shards brought by a background process."""
    if files.is_under_budget:
        return True
    return files.split == "train" and group_size is not None and files.folder_state.has_background_builder


class ShardWaiter:
    """Waits until the shards that a reader needs are recorded and on disk, or raises an error that says why not.

    Shards are numbered within the split. The waiter holds the shards that are being read, and releases all of them
    before it waits for others. An idle loader releases its shards too, as soon as another loader waits. So two loaders
    can never wait for each other.

    `is_inspecting` is for `show --step`, which must not hold up training. It never asks for a new shard or for one in
    advance, and it takes a lease only when it meets an evicted shard.
    """

    def __init__(
        self, files: ShardFiles, limit: int | None, group_size: int | None, is_inspecting: bool = False
    ) -> None:
        self._files = files
        self._folder_state = files.folder_state
        self._limit = limit
        self._group_size = 1 if is_inspecting else group_size
        self._is_inspecting = is_inspecting
        self._first_number = 0 if files.split == "val" else layout.num_val_shards(self._folder_state.manifest)
        self._uses_lease = files.is_under_budget if is_inspecting else _needs_a_builder(files, group_size)
        self._uses_lease &= limit != 0
        self.has_all_shards = self.has_ended and not files.absent and not self._uses_lease
        self._next_note = 0.0
        self._builder: BackgroundBuilder | None = None
        if self._uses_lease:
            self._fit_to_budget()
        self._start_afresh()
        _waiters.add(self)

    def _start_afresh(self) -> None:
        """Also called in a forked child, because the lease, the builder and the thread belong to the parent."""
        self._lease: Lease | None = None
        self._held = self._expected = _NO_SHARDS
        self._last_used = time.monotonic()
        # This is between the loader's thread and the thread that renews the lease. It is reentrant, because a trainer
        # may save its state in a signal handler, in the middle of a read.
        self._busy = threading.RLock()
        if self._uses_lease:
            from sharder.folder.background import BackgroundBuilder

            self._builder = BackgroundBuilder(self._folder_state)
            self._release()

    @property
    def has_ended(self) -> bool:
        """Whether the shards that are recorded so far are all that this reader will get."""
        self._files.take_new_records(self._limit)  # other code refreshes the manifest too
        return len(self._files.shards) == self._limit or self._folder_state.manifest.is_complete

    def has_records(self, shards: range) -> bool:
        """Return whether these shards are recorded, or the data has ended before them. This never waits."""
        if shards.stop > len(self._files.shards) and not self.has_all_shards:
            self._refresh()
        return shards.stop <= len(self._files.shards) or self.has_ended

    def wait_for_records(self, shards: range) -> None:
        """Wait until the manifest lists these shards, or the data has ended before them."""
        with self._in_use():
            if self.has_records(shards):
                return
            if self._is_inspecting:
                raise SharderError(
                    f"No loader has come as far as that step in {self._folder_state.folder}, "
                    "so its shards are not made."
                )
            self._release()
            self._wait_for_files(shards)
            self._write_lease(ahead_from=shards.start)

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        """Call `read` while these recorded shards are on disk. It may be called more than once."""
        if self.has_all_shards or (self._is_inspecting and not self._uses_lease):
            return read()
        with self._in_use():
            if self._is_inspecting:
                with suppress(EvictedError):
                    return read()
                self._clear_lease()
                self._check_space_beside_loaders(shards)
            # A held shard can be missing for an instant, until a builder that chose it earlier sees the lease. It can
            # also be gone because the lease expired while the machine slept. Real damage fails at every attempt.
            for _ in range(_NUM_RETRIES):
                try:
                    self._hold_shards(shards)
                    return read()
                except (EvictedError, DamagedError):
                    self._release()
            self._hold_shards(shards)
            return read()

    def expect(self, shards: range) -> None:
        """Have these shards and the following ones prepared, because they are read next. This never waits."""
        if self._builder is None or self._is_inspecting:
            return
        with self._in_use():
            if shards not in (self._held, self._expected):
                self._release()
                self._write_lease(ahead_from=shards.start)
                self._expected = shards
            self._builder.keep_running()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._busy:
            try:
                yield
            except BaseException:
                self._clear_lease()
                raise
            finally:
                self._last_used = time.monotonic()

    def _hold_shards(self, shards: range) -> None:
        """Write the lease, and only then look for the files. In that order, no shard is evicted under a reader."""
        if shards == self._held:
            return
        self._release()
        self._write_lease(held=shards, ahead_from=shards.stop)
        while self._first_missing(shards) is not None:
            self._wait_for_files(shards)
            self._write_lease(held=shards, ahead_from=shards.stop)
        self._held = shards

    def _release(self) -> None:
        self._files.maps.clear()  # Windows cannot delete a mapped file, and elsewhere its space would stay in use
        self._held = self._expected = _NO_SHARDS

    # Waiting

    def _refresh(self) -> None:
        self._folder_state.refresh()
        self._folder_state.refuse_if_distrusted()
        self._files.take_new_records(self._limit)

    def _first_missing(self, shards: range) -> int | None:
        """Return None if all these shards are on disk, or if the data has ended before the last of them."""
        self._refresh()
        if self.has_ended and shards.stop > len(self._files.shards):
            return None
        for at in shards:
            if at >= len(self._files.shards) or not self._files.path(at).exists():
                return at
        return None

    def _wait_for_files(self, shards: range) -> None:
        from sharder.folder import lock

        self._write_lease(awaited=shards, ahead_from=shards.stop)
        if self._builder:
            self._builder.forget_failures()
        # Time is counted in polls, so that none passes while the machine sleeps.
        num_polls = polls_at_last_sign = 0
        last_sign = None
        while (missing := self._first_missing(shards)) is not None:
            if num_polls % _POLLS_PER_WRITER_CHECK == 0:
                if (sign := lock.sign_of_life(self._folder_state.folder)) != last_sign:
                    last_sign, polls_at_last_sign = sign, num_polls
                obstacle = self._find_obstacle(missing, (num_polls - polls_at_last_sign) * _POLL_SECONDS)
                if obstacle and self._first_missing(shards) == missing:  # a writer may have made it, and then ended
                    raise SharderError(f"The loader needs {self._path(missing)}, and {obstacle}")
            if num_polls * _POLL_SECONDS >= _FIRST_NOTE_SECONDS and time.monotonic() >= self._next_note:
                self._next_note = time.monotonic() + _NOTE_EVERY_SECONDS
                log.warning("The loader is waiting for %s: %s.", self._path(missing), self._reason_for_wait(missing))
            time.sleep(_POLL_SECONDS)
            num_polls += 1

    def _find_obstacle(self, missing: int, silent_seconds: float) -> str | None:
        """Return why this shard will not come, or None if it may. Start the background builder if it is needed."""
        from sharder.folder import lock

        folder_state = self._folder_state
        has_writer = lock.has_writer(folder_state.folder)
        self._refresh()  # to see what a writer recorded just before it ended
        if self._builder:
            self._builder.relay_report()
        num_recorded = len(folder_state.manifest.shards)
        if folder_state.is_finished and self._number(missing) >= num_recorded and not self.has_ended:
            return (
                f"the folder has been limited to --max-shards {num_recorded} since this loader opened it. Run the "
                "build command with a larger number; or, to keep to those shards, open a new loader with its state."
            )
        if has_writer:
            if silent_seconds < _WRITER_SILENT_SECONDS:  # a slow writer still shows life every second
                return None
            return (
                f"{lock.holder(folder_state.folder)}, which holds the folder, has shown no life for "
                f"{_WRITER_SILENT_SECONDS} s. If it was suspended, resume it or end it."
            )
        if self._builder and folder_state.has_background_builder:
            return self._builder.start()
        if folder_state.max_disk:
            return (
                "the folder has been put under --max-disk since this loader opened it. Open a new one with its state."
            )
        cause = "It was killed." if folder_state.last_run.is_running else folder_state.last_run.error
        return f"the build has ended without it. {cause or 'It was asked for fewer shards.'} Run it again."

    def _reason_for_wait(self, missing: int) -> str:
        from sharder.folder import lock

        if self._folder_state.pulled:
            reason = "the download is slower than training, or the shard has not been pushed yet"
        elif (num_earlier := missing - len(self._files.shards)) > 0:
            reason = f"the source must first be read through {units.plural(num_earlier, 'earlier shard')}"
        else:
            reason = f"{lock.holder(self._folder_state.folder)} is starting, or the source is slower than training"
        return f"{reason}, or other loaders leave no room" if self._folder_state.max_disk else reason

    def _number(self, at: int) -> int:
        """Return a shard's number in the manifest, where the validation shards count too."""
        return self._first_number + at

    def _path(self, at: int) -> Path:
        """Return a shard's path for a message, even if the shard is not recorded yet."""
        folder_state, number = self._folder_state, self._number(at)
        if number < len(folder_state.manifest.shards):
            return folder_state.folder / folder_state.manifest.shards[number].file
        if folder_state.pulled and folder_state.pulled.token_files:
            return (
                folder_state.folder
                / folder_state.pulled.token_files[min(number, len(folder_state.pulled.token_files) - 1)].path
            )
        if folder_state.manifest.recipe:
            return folder_state.folder / layout.plan_shard(folder_state.manifest, number).file
        return folder_state.folder / f"shard {number}"

    # The lease

    def _write_lease(self, *, held: range = _NO_SHARDS, awaited: range = _NO_SHARDS, ahead_from: int) -> None:
        if not self._uses_lease:
            return
        self._refresh()
        if self._folder_state.max_disk != self._budget:
            self._fit_to_budget()
        needs = Needs(
            held=tuple(map(self._number, held)),
            awaited=tuple(map(self._number, awaited)),
            ahead=tuple(map(self._number, self._shards_from(ahead_from))),
            since_ns=time.time_ns() if awaited else 0,
            group_size=self._group_size or 1,
        )
        try:
            if self._lease is None:
                self._lease = Lease(self._folder_state.folder)
                threading.Thread(target=_keep_renewing, args=(weakref.ref(self),), daemon=True).start()
            self._lease.write(needs)
        except OSError as error:
            raise SharderError(
                f"A loader must be able to write in {self._folder_state.folder}: {error.strerror}."
            ) from error

    def _clear_lease(self) -> None:
        self._release()
        if self._lease:
            with suppress(OSError):  # the folder is gone
                self._lease.write(Needs(group_size=self._lease.needs.group_size))

    def _renew_lease(self) -> None:
        """Renew the lease, and give up its shards if this loader is idle while another one waits."""
        assert self._lease
        self._lease.renew()
        if not self._busy.acquire(blocking=False):
            return
        try:
            is_idle = time.monotonic() - self._last_used > _IDLE_AFTER_SECONDS
            if (
                is_idle
                and self._lease.needs.ahead
                and any(each.awaited for each in live_needs(self._folder_state.folder))
            ):
                self._clear_lease()
        finally:
            self._busy.release()

    def _shards_from(self, first: int) -> list[int]:
        """Return the shards that are read next. If the data's end is known, the list wraps around it."""
        num_ahead = 0 if self._is_inspecting else self._num_ahead
        length = len(self._files.shards) if self.has_ended else self._limit
        if length is None:
            return list(range(first, first + num_ahead))
        return [at % length for at in range(first, first + min(num_ahead, length))]

    def _fit_to_budget(self) -> None:
        self._budget = self._folder_state.max_disk
        self._num_ahead = _MOST_SHARDS_AHEAD
        if self._budget:
            most_in_group = _check_group_fits(self._folder_state, self._group_size)
            self._num_ahead = min(_MOST_SHARDS_AHEAD, 2 * most_in_group + 2)

    def _check_space_beside_loaders(self, shards: range) -> None:
        """Raise EvictedError unless the budget holds these shards beside those that the loaders need."""
        from sharder.folder import budget

        folder_state = self._folder_state
        needed = set(map(self._number, shards))
        for needs in live_needs(folder_state.folder):
            needed.update(needs.held, needs.awaited, needs.ahead[: needs.group_size])
        group_size = units.divide_up(len(needed), 2)  # a budget holds two groups
        least = budget.smallest_for(folder_state, group_size)
        if folder_state.max_disk and folder_state.max_disk < least:
            absent = next((at for at in shards if not self._files.path(at).exists()), shards[0])
            raise EvictedError(
                f"{self._files.path(absent)} was evicted, and --max-disk has no room to make it again beside the "
                "shards that are being read. Wait for training to end, or run: "
                f"sharder resume {quoted(folder_state.folder)} "
                f"--max-disk {units.size_at_least(least)}"
            )


def _check_group_fits(folder_state: FolderState, group_size: int | None) -> int:
    """Raise unless the budget holds two groups of this size. Return the largest shuffle_group that it holds."""
    from sharder.folder import budget

    assert folder_state.max_disk
    base_bytes = budget.smallest_for(folder_state, group_size=0)
    bytes_per_member = budget.smallest_for(folder_state, group_size=1) - base_bytes
    most = max(1, (folder_state.max_disk - base_bytes) // bytes_per_member)
    kept = f"{folder_state.folder} is kept within {units.size(folder_state.max_disk)}"
    advice = f"Pass shuffle_group={most} (the most that fits) or shuffle=False"
    if group_size is None:
        raise UsageError(f"{kept}, so the whole split cannot be shuffled. {advice}.")
    if group_size > most:
        enough = units.size_at_least(base_bytes + bytes_per_member * group_size)
        raise UsageError(
            f"{kept}, so two groups of {group_size} do not fit. {advice}, or build with --max-disk {enough}."
        )
    return most


def _keep_renewing(reference: "weakref.ref[ShardWaiter]") -> None:
    """Run in a thread, because an idle loader runs no code. With a weak reference, the lease ends with the loader."""
    while waiter := reference():
        with suppress(OSError):  # the folder is gone, which the loader reports when it next reads
            waiter._renew_lease()
        del waiter
        time.sleep(RENEW_EVERY_SECONDS)


_waiters: weakref.WeakSet[ShardWaiter] = weakref.WeakSet()


def _restart_after_fork() -> None:
    for waiter in _waiters:
        waiter._start_afresh()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_restart_after_fork)
