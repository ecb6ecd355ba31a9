"""How a source becomes shards: fetch and tokenize chunks, apply the transforms, cut the stream, write each shard.

Threads plan and fetch the chunks, and a pool tokenizes them: worker processes on this machine, or a Ray cluster. The
calling thread applies the transforms and records the shards, and each shard is written by a thread of its own. Every
queue is bounded, so memory is flat and a slow disk slows the download.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

from sharder.building.progress import TICK_SECONDS, BuildProgress
from sharder.building.recorder import NotAsRecordedError, Recorder
from sharder.building.tokenize import Tokenize, TokenizeTask
from sharder.building.work import ShardRun
from sharder.building.writer import ShardPart, TokenStream, WrittenShard, write_shard
from sharder.concurrency import threads
from sharder.concurrency.pool import Pool, Task
from sharder.errors import SharderError
from sharder.format import layout
from sharder.format.recipe import Reading
from sharder.options import InputProblem, refuse_unless_allowed
from sharder.sources.chunks import CHUNK_BYTES, Chunk, Feed, TextColumn
from sharder.sources.origins import describe
from sharder.terminal import get_logger
from sharder.tokenizer.engine import EngineReport
from sharder.tokenizer.tokenizer import Tokenizer, keep_tokenizer_copy
from sharder.transforms import Transform, WorkerStep
from sharder.transforms.tokens import MOST_ROWS_NAMED, StreamState, Summary, Tokens, with_whole_documents

log = get_logger(__name__)

_MOST_SAMPLED_TOKENS = 32_000_000  # that are kept for the run that follows
_BYTES_PER_REMOTE_TASK = 21_000_000  # each process must ask the Hub for a file's address, so each task takes a lot
_TRACE_SHARE = 0.001  # of the text, that a tokenizer may lose
_TRACE_BYTES = 100  # more, so that a stray character in a short file stops nothing
_TRACE_SHARE_OF_A_SAMPLE = 0.02  # however short it is


class Pipeline:
    """Makes one run of shards, from the cursor at which its first shard begins."""

    def __init__(
        self, feed: Feed, workers: "Workers", transforms: Sequence[Transform], shards: ShardRun, recorder: Recorder
    ) -> None:
        self._feed = feed
        self._workers = workers
        self._transforms = transforms
        self._shards = shards
        self._recorder = recorder
        self._manifest = recorder.folder_state.manifest
        self._state = StreamState(recorder.folder_state, shards.first, recorder.temporary_folder, recorder.save)
        self._meter = BuildProgress(self._manifest, shards, feed)
        self._writing: deque[Future[WrittenShard]] = deque()

    def run(self) -> None:
        start, end = self._state.start, self._shards.end
        stop = None if end is None or end > len(self._manifest.shards) else self._manifest.cursor_before(end)
        chunks = self._feed.chunks(start, stop)
        tokenized = self._workers.tokenize(self._feed, chunks, meanwhile=self._record_written)
        with closing(self._meter), threads.every(TICK_SECONDS, self._meter.tick), self._recording(), closing(tokenized):
            stream = TokenStream(self._transformed(self._checked(tokenized)), skip=start.token)
            for number in count(self._shards.first):
                if number == end or (number > self._shards.first and not self._shards.is_wanted(number)):
                    return
                if not stream.has_more():
                    break
                self._writing.append(self._write(number, stream))
                self._record_written(most_unfinished=self._most_unfinished)
        self._note_end_of_source(number)

    def _checked(self, pieces: Iterable[Tokens]) -> Iterator[Tokens]:
        checks = SourceChecks(self._feed, self._workers.tokenizer)
        for piece in pieces:
            self._meter.note_chunk(piece.summary)
            checks.see(piece.summary)
            self._workers.note_engine(piece.summary.engine)
            yield piece

    def _transformed(self, pieces: Iterator[Tokens]) -> Iterator[Tokens]:
        if any(transform.needs_whole_documents for transform in self._transforms):
            pieces = with_whole_documents(pieces)
        for transform in self._transforms:
            pieces = transform.stream(pieces, self._state)
        return self._state.following(pieces)

    def _write(self, number: int, stream: TokenStream) -> Future[WrittenShard]:
        """Return once the shard has all its tokens, which its thread may still be hashing and writing.

        One such thread keeps up with about 20 workers. For more, the next shard begins while this one's backlog is
        worked off, so the backlog may grow with the number of workers.
        """
        shard_plan = layout.plan_shard(self._manifest, number)

        def before_write(num_tokens: int, num_documents: int) -> None:
            self._recorder.before_write(shard_plan, num_tokens, num_documents)
            self._meter.note_written(shard_plan, num_tokens)

        def parts() -> Iterator[ShardPart]:
            for part in stream.take(lambda: layout.plan_shard(self._manifest, number).capacity):
                before_write(part.tokens_so_far, part.documents_so_far)
                yield part

        before_write(0, 0)
        write = partial(
            write_shard, shard_plan, self._recorder.temporary_folder, keep_cached=bool(self._recorder.budget)
        )
        return threads.hand_over(parts(), write, depth=4 * self._workers.pool.num_workers)

    @property
    def _most_unfinished(self) -> int:
        """How many shards may still be being written when the next one is begun."""
        if self._recorder.budget:  # which has room for one
            return 0
        if not self._feed.any_thread:  # while such a source stalls, this thread can record nothing
            return 0
        return 1 + self._workers.pool.num_workers // 8

    def _record_written(self, most_unfinished: int | None = None) -> None:
        """Record the shards that are written, in order. Wait for as long as more than that many are unfinished."""
        writing = self._writing
        while writing and (writing[0].done() or (most_unfinished is not None and len(writing) > most_unfinished)):
            try:
                self._record(writing.popleft().result())
            except BaseException:
                writing.clear()  # no shard may be recorded after a gap
                raise

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Keep the shards that were filled before a failure, since they are whole. After Ctrl-C none is waited for."""
        try:
            yield
        except Exception:
            with suppress(Exception):  # the first failure is the one to report
                self._record_written(most_unfinished=0)
            raise
        self._record_written(most_unfinished=0)

    def _record(self, written: WrittenShard) -> None:
        number, recorder = written.number, self._recorder
        written = replace(written, shard=replace(written.shard, cursor=self._manifest.cursor_before(number)))
        recorder.check(written)
        for transform in self._transforms:
            transform.shard_written(recorder.folder_state, number, written.shard)
        if number == len(self._manifest.shards):
            self._note_new_shard(written)
        recorder.add(written)
        self._meter.note_recorded(number, written.shard, written.is_last)

    def _note_new_shard(self, written: WrittenShard) -> None:
        manifest, tokenizer = self._manifest, self._workers.tokenizer
        if written.number == 0:  # and no sooner, so that a build that comes to nothing can start anew
            if self._recorder.budget:
                self._recorder.budget.make_room(len(tokenizer.data))
            keep_tokenizer_copy(self._recorder.folder_state.folder, tokenizer)
        assert self._workers.engine
        manifest.engines = list(dict.fromkeys([*manifest.engines, *self._workers.engine.libraries]))
        for reason, examples in written.examples.items():
            known = manifest.first_bad_records if reason == "bad" else manifest.first_matches.setdefault(reason, [])
            known[:] = list(dict.fromkeys([*known, *examples]))[:MOST_ROWS_NAMED]

    def _note_end_of_source(self, number: int) -> None:
        """Handle a source that has no token left for the shard of that number."""
        if number < len(self._manifest.shards):
            raise NotAsRecordedError(self._recorder.folder_state, number)
        if number == 0:
            raise SharderError(
                f"There are no documents in {describe(self._feed.source)}. Check the source, --column, and any flag "
                "that leaves out rows, such as --where."
            )
        self._manifest.status = "complete"
        self._recorder.save()


