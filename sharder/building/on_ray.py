"""pipeline.py's loop as Ray tasks, with the same chunk function and the same writer.

    planner actor: a range of chunks -> task: fetch, tokenize -> task: write a shard's drafts -> driver: commit

Chunks and tokens stay in Ray's object store. The driver sees only the documents' lengths and hashes, from which it
knows which tokens make up each shard. A task that runs twice only leaves a second draft behind.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import ray
from numpy.typing import NDArray

from sharder import threads, units
from sharder.building.job import Job
from sharder.building.long_documents import gathered, joined
from sharder.building.sieve import Sieve
from sharder.building.token_stream import TokenStream
from sharder.building.tokenize import Tokenize
from sharder.building.writer import Draft, write_draft
from sharder.errors import SharderError, unexpected
from sharder.folder.layout import Slot
from sharder.folder.manifest import COPY_REASONS
from sharder.folder.recipe import Cursor, Reading
from sharder.safe_text import get_logger
from sharder.sources.chunks import Chunk
from sharder.sources.feed import Feed
from sharder.sources.file_feed import FileFeed, in_ranges
from sharder.sources.items.index import ItemIndex
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.transforms.shuffle import MixedRound
from sharder.transforms.tokens import Outline, Summary, Tokens

log = get_logger(__name__)
T = TypeVar("T")

_ATTEMPTS = 3
_ADVICE = "Check `ray status`, then run the same command again."
_RANGE_BYTES = 21_000_000  # for one task. Each process must ask the Hub for a file's address, so each takes a lot
_RANGE_IN_STORE_BYTES = 2 * _RANGE_BYTES  # its chunks, and then their tokens


class RayDrafter:
    """The driver's part: it keeps a bounded number of tasks in flight, and commits the drafts that they write."""

    def __init__(
        self, feed: FileFeed, tokenizer: Tokenizer, items: ItemIndex | None, downloads: bool, most_tasks: int | None
    ) -> None:
        self.feed: Feed = feed
        self.tokenizer = tokenizer
        self.items = items
        # The feed's Hub token travels through the object store, and so stays out of Ray's logs.
        self._stored = ray.put((feed, tokenizer, items))
        self._most_tasks = most_tasks
        num_cpus = 0.5 if downloads else 1  # half the time goes to fetching
        self._tokenize = ray.remote(num_returns=2, num_cpus=num_cpus)(_tokenize_range)
        self._summarize = ray.remote(num_cpus=num_cpus)(_summarize_sample)
        # These must not queue: the driver waits for two of them, and the third frees room in the store.
        self._mix = ray.remote(num_returns=2, num_cpus=0)(_mix_round)
        self._join = ray.remote(num_returns=2, num_cpus=0)(_join_parts)
        self._leave_out = ray.remote(num_cpus=0)(_without_copies)
        self._write = ray.remote(num_cpus=num_cpus)(_write_shard)
        self._planner: ray.actor.ActorHandle | None = None

    def make_shards(self, job: Job) -> None:
        """Ray redoes lost tasks itself. If it cannot, as when the planner is lost, begin again after the last shard."""
        failures = 0
        while True:
            first_number = job.next_number
            try:
                with job.committing():  # so that a new attempt begins after all that was written
                    return self._try_to_make_shards(job)
            except ray.exceptions.RayError as error:
                self._planner = None
                made_progress = job.next_number > first_number
                failures = 1 if made_progress else failures + 1
                if failures == _ATTEMPTS:
                    place = f"row {job.start.row:,} of source file {job.start.file}"
                    message = f"Ray failed {failures} times after {place} ({_reason(error)}). {_ADVICE}"
                    raise SharderError(message) from error
                log.warning("Ray lost work in flight (%s). Doing it again.", _reason(error))

    def _try_to_make_shards(self, job: Job) -> None:
        limits = _Limits.of_cluster(job, self._most_tasks)
        tokenized = self._tokenized_ranges(job, job.start, limits.ranges)
        if job.manifest.is_shuffled:
            tokenized = self._mixed_rounds(job, tokenized)
        elif job.leaves_out_documents:
            tokenized = self._with_whole_documents(tokenized)
        ranges = self._sifted(job, tokenized)
        held: deque[_Sifted] = deque()
        skip = job.start.token  # the next shard begins that many tokens into the ranges held
        for slot in job.slots():
            available = sum(each.num_tokens for each in held) - skip
            # One token beyond the shard tells the writer that the stream goes on.
            while available <= slot.capacity and (following := next(ranges, None)):
                slot = job.slot(slot.number)
                held.append(following)
                available += following.num_tokens
                job.before_write(slot, max(0, min(slot.capacity, available)), 0)
            if available <= 0:
                return
            writing = self._write.remote(job.folder.absolute(), slot, skip, *(each.tokens for each in held))
            job.commit(_RemoteDraft(writing), limits.shards)
            skip += slot.capacity
            while held and held[0].num_tokens < skip:
                skip -= held.popleft().num_tokens

    def _tokenized_ranges(self, job: Job, start: Cursor, most_in_flight: int) -> Iterator["_Range"]:
        context = _Context(self._stored, job.feed.reading)
        if self._planner is None:
            self._planner = ray.remote(num_cpus=0)(_RangePlanner).remote()
        planner = self._planner
        _get(planner.begin.remote(context, start, job.stop), type(None))
        submitted = (self._tokenize.remote(context, planner.next_range.remote()) for _ in count())
        for task in threads.buffered(submitted, lambda: most_in_flight - 1):
            while task:
                outcome_reference, tokens = task
                job.commit_finished()
                while not _is_ready(outcome_reference, seconds=0.1):
                    job.commit_finished()  # so that a stalled source holds back no shard that is written
                outcome = _get(outcome_reference, _Outcome)
                if outcome.is_past_the_end:
                    return
                for summary in outcome.summaries:
                    job.on_chunk(summary)
                if outcome.summaries:
                    yield _Range(tokens, outcome.outlines, outcome.summaries[-1])
                if outcome.error:
                    raise outcome.error
                task = self._tokenize.remote(context, outcome.rest) if outcome.rest else None

    def _mixed_rounds(self, job: Job, ranges: Iterator["_Range"]) -> Iterator["_Range"]:
        """shuffling.shuffled, with a task for each round."""
        start, references = job.start, []
        for each in ranges:
            references.append(each.tokens)
            if each.last.round and each.last.round.is_last:
                outlines, tokens = self._mix.remote(job.feed.reading.seed, start, *references)
                references = []
                yield _Range(tokens, _get(outlines, list[Outline]), each.last)

    def _with_whole_documents(self, ranges: Iterator["_Range"]) -> Iterator["_Range"]:
        """Each part of a long document is a range by itself."""
        for parts in gathered(ranges, lambda each: each.last):
            if len(parts) == 1:
                yield parts[0]
            else:
                outlines, tokens = self._join.remote(*(each.tokens for each in parts))
                yield _Range(tokens, _get(outlines, list[Outline]), parts[-1].last)

    def _sifted(self, job: Job, ranges: Iterator["_Range"]) -> Iterator["_Sifted"]:
        sieve = Sieve(job)
        for each in ranges:
            before, tokens = sieve.position, each.tokens
            copies = [sieve.copies_in(outline) for outline in each.outlines]
            if any(map(len, copies)):
                tokens = self._leave_out.remote(tokens, copies, COPY_REASONS[job.manifest.dedup])
            yield _Sifted(tokens, sieve.position - before)

    def summarize(self, chunks: list[Chunk]) -> list[Summary]:
        try:
            return _get(self._summarize.remote(_Context(self._stored, self.feed.reading), chunks), list[Summary])
        except ray.exceptions.RayError as error:
            raise SharderError(f"Ray failed on the start of the source ({_reason(error)}). {_ADVICE}") from error

    def close(self) -> None:
        """The few tasks in flight are left to end, at the latest with the driver.

        Cancelling one just as it finishes can crash the driver inside Ray.
        """
        self._planner = None


