"""The loader's side of --max-disk: say which shards it needs, and see that a builder is there to make them.

building/budget.py is the other side. The two meet only in the folder's leases.
"""

import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sharder import launch, units
from sharder.cache import sizes
from sharder.cache.growing import BuildSupply, no_builder_comes
from sharder.cache.leases import RENEW_EVERY_SECONDS, Lease, Needs, live_needs
from sharder.cache.supply import T
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import lock
from sharder.folder.manifest import Manifest
from sharder.reading.stream import EvictedError, Stream

log = logging.getLogger(__name__)

_MOST_SHARDS_AHEAD = 256
_IDLE_AFTER_SECONDS = 1.0
_LOOK_FOR_BUILDER_SECONDS = 1.0
_MOST_STARTS_IN_VAIN = 5
_NUM_RETRIES = 2
_NO_SHARDS = range(0)


class BudgetSupply:
    """A BuildSupply with a lease, and with a builder that it starts itself.

    It holds the shards that it is reading, and lets go of them all before it waits for others. A loader that is idle
    lets go too, as soon as another waits. So no two loaders can wait for each other.
    """

    def __init__(self, stream: Stream, limit: int | None, group_size: int | None) -> None:
        self.stream = stream
        self._group_size = group_size
        self._fit_to_budget()
        self._builder = _BuilderProcess(stream.folder)
        self._build = BuildSupply(stream, limit, find_writer=self._builder.start)
        self._start_afresh()
        _supplies.add(self)

    def _start_afresh(self) -> None:
        """Also in a forked child, where the lease, the builder and the thread are the parent's."""
        self.stream.close_maps()
        self._builder.disown()
        self._lease: Lease | None = None
        self._held = _NO_SHARDS
        self._expected = _NO_SHARDS
        self._last_used = time.monotonic()
        self._busy = threading.Lock()  # between the loader's thread and the one that tends the lease

    def _fit_to_budget(self) -> None:
        self._budget = self.stream.manifest.max_disk
        if self._budget:
            most_in_group = _check_group_fits(self.stream.folder, self.stream.manifest, self._group_size)
            self._num_ahead = min(_MOST_SHARDS_AHEAD, 2 * most_in_group + 2)

    @property
    def has_ended(self) -> bool:
        return self._build.has_ended

    def has_records(self, shards: range) -> bool:
        return self._build.has_records(shards)

    def wait_for_records(self, shards: range) -> None:
        with self._in_use():
            if not self._build.has_records(shards):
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
        return self._build.while_holding(shards, read)

    def expect(self, shards: range) -> None:
        with self._in_use():
            if shards not in (self._held, self._expected):
                self._let_go()
                self._announce(ahead_from=shards.start)
                self._expected = shards
            self._builder.keep_running(self.stream.manifest)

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
        """The lease is written before the files are looked for. folder/leases.py says why that is enough."""
        self._let_go()
        self._announce(held=shards, ahead_from=shards.stop)
        while self._build.first_missing(shards) is not None:
            self._wait_for_files(shards)
            self._announce(held=shards, ahead_from=shards.stop)
        self._build.admit(shards)
        self._held = shards

    def _wait_for_files(self, shards: range) -> None:
        self._announce(awaited=shards, ahead_from=shards.stop)
        self._builder.forget_failures()
        self._build.wait_for_files(shards, while_waiting=self._builder.relay_warnings)

    def _let_go(self) -> None:
        self.stream.close_maps()  # Windows cannot delete a mapped file, and elsewhere its space would stay in use
        self._held = self._expected = _NO_SHARDS

    def _withdraw(self) -> None:
        self._let_go()
        if self._lease:
            with suppress(OSError):  # the folder is gone
                self._lease.write(Needs(group_size=self._lease.needs.group_size))

    def _announce(self, *, held: range = _NO_SHARDS, awaited: range = _NO_SHARDS, ahead_from: int) -> None:
        self._build.refresh()
        if self.stream.manifest.max_disk != self._budget:
            self._fit_to_budget()
        needs = Needs(
            held=tuple(map(self._build.number, held)),
            awaited=tuple(map(self._build.number, awaited)),
            ahead=tuple(map(self._build.number, self._shards_from(ahead_from))),
            since_ns=time.time_ns() if awaited else 0,
            group_size=self._group_size or 1,
        )
        try:
            if self._lease is None:
                self._lease = Lease(self.stream.folder)
                threading.Thread(target=_tend_lease, args=(weakref.ref(self),), daemon=True).start()
            self._lease.write(needs)
        except OSError as error:
            raise SharderError(f"A loader must be able to write in {self.stream.folder}: {error.strerror}.") from error

    def _shards_from(self, first: int) -> list[int]:
        """Those that are read next, round the end of the data if that is known."""
        length = len(self.stream.shards) if self.has_ended else self._build.limit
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
            if is_idle and self._lease.needs.ahead and any(each.awaited for each in live_needs(self.stream.folder)):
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


