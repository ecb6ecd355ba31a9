"""The loader's side of --max-disk: say which shards it needs, and see that a builder is there to make them.

A loader that follows an unfinished pull works in the same way, even without a budget.

demand.py is the other side. The two meet only in the folder's leases.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sharder import units
from sharder.cache import sizes
from sharder.cache.background import BackgroundBuilder
from sharder.cache.growing import BuildSupply
from sharder.cache.leases import RENEW_EVERY_SECONDS, Lease, Needs, live_needs
from sharder.cache.presence import EvictedError
from sharder.cache.shard_files import ShardFiles
from sharder.cache.supply import T
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder.ledger import Ledger

_MOST_SHARDS_AHEAD = 256
_IDLE_AFTER_SECONDS = 1.0
_NUM_RETRIES = 2
_NO_SHARDS = range(0)


class BudgetSupply(BuildSupply):
    """A BuildSupply with a lease, and with a builder that it starts itself.

    It holds the shards that it is reading, and lets go of them all before it waits for others. A loader that is idle
    lets go too, as soon as another waits. So no two loaders can wait for each other.
    """

    def __init__(self, files: ShardFiles, limit: int | None, group_size: int | None) -> None:
        super().__init__(files, limit)
        self._group_size = group_size
        self._fit_to_budget()
        self._start_afresh()
        _supplies.add(self)

    def _start_afresh(self) -> None:
        """Also in a forked child, where the lease, the builder and the thread are the parent's."""
        self._files.maps.clear()
        self._builder = BackgroundBuilder(self._ledger)
        self._lease: Lease | None = None
        self._held = _NO_SHARDS
        self._expected = _NO_SHARDS
        self._last_used = time.monotonic()
        self._busy = threading.Lock()  # between the loader's thread and the one that tends the lease

    def _fit_to_budget(self) -> None:
        self._budget = self._ledger.max_disk
        self._num_ahead = _MOST_SHARDS_AHEAD
        if self._budget:
            most_in_group = _check_group_fits(self._ledger, self._group_size)
            self._num_ahead = min(_MOST_SHARDS_AHEAD, 2 * most_in_group + 2)

    def wait_for_records(self, shards: range) -> None:
        with self._in_use():
            if not self.has_records(shards):
                self._let_go()
                self._wait_for_files(shards)
                self._announce(ahead_from=shards.start)

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        with self._in_use():
            # Shards that are held can be gone: for an instant, while a builder that chose them earlier learns of the
            # lease, or because the lease has lapsed while the machine slept. Real damage shows at every try.
            for _ in range(_NUM_RETRIES):
                try:
                    return self._hold_and_read(shards, read)
                except (EvictedError, DamagedError):
                    self._let_go()
            return self._hold_and_read(shards, read)

    def _hold_and_read(self, shards: range, read: Callable[[], T]) -> T:
        if shards != self._held:
            self._hold(shards)
        return read()

    def expect(self, shards: range) -> None:
        with self._in_use():
            if shards not in (self._held, self._expected):
                self._let_go()
                self._announce(ahead_from=shards.start)
                self._expected = shards
            self._builder.keep_running()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._busy:
            try:
                yield
            except BaseException:
                self._withdraw()
                raise
            finally:
                self._last_used = time.monotonic()

    def _hold(self, shards: range) -> None:
        """The lease is written before the files are looked for. leases.py says why that is enough."""
        self._let_go()
        self._announce(held=shards, ahead_from=shards.stop)
        while self._first_missing(shards) is not None:
            self._wait_for_files(shards)
            self._announce(held=shards, ahead_from=shards.stop)
        self._held = shards

    def _wait_for_files(self, shards: range) -> None:
        self._announce(awaited=shards, ahead_from=shards.stop)
        self._builder.forget_failures()
        super()._wait_for_files(shards)

    def _while_waiting(self) -> None:
        self._builder.relay_report()

    def _find_writer(self) -> str | None:
        return self._builder.start() if self._ledger.has_background_builder else super()._find_writer()

    def _let_go(self) -> None:
        self._files.maps.clear()  # Windows cannot delete a mapped file, and elsewhere its space would stay in use
        self._held = self._expected = _NO_SHARDS

    def _withdraw(self) -> None:
        self._let_go()
        if self._lease:
            with suppress(OSError):  # the folder is gone
                self._lease.write(Needs(group_size=self._lease.needs.group_size))

    def _announce(self, *, held: range = _NO_SHARDS, awaited: range = _NO_SHARDS, ahead_from: int) -> None:
        self._refresh()
        if self._ledger.max_disk != self._budget:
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
                self._lease = Lease(self._ledger.folder)
                threading.Thread(target=_tend_lease, args=(weakref.ref(self),), daemon=True).start()
            self._lease.write(needs)
        except OSError as error:
            raise SharderError(f"A loader must be able to write in {self._ledger.folder}: {error.strerror}.") from error

    def _shards_from(self, first: int) -> list[int]:
        """Those that are read next, round the end of the data if that is known."""
        length = len(self._files.shards) if self.has_ended else self._limit
        if length is None:
            return list(range(first, first + self._num_ahead))
        return [at % length for at in range(first, first + min(self._num_ahead, length))]

    def tend_lease(self) -> None:
        """In a thread of its own, because an idle loader runs no code."""
        assert self._lease
        self._lease.renew()
        if not self._busy.acquire(blocking=False):
            return
        try:
            is_idle = time.monotonic() - self._last_used > _IDLE_AFTER_SECONDS
            if is_idle and self._lease.needs.ahead and any(each.awaited for each in live_needs(self._ledger.folder)):
                self._withdraw()
        finally:
            self._busy.release()


def _tend_lease(reference: "weakref.ref[BudgetSupply]") -> None:
    """Between its turns it does not refer to the supply, so the lease ends with the loader."""
    while supply := reference():
        with suppress(OSError):  # the folder is gone, which the loader reports when it next reads
            supply.tend_lease()
        del supply
        time.sleep(RENEW_EVERY_SECONDS)


_supplies: weakref.WeakSet[BudgetSupply] = weakref.WeakSet()


def _after_fork() -> None:
    for supply in _supplies:
        supply._start_afresh()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _check_group_fits(ledger: Ledger, group_size: int | None) -> int:
    """Returns the largest shuffle_group that does."""
    assert ledger.max_disk
    base_bytes = sizes.smallest_for(ledger, group_size=0)
    bytes_per_member = sizes.smallest_for(ledger, group_size=1) - base_bytes
    most = max(1, (ledger.max_disk - base_bytes) // bytes_per_member)
    kept = f"{ledger.folder} is kept within {units.size(ledger.max_disk)}"
    advice = f"Pass shuffle_group={most} (the most that fits) or shuffle=False"
    if group_size is None:
        raise UsageError(f"{kept}, so the whole split cannot be shuffled. {advice}.")
    if group_size > most:
        enough = units.size_at_least(base_bytes + bytes_per_member * group_size)
        raise UsageError(
            f"{kept}, so two groups of {group_size} do not fit. {advice}, or build with --max-disk {enough}."
        )
    return most
