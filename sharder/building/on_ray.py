"""The pipeline's work as Ray tasks, with the same chunk function and writer as the local pool.

    planner actor: a range of chunks -> task: fetch, tokenize -> task: write a shard's drafts -> driver: rename, record

Chunks and tokens stay in Ray's object store. The driver sees only counts, from which it knows which tokens make up
each shard. A task that runs twice only leaves a second draft behind.
"""

import logging
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import ray

from sharder import threads, units
from sharder.building.runner import Job
from sharder.building.tokens import Summary, Tokenize, Tokens
from sharder.building.writer import Draft, TokenStream, write_draft
from sharder.errors import SharderError
from sharder.folder.layout import Slot
from sharder.folder.recipe import Cursor
from sharder.sources.chunks import Chunk
from sharder.sources.feed import FileFeed
from sharder.sources.storage import RANGE_BYTES, in_ranges

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_RANGE_IN_STORE_BYTES = 2 * RANGE_BYTES  # its chunks, and then their tokens


@lru_cache(maxsize=1)
def _context(reference: Any) -> tuple[FileFeed, Tokenize]:
    """Fetched once in each process, so that the tokenizer stays loaded and signed addresses are reused."""
    feed, work = ray.get(reference)
    return feed, work


class _Planner:
    """Reading a compressed file, or a footer, is work for a node too."""

    def begin(self, context: list[Any], start: Cursor, stop: Cursor | None) -> None:
        self._ranges = in_ranges(_context(*context)[0].chunks(start, stop))

    def next_range(self) -> list[Chunk] | None:
        return next(self._ranges, None)


def _tokenize(
    context: list[Any], chunks: list[Chunk] | None
) -> tuple[list[Summary | SharderError] | None, list[Tokens]]:
    """The chunks before a bad one still count, as they do in the local pool."""
    feed, work = _context(*context)
    done: list[Tokens] = []
    try:
        for chunk in feed.fetch(chunks or ()):
            done.append(work(chunk))
    except SharderError as error:
        return [*(tokens.summary for tokens in done), error], done
    return None if chunks is None else [tokens.summary for tokens in done], done


def _write(folder: Path, slot: Slot, skip: int, *ranges: list[Tokens]) -> Draft:
    return write_draft(folder, slot, TokenStream(chain.from_iterable(ranges), skip), lambda *_: None)


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, SharderError | OSError):
            raise error.cause from None
        raise