@dataclass(frozen=True)
class _Limits:
    """How much may be in flight. Ranges and shards each get a quarter of the object store, so Ray never spills."""

    ranges: int
    shards: int  # besides the one that is being gathered

    @classmethod
    def of_cluster(cls, job: Job, most_tasks: int | None) -> "_Limits":
        resources = ray.cluster_resources()
        num_cpus, store_bytes = int(resources.get("CPU", 1)), int(resources.get("object_store_memory", 0))
        shard_bytes = job.manifest.shard_size * np.dtype(job.manifest.dtype).itemsize
        if 2 * shard_bytes > store_bytes:
            raise SharderError(
                f"Ray's object store ({units.size(store_bytes)}) must hold two shards of {units.size(shard_bytes)}. "
                "Start Ray with a larger --object-store-memory, or choose a smaller --shard-size."
            )
        fitting_ranges = store_bytes // 4 // _RANGE_IN_STORE_BYTES
        fitting_shards = store_bytes // 4 // max(shard_bytes, _RANGE_IN_STORE_BYTES)
        return cls(
            ranges=max(1, min(most_tasks or 3 * num_cpus + 2, fitting_ranges)),
            shards=max(0, min(num_cpus, fitting_shards - 1)),
        )


@dataclass(frozen=True)
class _Range:
    """Consecutive tokens in the object store: those of a range of chunks, or of a mixed round."""

    tokens: "ray.ObjectRef"  # to a list[Tokens]
    outlines: list[Outline]  # of each of those
    last: Summary  # of its last chunk


