"""Which supply a loader gets, and how far it goes. Those that need more than numpy are imported late."""

from sharder.cache.shard_files import ShardFiles
from sharder.cache.supply import Supply
from sharder.folder import layout
from sharder.folder.ledger import Ledger


def choose_limit(files: ShardFiles, group_size: int | None) -> int | None:
    """The shards that there are, unless more are on their way and the order can go on into them."""
    ledger = files.ledger
    if ledger.is_finished or not (_starts_a_builder(files, group_size) or (group_size and is_being_built(ledger))):
        return len(files.shards)
    num_val = layout.num_val_shards(ledger.manifest)
    if ledger.max_shards is None:
        return num_val if files.split == "val" else None
    if files.split == "val":
        return min(num_val, ledger.max_shards)
    return max(0, ledger.max_shards - num_val)


def open_supply(files: ShardFiles, limit: int | None, group_size: int | None) -> Supply:
    if _starts_a_builder(files, group_size) and limit != 0:
        from sharder.cache.waiter import BudgetSupply

        return BudgetSupply(files, limit, group_size)
    if (finished := Supply(files, limit)).has_ended and not files.absent:
        return finished
    from sharder.cache.growing import BuildSupply

    return BuildSupply(files, limit)


def _starts_a_builder(files: ShardFiles, group_size: int | None) -> bool:
    """Return whether this loader has its missing shards brought by a background process."""
    if files.is_under_budget:
        return True
    return files.split == "train" and group_size is not None and files.ledger.has_background_builder


def open_passive_supply(files: ShardFiles, limit: int | None) -> Supply:
    """For looking at recorded shards."""
    if not files.is_under_budget:
        return Supply(files, limit)
    from sharder.cache.visiting import VisitorsSupply

    return VisitorsSupply(files, limit)


def is_being_built(ledger: Ledger) -> bool:
    if ledger.manifest.recipe is None and ledger.pulled is None:
        return False
    from sharder.folder.lock import has_writer

    return has_writer(ledger.folder) or ledger.is_outdated  # the build may have ended since the manifest was read
