"""What fits in a --max-disk folder. Its builder and its loaders must reckon alike, so both do it here."""

from sharder.errors import UsageError
from sharder.folder import document_hashes, files, index, layout, records
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest
from sharder.units import divide_up, size, size_at_least

SLACK_BYTES = 100_000  # folders, leases, the small records, and the manifest's growth during one shard
_BLOCK_BYTES = 4096
_MANIFEST_HEAD_BYTES = 2000  # without the recipe
_RECORD_BYTES = 560  # a shard's line in the manifest, with room for its slots in the record of hashed files
_ROUNDS_BYTES = 1700  # more, in a shuffled folder: its two cursors can name 32 streams each
_MATCHES_BYTES = 3000  # those that are shown of a file of items
_COUNT_BYTES = 30  # of its documents, in a shard's line
_DOCUMENTS_MARGIN = 1.25  # for a shard that has more documents than the average


def on_disk(num_bytes: int) -> int:
    """A file takes whole blocks."""
    return divide_up(num_bytes, _BLOCK_BYTES) * _BLOCK_BYTES


def shard_cost(manifest: Manifest, num_tokens: int, num_documents: int | None = None) -> int:
    """The disk that a shard and its index take."""
    if num_documents is None:
        num_documents = _likely_documents(manifest, num_tokens)
    return on_disk(layout.shard_bytes(manifest, num_tokens)) + on_disk(index.size(num_documents))


def _likely_documents(manifest: Manifest, num_tokens: int) -> int:
    return int(_DOCUMENTS_MARGIN * num_tokens * (manifest.estimated_documents or 0) / (manifest.estimated_tokens or 1))


def hashes_cost(manifest: Manifest, num_documents: int | None = None) -> int:
    """The disk that the hashes of a shard's documents take under --dedup. Without their number, of a likely shard."""
    if not manifest.can_be_made_again or not layout.num_hashed_shards(manifest, 1):
        return 0
    if num_documents is None:
        num_tokens = manifest.shard_size if manifest.dedup == "all" else layout.slot(manifest, 0).capacity
        num_documents = _likely_documents(manifest, num_tokens)
    return on_disk(document_hashes.size(num_documents))


def cost_of_all_hashes(manifest: Manifest) -> int:
    """Of the recorded shards, evicted or not, and of a likely one that is being made."""
    recorded = manifest.shards[: layout.num_hashed_shards(manifest, len(manifest.shards))]
    return hashes_cost(manifest) + sum(hashes_cost(manifest, shard.documents) for shard in recorded)


def smallest_for(ledger: Ledger, group_size: int) -> int:
    """Return the smallest budget for a folder as it is."""
    tokenizer = ledger.manifest.tokenizer
    stamp = files.stamp(ledger.folder / tokenizer.file) if tokenizer else None
    return _smallest(ledger.manifest, stamp.size if stamp else 0, ledger.max_shards, group_size, bool(ledger.pulled))


def refuse_small_budget(
    manifest: Manifest, max_disk: int, tokenizer_bytes: int, max_shards: int | None, counts_recorded: bool
) -> None:
    if max_disk < (least := _smallest(manifest, tokenizer_bytes, max_shards, 1, counts_recorded)):
        other_way = "; or choose a smaller --shard-size" if manifest.can_be_made_again else ""
        raise UsageError(
            f"--max-disk {size(max_disk)} cannot hold validation and two training shards. "
            f"The smallest that works is --max-disk {size_at_least(least)}{other_way}."
        )


def _smallest(
    manifest: Manifest, tokenizer_bytes: int, max_shards: int | None, group_size: int, counts_recorded: bool
) -> int:
    """Return the budget that holds validation, the group of shards that is being read, and the next group.

    The size of an index is estimated. With `counts_recorded`, the recorded shards count where they are larger. That is
    left out for a budget that a build has accepted already, so that later shards cannot make a running job invalid.
    """
    num_val = layout.num_val_shards(manifest)
    if manifest.recipe:
        val_bytes = sum(shard_cost(manifest, layout.slot(manifest, number).capacity) for number in range(num_val))
    else:  # whose files may have any size
        val_bytes = num_val * shard_cost(manifest, divide_up(manifest.val_tokens, num_val or 1))
    two_shards_bytes = 2 * shard_cost(manifest, manifest.shard_size)
    if counts_recorded:
        costs = [shard_cost(manifest, shard.tokens, shard.documents) for shard in manifest.shards]
        val_bytes = max(val_bytes, sum(costs[:num_val]))
        two_shards_bytes = max(two_shards_bytes, sum(sorted(costs[num_val:])[-2:]))
    train_bytes = group_size * two_shards_bytes
    num_shards = _final_num_shards(manifest, max_shards)
    manifest_bytes = 2 * on_disk(_manifest_bytes(manifest, num_shards))  # there are two while it is saved
    hashes_bytes = (layout.num_hashed_shards(manifest, num_shards) + 1) * hashes_cost(manifest)
    return val_bytes + train_bytes + manifest_bytes + hashes_bytes + on_disk(tokenizer_bytes) + SLACK_BYTES


def _final_num_shards(manifest: Manifest, max_shards: int | None) -> int:
    num_shards = 2 + (manifest.estimated_tokens or 0) // manifest.shard_size  # the last of each split may be short
    if max_shards is None:
        return num_shards
    return min(num_shards, max_shards) if manifest.recipe else max_shards


def _manifest_bytes(manifest: Manifest, num_shards: int) -> int:
    record_bytes = _RECORD_BYTES + _ROUNDS_BYTES if manifest.is_shuffled else _RECORD_BYTES
    of_item_files = len(manifest.item_files) * (_MATCHES_BYTES + _COUNT_BYTES * num_shards)
    return _MANIFEST_HEAD_BYTES + len(records.dumps(manifest.recipe)) + record_bytes * num_shards + of_item_files
