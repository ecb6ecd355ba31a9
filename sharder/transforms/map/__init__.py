"""--map: the user's function from a row to its text.

The hard part is to keep a folder from being made half by one function and half by another. So the function is first
tested on the source's first rows (function_check.py). The workers see what it imports and opens (dependencies.py), and
the user's cache folder keeps that for later runs (given_functions.py). If anything may have changed, the recorded
shards are rebuilt on trial before the folder is continued.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, cast

from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest, Shard
from sharder.folder.recipe import Reading, Recipe
from sharder.options import changed_flags
from sharder.safe_text import get_logger
from sharder.sources.chunks import Chunk, Row
from sharder.transforms import Build, Description, Transform, WorkerStep
from sharder.transforms.map import dependencies, given_functions
from sharder.transforms.map.function_check import checking
from sharder.transforms.map.row_function import RowFunction, is_mappable, mapped, parse_function
from sharder.transforms.tokens import StreamState, Tokens

log = get_logger(__name__)

_REASON = "dropped"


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
        self._recorder: given_functions.DependencyRecorder | None = None
        self._is_tried = False  # whether the function has given a recorded shard in this run

    @property
    def _function(self) -> RowFunction:
        assert self._known_function
        return self._known_function

    def _dependencies(self, ledger: Ledger) -> given_functions.DependencyRecorder:
        self._recorder = self._recorder or given_functions.DependencyRecorder(ledger, self._function)
        return self._recorder

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return replace(reading, whole_rows=self.given is not None)

    def differences(self, recorded: Recipe) -> Iterator[str]:
        """Yield a clause if --map was added or left out. Another function is fine if it gives the same shards."""
        before, now = recorded.map, self._known_function
        if (before is None) != (now is None):
            yield from changed_flags(map=(before and before.name, now and now.name))

    def wants_trial(self, ledger: Ledger, can_read_source: bool, is_dry_run: bool) -> bool:
        """A finished folder does not download its source again just because too little is known of the function."""
        if self._known_function is None:
            return False
        may_write = not is_dry_run and os.access(ledger.folder, os.W_OK)
        if can_read_source and may_write and given_functions.is_quick_to_check(ledger):
            return True
        return given_functions.may_have_changed(ledger, self._function, if_unknown=can_read_source)

    def open(self, reading: Reading, ledger: Ledger | None) -> None:
        if self._known_function is None:  # `resume` needs no --map where this user has given it before
            assert ledger
            self._known_function = given_functions.recall(ledger)
        self._is_tried = not (ledger and ledger.manifest.shards)

    def worker_step(self, reading: Reading) -> WorkerStep:
        return _MapRows(self._function)

    def record(self, recipe: Recipe) -> Recipe:
        """Record the function of a new folder. In any other folder, a function must first pass a trial."""
        return recipe if recipe.map else replace(recipe, map=self._function.record())

    def checking_sample(self, sample: list[Chunk], reading: Reading) -> AbstractContextManager[None]:
        return checking(self._function, reading, sample)

    def check_folder(self, build: Build) -> None:
        if given_functions.may_have_changed(build.ledger, self._function, if_unknown=True):
            self._warn_and_try_all_shards(build)
        elif build.has_local_source and given_functions.is_quick_to_check(build.ledger):
            self._try_all_shards(build)

    def accept(self, ledger: Ledger) -> None:
        recorded = ledger.manifest.own_recipe.map
        if self._known_function and recorded and recorded.fingerprint == self._function.fingerprint:
            given_functions.remember(ledger, self._function)

    def before_shards(self, build: Build, first: int) -> None:
        """Try the last recorded shard before the first is added. Nothing tracks an environment variable, for one."""
        if first == len(build.ledger.manifest.shards) and not self._is_tried:
            build.rebuild_on_trial(first - 1, first)
            self._is_tried = True
            if self._dependencies(build.ledger).has_opened_new_files():
                self._warn_and_try_all_shards(build)

    def _warn_and_try_all_shards(self, build: Build) -> None:
        name = self._function.name
        log.warning("--map %s, or what it uses, may have changed. So all recorded shards are tried with it.", name)
        self._try_all_shards(build)

    def _try_all_shards(self, build: Build) -> None:
        """If the function gives every recorded shard, the folder is just what this function alone would have made."""
        manifest = build.ledger.manifest
        build.rebuild_on_trial(0, None if manifest.is_complete else len(manifest.shards))
        self._is_tried = True
        manifest.revise_recipe(replace(manifest.own_recipe, map=self._function.record()))
        self._dependencies(build.ledger).save_as_all_dependencies()
        build.save()

    def stream(self, pieces: Iterator[Tokens], state: StreamState) -> Iterator[Tokens]:
        recorder = self._dependencies(state.ledger)
        adds_shards = state.first == len(state.ledger.manifest.shards)
        for piece in pieces:
            summary = piece.summary
            recorder.note_chunk(
                cast(dependencies.Usage, summary.reports[self.name]), summary.seconds, summary.num_tokens
            )
            if adds_shards:
                recorder.save_if_grown()
            yield piece

    def shard_written(self, ledger: Ledger, number: int, shard: Shard) -> None:
        if number == len(ledger.manifest.shards):
            self._dependencies(ledger).save()  # for the time that the run has taken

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
