"""A new folder's manifest, from a sample of its source: what was chosen, and how large the whole is."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from sharder import units
from sharder.building.meter import showing_download
from sharder.building.pipeline import SourceChecks, Workers
from sharder.building.plan import SourceMap
from sharder.building.request import Request
from sharder.errors import SharderError
from sharder.folder.manifest import Chosen, Manifest
from sharder.folder.recipe import Recipe
from sharder.safe_text import get_logger
from sharder.sources.chunks import Chunk
from sharder.sources.feed import Feed
from sharder.terminal import opening_words
from sharder.transforms.tokens import Summary

log = get_logger(__name__)

_SAMPLE_BYTES = 10_000_000
_SAMPLE_CHUNKS = 3  # besides the first of each file
_SAMPLE_FILES = 200
_SPREAD_WINDOWS = (16, 64)  # the larger sample is taken if the smaller one finds too little
_ENOUGH_CHUNKS = 4  # that have documents, for an estimate to be trusted


@dataclass(frozen=True)
class _Estimate:
    """The size of the whole source. If that size is unknown, the counts are those of the sample."""

    num_tokens: int
    num_documents: int
    is_of_whole_source: bool = True
    most_val_tokens: int | None = None  # where the estimate may be far too high
    first_text: bytes = b""  # of the first document that a spread sample has found


def new_manifest(request: Request, feed: Feed, workers: Workers) -> Manifest:
    """Make a manifest without shards. Unless the source's size is known, it is estimated by tokenizing a sample."""
    source, tokenizer, transforms = feed.source, workers.tokenizer, request.transforms
    is_size_known = request.tokenizer == "gpt2" and not any(transform.changes_size for transform in transforms)
    preset = request.preset if is_size_known else None
    with showing_download(feed):
        sample, share, is_whole = _take_sample(feed, most_chunks=1 if preset else None)
    for warning in dict.fromkeys(chunk.column.warning for chunk in sample if chunk.column and chunk.column.warning):
        log.warning("%s", warning)
    with ExitStack() as stack:
        for transform in transforms:
            stack.enter_context(transform.checking_sample(sample, feed.reading))
        start = workers.summarize(feed, sample)
        SourceChecks(feed, tokenizer).see_sample(start)
        is_uneven = any(each.keeps_unevenly for each in transforms) or any(each.has_dropped_rows for each in start)
        if preset:
            estimate = _Estimate(
                round(source.size * preset.tokens_per_byte), round(source.size * preset.documents_per_byte)
            )
        else:
            estimate = _estimate(feed, workers, start, share, is_whole, is_uneven)
    _release_arrows_memory()
    first_text = _first_text_of(start) or estimate.first_text
    chosen = Chosen(
        column=units.some(dict.fromkeys(chunk.column.name for chunk in sample if chunk.column), 3) or None,
        delimiter=tokenizer.delimiter_text,
        first_document=opening_words(first_text.decode(errors="ignore")) if first_text else None,
        order=feed.describe_order(),
    )
    val_tokens = _default_val_tokens(estimate, request.shard_size) if request.val_tokens is None else request.val_tokens
    recipe = Recipe(source, request.reading.as_recorded(), request.prefix, val_tokens, request.delimiter)
    for transform in transforms:
        recipe = transform.record(recipe)
    return Manifest(
        status="stopped",
        dtype=tokenizer.dtype,
        shard_size=request.shard_size,
        shards=[],
        format=request.format,
        vocab_size=tokenizer.vocab_size,
        delimiter=tokenizer.delimiter,
        eos=tokenizer.eos,
        tokenizer=tokenizer.record(),
        chosen=chosen,
        recipe=recipe,
        estimated_tokens=estimate.num_tokens if estimate.is_of_whole_source else None,
        estimated_documents=estimate.num_documents if estimate.is_of_whole_source else None,
    )