class Workers:
    """Tokenizes chunks in a pool, in order. One object serves all the pipelines of a build."""

    def __init__(self, pool: Pool, tokenizer: Tokenizer, steps: tuple[WorkerStep, ...]) -> None:
        self.pool = pool
        self.tokenizer = tokenizer
        self.engine: EngineReport | None = None
        self._steps = steps
        self._functions: dict[Reading, TokenizeTask] = {}  # kept, so that a large function is sent to a worker once
        self._sampled: deque[tuple[Reading, Chunk, Tokens]] = deque()  # so that the sample is not tokenized twice

    def tokenize(
        self, feed: Feed, chunks: Iterable[Chunk], meanwhile: Callable[[], None]
    ) -> Generator[Tokens, None, None]:
        """Yield the tokens of each chunk. `meanwhile` is called often, also while the source stalls."""
        groups: Iterable[list[Chunk]]
        if self.pool.is_on_other_machines:
            from sharder.sources.file_feed import in_ranges

            groups = in_ranges(chunks, _BYTES_PER_REMOTE_TASK)
        else:
            groups = ([chunk] for chunk in feed.fetch(chunks))
        sampled, self._sampled = self._sampled, deque()
        tasks = (_as_task(group, _take_if_same(sampled, feed.reading, group)) for group in groups)
        with closing(self.pool.map(self._function_for(feed), tasks, feed.any_thread, meanwhile)) as results:
            for result in results:
                yield from self._with_rest(feed, result, meanwhile)

    def _with_rest(self, feed: Feed, result: list[Tokens], meanwhile: Callable[[], None]) -> Iterator[Tokens]:
        """Yield a task's tokens, and then the tokens of the chunks that it has left over, which the workers share."""
        while rest := result[-1].rest:
            yield from (replace(tokens, rest=()) for tokens in result)
            tasks = (_as_task([chunk]) for chunk in rest)
            with closing(self.pool.map(self._function_for(feed), tasks, meanwhile=meanwhile)) as results:
                for each in islice(results, len(rest) - 1):
                    yield from self._with_rest(feed, each, meanwhile)
                result = next(results)  # the last chunk can be long, so its rest is left to this loop
        yield from result

    def summarize(self, feed: Feed, chunks: list[Chunk]) -> list[Summary]:
        """Tokenize a few chunks, for an estimate."""
        chunks = list(feed.fetch(chunks))
        results = self.pool.map(self._function_for(feed), (_as_task([chunk]) for chunk in chunks))
        summaries, num_tokens = [], 0
        for chunk, tokens in zip(chunks, chain.from_iterable(results), strict=True):
            summaries.append(tokens.summary_of_whole_chunk)
            num_tokens += len(tokens.ids)
            if num_tokens <= _MOST_SAMPLED_TOKENS:
                self._sampled.append((feed.reading, chunk, tokens))
        return summaries

    def _function_for(self, feed: Feed) -> TokenizeTask:
        tokenize = Tokenize(self.tokenizer, feed.reading, self._steps)
        task = TokenizeTask(tokenize, feed if self.pool.is_on_other_machines else None)
        return self._functions.setdefault(feed.reading, task)

    def note_engine(self, engine: EngineReport) -> None:
        """Say once which engine the workers use."""
        if self.engine is None:
            self.engine = engine
            log.log(logging.WARNING if engine.is_broken else logging.INFO, "%s", engine)


