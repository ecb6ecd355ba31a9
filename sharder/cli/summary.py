"""A folder's state in words, for the end of a build and for `info`."""

from pathlib import Path
from typing import Any

from sharder import units
from sharder.folder import layout, published
from sharder.folder.manifest import Manifest

_REASONS = {"filtered": "dropped by --where", "null": "with null text", "bad": "that could not be read"}


def _split_tokens(manifest: Manifest, split: str) -> int:
    return sum(shard.tokens for shard in manifest.shards if shard.split == split)


def totals(folder: Path, manifest: Manifest) -> dict[str, Any]:
    return {
        "folder": str(folder),
        "status": manifest.status,
        "num_shards": len(manifest.shards),
        "total_tokens": manifest.total_tokens,
        "train_tokens": _split_tokens(manifest, "train"),
        "val_tokens": _split_tokens(manifest, "val"),
        "total_documents": manifest.total_documents,
        "skipped": manifest.skipped,
        "published": published.compare(manifest),
    }


def summary(folder: Path, manifest: Manifest) -> list[str]:
    found, shards = totals(folder, manifest), manifest.shards
    documents = f" from {units.plural(found['total_documents'], 'document')}" * (manifest.delimiter is not None)
    lines = [
        f"{manifest.status.capitalize()}: {units.plural(len(shards), 'shard')} in {folder}, "
        f"{units.plural(manifest.total_tokens, 'token')}{documents} "
        f"({found['train_tokens']:,} train, {found['val_tokens']:,} val)."
    ]
    if skipped := [
        f"{units.plural(n, 'row')} {_REASONS.get(reason, reason)}" for reason, n in manifest.skipped.items()
    ]:
        lines.append(f"Left out: {', '.join(skipped)}.")
    if found["published"]:
        lines.append(str(found["published"]))
    if manifest.is_distrusted:
        lines.append(f"Do not train on it: {manifest.error}")
    elif manifest.max_disk:
        num_evicted = sum(shard.evicted for shard in shards)
        lines.append(
            f"It is kept within {units.size(manifest.max_disk)} ({num_evicted:,} evicted): a sharder.Loader with "
            "shuffle_group makes shards as it needs them. To fill it in, run the same command without --max-disk."
        )
    elif not manifest.is_complete:
        why = f"The last run ended early: {manifest.error} " if manifest.error else ""
        more = "with a larger --max-shards, or without it" if manifest.is_finished else "again"
        lines.append(f"{why}To continue, run the same command {more}.")
    elif manifest.recipe and shards and shards[-1].tokens < layout.slot(manifest, len(shards) - 1).capacity:
        lines.append(
            f"The last shard, {shards[-1].file}, has {units.plural(shards[-1].tokens, 'token')} because the source "
            "ends there. It is whole: keep it."
        )
    return lines
