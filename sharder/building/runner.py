"""Where the work is done. This machine's pool is the usual place; on_ray.py is the other."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sharder.building.tokens import Summary, Tokenize, Tokens
from sharder.building.writer import Draft, OnWrite, TokenStream, write_draft
from sharder.folder import files
from sharder.folder.layout import Slot
from sharder.folder.recipe import Cursor, Source
from sharder.sources.chunks import CHUNK_BYTES, Chunk
from sharder.sources.feed import Feed, FileFeed, connected
from sharder.tokenizing.cuts import Cutter
from sharder.workers.pool import Pool, Task
from sharder.workers.resources import default_workers

_BYTES_PER_WORKER = 2_000_000  # starting one takes longer than it needs for less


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


def _as_task(chunk: Chunk) -> Task[Chunk]:
    return Task(chunk.place(), chunk, weight=max(1, chunk.num_bytes() // CHUNK_BYTES))


class LocalRunner:
    def __init__(self, feed: Feed, work: Tokenize, num_workers: int) -> None:
        self._feed, self._work, self._pool = feed, work.sent, Pool(num_workers)

    def summaries(self, chunks: list[Chunk]) -> list[Summary]:
        return [tokens.summary for tokens in self._pool.map(self._work, map(_as_task, self._feed.fetch(chunks)))]

    def drafts(self, job: Job) -> Generator[Draft, None, None]:
        def reported(chunks: Iterable[Tokens]) -> Iterator[Tokens]:
            for tokens in chunks:
                job.on_chunk(tokens.summary)
                yield tokens

        chunks = self._feed.fetch(self._feed.chunks(job.start, job.stop))
        with closing(self._pool.map(self._work, map(_as_task, chunks), self._feed.any_thread)) as tokenized:
            stream = TokenStream(reported(tokenized), job.start.token)
            for slot in job.slots:
                if not stream.has_more():
                    return
                yield write_draft(job.folder, slot, stream, job.on_write)

    def close(self) -> None:
        self._pool.close()


def _enough_workers(source: Source) -> int:
    most = default_workers()
    return most if source.kind == "python" else min(most, 1 + source.size // _BYTES_PER_WORKER)


@contextmanager
def working(
    source: Source, work: Tokenize, workers: int | None = None, records: Feed | None = None, patient: bool = False
) -> Iterator[tuple[Feed, Runner]]:
    """The source opened and the workers started. With `patient`, even the first request waits for the network."""
    workers = workers or _enough_workers(source)
    with connected(source, depth=min(3 + 2 * workers, 24)) as client:
        if client:
            client.patient = patient
        feed = records or FileFeed(source, work.reading, Cutter(work.tokenizer), client)
        with closing(LocalRunner(feed, work, workers)) as runner:
            yield feed, runner


@contextmanager
def working_on_ray(
    source: Source, work: Tokenize, workers: int | None, address: str, folder: Path
) -> Iterator[tuple[Feed, Runner]]:
    from sharder.building import cluster

    folder = folder.absolute()
    with connected(source, depth=7) as client, cluster.joined(address, workers or default_workers()):
        from sharder.building.on_ray import RayRunner

        feed = FileFeed(source, work.reading, Cutter(work.tokenizer), client)
        if client:  # it travels through the object store, token and all, and so stays out of Ray's logs
            feed.file(0).read(0, min(1, source.files[0].size))  # having no network at the start fails quickly
            client.patient, client.pause_file = True, folder / files.PRIVATE / "pause"
        cluster.check_nodes(folder, None if client else feed.file(0).name)
        with closing(RayRunner(feed, work, None if address == "local" else workers)) as runner:
            yield feed, runner