def _default_val_tokens(estimate: _Estimate, shard_size: int) -> int:
    """Return 1% of the source, to two digits. That is at least one token, and at most a shard."""
    if not estimate.num_tokens and not estimate.is_of_whole_source:
        raise SharderError(
            "A sample of the source has no documents, so sharder cannot tell how many tokens 1% for validation is. "
            "Check --where, --map and --column. If the rows that you want are just rare, set the size of validation "
            "with --val-tokens (val_tokens in Python)."
        )
    if not estimate.num_tokens:  # the whole source was read, and the build will say that it has no documents
        return 0
    one_percent = int(float(f"{estimate.num_tokens // 100:.2g}"))
    val_tokens = max(1, min(one_percent, shard_size, estimate.most_val_tokens or shard_size))
    if not estimate.is_of_whole_source:
        log.warning("The source's length is unknown, so validation gets %s tokens; val_tokens sets it.", val_tokens)
    return val_tokens


def _estimate(
    feed: Feed, workers: Workers, start: list[Summary], share: float | None, is_whole: bool, is_uneven: bool
) -> _Estimate:
    """Estimate from the start of the source, unless rows are dropped and so the start says little about the rest."""
    num_tokens = sum(summary.num_tokens for summary in start)
    num_documents = sum(summary.num_documents for summary in start)
    if is_whole or (num_tokens and not is_uneven):
        return _Estimate(round(num_tokens / (share or 1)), round(num_documents / (share or 1)), bool(share))
    return _estimate_from_spread(feed, workers) or _Estimate(num_tokens, num_documents, is_of_whole_source=False)


def _estimate_from_spread(feed: Feed, workers: Workers) -> _Estimate | None:
    """Return None if the source allows no spread sample, or if that sample has no documents."""
    from sharder.sources.sample import spread_sample  # which loads Arrow

    for num_windows in _SPREAD_WINDOWS:
        with showing_download(feed):
            sample = spread_sample(feed, num_windows) or []
        summaries = workers.summarize(feed, [each.chunk for each in sample]) if sample else []
        found = [(each, summary) for each, summary in zip(sample, summaries, strict=True) if summary.num_tokens]
        if len(found) >= _ENOUGH_CHUNKS or all(math.isclose(each.weight, 1) for each in sample):
            break
    if not found:
        return None
    # A few chunks with documents may be all that there are. Training must still get half of them.
    half_of_found = sum(summary.num_tokens for _, summary in found) // 2
    return _Estimate(
        num_tokens=round(sum(each.weight * summary.num_tokens for each, summary in found)),
        num_documents=round(sum(each.weight * summary.num_documents for each, summary in found)),
        most_val_tokens=max(1, half_of_found) if len(found) < _ENOUGH_CHUNKS else None,
        first_text=_first_text_of(summary for _, summary in found),
    )


def _take_sample(feed: Feed, most_chunks: int | None) -> tuple[list[Chunk], float | None, bool]:
    """Return the first chunks, their share of the source (None if its size is unknown), and whether they are all."""
    source = SourceMap(feed.source)
    chunks, files = [], set()
    for chunk in feed.preview():
        chunks.append(chunk)
        files.add(chunk.file)
        if (
            len(chunks) == most_chunks
            or len(chunks) - len(files) >= _SAMPLE_CHUNKS
            or len(files) >= _SAMPLE_FILES
            or source.offset(chunk.file, chunk.stored_offset) >= _SAMPLE_BYTES
        ):
            return list(feed.fetch(chunks)), source.share(chunk.file, chunk.stored_offset), False
    return list(feed.fetch(chunks)), 1, True


def _first_text_of(summaries: Iterable[Summary]) -> bytes:
    return next((summary.first_text for summary in summaries if summary.first_text), b"")


def _release_arrows_memory() -> None:
    """Give back what reading the sample took. This process would otherwise keep it for the whole build."""
    import pyarrow

    pyarrow.default_memory_pool().release_unused()
