"""How a source becomes shards on this machine. on_ray.py is its counterpart for a cluster."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from sharder import threads
from sharder.building.job import Job
from sharder.building.long_documents import with_whole_documents
from sharder.building.sieve import sifted
from sharder.building.token_stream import ShardPart, TokenStream
from sharder.building.tokenize import Tokenize
from sharder.building.writer import Draft, write_draft
from sharder.folder.layout import Slot
from sharder.folder.recipe import Reading
from sharder.sources.chunks import CHUNK_BYTES, Chunk
from sharder.sources.feed import Feed
from sharder.sources.items.index import ItemIndex
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.transforms.shuffle import shuffled
from sharder.transforms.tokens import Summary, Tokens
from sharder.workers.pool import Pool, Task

_MOST_SAMPLED_TOKENS = 32_000_000  # that are kept for the run that follows


@dataclass
class LocalDrafter:
    """Worker processes tokenize, this thread deals the tokens out, and a thread for each shard writes it."""

    feed: Feed
    tokenizer: Tokenizer
    items: ItemIndex | None
    pool: Pool
    _sampled: list[tuple[Chunk, Tokens]] = field(default_factory=list)  # for the run that follows
    _functions: dict[Reading, Tokenize] = field(default_factory=dict)

    def make_shards(self, job: Job) -> None:
        chunks = job.feed.chunks(job.start, job.stop)  # plan
        with closing(self._tokenize(job, chunks)) as tokenized:  # tokenize, in order
            tokens = TokenStream(sifted(_in_order(tokenized, job), job), skip=job.start.token)  # leave out copies
            for slot in job.slots():
                if not tokens.has_more():
                    break
                draft = self._fill(job, job.slot(slot.number), tokens)  # fill a shard
                job.commit(draft, self._most_unfinished)  # record it, as soon as it is on disk

    def _tokenize(self, job: Job, chunks: Iterable[Chunk]) -> Generator[Tokens, None, None]:
        sampled = deque(self._sampled if job.feed.reading == self.feed.reading else ())
        self._sampled.clear()
        results = self.pool.map(
            self._function_for(job.feed.reading),
            (_as_task(chunk, _take_if_same(sampled, chunk)) for chunk in job.feed.fetch(chunks)),
            in_thread=job.feed.any_thread,
            meanwhile=job.commit_finished,  # so that a stalled source holds back no shard that is written
        )
        with closing(results):
            for first in results:
                for tokens in self._with_rest(job, first):
                    job.on_chunk(tokens.summary)
                    yield tokens

    def _with_rest(self, job: Job, tokens: Tokens) -> Iterator[Tokens]:
        """Yield those tokens, and then the tokens of the rest of their chunk, which the workers share."""
        while parts := tokens.rest:
            yield replace(tokens, rest=())
            function = self._function_for(job.feed.reading)
            with closing(self.pool.map(function, map(_as_task, parts), meanwhile=job.commit_finished)) as results:
                for each in islice(results, len(parts) - 1):
                    yield from self._with_rest(job, each)
                tokens = next(results)  # the last part can be long, so its rest is left to this loop
        yield tokens

    def _function_for(self, reading: Reading) -> Tokenize:
        """The same object each time, so that the workers are sent the items once."""
        return self._functions.setdefault(reading, Tokenize(self.tokenizer, reading, self.items))

    def _fill(self, job: Job, slot: Slot, tokens: TokenStream) -> Future[Draft]:
        """Returns once the shard has all its tokens, which its thread may still be hashing and writing.

        One such thread keeps up with about 20 workers. For more, the next shard begins while this one's backlog is
        worked off, so the backlog may grow with the number of workers.
        """

        def parts() -> Iterator[ShardPart]:
            for part in tokens.take(lambda: job.slot(slot.number).capacity):
                job.before_write(slot, part.tokens_so_far, part.documents_so_far)
                yield part

        job.before_write(slot, 0, 0)
        write = partial(write_draft, slot, job.folder)
        return threads.hand_over(parts(), write, depth=4 * self.pool.num_workers)

    @property
    def _most_unfinished(self) -> int:
        if not self.feed.any_thread:  # while such a source stalls, this thread can record nothing
            return 0
        return 1 + self.pool.num_workers // 8

    def summarize(self, chunks: list[Chunk]) -> list[Summary]:
        chunks = list(self.feed.fetch(chunks))
        results = self.pool.map(self._function_for(self.feed.reading), map(_as_task, chunks))
        summaries, num_tokens = [], 0
        for chunk, tokens in zip(chunks, results, strict=True):
            summaries.append(tokens.summary_of_whole_chunk)
            num_tokens += len(tokens.ids)
            if num_tokens <= _MOST_SAMPLED_TOKENS:
                self._sampled.append((chunk, tokens))
        return summaries


def _in_order(tokenized: Iterator[Tokens], job: Job) -> Iterator[Tokens]:
    if job.manifest.is_shuffled:
        return shuffled(tokenized, job)
    return with_whole_documents(tokenized) if job.leaves_out_documents else tokenized


def _take_if_same(sampled: deque[tuple[Chunk, Tokens]], chunk: Chunk) -> Tokens | None:
    """The sample's next tokens. The bytes are compared too, since only the run's own are held against a checksum."""
    if sampled and sampled[0][0] == chunk:
        return sampled.popleft()[1]
    sampled.clear()
    return None


def _as_task(chunk: Chunk, known: Tokens | None = None) -> Task[Chunk, Tokens]:
    return Task(chunk.place(), chunk, weight=max(1, chunk.num_bytes() // CHUNK_BYTES), known=known)
