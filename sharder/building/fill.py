"""The one driver that fills a folder: for a build, a pull, a resume, a repair and the background process.

A *provider* knows where shards come from: builder.py tokenizes a source, and puller.py downloads from a remote.
A *goal* knows which shards are wanted: those up to the limits of a command, the damaged ones, or the ones that loaders
ask for (background.py). The provider hands each shard to the recorder (recorder.py), which names it and lists it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from sharder.building.recorder import Recorder
from sharder.building.work import Limits, Present, ShardRun, Work, in_runs, look_at, missing_shards, shards_to_push
from sharder.folder import files
from sharder.folder.budget import OverBudgetError, refuse_budget_under_readers
from sharder.folder.lock import WriteLock, locked
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.terminal import get_logger

if TYPE_CHECKING:
    from sharder.building.pushing import Pushed, Pusher

log = get_logger(__name__)


def fill(folder: Path, provider: "Provider", goal: "Goal", write_lock: WriteLock | None = None) -> "Outcome":
    """Get the shards that the goal wants, or raise BusyError. Pass `write_lock` if the caller has the lock."""
    limits = provider.limits
    with ExitStack() as stack:
        # 1. Look. Taking the lock would leave a trace, and would stop the background process of a training run.
        stack.enter_context(closing(provider))
        before, present = look_at(folder)
        work = goal.decide(provider, before, present)

        # 2. Lock, and look again, because another process may have got there first.
        if work and not limits.dry_run and write_lock is None:
            stack.enter_context(files.explaining_disk_errors(folder))
            write_lock = stack.enter_context(locked(folder))
            stack.enter_context(closing(provider))  # so that the workers end before the lock is given up
            before, present = look_at(folder)
            work = goal.decide(provider, before, present)
        if work is None:
            return Outcome(provider.finish_without_work(before))
        if write_lock:
            files.check_can_rewrite(folder)
            if before and not work.afresh:
                refuse_budget_under_readers(before, limits.max_disk)

        # 3. Plan.
        folder_state = provider.open(before, work)
        pusher = stack.enter_context(_pushing(folder_state, limits)) if provider.is_open else None
        plan = goal.plan(provider)
        if limits.dry_run:
            return Outcome(folder_state, plan)

        # 4. Get the shards, and 5. record each one as it arrives.
        assert write_lock
        recorder = Recorder(write_lock, folder_state, provider.confirm, pusher, work.replaces_damage)
        provider.check(recorder, work)
        goal.get_shards(provider, recorder, work)
        return Outcome(folder_state, plan, tuple(recorder.added), pusher.finish() if pusher else None)


@contextmanager
def _pushing(folder_state: FolderState, limits: Limits) -> Iterator["Pusher | None"]:
    """Start the push that --push asks for. It observes the shards that the recorder adds."""
    if not limits.push:
        yield None
        return
    from sharder.building.plan import final_bytes
    from sharder.building.pushing import pushing_beside, warn_of_storage_limit

    with nullcontext() if limits.dry_run else pushing_beside(folder_state, limits.push, limits.is_public) as pusher:
        warn_of_storage_limit(limits.push, limits.is_public, final_bytes(folder_state))
        yield pusher


class Plan(Protocol):
    """What a run will download and write. As a str it is the output of --dry-run."""

    def content(self) -> dict[str, object]:
        """Return the output of --dry-run --json."""

    @property
    def bytes_lacking(self) -> int | None:
        """How much more disk space the plan needs than is free, if that is known."""

    def warning(self) -> str | None:
        """Return a warning if the plan does not fit on the disk."""


@dataclass(frozen=True)
class Outcome:
    """What one call of `fill` has done."""

    folder_state: FolderState
    plan: Plan | None = None  # None if there was nothing to do
    written: tuple[int, ...] = ()  # the numbers of the shards
    pushed: "Pushed | None" = None


class Provider(ABC):
    """Gets the shards of one folder from somewhere. The methods stand in the order in which a run first needs them."""

    limits: Limits
    is_open = False  # whether `open` has opened the source or the remote. It need not, if only a limit changes

    @abstractmethod
    def decide(self, before: FolderState | None, present: Present) -> Work | None:
        """Return the work that the limits ask for, or None if there is none. Raise if the folder has other data.

        This is called again once the folder is locked, and `open` goes by the latest call.
        """

    @abstractmethod
    def finish_without_work(self, before: FolderState | None) -> FolderState:
        """End a run that has nothing to do. Return the folder's record."""

    @abstractmethod
    def open(self, before: FolderState | None, work: Work) -> FolderState:
        """Open the source or the remote. Return the folder's record with this run's limits, which is not saved yet."""

    @abstractmethod
    def shard_limit(self) -> int | None:
        """Return how many of the first shards this run is asked for, or None for all."""

    @abstractmethod
    def plan(self) -> Plan:
        """Estimate the work that is left."""

    def check(self, recorder: Recorder, work: Work) -> None:  # noqa: B027
        """Raise unless this run fits the recorded shards. This precedes saving the new limits."""

    def prepare(self, recorder: Recorder) -> None:  # noqa: B027
        """Put into the folder whatever must precede the shards."""

    @abstractmethod
    def get(self, shards: ShardRun, recorder: Recorder) -> None:
        """Hand those shards to the recorder, in order. They are either all recorded already, or all new."""

    @abstractmethod
    def confirm(self, numbers: Sequence[int]) -> None:
        """Raise unless those shards could be got again. This precedes evicting them."""

    @abstractmethod
    def report(self, outcome: Outcome) -> None:
        """Warn of what the user would not expect in the result of a command. The caller of `fill` calls this."""

    @abstractmethod
    def close(self) -> None:
        """Stop any workers and close any connections. This can be called more than once."""


