"""Take a sample that is spread over a whole source, with weights that turn it into an estimate for the whole source.

The source's files are laid end to end and cut into equal sections. One window of about 1 MB is read from each section.
A chunk's weight says how many such chunks it stands for, so a weighted sum over the sample estimates the sum over the
source. If the windows cover the whole source, every weight is 1 and the sum is exact.

    source    |-- section --|-- section --|-- section --|
    windows      [#]                 [#]     [#]

A compressed file, a CSV, an Arrow file or a large row group can only be read from its start. A limited amount is read
for each of its windows, and that start stands for the rest.

The sample depends only on the source, and never on the number of workers or on a seed.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice

from sharder.concurrency import threads
from sharder.format.recipe import Cursor
from sharder.sources.chunks import Chunk, Feed
from sharder.sources.file_feed import FileFeed
from sharder.sources.python import RecordFeed
from sharder.sources.readers.jsonl import JsonFile, slice_of_lines
from sharder.sources.readers.parquet import ParquetFile
from sharder.sources.readers.parquet_footer import RowGroup, fits_one_worker
from sharder.sources.readers.text import TextFile
from sharder.sources.shuffle_rounds import MOST_STREAMS, PORTION_BYTES

_WINDOW_BYTES = PORTION_BYTES
_GOLDEN_STEP = 0.618034  # moves each window within its section, so that equal files are not all read at one place
_MOST_GROUP_BYTES = 8_000_000  # of a larger row group, only the start is read
_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class _Budget:
    """The most that is read for one window."""

    num_files: int
    num_portions: int  # of a file that can only be read from its start


_LOCAL = _Budget(num_files=64, num_portions=8)
_REMOTE = _Budget(num_files=4, num_portions=2)


@dataclass(frozen=True)
class Sampled:
    """A chunk of the sample, with its bytes fetched."""

    chunk: Chunk
    weight: float


@dataclass(frozen=True)
class _Window:
    """Some bytes of a source or of a file, or some rows of a Python object."""

    span: range
    weight: float  # the length of its section, divided by its own length


def spread_sample(feed: Feed, num_windows: int) -> list[Sampled] | None:
    """Return a sample in the source's order, or None for a Python iterable that can only be read in sequence."""
    if isinstance(feed, RecordFeed):
        return _sample_records(feed, num_windows) if feed.can_skip_rows else None
    assert isinstance(feed, FileFeed)
    budget = _REMOTE if feed.is_remote else _LOCAL

    def sample_file(number: int) -> list[Sampled]:
        return _sample_file(feed, number, by_file[number], budget)

    by_file = _windows_by_file([file.size for file in feed.source.files], num_windows, budget)
    parts = threads.mapped(sample_file, by_file, lambda: _FILES_AT_ONCE if feed.is_remote else 0)
    sample = [each for part in parts for each in part]
    fetched = feed.fetch(each.chunk for each in sample)
    return [replace(each, chunk=chunk) for each, chunk in zip(sample, fetched, strict=True)]