class RayRunner:
    def __init__(self, feed: FileFeed, work: Tokenize, most_tasks: int | None) -> None:
        self._context, self._most_tasks = [ray.put((feed, work))], most_tasks
        cpus = 0.5 if feed.client else 1  # half the time goes to fetching
        self._tokenize = ray.remote(num_returns=2, num_cpus=cpus)(_tokenize)
        self._write = ray.remote(num_cpus=cpus)(_write)
        self._planner: Any = None
        self._resources: dict[str, float] = {}

    def summaries(self, chunks: list[Chunk]) -> list[Summary]:
        found = _get(self._tokenize.remote(self._context, chunks)[0])
        if found and isinstance(found[-1], SharderError):
            raise found[-1]
        return list(found)

    def drafts(self, job: Job) -> Generator[Draft, None, None]:
        """Ray redoes lost tasks itself. If it cannot, as when the planner is lost, begin again after the last shard."""
        slots, unfinished, start, failures = iter(job.slots), deque[Slot](), job.start, 0

        def remembered() -> Iterator[Slot]:
            yield from list(unfinished)
            for slot in slots:
                unfinished.append(slot)
                yield slot

        while True:
            try:
                for draft in self._drafts(replace(job, slots=remembered(), start=start)):
                    assert draft.shard.end
                    start, failures = draft.shard.end, 0
                    unfinished.popleft()
                    yield draft
                return
            except ray.exceptions.RayError as error:
                self._planner, failures = None, failures + 1
                reason = type(getattr(error, "cause", error)).__name__
                if failures == _ATTEMPTS:
                    raise SharderError(
                        f"Ray failed {failures} times after row {start.row:,} of source file {start.file} ({reason}). "
                        "Check `ray status`, then run the same command again."
                    ) from error
                log.warning("Ray lost work in flight (%s). Doing it again.", reason)

    def _depths(self, slot: Slot) -> tuple[int, int]:
        """How many ranges and shards may be in flight. Each kind gets a quarter of the object store, or one."""
        resources, shard_bytes = self._resources, slot.capacity * np.dtype(slot.dtype).itemsize
        cpus, room = int(resources.get("CPU", 1)), int(resources.get("object_store_memory", 0)) // 4
        if shard_bytes > 2 * room:
            raise SharderError(
                f"Ray's object store ({units.size(4 * room)}) must hold two shards of {units.size(shard_bytes)}. "
                "Start Ray with a larger --object-store-memory, or choose a smaller --shard-size."
            )
        ranges = min(self._most_tasks or 3 * cpus + 2, room // _RANGE_IN_STORE_BYTES)
        return max(1, ranges), max(0, min(cpus, room // max(shard_bytes, _RANGE_IN_STORE_BYTES) - 1))

    def _ranges(self, job: Job, depth: int) -> Iterator[tuple[Any, int]]:
        """In order, a reference to each range's tokens, and how many they are.

        While it waits it yields (None, 0), so that a slow source never holds back shards that are written.
        """
        self._planner = self._planner or ray.remote(num_cpus=0)(_Planner).remote()
        _get(self._planner.begin.remote(self._context, job.start, job.stop))

        def submit(_: int) -> tuple[Any, Any]:
            summaries, tokens = self._tokenize.remote(self._context, self._planner.next_range.remote())
            return summaries, tokens

        for reference, tokens in threads.buffered(map(submit, count()), lambda: depth - 1):
            while not ray.wait([reference], timeout=0.1)[0]:
                yield None, 0
            if (found := _get(reference)) is None:
                return
            summaries = [each for each in found if isinstance(each, Summary)]
            for summary in summaries:
                job.on_chunk(summary)
            yield tokens, sum(summary.num_tokens for summary in summaries)
            if len(summaries) < len(found):
                raise found[-1]

    def _drafts(self, job: Job) -> Iterator[Draft]:
        ranges: Iterator[tuple[Any, int]] | None = None
        self._resources = ray.cluster_resources()
        held: deque[tuple[Any, int]] = deque()
        writing: deque[Any] = deque()
        skip, num_held = job.start.token, 0  # the next shard begins `skip` tokens into those held

        def written(most_left: int) -> Iterator[Draft]:
            while len(writing) > most_left or (writing and ray.wait([writing[0]], timeout=0)[0]):
                yield _get(writing.popleft())

        try:
            for slot in job.slots:
                num_ranges, num_shards = self._depths(slot)
                ranges = ranges or self._ranges(job, num_ranges)
                # One token beyond the shard tells the writer that the stream goes on.
                while num_held - skip <= slot.capacity and (following := next(ranges, None)):
                    held += [following] * (following[0] is not None)
                    num_held += following[1]
                    yield from written(num_shards)
                    if not writing:
                        job.on_write(slot, max(0, min(slot.capacity, num_held - skip)), 0)
                if num_held <= skip:
                    break
                writing.append(self._write.remote(job.folder.absolute(), slot, skip, *(tokens for tokens, _ in held)))
                skip += slot.capacity
                while held and held[0][1] < skip:
                    skip, num_held = skip - held[0][1], num_held - held.popleft()[1]
                yield from written(num_shards)
        except SharderError:
            yield from written(0)
            raise
        yield from written(0)

    def close(self) -> None:
        """The few tasks in flight are left to end, at the latest with the driver.

        Cancelling one just as it finishes can crash the driver inside Ray.
        """
        self._planner = None
