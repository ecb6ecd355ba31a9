"""Shards that are not on this disk. A training shard is *evicted* if it is absent from a folder that has a budget."""

from pathlib import Path
from typing import Literal

from sharder.errors import DamagedError, SharderError
from sharder.folder import layout
from sharder.folder.ledger import Ledger
from sharder.paths import quoted
from sharder.safe_text import get_logger

log = get_logger(__name__)

Presence = Literal["present", "evicted", "lost"]


class EvictedError(SharderError):
    """A shard that was deleted to stay within a disk budget."""


def is_being_built(ledger: Ledger) -> bool:
    """Return whether a process is writing the folder, or has written it since its manifest was read."""
    if ledger.manifest.recipe is None and ledger.pulled is None:
        return False
    from sharder.folder.lock import has_writer  # on use, because it needs filelock

    return has_writer(ledger.folder) or ledger.is_outdated


def absent(ledger: Ledger) -> set[int]:
    return {number for number, shard in enumerate(ledger.manifest.shards) if not (ledger.folder / shard.file).exists()}


def may_be_evicted(ledger: Ledger, number: int) -> bool:
    return ledger.max_disk is not None and ledger.manifest.shards[number].split == "train"


def states(ledger: Ledger) -> list[Presence]:
    """Return whether each shard is present, evicted or lost."""
    found: list[Presence] = ["present"] * len(ledger.manifest.shards)
    for number in absent(ledger):
        found[number] = "evicted" if may_be_evicted(ledger, number) else "lost"
    return found


def absence(ledger: Ledger, number: int, path: Path) -> SharderError:
    """Return the error for a shard, or its index, that was not found at `path`."""
    ledger.refresh()
    shard = ledger.manifest.shards[number]
    shard_path = ledger.folder / shard.file
    if may_be_evicted(ledger, number) and (path == shard_path or not shard_path.exists()):
        return EvictedError(
            f"{shard_path} was evicted to stay within --max-disk, and a Loader brings it back when it needs it. To "
            f"have every shard, run the {ledger.command} command without --max-disk."
        )
    expected = ""
    if path == shard_path:
        expected = f": expected {layout.shard_bytes(ledger.manifest, shard.tokens):,} bytes, found no file"
    return DamagedError(f"{path} is missing{expected}. {ledger.remedy}")


def _warn_of_absent_shards(ledger: Ledger) -> None:
    """Warn if a run's limit has left out shards that the manifest lists."""
    if not ledger.max_disk and (num_absent := len(absent(ledger))):
        log.warning(
            "Of the %d shards that the manifest lists, %d lie beyond this limit and are not here. For them, run: "
            "sharder resume %s",
            len(ledger.manifest.shards),
            num_absent,
            quoted(ledger.folder),
        )


def warn_of_a_shortfall(ledger: Ledger, max_tokens: int | None) -> None:
    """Warn at the end of a build or a pull if the folder has less than was asked for."""
    train_tokens = ledger.manifest.tokens_in("train")
    has_all = ledger.is_finished if ledger.pulled else ledger.manifest.is_complete
    if max_tokens and has_all and train_tokens < max_tokens:
        place = "remote" if ledger.pulled else "source"
        log.warning("The %s has only %s training tokens, which is less than --max-tokens.", place, f"{train_tokens:,}")
    _warn_of_absent_shards(ledger)