def _check_group_fits(folder: Path, manifest: Manifest, group_size: int | None) -> int:
    """Returns the largest shuffle_group that does."""
    assert manifest.max_disk
    tokenizer_bytes = sizes.tokenizer_bytes(folder, manifest)
    base_bytes = sizes.smallest(manifest, tokenizer_bytes, manifest.max_shards, group_size=0)
    bytes_per_member = sizes.smallest(manifest, tokenizer_bytes, manifest.max_shards, group_size=1) - base_bytes
    most = max(1, (manifest.max_disk - base_bytes) // bytes_per_member)
    kept = f"{folder} is kept within {units.size(manifest.max_disk)}"
    advice = f"Pass shuffle_group={most} (the most that fits) or shuffle=False"
    if group_size is None:
        raise UsageError(f"{kept}, so the whole split cannot be shuffled. {advice}.")
    if group_size > most:
        enough = units.size_at_least(base_bytes + bytes_per_member * group_size)
        raise UsageError(
            f"{kept}, so two groups of {group_size} do not fit. {advice}, or build with --max-disk {enough}."
        )
    return most


class _BuilderProcess:
    """`sharder builder`, as far as this loader has started it. The folder's lock lets only one of them live."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self._num_starts = 0  # within one wait, since a shard was last added
        self._num_shards_at_start = 0
        self._log_offset = 0
        self._error = ""
        self._next_look = 0.0

    def disown(self) -> None:
        self._process = None

    def keep_running(self, manifest: Manifest) -> None:
        """So that shards are made before they are needed. A failure is raised only once they are."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_FOR_BUILDER_SECONDS
            self.relay_warnings()
            if not self._is_running() and not lock.has_writer(self._folder):
                self.start(manifest)

    def forget_failures(self) -> None:
        """What failed while nobody waited may work by now."""
        self._num_starts = 0
        if not self._is_running():
            self._process = None

    def start(self, manifest: Manifest) -> str | None:
        """Start one unless it is running. Returns None, or the reason why no builder will come."""
        if self._is_running():
            return None
        if not manifest.max_disk:
            return no_builder_comes(manifest)
        self.relay_warnings()
        if self._process and self._process.returncode in (1, 2):
            return f"its builder failed: {self._error or f'see {self._folder / sizes.LOG}.'}"
        if len(manifest.shards) != self._num_shards_at_start:
            self._num_starts = 0
        if self._num_starts >= _MOST_STARTS_IN_VAIN:
            return (
                f"its builder has been ended {self._num_starts} times in a row before it could make that. "
                "If memory is short, build with fewer --workers."
            )
        self._num_starts += 1
        self._num_shards_at_start = len(manifest.shards)
        self._error = ""
        with (self._folder / sizes.LOG).open("ab") as output:
            self._log_offset = output.tell()
            nowhere = subprocess.DEVNULL
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sharder", "builder", str(self._folder)],
                env=os.environ | launch.import_variables(),
                stdin=nowhere,
                stdout=nowhere,
                stderr=output,
                process_group=None if sys.platform == "win32" else 0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        return None

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def relay_warnings(self) -> None:
        """Log what the builder has warned of since the last call, and keep its error."""
        if self._process is None:
            return
        with suppress(OSError):
            content = (self._folder / sizes.LOG).read_bytes()
            if len(content) < self._log_offset:  # the builder has emptied it
                self._log_offset = 0
            whole_lines = content[self._log_offset : content.rfind(b"\n") + 1]
            self._log_offset += len(whole_lines)
            for line in whole_lines.decode("utf-8", "replace").splitlines():
                kind, _, message = line.partition(": ")
                if kind == "warning":
                    log.warning("The builder of %s says: %s", self._folder, message)
                elif kind == "error":
                    self._error = message
