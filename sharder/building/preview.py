"""A look at the start of a source before the work: what was chosen, what is doubtful, and how large the whole is."""

from dataclasses import dataclass

from sharder import units
from sharder.building.job import Drafter
from sharder.building.meter import showing_download
from sharder.building.plan import SourceMap
from sharder.folder.manifest import Chosen
from sharder.sources.chunks import Chunk, documents
from sharder.sources.doubts import Doubts
from sharder.sources.feed import Feed
from sharder.terminal import opening_words

_SAMPLE_BYTES = 10_000_000
_SAMPLE_CHUNKS = 3  # besides the first of each file
_SAMPLE_FILES = 200
_OPENING_BYTES = 1000


@dataclass(frozen=True)
class Sample:
    """The first chunks of a source, with their bytes at hand."""

    chunks: list[Chunk]
    share: float | None  # of the source; None if its size is unknown


@dataclass(frozen=True)
class Estimate:
    """How large the whole source is expected to be."""

    sampled_tokens: int
    total_tokens: int | None  # None for an iterable of unknown length
    total_documents: int | None


def take_sample(feed: Feed, most_chunks: int | None = None) -> Sample:
    with showing_download(feed):
        return _take_sample(feed, most_chunks)


def _take_sample(feed: Feed, most_chunks: int | None) -> Sample:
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
    return Sample(list(feed.fetch(chunks)), share)


def inspect(sample: Sample, drafter: Drafter, doubts: Doubts) -> Chosen:
    """Warn of what is doubtful in the sample's text, and return what it shows of the choices."""
    opening = None
    for chunk in sample.chunks:
        texts = [text for _, text in documents(chunk, drafter.feed.reading) if isinstance(text, bytes)]
        doubts.check_sample(chunk, texts, drafter.tokenizer.markers)
        if opening is None and (first := next((text for text in texts if text.strip()), None)):
            opening = opening_words(first.lstrip()[:_OPENING_BYTES].decode(errors="ignore"))
    _release_arrows_memory()
    names = dict.fromkeys(chunk.column.name for chunk in sample.chunks if chunk.column)
    return Chosen(
        column=units.some(names, 3) or None,
        delimiter=drafter.tokenizer.delimiter_text,
        first_document=opening,
        order=_describe_order(drafter.feed),
    )


def _describe_order(feed: Feed) -> str | None:
    if not feed.reading.shuffle:
        return None
    from sharder.sources.file_feed import FileFeed  # these load Arrow, which a build does after starting its workers
    from sharder.sources.shuffle.rounds import describe_mixing

    assert isinstance(feed, FileFeed)
    return describe_mixing(feed)


def _release_arrows_memory() -> None:
    """This process will decode no more, and would keep what the sample took for the whole build."""
    import pyarrow

    pyarrow.default_memory_pool().release_unused()


def estimate(sample: Sample, drafter: Drafter) -> Estimate:
    """Tokenize the sample and scale it up. For a small source the count is exact."""
    summaries = drafter.summarize(sample.chunks)
    num_tokens = sum(summary.num_tokens for summary in summaries)
    num_documents = sum(summary.num_documents for summary in summaries)
    if not sample.share:
        return Estimate(num_tokens, None, None)
    return Estimate(num_tokens, round(num_tokens / sample.share), round(num_documents / sample.share))


def default_val_tokens(found: Estimate, shard_size: int) -> int:
    """About 1%, to two digits, and at most a shard."""
    one_percent = (found.total_tokens or found.sampled_tokens) // 100
    return min(shard_size, int(float(f"{one_percent:.2g}")))
