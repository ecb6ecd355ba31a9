"""pipeline.py's loop as Ray tasks, with the same chunk function and the same writer.

    planner actor: a range of chunks -> task: fetch, tokenize -> task: write a shard's drafts -> driver: commit

Chunks and tokens stay in Ray's object store. The driver sees only counts, from which it knows which tokens make up
each shard. A task that runs twice only leaves a second draft behind.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import ray

from sharder import threads, units
from sharder.building.job import Job
from sharder.building.shuffling import MixedRound, ValidationEnd
from sharder.building.token_stream import TokenStream
from sharder.building.tokens import Summary, Tokenize, Tokens
from sharder.building.writer import Draft, write_draft
from sharder.errors import SharderError, unexpected
from sharder.folder.layout import Slot
from sharder.folder.recipe import Cursor, Reading
from sharder.safe_text import get_logger
from sharder.sources.chunks import Chunk
from sharder.sources.file_feed import FileFeed, in_ranges
from sharder.tokenizing.tokenizer import Tokenizer

log = get_logger(__name__)
T = TypeVar("T")

_ATTEMPTS = 3
_ADVICE = "Check `ray status`, then run the same command again."
_RANGE_BYTES = 21_000_000  # for one task. Each process must ask the Hub for a file's address, so each takes a lot
_RANGE_IN_STORE_BYTES = 2 * _RANGE_BYTES  # its chunks, and then their tokens


class RayDrafter:
    """The driver's part: it keeps a bounded number of tasks in flight, and commits the drafts that they write."""

    def __init__(self, feed: FileFeed, tokenizer: Tokenizer, downloads: bool, most_tasks: int | None) -> None:
        self.feed = feed
        self.tokenizer = tokenizer
        # The feed's Hub token travels through the object store, and so stays out of Ray's logs.
        self._stored = ray.put((feed, tokenizer))
        self._most_tasks = most_tasks
        num_cpus = 0.5 if downloads else 1  # half the time goes to fetching
        self._tokenize = ray.remote(num_returns=2, num_cpus=num_cpus)(_tokenize_range)
        self._mix = ray.remote(num_returns=2, num_cpus=0)(_mix_round)  # the driver waits for it, so it must not queue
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
        ranges = self._tokenized_ranges(job, job.start, limits.ranges)
        if job.manifest.is_shuffled:
            ranges = self._mixed_rounds(job, ranges)
        held: deque[_Range] = deque()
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
        for outcome_reference, tokens in threads.buffered(submitted, lambda: most_in_flight - 1):
            job.commit_finished()
            while not _is_ready(outcome_reference, seconds=0.1):
                job.commit_finished()  # so that a stalled source holds back no shard that is written
            outcome = _get(outcome_reference, _Outcome)
            if outcome.is_past_the_end:
                return
            for summary in outcome.summaries:
                job.on_chunk(summary)
            ends_round = any(summary.round and summary.round.is_last for summary in outcome.summaries)
            yield _Range(tokens, sum(summary.num_tokens for summary in outcome.summaries), ends_round)
            if outcome.error:
                raise outcome.error

    def _mixed_rounds(self, job: Job, ranges: Iterator["_Range"]) -> Iterator["_Range"]:
        """shuffling.shuffled, with a task for each round."""
        start, validation = job.start, ValidationEnd(job)
        gathered = []
        for each in ranges:
            gathered.append(each.tokens)
            if each.ends_round:
                mixed_reference, tokens = self._mix.remote(job.feed.reading.seed, start, validation.offset, *gathered)
                gathered = []
                mixed = _get(mixed_reference, _Mixed)
                validation.pass_round(mixed.num_tokens, mixed.document_at_offset)
                yield _Range(tokens, mixed.num_tokens, ends_round=True)

    def summarize(self, chunks: list[Chunk]) -> list[Summary]:
        outcome_reference, _ = self._tokenize.remote(_Context(self._stored, self.feed.reading), chunks)
        try:
            outcome = _get(outcome_reference, _Outcome)
        except ray.exceptions.RayError as error:
            raise SharderError(f"Ray failed on the start of the source ({_reason(error)}). {_ADVICE}") from error
        if outcome.error:
            raise outcome.error
        return outcome.summaries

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
    num_tokens: int
    ends_round: bool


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

    stored: "ray.ObjectRef"  # to the feed and the tokenizer
    reading: Reading

    def load(self) -> tuple[FileFeed, Tokenizer]:
        feed, tokenizer = _get_once(self.stored)
        return feed.with_reading(self.reading), tokenizer


@lru_cache(maxsize=1)
def _get_once(stored: "ray.ObjectRef") -> tuple[FileFeed, Tokenizer]:
    """Once in each process, so that the tokenizer stays loaded and signed addresses are reused."""
    return cast(tuple[FileFeed, Tokenizer], ray.get(stored))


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
    error: SharderError | None
    is_past_the_end: bool


def _tokenize_range(context: _Context, chunks: list[Chunk] | None) -> tuple[_Outcome, list[Tokens]]:
    feed, tokenizer = context.load()
    tokenize = Tokenize(tokenizer, feed.reading)
    done: list[Tokens] = []
    failure = None
    try:
        for chunk in feed.fetch(chunks or ()):
            done.append(tokenize(chunk))
    except SharderError as error:
        failure = error
    return _Outcome([tokens.summary for tokens in done], failure, is_past_the_end=chunks is None), done


@dataclass(frozen=True)
class _Mixed:
    """What the driver learns of a round."""

    num_tokens: int
    document_at_offset: range | None


def _mix_round(seed: int, start: Cursor, offset: int | None, *ranges: list[Tokens]) -> tuple[_Mixed, list[Tokens]]:
    mixed = MixedRound(list(chain.from_iterable(ranges)), seed, start)
    return _Mixed(mixed.num_tokens, mixed.document_around(offset)), list(mixed.blocks())


def _write_shard(folder: Path, slot: Slot, skip: int, *ranges: list[Tokens]) -> Draft:
    tokens = TokenStream(chain.from_iterable(ranges), skip)
    return write_draft(slot, folder, tokens.take(lambda: slot.capacity))
