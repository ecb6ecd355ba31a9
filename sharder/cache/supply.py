"""The seam between a loader and where its shards come from: a finished folder, a running build or a disk budget.

A loader settles its *limit* when it opens or restores a state: how many shards of the split it goes through, or None
for all that the source fills. Whatever is built afterwards, its batches are those of a finished folder of that length.
"""

from collections.abc import Callable
from typing import TypeVar

from sharder.cache.shard_files import ShardFiles
from sharder.errors import SharderError

T = TypeVar("T")


class Supply:
    """This one has every shard already, and never waits. growing.py and budgeted.py have those that do.

    Shards are numbered within the split. Each method returns, or raises an error that names the cause.
    """

    def __init__(self, files: ShardFiles, limit: int | None) -> None:
        self._files = files
        self._ledger = files.ledger
        self._limit = limit

    @property
    def has_ended(self) -> bool:
        """Whether the shards that are known so far are all."""
        return len(self._files.shards) == self._limit or self._ledger.manifest.is_complete

    def has_records(self, shards: range) -> bool:
        """Whether those shards are recorded, or the data has ended before them. This never waits."""
        return shards.stop <= len(self._files.shards) or self.has_ended

    def wait_for_records(self, shards: range) -> None:
        if not self.has_records(shards):
            raise SharderError(
                f"No loader has come as far as that step in {self._ledger.folder}, so its shards are not made."
            )

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        """Call `read` while those recorded shards are on disk. It may be called more than once."""
        return read()

    def expect(self, shards: range) -> None:
        """Those are read next, and the ones after them later. This never waits."""
