"""What a build and a pull share: each fills a folder as far as its caller asks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sharder import units
from sharder.errors import UsageError
from sharder.folder import layout
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest
from sharder.options import LimitOptions

if TYPE_CHECKING:
    from sharder.building.pushing import Pushed

FIRST_TRAIN_SHARDS = 2  # under a budget; its loaders have the rest brought


@dataclass(frozen=True, kw_only=True)
class Limits:
    """LimitOptions, checked and in plain types."""

    max_shards: int | None
    max_tokens: int | None
    max_disk: int | None
    dry_run: bool
    quiet: bool


def parse_limits(options: LimitOptions) -> Limits:
    if options["max_shards"] is not None and options["max_tokens"] is not None:
        raise UsageError("Give --max-shards or --max-tokens, not both.")
    return Limits(
        max_shards=units.parse_optional_count(options["max_shards"], "--max-shards", 1),
        max_tokens=units.parse_optional_count(options["max_tokens"], "--max-tokens", 1),
        max_disk=None if options["max_disk"] is None else units.parse_size(options["max_disk"], "--max-disk"),
        dry_run=bool(options["dry_run"]),
        quiet=bool(options["quiet"]),
    )


def num_kept_under_budget(manifest: Manifest, is_present: Callable[[str], bool]) -> int:
    """Of the first shards: validation, and the first for training unless the folder's loaders have moved on."""
    num_val = layout.num_val_shards(manifest)
    has_begun = any(is_present(shard.file) for shard in manifest.shards[num_val:])
    return num_val if has_begun else num_val + FIRST_TRAIN_SHARDS


@dataclass(frozen=True)
class Outcome:
    """What one call came to."""

    ledger: Ledger
    plan: object = None  # a dataclass that prints as words. None if there was nothing to do
    written: tuple[int, ...] = ()  # the numbers of those shards
    pushed: "Pushed | None" = None
