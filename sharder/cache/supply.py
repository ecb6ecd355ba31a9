"""The seam between a loader and where its shards come from: a finished folder, a running build or a disk budget.

A loader settles its *limit* when it opens or restores a state: how many shards of the split it goes through, or None
for all that the source fills. Whatever is built afterwards, its batches are those of a finished folder of that length.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from sharder.errors import SharderError, UsageError
from sharder.folder import layout
from sharder.reading.stream import Stream

T = TypeVar("T")


class Supply(Protocol):
    """Shards are numbered within the split. Each method returns, or raises an error that names the cause."""

    @property
    def stream(self) -> Stream:
        """The shards within the limit that are recorded so far."""

    @property
    def has_ended(self) -> bool:
        """Whether those are all."""

    def has_records(self, shards: range) -> bool:
        """Whether the stream has those shards, or has ended before them. This never waits."""

    def wait_for_records(self, shards: range) -> None:
        """Return once the stream has those shards, or has ended before them."""

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        """Call `read` while those shards, which the stream has, are on disk. It may be called more than once."""

    def expect(self, shards: range) -> None:
        """Those are read next, and the ones after them later. This never waits."""


class FinishedSupply:
    """Every shard is there already."""

    has_ended = True

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def has_records(self, shards: range) -> bool:
        return True

    def wait_for_records(self, shards: range) -> None:
        pass

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        return read()

    def expect(self, shards: range) -> None:
        pass


class RecordedSupply(FinishedSupply):
    """The shards that are recorded by now, to describe a run. It never waits, takes no lease and starts no builder."""

    def __init__(self, stream: Stream, limit: int | None, group_size: int | None) -> None:
        stream.keep_to(limit)
        super().__init__(stream)
        self.has_ended = len(stream.shards) == limit or stream.manifest.is_complete
        if group_size is None and not self.has_ended:
            raise UsageError(f"A loader of {stream.folder} has had --shuffle-group or --no-shuffle. Give the same.")

    def has_records(self, shards: range) -> bool:
        return self.has_ended or shards.stop <= len(self.stream.shards)

    def wait_for_records(self, shards: range) -> None:
        if not self.has_records(shards):
            raise SharderError(
                f"No loader has come as far as that step in {self.stream.folder}, so its shards are not made."
            )


def choose_limit(stream: Stream, group_size: int | None) -> int | None:
    """The shards that there are, unless more are on their way and the order can go on into them."""
    manifest = stream.manifest
    if manifest.recipe is None or manifest.is_finished:
        return len(stream.shards)
    if not stream.is_under_budget and not (group_size and _is_being_built(stream)):
        return len(stream.shards)
    num_val = layout.num_val_shards(manifest)
    if manifest.max_shards is None:
        return num_val if stream.split == "val" else None
    if stream.split == "val":
        return min(num_val, manifest.max_shards)
    return max(0, manifest.max_shards - num_val)


def open_supply(stream: Stream, limit: int | None, group_size: int | None) -> Supply:
    stream.keep_to(limit)
    if stream.is_under_budget and limit != 0:
        from sharder.cache.budgeted import BudgetSupply

        return BudgetSupply(stream, limit, group_size)
    evicted = [at for at, shard in enumerate(stream.shards) if shard.evicted]
    if not evicted and (len(stream.shards) == limit or stream.manifest.is_complete):
        return FinishedSupply(stream)
    if evicted and not (group_size and _is_being_built(stream)):
        raise stream.absence(evicted[0], stream.path(evicted[0]))
    from sharder.cache.growing import BuildSupply

    return BuildSupply(stream, limit)


def _is_being_built(stream: Stream) -> bool:
    from sharder.folder.lock import has_writer  # only here, so that reading a finished folder needs numpy alone

    return has_writer(stream.folder) or stream.is_outdated()  # the build may have ended since the manifest was read
