"""A folder's state in words, for the end of a build and for `info`."""

from pathlib import Path

from sharder import units
from sharder.folder import layout, published
from sharder.folder.manifest import Manifest

_REASONS = {"filtered": "dropped by --where", "null": "with null text", "bad": "that could not be read"}


def _split_tokens(manifest: Manifest, split: str) -> int:
    return sum(shard.tokens for shard in manifest.shards if shard.split == split)


def totals(folder: Path, manifest: Manifest) -> dict[str, object]:
    return {
        "folder": str(folder),
        "status": manifest.status,
        "num_shards": len(manifest.shards),
        "total_tokens": manifest.total_tokens,
        "train_tokens": _split_tokens(manifest, "train"),
        "val_tokens": _split_tokens(manifest, "val"),
        "total_documents": manifest.total_documents,
        "empty_documents": manifest.empty_documents,
        "skipped": manifest.skipped,
        "first_bad_records": manifest.first_bad_records,
        "published": published.compare(manifest),
    }


def summary(folder: Path, manifest: Manifest) -> list[str]:
    amount = units.plural(manifest.total_tokens, "token")
    if manifest.delimiter is not None:
        amount += f" from {units.plural(manifest.total_documents, 'document')}"
    lines = [
        f"{manifest.status.capitalize()}: {units.plural(len(manifest.shards), 'shard')} in {folder}, {amount} "
        f"({_split_tokens(manifest, 'train'):,} train, {_split_tokens(manifest, 'val'):,} val)."
    ]
    if manifest.empty_documents:
        lines.append(f"{units.plural(manifest.empty_documents, 'empty document')} among them, each a delimiter alone.")
    if manifest.skipped:
        counts = [f"{units.plural(n, 'row')} {_REASONS.get(reason, reason)}" for reason, n in manifest.skipped.items()]
        lines.append(f"Left out: {', '.join(counts)}.")
    if manifest.first_bad_records:
        lines.append(f"The first that could not be read: {'; '.join(manifest.first_bad_records)}.")
    if comparison := published.compare(manifest):
        lines.append(str(comparison))
    return [*lines, *_what_next(folder, manifest)]


def _what_next(folder: Path, manifest: Manifest) -> list[str]:
    shards = manifest.shards
    if manifest.is_distrusted:
        return [f"Do not train on it: {manifest.error}"]
    if manifest.max_disk:
        num_evicted = sum(shard.evicted for shard in shards)
        return [
            f"It is kept within {units.size(manifest.max_disk)} ({num_evicted:,} evicted): a sharder.Loader with "
            "shuffle_group makes shards as it needs them. To fill it in, run the same command without --max-disk."
        ]
    if not manifest.is_complete:
        why = f"The last run ended early: {manifest.error} " if manifest.error else ""
        if not (manifest.recipe and manifest.recipe.source.can_be_read_again):
            return [f"{why}To continue, repeat the call, with a larger limit if it had one."]
        resume = f"sharder resume {units.quoted(folder)}"
        if not manifest.is_finished:
            return [f"{why}To continue, run the same command again, or: {resume}"]
        lines = [f"For more, raise --max-shards or --max-tokens, in the same command or in: {resume}"]
        if not manifest.is_shuffled:
            lines.insert(
                0, "This is the start of the source, and no sample of it. For a fair one, build with --shuffle."
            )
        return lines
    if manifest.recipe and shards and shards[-1].tokens < layout.slot(manifest, len(shards) - 1).capacity:
        return [
            f"The last shard, {shards[-1].file}, has {units.plural(shards[-1].tokens, 'token')} because the source "
            "ends there. It is whole: keep it."
        ]
    return []
