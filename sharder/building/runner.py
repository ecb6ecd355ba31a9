"""Where the work is done. This machine's pool is the usual place; ray.py is the other."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sharder.building.pool import Pool
from sharder.building.tokens import Summary, Tokenize, Tokens
from sharder.building.writer import Draft, OnWrite, TokenStream, write_draft
from sharder.formats.layout import Slot
from sharder.recipe import Cursor
from sharder.sources.chunks import Chunk
from sharder.sources.feed import Feed


@dataclass(frozen=True)
class Job:
    """Shards to make from the stream at `start`. No source after `stop` is needed."""

    folder: Path
    slots: Iterable[Slot]
    start: Cursor
    stop: Cursor | None
    on_chunk: Callable[[Summary], None]
    on_write: OnWrite


class Runner(Protocol):
    def summaries(self, chunks: list[Chunk]) -> list[Summary]:
        """What a few chunks come to."""

    def drafts(self, job: Job) -> Generator[Draft, None, None]:
        """A draft for each slot in turn, for as long as there are tokens."""

    def close(self) -> None: ...


class LocalRunner:
    def __init__(self, feed: Feed, work: Tokenize, num_workers: int) -> None:
        self._feed, self._pool = feed, Pool(work, num_workers)

    def summaries(self, chunks: list[Chunk]) -> list[Summary]:
        return [tokens.summary for tokens in self._pool.map(self._feed.fetch(chunks))]

    def drafts(self, job: Job) -> Generator[Draft, None, None]:
        def reported(chunks: Iterable[Tokens]) -> Iterator[Tokens]:
            for tokens in chunks:
                job.on_chunk(tokens.summary)
                yield tokens

        chunks = self._feed.fetch(self._feed.chunks(job.start, job.stop))
        with closing(self._pool.map(chunks, self._feed.any_thread)) as tokenized:
            stream = TokenStream(reported(tokenized), job.start.token)
            for slot in job.slots:
                if not stream.has_more():
                    return
                yield write_draft(job.folder, slot, stream, job.on_write)

    def close(self) -> None:
        self._pool.close()
