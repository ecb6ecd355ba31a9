"""--map: the user's function from a row to its text.

The hard part is to keep a folder from being made half by one function and half by another. So the function is first
tested on the source's first rows. The workers see what it imports and opens (dependencies.py), and the user's cache
folder keeps that for later runs (user_cache.py). If anything may have changed, the recorded shards are rebuilt on trial
before the folder is continued. function.py and pickling.py bring the function to the workers.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import xxhash

from sharder.concurrency import threads
from sharder.concurrency.pool import ProcessPool, Task
from sharder.errors import SharderError
from sharder.folder.state import FolderState
from sharder.format.manifest import Manifest, Shard
from sharder.format.recipe import Reading, Recipe
from sharder.options import changed_flags
from sharder.sources.chunks import Bad, Chunk, Row
from sharder.terminal import get_logger
from sharder.transforms import Build, Description, Transform, WorkerStep
from sharder.transforms.map import dependencies, user_cache
from sharder.transforms.map.function import Function, RowFunction, is_mappable, mapped, parse_function
from sharder.transforms.tokens import StreamState, Tokens
from sharder.transforms.where import FilterRows

log = get_logger(__name__)

_REASON = "dropped"

_ROWS_TRIED = 500
_NOT_OF_THE_ROW_ALONE = (
    ", so its shards could never be made again. Make it depend on the row alone: seed any randomness from the row, "
    "sort any set, and keep nothing between calls. To leave out copies, use --dedup all."
)
_NOT_AS_IN_THE_CALLER = (
    " here and in a worker. A worker imports installed libraries afresh, so it does not see a setting that your "
    "script has changed in one. Change that setting inside the function."
)


class Map(Transform):
    """Sends the function to the workers, and checks that it still gives the recorded shards."""

    name = "map"
    changes_size = True
    why_shards_may_differ = (
        "The function of --map gives other text than when that was made, or else the source has changed. "
        "Restore it, or build into a new folder."
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._known_function = None if self.given is None else parse_function(self.given)
        self._recorder: user_cache.DependencyRecorder | None = None
        self._is_tried = False  # whether the function has given a recorded shard in this run

    @property
    def _function(self) -> RowFunction:
        assert self._known_function
        return self._known_function

    def _dependencies(self, folder_state: FolderState) -> user_cache.DependencyRecorder:
        self._recorder = self._recorder or user_cache.DependencyRecorder(folder_state, self._function)
        return self._recorder

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return replace(reading, whole_rows=self.given is not None)

    def differences(self, recorded: Recipe) -> Iterator[str]:
        """Yield a clause if --map was added or left out. Another function is fine if it gives the same shards."""
        before, now = recorded.map, self._known_function
        if (before is None) != (now is None):
            yield from changed_flags(map=(before and before.name, now and now.name))

    def wants_trial(self, folder_state: FolderState, can_read_source: bool, is_dry_run: bool) -> bool:
        """A finished folder does not download its source again just because too little is known of the function."""
        if self._known_function is None:
            return False
        may_write = not is_dry_run and os.access(folder_state.folder, os.W_OK)
        if can_read_source and may_write and user_cache.is_quick_to_check(folder_state):
            return True
        return user_cache.may_have_changed(folder_state, self._function, if_unknown=can_read_source)

    def open(self, reading: Reading, folder_state: FolderState | None) -> None:
        if self._known_function is None:  # `resume` needs no --map where this user has given it before
            assert folder_state
            self._known_function = user_cache.recall(folder_state)
        self._is_tried = not (folder_state and folder_state.manifest.shards)

    def worker_step(self, reading: Reading) -> WorkerStep:
        return _MapRows(self._function)

    def record(self, recipe: Recipe) -> Recipe:
        """Record the function of a new folder. In any other folder, a function must first pass a trial."""
        return recipe if recipe.map else replace(recipe, map=self._function.record())

    def checking_sample(self, sample: list[Chunk], reading: Reading) -> AbstractContextManager[None]:
        return checking(self._function, reading, sample)

    def check_folder(self, build: Build) -> None:
        if user_cache.may_have_changed(build.folder_state, self._function, if_unknown=True):
            self._warn_and_try_all_shards(build)
        elif build.has_local_source and user_cache.is_quick_to_check(build.folder_state):
            self._try_all_shards(build)

    def accept(self, folder_state: FolderState) -> None:
        recorded = folder_state.manifest.own_recipe.map
        if self._known_function and recorded and recorded.fingerprint == self._function.fingerprint:
            user_cache.remember(folder_state, self._function)

    def before_shards(self, build: Build, first: int) -> None:
        """Try the last recorded shard before the first is added. Nothing tracks an environment variable, for one."""
        if first == len(build.folder_state.manifest.shards) and not self._is_tried:
            build.rebuild_on_trial(first - 1, first)
            self._is_tried = True
            if self._dependencies(build.folder_state).has_opened_new_files():
                self._warn_and_try_all_shards(build)

    def _warn_and_try_all_shards(self, build: Build) -> None:
        name = self._function.name
        log.warning("--map %s, or what it uses, may have changed. So all recorded shards are tried with it.", name)
        self._try_all_shards(build)

    def _try_all_shards(self, build: Build) -> None:
        """If the function gives every recorded shard, the folder is just what this function alone would have made."""
        manifest = build.folder_state.manifest
        build.rebuild_on_trial(0, None if manifest.is_complete else len(manifest.shards))
        self._is_tried = True
        manifest.revise_recipe(replace(manifest.own_recipe, map=self._function.record()))
        self._dependencies(build.folder_state).save_as_all_dependencies()
        build.save()

    def stream(self, pieces: Iterator[Tokens], state: StreamState) -> Iterator[Tokens]:
        recorder = self._dependencies(state.folder_state)
        adds_shards = state.first == len(state.folder_state.manifest.shards)
        for piece in pieces:
            summary = piece.summary
            recorder.note_chunk(
                cast(dependencies.Usage, summary.reports[self.name]), summary.seconds, summary.num_tokens
            )
            if adds_shards:
                recorder.save_if_grown()
            yield piece

    def shard_written(self, folder_state: FolderState, number: int, shard: Shard) -> None:
        if number == len(folder_state.manifest.shards):
            self._dependencies(folder_state).save()  # for the time that the run has taken

    @staticmethod
    def describe(manifest: Manifest) -> Description:
        recorded = manifest.own_recipe.map
        assert recorded
        return Description(info_rows={"map": recorded.name}, reasons={_REASON: "dropped by --map"})


TRANSFORM = Map


@dataclass(frozen=True)
class _MapRows(WorkerStep):
    function: RowFunction
    may_enlarge_rows = True

    def start(self) -> None:
        dependencies.watcher()  # before the function is loaded

    def rows(self, rows: Iterator[Row], chunk: Chunk) -> Iterator[Row]:
        for number, content, values in rows:
            if is_mappable(content):
                text = mapped(self.function, content, chunk, number)
                content = _REASON if text is None else text
            yield number, content, values

    def finish(self, tokens: Tokens) -> Tokens:
        reports = tokens.summary.reports | {Map.name: dependencies.watcher().usage()}
        return replace(tokens, summary=replace(tokens.summary, reports=reports))


class Answer(NamedTuple):
    """What the function has made of a row."""

    place: str
    text: int | Bad | None  # the hash of a text, because a text can be large


@contextmanager
def checking(function: RowFunction, reading: Reading, sample: list[Chunk]) -> Iterator[None]:
    """Start two fresh processes on the first rows: one goes through them twice, and the other backwards.

    The end of the block waits for their answers, and raises if they differ.
    """
    with closing(ProcessPool(1)) as one, closing(ProcessPool(1)) as other:
        task = Task[Function, list[list[Answer]]](f"--map {function.name}", function)
        passes = [
            threads.start(next, pool.map(partial(_answers, reading, sample, steps), [task]))
            for pool, steps in ((one, (1, 1)), (other, (-1,)))
        ]
        yield
        first, *others = (answers for begun in passes for answers in threads.result(begun))
    for answers in others:
        _refuse_a_difference(first, answers, function, _NOT_OF_THE_ROW_ALONE)
    if function.original is not None:
        _refuse_a_difference(first, _answers(reading, sample, (1,), function)[0], function, _NOT_AS_IN_THE_CALLER)


def _refuse_a_difference(first: list[Answer], second: list[Answer], function: RowFunction, why: str) -> None:
    for one, other in zip(first, second, strict=True):
        if one != other:
            raise SharderError(f"{one.place}: --map {function.name} gives different answers for this row{why}")


def _answers(reading: Reading, sample: list[Chunk], steps: tuple[int, ...], function: Function) -> list[list[Answer]]:
    """Run the function on the first rows once for each step: 1 goes forwards, and -1 goes backwards."""
    rows = list(islice(_rows_of(sample, reading), _ROWS_TRIED))
    return [[_answer(function, *each) for each in rows[::step]][::step] for step in steps]


def _answer(function: Function, chunk: Chunk, row: int, content: object) -> Answer:
    text = mapped(function, deepcopy(content), chunk, row)
    return Answer(chunk.place_of(row), xxhash.xxh3_64_intdigest(text) if isinstance(text, bytes) else text)


def _rows_of(sample: list[Chunk], reading: Reading) -> Iterator[tuple[Chunk, int, object]]:
    """Yield the rows that a build would give to the function."""
    for chunk in sample:
        for number, content, _ in FilterRows(reading).rows(chunk.own_rows(), chunk):
            if is_mappable(content):
                yield chunk, number, content