def _windows(total: int, count: int, length: int) -> Iterator[_Window]:
    for number in range(count):
        section = range(number * total // count, (number + 1) * total // count)
        start = int(max(0, len(section) - length) * ((number + 0.5) * _GOLDEN_STEP % 1))
        if span := section[start : start + length]:
            yield _Window(span, len(section) / len(span))


def _windows_by_file(sizes: Sequence[int], count: int, budget: _Budget) -> dict[int, list[_Window]]:
    """Cut the source's windows at the ends of its files. A window over very many small files is made shorter."""
    starts = list(accumulate(sizes, initial=0))
    by_file = defaultdict(list)
    for window in _windows(starts[-1], count, _WINDOW_BYTES):
        first = bisect_right(starts, window.span.start) - 1
        files = range(first, min(first + budget.num_files, len(sizes)))
        span = _overlap(window.span, range(starts[files.stop]))
        weight = window.weight * len(window.span) / len(span)
        for file in files:
            if part := _overlap(span, range(starts[file], starts[file + 1])):
                by_file[file].append(_Window(range(part.start - starts[file], part.stop - starts[file]), weight))
    return by_file


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _weight_of(span: range, windows: Sequence[_Window]) -> float:
    """Return the weight of some bytes that are taken as a whole, wherever the windows touch them."""
    return sum(window.weight * _length(_overlap(span, window.span)) for window in windows) / _length(span)


def _length(span: range) -> int:
    return max(0, span.stop - span.start)  # len() fails beyond 2**63, which a Parquet file's rows times bytes can reach


def _sample_file(feed: FileFeed, number: int, windows: list[_Window], budget: _Budget) -> list[Sampled]:
    file, opened = feed.file(number), feed.open(number, MOST_STREAMS)
    if isinstance(opened, ParquetFile):
        sample = list(_sample_row_groups(opened, file.size, windows, budget))
    elif isinstance(opened, JsonFile | TextFile) and (decoder := opened.line_decoder):
        sample = [Sampled(chunk, each.weight) for each in windows for chunk in slice_of_lines(file, decoder, each.span)]
    else:
        chunks, weight = opened.chunks(Cursor(number), PORTION_BYTES), _weight_of(range(file.size), windows)
        sample = _sample_stream(chunks, lambda chunk: chunk.stored_offset / file.size, weight, len(windows), budget)
    return [replace(each, chunk=replace(each.chunk, file=number, column=opened.column)) for each in sample]


def _sample_row_groups(opened: ParquetFile, size: int, windows: list[_Window], budget: _Budget) -> Iterator[Sampled]:
    """Take the row groups that the windows touch. Every row counts for an equal part of the file's size."""
    groups = [group for group in opened.groups if group.rows]
    num_rows = sum(len(group.rows) for group in groups)
    # A place in the file is counted in units of 1 / num_rows bytes, so that a row begins at a whole number.
    scaled = [replace(each, span=range(each.span.start * num_rows, each.span.stop * num_rows)) for each in windows]

    def span_of(rows: range) -> range:
        return range(rows.start * size, rows.stop * size)

    def num_windows_on(group: RowGroup) -> int:
        return sum(bool(_overlap(span_of(group.rows), each.span)) for each in scaled)

    def sample_start(group: RowGroup) -> list[Sampled]:
        def share_read(chunk: Chunk) -> float:
            return (chunk.rows.stop - group.rows.start) / len(group.rows)

        chunks, weight = opened.streamed(group, 0, PORTION_BYTES), _weight_of(span_of(group.rows), scaled)
        return _sample_stream(chunks, share_read, weight, num_windows_on(group), budget)

    for (is_touched, is_small), run in groupby(groups, lambda group: (num_windows_on(group) > 0, _is_small(group))):
        if is_touched and is_small:
            for chunk in opened.chunks_with_fixed_cuts(list(run)):
                yield Sampled(chunk, _weight_of(span_of(chunk.rows), scaled))
        elif is_touched:
            for group in run:
                yield from sample_start(group)


def _is_small(group: RowGroup) -> bool:
    return fits_one_worker(group) and group.most_text_bytes <= _MOST_GROUP_BYTES


def _sample_stream(
    chunks: Iterator[Chunk], share_read: Callable[[Chunk], float], weight: float, num_windows: int, budget: _Budget
) -> list[Sampled]:
    """Read as far as the budget allows, and keep evenly spaced chunks: at most two for each window."""
    kept: list[Chunk] = []
    step, num_read, share = 1, 0, 1.0
    most_read = num_windows * budget.num_portions
    for num_read, chunk in enumerate(islice(chunks, most_read), 1):
        if (num_read - 1) % step == 0:
            kept.append(chunk)
        if len(kept) > 2 * num_windows:
            kept, step = kept[::2], 2 * step
        if num_read == most_read:
            share = share_read(chunk) or 1
    # Each kept chunk stands for itself and for the chunks that were dropped after it.
    return [Sampled(chunk, weight * min(step, num_read - at * step) / share) for at, chunk in enumerate(kept)]


def _sample_records(feed: RecordFeed, num_windows: int) -> list[Sampled]:
    first = next(feed.read_rows(range(feed.source.size), _WINDOW_BYTES), None)
    windows = _windows(feed.source.size, num_windows, len(first.rows) if first else 1)
    sample = []
    for window in windows:
        # Later rows may be far longer than the first rows, so a window can end early.
        chunks = list(islice(feed.read_rows(window.span, _WINDOW_BYTES), 2))
        num_rows = sum(len(chunk.rows) for chunk in chunks)
        sample += [Sampled(chunk, window.weight * len(window.span) / num_rows) for chunk in chunks]
    return sample
