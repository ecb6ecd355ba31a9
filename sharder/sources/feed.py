"""A source as an ordered run of chunks, from any cursor."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading, Source
from sharder.sources import kinds, local
from sharder.sources.chunks import Chunk, Span
from sharder.sources.readers.arrow import ArrowFile
from sharder.sources.readers.delimited import DelimitedFile
from sharder.sources.readers.jsonl import JsonFile
from sharder.sources.readers.parquet import ParquetFile
from sharder.sources.readers.text import Cutter, TextFile
from sharder.sources.storage import RANGE_BYTES, File, in_ranges

if TYPE_CHECKING:
    from sharder.sources.http import Client


class Opened(Protocol):
    """A file whose header or footer has been read."""

    def chunks(self, start: Cursor) -> Iterator[Chunk]: ...

    def record(self, at: Cursor) -> dict[str, Any]:
        """One row with all its columns."""


@contextmanager
def connected(source: Source, depth: int = 4) -> Iterator["Client | None"]:
    """A client that fetches `depth` ranges at once, if the source needs one."""
    if source.kind != "hub":
        yield None
        return
    from sharder.sources.http import Client

    with closing(Client.from_environment(depth)) as client:
        yield client


class Feed(Protocol):
    """Files, or the records of python.py."""

    @property
    def source(self) -> Source: ...

    @property
    def any_thread(self) -> bool:
        """Whether another thread than the caller's may run `chunks`."""

    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        """The chunks from the one that holds `start` through the one that holds `stop`. Some still need `fetch`."""

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]: ...

    def preview(self) -> Iterator[Chunk]:
        """The chunks from the start, without using them up."""


@dataclass(frozen=True)
class FileFeed:
    source: Source
    reading: Reading
    cutter: Cutter
    client: "Client | None" = None  # for a Hub source
    any_thread = True

    def preview(self) -> Iterator[Chunk]:
        return self.chunks(Cursor())

    def file(self, number: int) -> File:
        if self.client is None:
            return local.open_file(self.source, self.source.files[number])
        from sharder.sources import hub

        return hub.open_file(self.client, self.source, self.source.files[number])

    def open(self, number: int) -> Opened:
        file = self.file(number)
        match kinds.kind(file.name):
            case "parquet":
                return ParquetFile(file, self.reading)
            case "arrow":
                return ArrowFile(file, self.reading)
            case "json":
                return JsonFile(file, self.reading)
            case "csv":
                return DelimitedFile(file, self.reading)
            case "text":
                return TextFile(file, self.reading, self.cutter)
        raise SharderError(f"Sharder cannot read {file.name}. Choose other files; it reads {kinds.SUPPORTED}.")

    def chunks(self, start: Cursor, stop: Cursor | None = None, end_file: int | None = None) -> Iterator[Chunk]:
        numbers = range(start.file, end_file or (stop.file + 1 if stop else len(self.source.files)))
        for number, opened in zip(numbers, self._opened(numbers), strict=True):
            at = start if number == start.file else Cursor()
            for chunk in opened.chunks(at):
                yield replace(chunk, file=number, first_row=at.row)
                # A file that is one document has row 0 in every chunk, so it is read for as long as it is wanted.
                if stop and number == stop.file and chunk.rows.stop > max(stop.row, 1):
                    return

    def _opened(self, numbers: range) -> Iterator[Opened]:
        if self.client is None:
            return map(self.open, numbers)
        depth = self.client.depth if self.source.size < RANGE_BYTES * len(self.source.files) else lambda: 1
        opening = (threads.start(self.open, number) for number in numbers)
        return map(threads.result, threads.buffered(opening, depth))

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Fetch the chunks' bytes from the Hub, several ranges at a time. Workers read local ones themselves."""
        if self.client is None:
            for chunk in chunks:
                if isinstance(span := chunk.data, Span):
                    chunk = replace(chunk, data=partial(self.file(chunk.file).read, span.start, span.end))
                yield chunk
            return
        depth, waiting = self.client.depth, False

        def begin(group: list[Chunk]) -> tuple[list[Chunk], Future[memoryview] | None]:
            nonlocal waiting
            if not (waiting := isinstance(group[0].data, Span)):
                return group, None
            end = max(chunk.data.end for chunk in group)
            return group, threads.start(self.file(group[0].file).view, group[0].data.start, end)

        for group, fetching in threads.buffered(map(begin, in_ranges(chunks)), lambda: waiting * (depth() - 1)):
            if fetching is None:
                yield from group
                continue
            # An array, so that its slices go through a pipe without being copied first.
            data, base = np.frombuffer(threads.result(fetching), np.uint8), group[0].data.start
            for chunk in group:
                yield replace(chunk, data=data[chunk.data.start - base : chunk.data.end - base])
