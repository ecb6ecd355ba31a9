"""What a build will read and write, estimated before it starts."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from sharder import transforms, units
from sharder.building.work import ShardRun
from sharder.folder import index, layout
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Chosen, Manifest
from sharder.folder.recipe import PassedOver, Source
from sharder.sources.origins import Origin, describe


class SourceMap:
    """How far into the source a place in one of its files is."""

    def __init__(self, source: Source) -> None:
        self._starts = list(accumulate((file.size for file in source.files), initial=0))

    def offset(self, file: int, stored_offset: int) -> int:
        return self._starts[file] + stored_offset

    def share(self, file: int, stored_offset: int) -> float | None:
        """None if the source's size is unknown."""
        if not self._starts[-1]:
            return None
        return min(1, self.offset(file, stored_offset) / self._starts[-1])


@dataclass(frozen=True, kw_only=True)
class BuildPlan:
    """What --dry-run prints; the fields are its JSON keys. Estimates are None where the source's length is unknown."""

    folder: str
    source: str
    source_files: int
    source_bytes: int
    passed_over: PassedOver | None
    download_bytes: int
    tokens: int | None
    val_tokens: int  # of those
    shards: int | None
    write_bytes: int | None
    free_bytes: int
    shards_that_fit: int  # counting those in the folder
    max_disk: int | None
    chosen: Chosen | None
    of_transforms: transforms.Description

    def content(self) -> dict[str, object]:
        own = {key: value for key, value in vars(self).items() if key != "of_transforms"}
        return own | self.of_transforms.plan_keys

    @property
    def bytes_lacking(self) -> int | None:
        return self.write_bytes - self.free_bytes if self.write_bytes else None

    def __str__(self) -> str:
        source = self.source
        if self.source_bytes:
            source += f": {units.plural(self.source_files, 'file')}, {units.size(self.source_bytes)}"
        work = "write shards"
        if self.tokens is not None and self.shards is not None and self.write_bytes is not None:
            for_validation = f", {units.count(self.val_tokens)} of them for validation" if self.val_tokens else ""
            amount = f"{units.plural(self.shards, 'shard')}, {units.count(self.tokens)} tokens{for_validation}"
            work = f"write about {units.size(self.write_bytes)} ({amount})"
        if self.download_bytes:
            work = f"download about {units.size(self.download_bytes)}, storing none of it, and {work}"
        if self.max_disk:
            work += f" as training goes, at most {units.size(self.max_disk)} at a time,"
        lines = [f"Source: {source}."]
        if self.passed_over:
            lines.append(f"Not read: {self.passed_over}.")
        if self.chosen:
            lines += [f"{name.capitalize()}: {value}" for name, value in self.chosen.described().items()]
        lines += self.of_transforms.plan_lines
        lines.append(f"Will {work} to {self.folder}; {units.size(self.free_bytes)} is free.")
        return "\n".join(lines)

    def warning(self) -> str | None:
        if (self.bytes_lacking or 0) <= 0 or (self.max_disk and self.max_disk <= self.free_bytes):
            return None
        if self.max_disk:
            advice = "a smaller --max-disk might"
        elif self.shards_that_fit:
            advice = f"--max-shards {self.shards_that_fit} would"
        else:
            advice = "not even one shard would"
        return f"That will not fit in the {units.size(self.free_bytes)} that is free; {advice}."


def expected_total(manifest: Manifest) -> int | None:
    """The tokens in the whole source, as far as that is known."""
    return manifest.total_tokens if manifest.is_complete else manifest.estimated_tokens


def make_plan(ledger: Ledger, origin: Origin, remake: Sequence[ShardRun]) -> BuildPlan:
    """For making those shards again, and new ones up to the ledger's max_shards."""
    manifest = ledger.manifest
    remade = [shard for run in remake for shard in manifest.shards[run.first : run.end]]
    remade_tokens = sum(shard.tokens for shard in remade)
    bytes_per_token = _bytes_per_token(manifest)

    num_tokens = num_shards = write_bytes = None
    download_bytes = 0
    val_tokens = sum(shard.tokens for shard in remade if shard.split == "val")
    if (final_tokens := _final_tokens(manifest, ledger.max_shards)) is not None:
        final_shards = layout.shards_filled_by(manifest, final_tokens - 1) + 1  # with the last, full or not
        num_tokens = remade_tokens + max(0, final_tokens - manifest.total_tokens)
        val_tokens += max(0, min(final_tokens, manifest.val_tokens) - manifest.total_tokens)
        num_shards = len(remade) + max(0, final_shards - len(manifest.shards))
        write_bytes = round(num_tokens * bytes_per_token)
        if origin.is_remote and (total := expected_total(manifest)):
            download_bytes = round(origin.source.size * num_tokens / total)

    free_bytes = free_bytes_in(ledger.folder)
    tokens_that_fit = manifest.total_tokens - remade_tokens + int(free_bytes / bytes_per_token)
    return BuildPlan(
        folder=str(ledger.folder),
        source=describe(origin.source),
        source_files=len(origin.source.files),
        source_bytes=origin.num_bytes or 0,
        passed_over=manifest.passed_over,
        download_bytes=download_bytes,
        tokens=num_tokens,
        val_tokens=val_tokens,
        shards=num_shards,
        write_bytes=write_bytes,
        free_bytes=free_bytes,
        shards_that_fit=layout.shards_filled_by(manifest, tokens_that_fit),
        max_disk=ledger.max_disk,
        chosen=manifest.chosen,
        of_transforms=transforms.describe(manifest),
    )


def final_bytes(ledger: Ledger) -> int:
    """Estimate the size of all shards and indexes once the folder has reached its limit, evicted ones included."""
    manifest = ledger.manifest
    num_tokens = max(manifest.total_tokens, _final_tokens(manifest, ledger.max_shards) or 0)
    return round(num_tokens * _bytes_per_token(manifest))


def _bytes_per_token(manifest: Manifest) -> float:
    documents_per_token = (manifest.estimated_documents or 0) / (manifest.estimated_tokens or 1)
    return layout.token_dtype(manifest).itemsize + documents_per_token * index.DTYPE.itemsize


def _final_tokens(manifest: Manifest, max_shards: int | None) -> int | None:
    """How many the folder is expected to end with."""
    total = expected_total(manifest)
    if max_shards is None:
        return total
    limit = layout.tokens_before(manifest, max_shards)
    return limit if total is None else min(limit, total)


def free_bytes_in(folder: Path) -> int:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(nearest).free
