"""The one operation: make a run of shards from a cursor. Building, resuming, extending and repairing are all this.

feed.chunks -> pool: decode, tokenize -> write_draft -> rename -> record
"""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from sharder import units
from sharder.building.meter import Meter
from sharder.building.plan import SourceMap, make_plan
from sharder.building.runner import Job, Runner
from sharder.building.tokens import Summary
from sharder.building.writer import Draft, OnWrite
from sharder.errors import SharderError
from sharder.folder import files, index, layout, manifests
from sharder.folder.manifest import Manifest
from sharder.folder.manifests import Recorder
from sharder.folder.recipe import Cursor, Source
from sharder.sources import local

log = logging.getLogger(__name__)


class Pipeline:
    """Works in a folder whose lock the caller holds."""

    def __init__(self, folder: Path, manifest: Manifest, runner: Runner) -> None:
        assert manifest.recipe
        self.folder, self.manifest, self._runner = folder, manifest, runner
        self.recorder = Recorder(folder, manifest)
        self._meter = Meter(manifest, SourceMap(manifest.recipe.source))
        self._engine_known = False

    def make(
        self, first: int, end: int | None, replacing: bool = False, on_write: OnWrite | None = None
    ) -> Generator[int, None, None]:
        """Make the shards from `first` up to `end`, or to the end of the source, and yield each one's number."""
        shards = self.manifest.shards
        start = shards[first - 1].end if first else Cursor()
        stop = shards[end - 1].end if end is not None and end <= len(shards) else None
        slots = (layout.slot(self.manifest, number) for number in (count(first) if end is None else range(first, end)))

        def writing(slot: layout.Slot, num_tokens: int, num_documents: int) -> None:
            if on_write:
                on_write(slot, num_tokens, num_documents)
            self._meter.write(slot, num_tokens)

        assert start
        self._meter.begin(first, end)
        number = first
        try:
            with closing(self._runner.drafts(Job(self.folder, slots, start, stop, self._note, writing))) as drafts:
                for draft in drafts:
                    self._commit(draft, replacing)
                    self._meter.shard(layout.slot(self.manifest, number), draft.shard, draft.last)
                    yield number
                    number += 1
        finally:
            self._meter.close()
        if number != end:  # the source ran out
            if number < len(shards):
                raise self._not_as_recorded(number)
            self.manifest.status = "complete"

    def _note(self, summary: Summary) -> None:
        self._meter.chunk(summary)
        if not self._engine_known:
            self._engine_known = True
            self.manifest.engines = list(dict.fromkeys([*self.manifest.engines, *summary.libraries]))
            engine, *reference = summary.libraries
            if reference:
                log.info("Tokenizing with %s, checked against %s.", engine, reference[0])
            else:
                level = logging.WARNING if summary.broken else logging.INFO
                log.log(level, "Tokenizing with %s, which is exact but slower (%s).", engine, summary.objection)

    def _commit(self, draft: Draft, replacing: bool) -> None:
        """The files get their names before the manifest lists them, so a listed shard is always whole."""
        number, shards = draft.number, self.manifest.shards
        shard = replace(draft.shard, cursor=shards[number - 1].end if number else Cursor())
        if number < len(shards):
            if (shard.sha256, shard.index_sha256) != (shards[number].sha256, shards[number].index_sha256):
                raise self._not_as_recorded(number)
            shard = replace(shards[number], evicted=False)
        drafts = self.folder / files.PRIVATE / "drafts"
        moves = [
            (draft.index_name, index.name(number), shard.index_sha256),
            (draft.shard_name, shard.file, shard.sha256),
        ]
        for _, name, sha256 in [] if replacing else moves:
            files.check_replaceable(self.folder / name, sha256)
        for draft_name, name, _ in moves:
            files.publish(drafts / draft_name, self.folder / name)
        if number == len(shards) and draft.last:
            self.manifest.status = "complete"
        if shards[number : number + 1] != [shard]:
            self.recorder.record(number, shard)

    def _not_as_recorded(self, number: int) -> SharderError:
        return SharderError(
            f"Making {self.manifest.shards[number].file} again did not give its recorded hash, so nothing was "
            f"replaced. The source has changed, or the tokenizer libraries have (they were "
            f"{units.some(self.manifest.engines)}). Restore them, or build into a new folder."
        )


def source_again(folder: Path, manifest: Manifest, numbers: list[int] | None) -> Source:
    """The source, with the local files of those shards confirmed, or with None all of them."""
    if manifest.recipe is None or manifest.recipe.source.kind == "python":
        again = " If it was a Dataset, delete the damaged shards and call sharder.build again." * bool(manifest.recipe)
        raise SharderError(f"{folder} cannot be repaired. {manifest.remedy(folder)}{again}")
    source = manifest.recipe.source
    if source.kind == "hub":
        return source
    if numbers is None:
        return local.confirm(source, range(len(source.files)))
    for run in runs(numbers):  # their recorded hashes are the final check
        first, last = manifest.shards[run[0]].cursor, manifest.shards[run[-1]].end
        assert first and last
        source = local.confirm(source, range(first.file, last.file + 1), trust_ends=True)
    return source


def runs(numbers: list[int]) -> Iterator[range]:
    """Sorted numbers as stretches of consecutive ones."""
    start = 0
    for at in range(1, len(numbers) + 1):
        if at == len(numbers) or numbers[at] != numbers[at - 1] + 1:
            yield range(numbers[start], numbers[at - 1] + 1)
            start = at


@contextmanager
def marked_as_building(folder: Path, manifest: Manifest) -> Iterator[None]:
    """Keep the manifest's status true, however the work ends."""

    def still_needed() -> int | None:
        plan = make_plan(folder, manifest, [])
        return max(plan.write_bytes or 0, 0) - plan.free_bytes if plan.tokens else None

    manifest.status, manifest.error = "complete" if manifest.status == "complete" else "building", None
    try:
        with files.explaining_disk_errors(folder, still_needed):
            manifests.save(folder, manifest)
            yield
            manifest.status = "complete" if manifest.status == "complete" else "stopped"
            manifests.save(folder, manifest)
    except BaseException as error:
        if manifest.status != "complete":
            manifest.status = "stopped"
            manifest.error = str(error) if isinstance(error, Exception) else "It was interrupted."
        with suppress(OSError):
            manifests.save(folder, manifest)
        raise
