"""A new folder's manifest, from a sample of its source: what was chosen, and how large the whole is."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sharder import units
from sharder.building.job import Drafter
from sharder.building.meter import showing_download
from sharder.building.plan import SourceMap
from sharder.building.request import Request
from sharder.building.watch import Watch
from sharder.errors import SharderError
from sharder.folder.manifest import Chosen, Manifest
from sharder.folder.recipe import ItemFile, Recipe
from sharder.safe_text import get_logger
from sharder.sources.chunks import Chunk, documents
from sharder.sources.feed import Feed
from sharder.sources.presets import Preset
from sharder.terminal import opening_words
from sharder.transforms.map.function_check import trying

log = get_logger(__name__)

_SAMPLE_BYTES = 10_000_000
_SAMPLE_CHUNKS = 3  # besides the first of each file
_SAMPLE_FILES = 200
_OPENING_BYTES = 1000
_SPREAD_WINDOWS = (16, 64)  # the larger sample is taken if the smaller one finds too little
_ENOUGH_CHUNKS = 4  # that have documents, for an estimate to be trusted


@dataclass(frozen=True)
class _Estimate:
    """The size of the whole source. If that size is unknown, the counts are those of the sample."""

    num_tokens: int
    num_documents: int
    is_of_whole_source: bool = True
    most_val_tokens: int | None = None  # where the estimate may be far too high
    opening: str | None = None  # of the first document that a spread sample has found


def new_manifest(request: Request, drafter: Drafter, item_files: tuple[ItemFile, ...]) -> Manifest:
    """The source's size is estimated by tokenizing a sample, unless it is known. For a small source, that is exact."""
    source, tokenizer = drafter.feed.source, drafter.tokenizer
    preset = request.preset if request.tokenizer == "gpt2" and not (request.reading.where or request.function) else None
    with showing_download(drafter.feed):
        sample, share, is_whole = _take_sample(drafter.feed, most_chunks=1 if preset else None)
    chosen = _inspect(sample, drafter)
    with ExitStack() as stack:
        answers = None
        if request.function:
            answers = stack.enter_context(trying(request.function, request.reading, sample))
        estimate = _estimate(drafter, sample, share, is_whole, preset)
        if answers:
            chosen = replace(chosen, first_document=_opening_of(answer.text for answer in answers()))
    chosen = replace(chosen, first_document=chosen.first_document or estimate.opening)
    val_tokens = _default_val_tokens(estimate, request.shard_size) if request.val_tokens is None else request.val_tokens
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
        recipe=Recipe(
            source,
            request.reading.as_recorded(),
            request.prefix,
            val_tokens,
            request.delimiter,
            decontaminate=item_files,
            map=request.function.record() if request.function else None,
        ),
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
    drafter: Drafter, start: list[Chunk], share: float | None, is_whole: bool, preset: Preset | None
) -> _Estimate:
    """Estimate from the start of the source, unless rows are dropped and so the start says little about the rest."""
    if preset:
        size = drafter.feed.source.size
        return _Estimate(round(size * preset.tokens_per_byte), round(size * preset.documents_per_byte))
    summaries = drafter.summarize(start)
    Watch(drafter.feed, drafter.tokenizer).see_sample(summaries)
    num_tokens = sum(summary.num_tokens for summary in summaries)
    num_documents = sum(summary.num_documents for summary in summaries)
    is_filtered = drafter.feed.reading.where or any(summary.has_dropped_rows for summary in summaries)
    if is_whole or (num_tokens and not is_filtered):
        return _Estimate(round(num_tokens / (share or 1)), round(num_documents / (share or 1)), bool(share))
    spread = _estimate_from_spread(drafter)
    return spread or _Estimate(num_tokens, num_documents, is_of_whole_source=False)


def _estimate_from_spread(drafter: Drafter) -> _Estimate | None:
    """Return None if the source allows no spread sample, or if that sample has no documents."""
    from sharder.sources.sample import spread_sample  # which loads Arrow

    for num_windows in _SPREAD_WINDOWS:
        with showing_download(drafter.feed):
            sample = spread_sample(drafter.feed, num_windows) or []
        summaries = drafter.summarize([each.chunk for each in sample]) if sample else []
        found = [(each, summary) for each, summary in zip(sample, summaries, strict=True) if summary.num_tokens]
        if len(found) >= _ENOUGH_CHUNKS or all(math.isclose(each.weight, 1) for each in sample):
            break
    if not found:
        return None
    reading = drafter.feed.reading
    # A few chunks with documents may be all that there are. Training must still get half of them.
    half_of_found = sum(summary.num_tokens for _, summary in found) // 2
    opening = None if reading.function else _opening_of(text for _, text in documents(found[0][0].chunk, reading))
    _release_arrows_memory()
    return _Estimate(
        num_tokens=round(sum(each.weight * summary.num_tokens for each, summary in found)),
        num_documents=round(sum(each.weight * summary.num_documents for each, summary in found)),
        most_val_tokens=max(1, half_of_found) if len(found) < _ENOUGH_CHUNKS else None,
        opening=opening,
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


def _inspect(sample: list[Chunk], drafter: Drafter) -> Chosen:
    """What the sample shows of the choices. Under --map, the first text comes from trying the function."""
    reading, opening = drafter.feed.reading, None
    if not reading.function:
        opening = _opening_of(text for chunk in sample for _, text in documents(chunk, reading))
    _release_arrows_memory()
    for warning in dict.fromkeys(chunk.column.warning for chunk in sample if chunk.column and chunk.column.warning):
        log.warning("%s", warning)
    names = dict.fromkeys(chunk.column.name for chunk in sample if chunk.column)
    return Chosen(
        column=units.some(names, 3) or None,
        delimiter=drafter.tokenizer.delimiter_text,
        first_document=opening,
        order=drafter.feed.describe_order(),
    )


def _opening_of(texts: Iterable[object]) -> str | None:
    for text in texts:
        if isinstance(text, bytes) and text.strip():
            return opening_words(text.lstrip()[:_OPENING_BYTES].decode(errors="ignore"))
    return None


def _release_arrows_memory() -> None:
    """This process will decode no more, and would keep what the sample took for the whole build."""
    import pyarrow

    pyarrow.default_memory_pool().release_unused()