def _take_if_same(
    sampled: deque[tuple[Reading, Chunk, Tokens]], reading: Reading, group: list[Chunk]
) -> list[Tokens] | None:
    """Return the sample's next tokens. The bytes are compared too, since only the run's are checked against a hash."""
    if sampled and sampled[0][0] == reading and [sampled[0][1]] == group:
        return [sampled.popleft()[2]]
    sampled.clear()
    return None


def _as_task(chunks: list[Chunk], known: list[Tokens] | None = None) -> Task[list[Chunk], list[Tokens]]:
    place = replace(chunks[0], rows=range(chunks[0].rows.start, chunks[-1].rows.stop)).place()
    return Task(place, chunks, weight=max(1, chunks[0].num_bytes() // CHUNK_BYTES), known=known)


class SourceChecks:
    """The input checks that need several chunks together. A worker makes those that need only one.

    It sees the summaries of one pass over a source, each before its tokens go into a shard.
    """

    def __init__(self, feed: Feed, tokenizer: Tokenizer) -> None:
        self._files = feed.source.files
        self._allowed = feed.reading.allow
        self._tokenizer = tokenizer
        self._first_uses: dict[TextColumn, int] = {}  # with the file that had it
        self._text_bytes = self._lost_bytes = 0  # of the latest chunks

    def see_sample(self, summaries: list[Summary]) -> None:
        for summary in summaries:
            self.see(summary)
        text_bytes = sum(summary.text_bytes for summary in summaries)
        lost_bytes = sum(summary.lost_bytes for summary in summaries)
        if lost_bytes > _TRACE_SHARE_OF_A_SAMPLE * text_bytes:
            self._refuse_loss(max(summaries, key=lambda summary: summary.lost_bytes), lost_bytes, text_bytes)

    def see(self, summary: Summary) -> None:
        if summary.column and summary.column not in self._first_uses:
            self._first_uses[summary.column] = summary.file
            refuse_unless_allowed(self._stray_columns(), self._allowed)
        self._text_bytes += summary.text_bytes
        self._lost_bytes += summary.lost_bytes
        if self._lost_bytes > _TRACE_BYTES + _TRACE_SHARE * self._text_bytes:
            self._refuse_loss(summary, self._lost_bytes, self._text_bytes)
        if self._text_bytes >= CHUNK_BYTES:  # so that a long good start hides no file in another script
            self._text_bytes = self._lost_bytes = 0

    def _stray_columns(self) -> Iterator[InputProblem]:
        for column, file in self._first_uses.items():
            others = [other.name for other in self._first_uses if other.name != column.name]
            if column.is_unusual and others:
                yield InputProblem(
                    "stray-column",
                    f"{self._files[file].path} would be read from its column {column.name!r}, and other files from "
                    f"{others[0]!r}. If it is a stray file, leave it out with --exclude.",
                )

    def _refuse_loss(self, summary: Summary, lost_bytes: int, text_bytes: int) -> None:
        message = (
            f"The tokenizer {self._tokenizer.name} drops text that it has no token for: {lost_bytes:,} of "
            f"{text_bytes:,} bytes up to {self._files[summary.file].path}, such as {summary.first_lost!r}. Use one "
            "that covers this text, as those of `sharder train-tokenizer` do."
        )
        refuse_unless_allowed([InputProblem("lost-text", message)], self._allowed)
