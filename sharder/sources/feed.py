"""A source as an ordered run of chunks, from any cursor."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from sharder.folder.recipe import Cursor, OnError, Reading, Source
from sharder.sources.chunks import Chunk


class Feed(Protocol):
    """An open source: the files of file_feed.py, or the records of python.py."""

    @property
    def source(self) -> Source: ...

    @property
    def reading(self) -> Reading: ...

    @property
    def any_thread(self) -> bool:
        """Whether another thread than the caller's may run `chunks`."""

    def bytes_downloaded(self) -> int:
        """By this process, so far."""

    def with_on_error(self, on_error: OnError) -> "Feed":
        """The same feed, for a run that treats bad records in that way."""

    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        """The chunks from the one that holds `start` through the one that holds `stop`. Some still need `fetch`."""

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]: ...

    def check_reachable(self, file_numbers: Sequence[int]) -> None:
        """Raise unless those files can still be downloaded, if they need to be."""

    def preview(self) -> Iterator[Chunk]:
        """The chunks from the start, without using them up."""
