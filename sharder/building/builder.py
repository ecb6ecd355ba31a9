"""The one operation: make a run of shards from a cursor, and record them. Every kind of run is this."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from sharder import progress, units
from sharder.building.decide import ShardRun, Work
from sharder.building.job import Drafter, Job
from sharder.building.meter import Meter
from sharder.building.plan import make_plan
from sharder.building.tokens import MOST_BAD_PLACES, Summary
from sharder.building.writer import Draft
from sharder.cache.room import Room
from sharder.errors import SharderError
from sharder.folder import files, index, tokenizer_copy
from sharder.folder.layout import Slot
from sharder.folder.ledger import Recorder
from sharder.folder.lock import Hold
from sharder.folder.manifest import DISTRUST, Manifest, Shard
from sharder.folder.recipe import OnError
from sharder.sources.doubts import Doubts
from sharder.sources.origins import Origin, describe
from sharder.tokenizing.engine import DisagreementError, EngineReport

log = logging.getLogger(__name__)


class Builder:
    """Makes and records the shards of one folder, whose lock the caller holds. It alone changes the folder's status.

    A build, a repair and the background builder of a budget each use one. Whenever they are killed,
    the manifest on disk is true, and every shard that it lists is whole.
    """

    def __init__(
        self,
        hold: Hold,
        manifest: Manifest,
        origin: Origin,
        drafter: Drafter,
        on_error: OnError,
        doubts: Doubts | None = None,
    ) -> None:
        folder = hold.folder
        self._hold = hold
        self._folder = folder
        self._manifest = manifest
        self._origin = origin
        self._drafter = drafter
        self._on_error = on_error
        self._doubts = doubts
        self._recorder = Recorder(folder, manifest, before_write=hold.check)
        self._engine: EngineReport | None = None
        self.room = Room(folder, manifest, origin, self._recorder) if manifest.max_disk else None
        self.made: list[int] = []

    def carry_out(self, work: Work) -> None:
        if self.room and not work.over_damage:  # the budget may be new
            self.room.make_room()
        for shards in work.remake:
            self.make(shards, over_damage=work.over_damage)
        if work.add:
            self.make(work.add)

    def make(
        self, shards: ShardRun, *, over_damage: bool = False, go_on: Callable[[int], bool] = lambda _: True
    ) -> None:
        """Make shards that are either all recorded or all new. `go_on` is asked before each but the first."""
        is_remaking = shards.first < len(self._manifest.shards)
        # Any bad record among a recorded shard's rows was skipped when it was made, whatever this run was asked.
        feed = self._drafter.feed.with_on_error("skip" if is_remaking else self._on_error)
        meter = Meter(self._manifest, shards, feed)
        job = Job(
            folder=self._folder,
            manifest=self._manifest,
            shards=shards,
            feed=feed,
            go_on=go_on,
            on_chunk=partial(self._note_chunk, meter),
            before_write=partial(self._before_write, meter),
            record=partial(self._record, meter, over_damage),
            end_validation=self._end_validation,
        )
        try:
            with progress.ticking(meter.tick), job.committing():
                self._drafter.make_shards(job)
        except DisagreementError as error:
            if error.engine in self._manifest.engines:
                raise self._distrust(error) from error
            raise
        finally:
            meter.close()
            if self._hold.is_on_same_folder():
                files.clear_drafts(self._folder)
        if job.ran_out_of_tokens:
            self._note_end_of_source(job.next_number)

    def _end_validation(self, num_tokens: int) -> None:
        self._manifest.val_end = num_tokens
        self._recorder.save()  # a journal would not hold it

    def _record(self, meter: Meter, over_damage: bool, draft: Draft) -> None:
        """The files get their names before the manifest lists them, so a listed shard is always whole."""
        number, recorded = draft.number, self._manifest.shards
        if number == len(recorded):
            shard = replace(draft.shard, cursor=self._manifest.cursor_before(number))
            self._publish(draft, over_damage)
            self._record_new(number, shard, draft)
        else:
            shard = recorded[number]
            if (draft.shard.sha256, draft.shard.index_sha256) != (shard.sha256, shard.index_sha256):
                raise self._not_as_recorded(number)
            self._publish(draft, over_damage)
            if shard.evicted:
                self._recorder.record(number, replace(shard, evicted=False))
        self.made.append(number)
        meter.note_recorded(number, shard, draft.is_last)

    def _publish(self, draft: Draft, over_damage: bool) -> None:
        index_path, shard_path = self._folder / index.name(draft.number), self._folder / draft.shard.file
        self._hold.check()
        if not over_damage:
            files.check_replaceable(index_path, draft.shard.index_sha256)
            files.check_replaceable(shard_path, draft.shard.sha256)
        # An index has its shard's time, by which a loader knows without hashing that the shard is as it was made.
        made_ns = draft.paths.shard.stat().st_mtime_ns
        os.utime(draft.paths.index, ns=(made_ns, made_ns))
        files.publish(draft.paths.index, index_path)
        files.publish(draft.paths.shard, shard_path)

    def _record_new(self, number: int, shard: Shard, draft: Draft) -> None:
        assert self._engine
        if new_engines := [each for each in self._engine.libraries if each not in self._manifest.engines]:
            self._manifest.engines += new_engines
            self._recorder.save()  # a journal would not hold them
        known_bad = self._manifest.first_bad_records
        first_bad = list(dict.fromkeys([*known_bad, *draft.first_bad]))[:MOST_BAD_PLACES]
        if first_bad != known_bad:
            self._manifest.first_bad_records = first_bad
            self._recorder.save()
        if not draft.is_last:
            self._recorder.record(number, shard)
            return
        # In this order, because an interrupt saves whatever has been set, and in one save, for the loaders' sake.
        self._manifest.put(number, shard)
        self._manifest.status = "complete"
        self._recorder.save()

    def _note_end_of_source(self, number: int) -> None:
        """There was no token for the shard of that number."""
        if number < len(self._manifest.shards):
            raise self._not_as_recorded(number)
        if number == 0:
            source = describe(self._origin.source)
            raise SharderError(f"There are no documents in {source}. Check the source, --column and --where.")
        self._manifest.status = "complete"
        self._recorder.save()

    def _not_as_recorded(self, number: int) -> SharderError:
        return SharderError(
            f"Making {self._manifest.shards[number].file} again did not give its recorded hash, so nothing was "
            f"replaced. The source has changed, or the tokenizer libraries have (they were "
            f"{units.some(self._manifest.engines)}). Restore them, or build into a new folder."
        )

    def _distrust(self, error: DisagreementError) -> SharderError:
        """Mark the folder for good, because the engine that was caught has made some of its shards."""
        self._manifest.error = (
            f"{error.finding}, {DISTRUST}. Build into a new folder with SHARDER_ENGINE=reference, "
            "and please report this."
        )
        self._recorder.save()
        return SharderError(self._manifest.error)

    def _before_write(self, meter: Meter, slot: Slot, num_tokens: int, num_documents: int) -> None:
        if num_tokens == 0:
            self._hold.check()
        if self.room:
            self.room.reserve(slot, num_tokens, num_documents)
        meter.note_written(slot, num_tokens)

    def _note_chunk(self, meter: Meter, summary: Summary) -> None:
        meter.note_chunk(summary)
        if self._doubts:
            self._doubts.check_column(summary.file, summary.column)
        if self._engine is None:
            self._engine = summary.engine
            log.log(logging.WARNING if summary.engine.is_broken else logging.INFO, "%s", summary.engine)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the status true, however the work ends. A repair adds nothing, so it leaves the status as it is."""
        try:
            with files.explaining_disk_errors(self._folder, self._bytes_lacking):
                self._note_start()
                yield
                self._note_stop(None)
        except BaseException as error:
            self._hold.check()  # if the folder is gone, that is the cause
            with suppress(OSError):
                self._note_stop(str(error) if isinstance(error, Exception) else "It was interrupted.")
            raise

    def _note_start(self) -> None:
        if not self._manifest.is_complete:
            self._manifest.status = "building"
        self._manifest.error = None
        self._recorder.save()
        if not self._manifest.shards:
            tokenizer = self._drafter.tokenizer
            tokenizer_copy.keep(self._folder, tokenizer.record(), tokenizer.data)

    def _note_stop(self, error: str | None) -> None:
        if not self._manifest.is_complete:
            self._manifest.status = "stopped"
            if not self._manifest.is_distrusted:
                self._manifest.error = error
        self._recorder.save()

    def _bytes_lacking(self) -> int | None:
        plan = make_plan(self._folder, self._manifest, self._origin, remake=())
        return plan.write_bytes - plan.free_bytes if plan.write_bytes else None