class Goal(ABC):
    """Chooses the shards that a run gets."""

    @abstractmethod
    def decide(self, provider: Provider, before: FolderState | None, present: Present) -> Work | None: ...

    def plan(self, provider: Provider) -> Plan | None:
        return None

    @abstractmethod
    def get_shards(self, provider: Provider, recorder: Recorder, work: Work) -> None: ...


class UpToLimits(Goal):
    """The goal of a build, a pull and a resume: all shards up to the limits, or under a budget the first few."""

    def decide(self, provider: Provider, before: FolderState | None, present: Present) -> Work | None:
        return provider.decide(before, present)

    def plan(self, provider: Provider) -> Plan | None:
        if not provider.is_open:
            return None
        plan = provider.plan()
        if not provider.limits.dry_run:
            log.info("%s", plan)
        if warning := plan.warning():
            log.warning("%s", warning)
        return plan

    def get_shards(self, provider: Provider, recorder: Recorder, work: Work) -> None:
        folder_state = recorder.folder_state
        if recorder.budget and not work.afresh:
            recorder.wait_for_push()  # before any shard is evicted
            recorder.budget.confirm_if_too_full()
        with recorder.running(lambda: provider.plan().bytes_lacking if provider.is_open else None):
            provider.prepare(recorder)
            if recorder.budget:
                recorder.budget.evict_lone_indexes()
                recorder.budget.make_room()
            num_val_shards = layout.num_val_shards(folder_state.manifest)
            self._get_missing(provider, recorder)
            # A shuffled folder's validation can turn out to take fewer shards, which changes the limit.
            if layout.num_val_shards(folder_state.manifest) != num_val_shards:
                folder_state.note_run(replace(folder_state.last_run.options, max_shards=provider.shard_limit()))
                recorder.save()
                recorder.wait_for_push()
                self._get_missing(provider, recorder)

    def _get_missing(self, provider: Provider, recorder: Recorder) -> None:
        """Look at the disk once more, because a new folder has only now got its manifest, and files may have come."""
        folder_state = recorder.folder_state
        _, present = look_at(folder_state.folder, folder_state)
        if recorder.pusher and recorder.budget:
            work = shards_to_push(folder_state, present, recorder.pusher.num_pushed)
        else:
            work = missing_shards(folder_state, present, provider.shard_limit(), folder_state.max_disk)
        for shards in work.runs:
            provider.get(shards, recorder)


@dataclass(frozen=True)
class Repair(Goal):
    """The goal of `verify --repair`: those shards, in place of the damaged files."""

    numbers: list[int]

    def decide(self, provider: Provider, before: FolderState | None, present: Present) -> Work:
        return Work(in_runs(self.numbers), replaces_damage=True)

    def get_shards(self, provider: Provider, recorder: Recorder, work: Work) -> None:
        provider.prepare(recorder)
        if recorder.budget:
            recorder.save()  # what the provider's check has found
        try:
            for shards in work.remake:
                provider.get(shards, recorder)
        except OverBudgetError:
            # Damaged shards can fill a small budget. Those for training are then evicted, to come when they are needed.
            assert recorder.budget
            left = [number for number in self.numbers if number not in recorder.added]
            in_validation = [number for number in left if recorder.folder_state.manifest.shards[number].split == "val"]
            recorder.budget.evict_damaged([number for number in left if number not in in_validation])
            for shards in in_runs(in_validation):
                provider.get(shards, recorder)
