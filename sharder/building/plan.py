"""What a build will read and write, estimated before it starts."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from sharder import units
from sharder.building.runner import Runner
from sharder.folder import index, layout
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Source
from sharder.sources.feed import Feed

_SAMPLE_BYTES = 10_000_000
_SAMPLE_CHUNKS = 3  # besides the first of each file
_SAMPLE_FILES = 200


class SourceMap:
    """How far into the source a place in one of its files is."""

    def __init__(self, source: Source) -> None:
        self._starts = list(accumulate((file.size for file in source.files), initial=0))

    def offset(self, file: int, stored_offset: int) -> int:
        return self._starts[file] + stored_offset

    def share(self, file: int, stored_offset: int) -> float | None:
        return min(1, self.offset(file, stored_offset) / self._starts[-1]) if self._starts[-1] else None


@dataclass(frozen=True)
class Estimate:
    sampled_tokens: int
    total_tokens: int | None  # None for an iterable of unknown length
    total_documents: int | None


def estimate(feed: Feed, runner: Runner) -> Estimate:
    """Tokenize the start of the source and scale it up. For a small source the count is exact."""
    source = SourceMap(feed.source)
    sample, files, share = [], set(), None
    for chunk in feed.preview():
        sample.append(chunk)
        files.add(chunk.file)
        share = source.share(chunk.file, chunk.stored_offset)
        if (
            len(sample) - len(files) >= _SAMPLE_CHUNKS
            or len(files) >= _SAMPLE_FILES
            or source.offset(chunk.file, chunk.stored_offset) >= _SAMPLE_BYTES
        ):
            break
    else:
        share = 1
    summaries = runner.summaries(sample)
    num_tokens = sum(summary.num_tokens for summary in summaries)
    num_documents = sum(summary.num_documents for summary in summaries)
    return Estimate(num_tokens, *(round(each / share) if share else None for each in (num_tokens, num_documents)))


def default_val_tokens(found: Estimate, shard_size: int) -> int:
    """About 1%, to two digits."""
    return min(shard_size, int(float(f"{(found.total_tokens or found.sampled_tokens) // 100:.2g}")))


@dataclass(frozen=True)
class Plan:
    """Estimates are None where the source's length is unknown."""

    folder: str
    source: str
    source_files: int
    source_bytes: int
    download_bytes: int
    tokens: int | None
    shards: int | None
    write_bytes: int | None
    free_bytes: int
    shards_that_fit: int  # counting those in the folder
    max_disk: int | None

    @property
    def fits(self) -> bool:
        return min(self.write_bytes or 0, self.max_disk or 2**63) <= self.free_bytes

    def __str__(self) -> str:
        size = f": {units.plural(self.source_files, 'file')}, {units.size(self.source_bytes)}" * bool(self.source_bytes)
        if self.tokens is None or self.shards is None or self.write_bytes is None:
            work = "write shards"
        else:
            shards = units.plural(self.shards, "shard")
            work = f"write about {units.size(self.write_bytes)} ({units.count(self.tokens)} tokens, {shards})"
        download = f"download about {units.size(self.download_bytes)}, storing none of it, and " * bool(
            self.download_bytes
        )
        work += f" as training goes, at most {units.size(self.max_disk)} at a time," if self.max_disk else ""
        free = units.size(self.free_bytes)
        return f"Source: {self.source}{size}.\nWill {download}{work} to {self.folder}; {free} is free."

    def warning(self) -> str:
        advice = f"--max-shards {self.shards_that_fit} would" if self.shards_that_fit else "not even one shard would"
        advice = "a smaller --max-disk might" if self.max_disk else advice
        return f"That will not fit in the {units.size(self.free_bytes)} that is free; {advice}."


def make_plan(folder: Path, manifest: Manifest, missing: Sequence[int]) -> Plan:
    assert manifest.recipe
    source, num_done, max_shards = manifest.recipe.source, len(manifest.shards), manifest.max_shards
    density = (manifest.estimated_documents or 0) / (manifest.estimated_tokens or 1)
    token_bytes = layout.token_dtype(manifest).itemsize + density * index.DTYPE.itemsize
    free = shutil.disk_usage(next(each for each in (folder, *folder.absolute().parents) if each.exists())).free
    done = manifest.total_tokens
    total = done if manifest.status == "complete" else manifest.estimated_tokens
    ends = [end for end in (total, max_shards and layout.tokens_before(manifest, max_shards)) if end is not None]
    again = sum(manifest.shards[number].tokens for number in missing)
    tokens = shards = None
    if ends:
        tokens = again + max(0, min(ends) - done)
        shards = len(missing) + max(0, _shards_holding(manifest, min(ends) - 1) + 1 - num_done)
    download = round(source.size * (tokens or 0) / total) if source.kind == "hub" and total else 0
    fitting = _shards_holding(manifest, max(0, done - again + int(free / token_bytes)))
    write = None if tokens is None else round(tokens * token_bytes)
    num_bytes = 0 if source.kind == "python" else source.size
    return Plan(
        str(folder),
        str(source),
        len(source.files),
        num_bytes,
        download,
        tokens,
        shards,
        write,
        free,
        fitting,
        manifest.max_disk,
    )


def _shards_holding(manifest: Manifest, num_tokens: int) -> int:
    """How many shards that many tokens fill."""
    assert manifest.recipe
    if num_tokens < manifest.recipe.val_tokens:
        return num_tokens // manifest.shard_size
    return layout.num_val_shards(manifest) + (num_tokens - manifest.recipe.val_tokens) // manifest.shard_size
