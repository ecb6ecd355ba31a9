"""A source's files as chunks: choosing a reader for each, and fetching remote bytes ahead."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading, Source, SourceFile
from sharder.sources import kinds
from sharder.sources.checksum import Checksum
from sharder.sources.chunks import Chunk, Undecoded, Unread
from sharder.sources.feed import Feed
from sharder.sources.readers.arrow import ArrowFile
from sharder.sources.readers.delimited import DelimitedFile
from sharder.sources.readers.jsonl import JsonFile
from sharder.sources.readers.parquet.file import ParquetFile
from sharder.sources.readers.text import FindCut, TextFile
from sharder.sources.storage import RANGE_BYTES, File
from sharder.units import divide_up

_MAX_GAP_BYTES = 2_000_000  # between chunks that one request brings
_MOST_FILES_TRIED = 200

# A file whose header or footer has been read. Each has a `column`, gives `chunks` from a cursor, and gives a `record`,
# which is one row with all its columns.
Opened = ParquetFile | ArrowFile | JsonFile | DelimitedFile | TextFile


@dataclass(frozen=True)
class FileFeed(Feed):
    """A source's files, each through the reader for its type. For --shuffle, see ShuffledFeed."""

    source: Source
    reading: Reading
    cutter: FindCut
    open_file: Callable[[Source, SourceFile], File]
    count_downloaded: Callable[[], int] | None = None

    def bytes_downloaded(self) -> int:
        return self.count_downloaded() if self.count_downloaded else 0

    def with_reading(self, reading: Reading) -> "FileFeed":
        return replace(self, reading=reading)

    @cached_property
    def is_remote(self) -> bool:
        return self.file(0).depth() > 0

    def preview(self) -> Iterator[Chunk]:
        return self._in_order(Cursor(), None)

    def file(self, number: int) -> File:
        return self.open_file(self.source, self.source.files[number])

    def open(self, number: int, range_bytes: int = RANGE_BYTES) -> Opened:
        file = replace(self.file(number), range_bytes=range_bytes)
        match file_type := kinds.file_type(file.name, self.reading.file_type):
            case "parquet":
                return ParquetFile(file, self.reading)
            case "arrow":
                return ArrowFile(file, self.reading)
            case "jsonl":
                return JsonFile(file, self.reading)
            case "csv" | "tsv":
                return DelimitedFile(file, self.reading, is_tsv=file_type == "tsv")
            case "text":
                return TextFile(file, self.reading, self.cutter)
        raise SharderError(f"Sharder cannot read {file.name}. {kinds.advice_for_unread([file.name])}")

    def check_reachable(self, file_numbers: Sequence[int]) -> None:
        """A byte of each. Of very many a spread will do, since each counts against the Hub's quota."""
        if depth := self.file(0).depth():
            spread = file_numbers[:: divide_up(len(file_numbers), _MOST_FILES_TRIED) or 1]
            tries = (threads.start(file.read, 0, min(1, file.size)) for file in map(self.file, spread))
            for each in threads.buffered(tries, lambda: depth - 1):
                threads.result(each)

    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        assert not self.reading.shuffle
        return self._in_order(start, stop)

    def _in_order(self, start: Cursor, stop: Cursor | None) -> Iterator[Chunk]:
        numbers = range(start.file, stop.file + 1 if stop else len(self.source.files))
        for number, opened in zip(numbers, self._open_ahead(numbers), strict=True):
            at = start if number == start.file else Cursor()
            for chunk in opened.chunks(at):
                yield replace(chunk, file=number, column=opened.column, first_row=at.row)
                # A file that is one document has row 0 in every chunk, so it is read for as long as it is wanted.
                if stop and number == stop.file and chunk.rows.stop > max(stop.row, 1):
                    return

    def _open_ahead(self, numbers: range) -> Iterator[Opened]:
        """Remote footers are fetched early: the next file's, or of small files several."""
        depth = self.file(0).depth
        if not depth():
            return map(self.open, numbers)
        are_small = self.source.size < RANGE_BYTES * len(self.source.files)
        opening = (threads.start(self.open, number) for number in numbers)
        return map(threads.result, threads.buffered(opening, depth if are_small else lambda: 1))

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Fetch remote chunks' bytes, several ranges at a time. Workers read local ones themselves."""
        if not self.is_remote:
            yield from chunks
            return
        num_ahead = 0
        fetched_up_to: dict[int, int] = {}  # by file, without a gap from its start

        def begin(group: list[Chunk]) -> Future[_Fetched]:
            nonlocal num_ahead
            unread = [chunk.content for chunk in group if isinstance(chunk.content, Unread)]
            # A chunk that has its bytes already gains nothing by waiting behind others.
            num_ahead = self._ranges_at_once(unread) - 1 if unread else 0
            if not unread:
                return threads.start(_Fetched, group)
            start, end = unread[0].start, max(each.end for each in unread)
            file = group[0].file
            if unread[0].file.checksum and group[0].rows.start == 0:
                fetched_up_to[file] = 0
            if file in fetched_up_to and abs(start - fetched_up_to[file]) <= _MAX_GAP_BYTES:  # its hash needs the gap
                start, fetched_up_to[file] = min(start, fetched_up_to[file]), end
            return threads.start(_fetch_range, group, unread, range(start, end))

        for fetching in threads.buffered(map(begin, in_ranges(chunks)), lambda: num_ahead):
            fetched = threads.result(fetching)
            if fetched.checksum:
                fetched.checksum.add(fetched.start, fetched.data)
            yield from fetched.chunks

    def _ranges_at_once(self, unread: list[Unread]) -> int:
        """Of ranges like the one that holds those bytes."""
        return unread[0].file.depth()


@dataclass(frozen=True)
class _Fetched:
    """Chunks that have their bytes, and the range of their file that brought those."""

    chunks: list[Chunk]
    checksum: Checksum | None = None
    start: int = 0
    data: bytes | memoryview = b""


def _fetch_range(group: list[Chunk], unread: list[Unread], wanted: range) -> _Fetched:
    file, start = unread[0].file, wanted.start
    data = file.view(start, wanted.stop)
    chunks = [
        replace(chunk, content=Undecoded(each.decoder, data[each.start - start : each.end - start]))
        for chunk, each in zip(group, unread, strict=True)
    ]
    return _Fetched(chunks, file.checksum, start, data)


def _ends_a_round(chunk: Chunk) -> bool:
    return chunk.round is not None and chunk.round.is_last


def in_ranges(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Group neighbouring chunks whose bytes one request can bring. Any other chunk is a group by itself.

    The first ranges are shorter, so that the workers need not wait for a whole one to begin.
    """
    range_bytes = RANGE_BYTES // 8
    group: list[Chunk] = []
    start = end = 0
    try:
        for chunk in chunks:
            unread = chunk.content if isinstance(chunk.content, Unread) else None
            is_near = unread and unread.start >= start and abs(unread.start - end) <= _MAX_GAP_BYTES
            if group and (not is_near or chunk.file != group[0].file or _ends_a_round(group[-1])):
                yield group
                group = []
            if unread is None:
                yield [chunk]
                continue
            if not group:
                start = unread.start
            group.append(chunk)
            end = unread.end
            if end - start >= range_bytes:
                yield group
                group = []
                range_bytes = min(RANGE_BYTES, range_bytes * 3 // 2)
    except Exception:  # a later file is unreadable; these chunks may be all that the build needs
        if group:
            yield group
        raise
    if group:
        yield group
