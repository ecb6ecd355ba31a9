"""A source as an ordered run of chunks, from any cursor."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from sharder.folder.recipe import Cursor, Reading, Source
from sharder.sources.chunks import Chunk


class Feed(ABC):
    """An open source: the files of file_feed.py, or the records of python.py."""

    source: Source
    reading: Reading
    any_thread = True  # whether another thread than the caller's may run `chunks`

    @abstractmethod
    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        """The chunks from the one that holds `start` through the one that holds `stop`. Some still need `fetch`."""

    @abstractmethod
    def preview(self) -> Iterator[Chunk]:
        """The chunks from the start, without using them up."""

    def chunks_with_fixed_cuts(self) -> Iterator[Chunk]:
        """All of them, cut as every release cuts them, for a sample: validation's size or a tokenizer rests on it."""
        return self.chunks(Cursor())

    @abstractmethod
    def with_reading(self, reading: Reading) -> "Feed":
        """The same feed, for a run that is more or less strict."""

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return iter(chunks)

    def check_reachable(self, file_numbers: Sequence[int]) -> None:  # noqa: B027
        """Raise unless those files can still be downloaded, if they need to be."""

    def describe_order(self) -> str | None:
        """For the plan. None if it is the source's own."""
        return None

    def bytes_downloaded(self) -> int:
        """By this process, so far."""
        return 0
