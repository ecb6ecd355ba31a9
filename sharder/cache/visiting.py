"""The supply of `show --step` under --max-disk. It has evicted shards made again, and never holds up training."""

from collections.abc import Callable
from contextlib import suppress

from sharder import units
from sharder.cache import sizes
from sharder.cache.leases import live_needs
from sharder.cache.presence import EvictedError
from sharder.cache.shard_files import ShardFiles
from sharder.cache.supply import Supply, T
from sharder.cache.waiter import BudgetSupply
from sharder.paths import quoted


class VisitorsSupply(BudgetSupply):
    """It takes a lease only once it meets an evicted shard, and asks for none that is new or that it might need."""

    def __init__(self, files: ShardFiles, limit: int | None) -> None:
        super().__init__(files, limit, group_size=1)

    def wait_for_records(self, shards: range) -> None:
        Supply.wait_for_records(self, shards)

    def while_holding(self, shards: range, read: Callable[[], T]) -> T:
        with suppress(EvictedError):
            return read()
        with self._in_use():
            self._withdraw()
        self._check_room(shards)
        return super().while_holding(shards, read)

    def _shards_from(self, first: int) -> list[int]:
        return []

    def _check_room(self, shards: range) -> None:
        ledger = self._ledger
        needed = set(map(self._number, shards))
        for needs in live_needs(ledger.folder):
            needed.update(needs.held, needs.awaited, needs.ahead[: needs.group_size])
        group_size = units.divide_up(len(needed), 2)  # a budget is reckoned for two groups, which then hold them all
        least = sizes.smallest_for(ledger, group_size)
        if ledger.max_disk and ledger.max_disk < least:
            absent = next((at for at in shards if not self._files.path(at).exists()), shards[0])
            raise EvictedError(
                f"{self._files.path(absent)} was evicted, and --max-disk has no room to make it again beside the "
                f"shards that are being read. Wait for training to end, or run: sharder resume {quoted(ledger.folder)} "
                f"--max-disk {units.size_at_least(least)}"
            )