@dataclass(frozen=True)
class _Sifted:
    """A range without its copies."""

    tokens: "ray.ObjectRef"
    num_tokens: int


@dataclass(frozen=True)
class _RemoteDraft:
    """The UnfinishedDraft of a task that is writing a shard."""

    reference: "ray.ObjectRef"

    def done(self) -> bool:
        return _is_ready(self.reference, seconds=0)

    def result(self) -> Draft:
        return _get(self.reference, Draft)


def _reason(error: Exception) -> str:
    return type(getattr(error, "cause", error)).__name__


def _is_ready(reference: "ray.ObjectRef", seconds: float) -> bool:
    ready, _ = ray.wait([reference], timeout=seconds)
    return bool(ready)


def _get(reference: "ray.ObjectRef", kind: type[T]) -> T:
    """A RayError from here means lost work, which is worth doing again. A task's own exception is not."""
    try:
        return cast(T, ray.get(reference))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ray.exceptions.RayError | MemoryError):
            raise
        if isinstance(error.cause, SharderError | OSError):
            raise error.cause from None
        raise unexpected(f"{type(error.cause).__name__}: {error.cause}", "the Ray cluster") from error


# The rest runs on the nodes.


@dataclass(frozen=True)
class _Context:
    """What every task needs."""

    stored: "ray.ObjectRef"  # to the feed, the tokenizer and the items
    reading: Reading

    def load(self) -> tuple[FileFeed, Tokenize]:
        feed, tokenizer, items = _get_once(self.stored)
        return feed.with_reading(self.reading), Tokenize(tokenizer, self.reading, items)


@lru_cache(maxsize=1)
def _get_once(stored: "ray.ObjectRef") -> tuple[FileFeed, Tokenizer, ItemIndex | None]:
    """Once in each process, so that the tokenizer stays loaded and signed addresses are reused."""
    return cast(tuple[FileFeed, Tokenizer, ItemIndex | None], ray.get(stored))


class _RangePlanner:
    """The actor that cuts the source into ranges of chunks. Unpacking files and reading footers is a node's work."""

    def begin(self, context: _Context, start: Cursor, stop: Cursor | None) -> None:
        feed, _ = context.load()
        self._ranges = in_ranges(feed.chunks(start, stop), _RANGE_BYTES)

    def next_range(self) -> list[Chunk] | None:
        return next(self._ranges, None)


@dataclass(frozen=True)
class _Outcome:
    """What the driver learns of a range. The chunks before a bad one still count, as they do in the local pool."""

    summaries: list[Summary]
    outlines: list[Outline]
    error: SharderError | None
    is_past_the_end: bool
    rest: list[Chunk]  # for another task, where --map has made too many tokens for one


def _tokenize_range(context: _Context, chunks: list[Chunk] | None) -> tuple[_Outcome, list[Tokens]]:
    feed, tokenize = context.load()
    done: list[Tokens] = []
    failure, rest = None, []
    try:
        for chunk in feed.fetch(chunks or ()):
            tokens = tokenize(chunk)
            done.append(replace(tokens, rest=()))
            if chunks and tokens.rest:
                rest = [*tokens.rest, *chunks[len(done) :]]
                break
    except SharderError as error:
        failure = error
    summaries, outlines = [tokens.summary for tokens in done], [tokens.outline for tokens in done]
    return _Outcome(summaries, outlines, failure, is_past_the_end=chunks is None, rest=rest), done


def _summarize_sample(context: _Context, chunks: list[Chunk]) -> list[Summary]:
    feed, tokenize = context.load()
    return [tokenize(chunk).summary_of_whole_chunk for chunk in feed.fetch(chunks)]


def _mix_round(seed: int, start: Cursor, *ranges: list[Tokens]) -> tuple[list[Outline], list[Tokens]]:
    blocks = list(MixedRound(list(chain.from_iterable(ranges)), seed, start).blocks())
    return [block.outline for block in blocks], blocks


def _join_parts(*ranges: list[Tokens]) -> tuple[list[Outline], list[Tokens]]:
    document = joined(list(chain.from_iterable(ranges)))
    return [document.outline], [document]


def _without_copies(pieces: list[Tokens], copies: list[NDArray[np.intp]], reason: str) -> list[Tokens]:
    return [piece.without(numbers, reason) for piece, numbers in zip(pieces, copies, strict=True)]


def _write_shard(folder: Path, slot: Slot, skip: int, *ranges: list[Tokens]) -> Draft:
    tokens = TokenStream(chain.from_iterable(ranges), skip)
    return write_draft(slot, folder, tokens.take(lambda: slot.capacity))
