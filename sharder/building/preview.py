"""A new folder's manifest, from a look at the start of its source: what was chosen, and how large the whole is."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from sharder import units
from sharder.building.job import Drafter
from sharder.building.mapping.function_check import trying
from sharder.building.meter import showing_download
from sharder.building.plan import SourceMap
from sharder.building.request import Request
from sharder.building.watch import Watch
from sharder.folder.manifest import Chosen, Manifest
from sharder.folder.recipe import ItemFile, Recipe
from sharder.safe_text import get_logger
from sharder.sources.chunks import Chunk, documents
from sharder.sources.feed import Feed
from sharder.sources.presets import Preset
from sharder.terminal import opening_words

log = get_logger(__name__)

_SAMPLE_BYTES = 10_000_000
_SAMPLE_CHUNKS = 3  # besides the first of each file
_SAMPLE_FILES = 200
_OPENING_BYTES = 1000


def new_manifest(request: Request, drafter: Drafter, item_files: tuple[ItemFile, ...]) -> Manifest:
    """The source's size is estimated by tokenizing a sample, unless it is known. For a small source, that is exact."""
    source, tokenizer = drafter.feed.source, drafter.tokenizer
    preset = request.preset if request.tokenizer == "gpt2" and not (request.reading.where or request.function) else None
    with showing_download(drafter.feed):
        sample, share = _take_sample(drafter.feed, most_chunks=1 if preset else None)
    chosen = _inspect(sample, drafter)
    with ExitStack() as stack:
        answers = None
        if request.function:
            answers = stack.enter_context(trying(request.function, request.reading, sample))
        num_tokens, num_documents = _estimate(drafter, sample, share, preset)
        if answers:
            chosen = replace(chosen, first_document=_opening_of(answer.text for answer in answers()))
    val_tokens = request.val_tokens
    if val_tokens is None:
        val_tokens = min(request.shard_size, int(float(f"{num_tokens // 100:.2g}")))  # 1%, to two digits
        if not share:
            log.warning("The source's length is unknown, so validation gets %s tokens; val_tokens sets it.", val_tokens)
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
        estimated_tokens=num_tokens if share else None,
        estimated_documents=num_documents if share else None,
    )


def _estimate(drafter: Drafter, sample: list[Chunk], share: float | None, preset: Preset | None) -> tuple[int, int]:
    """The tokens and the documents in the whole source."""
    if preset:
        size = drafter.feed.source.size
        return round(size * preset.tokens_per_byte), round(size * preset.documents_per_byte)
    summaries = drafter.summarize(sample)
    Watch(drafter.feed, drafter.tokenizer).see_sample(summaries)
    num_tokens = sum(summary.num_tokens for summary in summaries)
    num_documents = sum(summary.num_documents for summary in summaries)
    return round(num_tokens / (share or 1)), round(num_documents / (share or 1))


def _take_sample(feed: Feed, most_chunks: int | None) -> tuple[list[Chunk], float | None]:
    """The first chunks with their bytes, and their share of the source, which is None if its size is unknown."""
    source = SourceMap(feed.source)
    chunks, files = [], set()
    share: float | None = 1  # unless the sample ends before the source does
    for chunk in feed.preview():
        chunks.append(chunk)
        files.add(chunk.file)
        if (
            len(chunks) == most_chunks
            or len(chunks) - len(files) >= _SAMPLE_CHUNKS
            or len(files) >= _SAMPLE_FILES
            or source.offset(chunk.file, chunk.stored_offset) >= _SAMPLE_BYTES
        ):
            share = source.share(chunk.file, chunk.stored_offset)
            break
    return list(feed.fetch(chunks)), share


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
