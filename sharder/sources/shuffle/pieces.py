"""What a slice turns out to hold, once its file is open: documents to take whole, or a stream to take by and by."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, TypeVar

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, StreamPlace
from sharder.sources import kinds
from sharder.sources.chunks import MAX_RECORD_BYTES, Chunk
from sharder.sources.readers.jsonl import JsonFile
from sharder.sources.readers.line_slices import slice_of_lines
from sharder.sources.readers.parquet import Group, ParquetFile
from sharder.sources.readers.text import TextFile
from sharder.sources.shuffle import spread
from sharder.sources.shuffle.spread import Slice
from sharder.sources.storage import RANGE_BYTES

if TYPE_CHECKING:
    from sharder.sources.file_feed import FileFeed, Opened

T = TypeVar("T")

PORTION_BYTES = 1_000_000  # a stream is taken in chunks of this size
MOST_GROUP_BYTES = 32_000_000  # a row group with more text is a stream
MOST_STREAMS = 32  # each has a decompressor's window and its own read-ahead
_USUAL_PACKING = 4  # what a compressed file that is one document is taken to unpack to


@dataclass(frozen=True)
class Whole:
    """Documents that all go into one round."""

    num_bytes: int  # of their text, about
    read: Callable[[], list[Chunk]]


class Stream:
    """A file or a row group that can only be read from its start. It gives a part to each round until it ends."""

    def __init__(self, place: StreamPlace, num_bytes: int, begin: Callable[[], tuple[Chunk | None, Iterator[Chunk]]]):
        """`begin` gives the chunk at that place, and those after it."""
        self.place = place
        self.num_bytes = num_bytes  # stored, in all
        self.has_ended = False
        self._begin = begin
        self._next: Chunk | None = None
        self._rest: Iterator[Chunk] | None = None

    def take(self, num_portions: int) -> Iterator[Chunk]:
        if self._rest is None:
            self._next, self._rest = self._begin()
        for _ in range(num_portions):
            if self._next is None:
                break
            yield self._next
            self._next = next(self._rest, None)
        self.has_ended = self._next is None
        if self._next:
            self.place = self.place._replace(row=self._next.rows.start, byte_offset=self._next.byte_offset)


class Pieces:
    """Opens the files of one source, and keeps those of the latest slices open."""

    def __init__(self, feed: "FileFeed") -> None:
        self._feed = feed
        self._files = feed.source.files
        self._types = [kinds.file_type(file.path, feed.reading.file_type) for file in self._files]
        self._opened: OrderedDict[int, Callable[[], Opened]] = OrderedDict()
        self.is_remote = feed.file(0).depth() > 0

    def soon(self, work: Callable[[], T]) -> Callable[[], T]:
        """A function that gives the work's result. If the work is a download, it begins now."""
        if self.is_remote:
            return partial(threads.result, threads.start(work))
        return cache(work)

    def can_be_sliced(self, file: int) -> bool:
        """As far as its name and size tell. A file of lines that fits one slice is read as a file."""
        if self._types[file] == "parquet":
            return True
        is_lines = self._types[file] == "jsonl" or (self._types[file] == "text" and self._feed.reading.lines)
        return is_lines and not self.is_compressed(file) and self._files[file].size > spread.SLICE_BYTES

    def is_one_document(self, file: int) -> bool:
        reading = self._feed.reading
        return self._types[file] == "text" and not reading.lines and not reading.separator

    def is_compressed(self, file: int) -> bool:
        return kinds.compression(self._files[file].path) is not None

    def prepare(self, taken: Slice) -> Callable[[], list[Whole | Stream]]:
        """Call this some time before the result is needed, so that a footer can be on its way."""
        if not self.can_be_sliced(taken.file):
            return lambda: [self._unsliced(taken.file)]
        opening = self._opening(taken.file)
        return lambda: self._in_slice(opening(), taken)

    def _opening(self, file: int) -> Callable[[], "Opened"]:
        if file not in self._opened:
            self._opened[file] = self.soon(partial(self._feed.open, file, RANGE_BYTES // MOST_STREAMS))
        self._opened.move_to_end(file)
        if len(self._opened) > 2 * spread.FILES_AT_ONCE:
            self._opened.popitem(last=False)
        return self._opened[file]

    def _unsliced(self, file: int) -> Whole | Stream:
        size = self._files[file].size
        if self.is_one_document(file):
            return Whole(size * _USUAL_PACKING if self.is_compressed(file) else size, partial(self._document, file))
        if size <= spread.SLICE_BYTES and not self.is_compressed(file):
            return Whole(size, lambda: list(self._chunks_of_file(StreamPlace(file))))
        return self.stream(StreamPlace(file))

    def _in_slice(self, opened: "Opened", taken: Slice) -> list[Whole | Stream]:
        file = taken.file
        if isinstance(opened, ParquetFile):
            groups = self._groups_for(taken, opened)
            usual = [group for group in groups if group.encoded_bytes <= MOST_GROUP_BYTES]
            pieces: list[Whole | Stream] = []
            if usual:
                num_bytes = sum(group.encoded_bytes for group in usual)
                pieces.append(Whole(num_bytes, lambda: list(_marked(opened.chunks_of(usual), opened, file))))
            huge = [group for group in groups if group.encoded_bytes > MOST_GROUP_BYTES]
            return pieces + [
                self._stream_of_group(opened, group, StreamPlace(file, group.rows.start)) for group in huge
            ]
        assert isinstance(opened, JsonFile | TextFile)
        if decoder := opened.line_decoder:
            read = partial(slice_of_lines, self._feed.file(file), decoder, taken.stored)
            return [Whole(len(taken.stored), lambda: list(_marked(read(), opened, file)))]
        # An array, or not UTF-8. Its first slice stands for all of it.
        return [self.stream(StreamPlace(file))] if taken.stored.start == 0 else []

    def _groups_for(self, taken: Slice, opened: ParquetFile) -> list[Group]:
        """A file's row groups are dealt out to its slices in a golden order of their own, small ones in bundles.

        Going by a slice's own bytes, a third of FineWeb's would hold no group, and a shard would be half as even.
        """
        by_slice: dict[int, list[Group]] = {}
        for group in opened.groups:
            if group.rows:
                by_slice.setdefault(group.spans[0].start // spread.SLICE_BYTES, []).append(group)
        bundles = list(by_slice.values())
        num_slices = -(-self._files[taken.file].size // spread.SLICE_BYTES)
        first, stop = (-(-turn * len(bundles) // num_slices) for turn in (taken.turn, taken.turn + 1))
        order = spread.golden_order(len(bundles), f"{self._feed.reading.seed} groups {taken.file}")
        return [group for at in order[first:stop].tolist() for group in bundles[at]]

    def stream(self, place: StreamPlace) -> Stream:
        if self._types[place.file] == "parquet":
            opened = self._opening(place.file)()
            assert isinstance(opened, ParquetFile)
            return self._stream_of_group(opened, opened.group_holding(place.row), place)
        return Stream(place, self._files[place.file].size, self.soon(lambda: _begun(self._chunks_of_file(place))))

    def _stream_of_group(self, opened: ParquetFile, group: Group, place: StreamPlace) -> Stream:
        chunks = _marked(opened.streamed(group, place.row, PORTION_BYTES), opened, place.file)
        return Stream(place, len(group.spans[0]), self.soon(partial(_begun, chunks)))

    def _chunks_of_file(self, place: StreamPlace) -> Iterator[Chunk]:
        opened = self._feed.open(place.file, RANGE_BYTES // min(len(self._files), MOST_STREAMS))
        start = Cursor(place.file, place.row, byte_offset=place.byte_offset, byte_row=place.row)
        return _marked(opened.chunks(start, PORTION_BYTES), opened, place.file)

    def _document(self, file: int) -> list[Chunk]:
        chunks = []
        opened = self._feed.open(file)
        for chunk in _marked(opened.chunks(Cursor(file)), opened, file):
            chunks.append(chunk)
            if chunk.byte_offset + chunk.num_bytes() > MAX_RECORD_BYTES:
                raise SharderError(
                    f"{self._feed.file(file).name} is one document of over {MAX_RECORD_BYTES // 10**6} MB, which "
                    "--shuffle cannot mix with others. Split it with --lines or --separator, or leave out --shuffle."
                )
        return chunks


def _marked(chunks: Iterator[Chunk], opened: "Opened", file: int) -> Iterator[Chunk]:
    return (replace(chunk, file=file, column=opened.column) for chunk in chunks)


def _begun(chunks: Iterator[Chunk]) -> tuple[Chunk | None, Iterator[Chunk]]:
    return next(chunks, None), chunks
