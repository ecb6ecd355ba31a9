"""The one operation: make a run of shards from a cursor, and record them. Every kind of run is this."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, cast

from sharder import threads, units
from sharder.building import withdrawal
from sharder.building.decide import ShardRun, Work, in_runs
from sharder.building.job import Drafter, Job
from sharder.building.meter import TICK_SECONDS, Meter
from sharder.building.watch import Watch
from sharder.building.writer import Draft
from sharder.cache import hashed
from sharder.cache.budget import NoRoomError, Room
from sharder.cache.restorer import Restorer
from sharder.errors import SharderError
from sharder.folder import document_hashes, files, layout
from sharder.folder.layout import Slot
from sharder.folder.ledger import Ledger
from sharder.folder.lock import Hold
from sharder.folder.manifest import Manifest
from sharder.remote.file_errors import DamagedFileError, SourceFileError
from sharder.safe_text import get_logger
from sharder.sources.kinds import compression
from sharder.sources.origins import Origin, describe, origin_of
from sharder.tokenizing.engine import DisagreementError, EngineReport, refuse_another_reference
from sharder.tokenizing.for_transformers import keep_copy
from sharder.transforms import decontaminate as decontamination
from sharder.transforms.dedup import EarlierDocuments
from sharder.transforms.map import given_functions
from sharder.transforms.map.row_function import RowFunction
from sharder.transforms.tokens import MOST_EXAMPLES, Summary

if TYPE_CHECKING:
    from sharder.building.pushing import Pusher

log = get_logger(__name__)


class _NotAsRecordedError(SharderError):
    """A shard that was made again has another hash."""


def source_files_of(manifest: Manifest, shard_numbers: Iterable[int]) -> list[int]:
    """The numbers of the source files that are read to make those shards."""
    file_numbers: set[int] = set()
    for number in shard_numbers:
        if manifest.is_shuffled:  # any shard can draw on every file
            return list(range(len(manifest.own_recipe.source.files)))
        file_numbers.update(range(manifest.cursor_before(number).file, manifest.cursor_before(number + 1).file + 1))
    return sorted(file_numbers)


class Builder(Restorer):
    """Makes and records the shards of one folder, for a build, a repair or the background process of a budget."""

    def __init__(
        self, hold: Hold, ledger: Ledger, origin: Origin, drafter: Drafter, pusher: "Pusher | None" = None
    ) -> None:
        super().__init__(hold, ledger)
        self._origin = origin
        self._drafter = drafter
        self._pusher = pusher
        self._reading = drafter.feed.reading
        self._function = cast(RowFunction | None, self._reading.function)
        self._engine: EngineReport | None = None
        self._earlier = EarlierDocuments(self._folder, self._manifest)
        self._is_function_tried = not ledger.manifest.shards  # on rows that are recorded
        self._dependencies = given_functions.DependencyRecorder(ledger, self._function) if self._function else None
        self._reached_files: set[int] = set()

    def confirm(self, numbers: Sequence[int]) -> None:
        file_numbers = source_files_of(self._manifest, numbers)
        try:
            refuse_another_reference(self._manifest.engines)
            recorded = origin_of(self._manifest.own_recipe.source)
            recorded.confirm(file_numbers, trust_ends="touched-source" in self._reading.allow)
            decontamination.confirmed_sources(self._manifest.item_files)
            self._drafter.feed.check_reachable([each for each in file_numbers if each not in self._reached_files])
        except SharderError as error:
            raise SharderError(f"No more shards are evicted, because they could not be made again: {error}") from error
        self._reached_files.update(file_numbers)
        if self._pusher:
            self._pusher.confirm(numbers)

    def bring(self, first: int, go_on: Callable[[int], bool]) -> None:
        num_recorded = len(self._manifest.shards)
        self._make(ShardRun(first, num_recorded if first < num_recorded else self._ledger.max_shards), go_on=go_on)

    def _bring_over_damage(self, numbers: list[int]) -> None:
        for shards in in_runs(numbers):
            self._make(shards, over_damage=True)

    def carry_out(self, work: Work) -> None:
        self.fit_budget()
        for shards in work.remake:
            self._make(shards)
        if work.add:
            self._make(work.add)

    def try_doubtful_shards(self) -> None:
        """Make again and compare the shards that might now come out differently, before any is added or evicted."""
        if (earlier := self._manifest.earlier_rules) and earlier.num_shards:
            self._try(ShardRun(0, earlier.num_shards))
        self._manifest.earlier_rules = None
        if function := self._function:
            if given_functions.may_have_changed(self._ledger, function, if_unknown=True):
                self._warn_and_try_all_shards()
            elif self._origin.is_on_this_disk() and given_functions.is_quick_to_check(self._ledger):
                self._try_all_shards()
        # In a compressed download, a bad record can be the first sign of damage that began in earlier shards.
        failed = self._ledger.last_run.failed_file
        if failed and self._origin.is_remote and compression(failed):
            self._try_shards_of_failed_file(failed)
        self._ledger.last_run = replace(self._ledger.last_run, failed_file=None)

    def check_can_add_shards(self) -> None:
        """Raise if new shards would not be made in the same way as the recorded ones."""
        refuse_another_reference(self._manifest.engines)
        if self._dependencies and not self._is_function_tried:
            num_recorded = len(self._manifest.shards)
            self._try(ShardRun(num_recorded - 1, num_recorded))  # nothing tracks an environment variable, for one
            self._is_function_tried = True
            if self._dependencies.has_opened_new_files():
                self._warn_and_try_all_shards()

    def _warn_and_try_all_shards(self) -> None:
        assert self._function
        log.warning(
            "--map %s, or what it uses, may have changed. So all recorded shards are tried with it.",
            self._function.name,
        )
        self._try_all_shards()

    def _try_all_shards(self) -> None:
        """If the function gives every recorded shard, the folder is just what it alone would have made."""
        assert self._function and self._dependencies
        self._try(ShardRun(0, None if self._manifest.is_complete else len(self._manifest.shards)))
        self._is_function_tried = True
        self._manifest.revise_recipe(replace(self._manifest.own_recipe, map=self._function.record()))
        self._dependencies.save_as_all_dependencies()
        self._saver.save()

    def _try_shards_of_failed_file(self, name: str) -> None:
        if (first := withdrawal.first_shard_of_failed_file(self._ledger)) is None:
            return
        try:
            self._try(ShardRun(first, len(self._manifest.shards)))
        except (_NotAsRecordedError, DamagedFileError):
            cause = f"{name} was damaged on its way here in an earlier run. Run the same command again."
            raise withdrawal.withdraw(self._ledger, first, cause) from None

    def _try(self, shards: ShardRun) -> None:
        log.info("Checking that recorded shards come out the same.")
        with TemporaryDirectory() if self.room else nullcontext(self._folder) as place:  # a budget has no room
            self._run(shards, Path(place), self._discard_trial, lambda *_: None)

    def _discard_trial(self, meter: Meter, draft: Draft) -> None:
        self._check_as_recorded(draft)
        meter.note_recorded(draft.number, draft.shard, draft.is_last)
        draft.shard_path.unlink()
        draft.index_path.unlink()
        if draft.hashes_path:  # which may lie on another disk
            files.write_whole(self._folder, document_hashes.name(draft.number), draft.hashes_path.read_bytes())
            draft.hashes_path.unlink()

    def _make(
        self, shards: ShardRun, *, over_damage: bool = False, go_on: Callable[[int], bool] = lambda _: True
    ) -> None:
        adds_shards = shards.first == len(self._manifest.shards)
        if adds_shards:
            self.check_can_add_shards()
        self._run(shards, self._folder, partial(self._record, over_damage), self._before_write, go_on)
        if self._dependencies and adds_shards:
            self._dependencies.save()  # for the time that the run took

    def _run(
        self,
        shards: ShardRun,
        drafts_folder: Path,
        record: Callable[[Meter, Draft], None],
        before_write: Callable[[Meter, Slot, int, int], None],
        go_on: Callable[[int], bool] = lambda _: True,
    ) -> None:
        """The shards are either all recorded or all new. `go_on` is asked before each but the first."""
        if (lost := self._earlier.first_lost_before(shards.first)) is not None:
            log.info(
                "Reading the source of earlier shards again, for the hashes that --dedup needs of their documents."
            )
            self._try(ShardRun(lost, layout.num_hashed_shards(self._manifest, shards.first)))
        is_remaking = shards.first < len(self._manifest.shards)
        feed = self._drafter.feed.with_reading(self._reading.for_recorded_rows() if is_remaking else self._reading)
        meter = Meter(self._manifest, shards, feed)
        job = Job(
            folder=drafts_folder,
            manifest=self._manifest,
            has_budget=self.room is not None,
            shards=shards,
            feed=feed,
            earlier=self._earlier,
            go_on=go_on,
            on_chunk=partial(self._note_chunk, meter, Watch(feed, self._drafter.tokenizer), is_remaking),
            before_write=partial(before_write, meter),
            record=partial(record, meter),
            end_validation=self._end_validation,
        )
        try:
            with threads.every(TICK_SECONDS, meter.tick), job.committing():
                self._drafter.make_shards(job)
        except SourceFileError as error:
            if is_remaking:  # so each shard has been checked against its hash
                raise
            self._hold.check()
            raise withdrawal.note_failure(self._ledger, error) from None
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
        self._saver.save()  # since it decides the names of the shards that follow

    def _record(self, over_damage: bool, meter: Meter, draft: Draft) -> None:
        """The files get their names before the manifest lists them, so a listed shard is always whole."""
        if draft.number < len(self._manifest.shards):
            self._check_as_recorded(draft)
            self._publish(draft, over_damage)
        else:
            self._publish(draft, over_damage)
            self._record_new(draft)
        self.brought.append(draft.number)
        if self._pusher:
            self._pusher.offer()
        meter.note_recorded(draft.number, draft.shard, draft.is_last)

    def _publish(self, draft: Draft, over_damage: bool) -> None:
        drafts = dict(
            zip(hashed.listed_files(draft.shard, draft.number), (draft.index_path, draft.shard_path), strict=True)
        )
        self._hold.check()
        if draft.hashes_path:
            files.publish(draft.hashes_path, self._folder / document_hashes.name(draft.number))
        hashed.publish(self._folder, drafts, over_damage)

    def _record_new(self, draft: Draft) -> None:
        manifest, tokenizer = self._manifest, self._drafter.tokenizer
        if draft.number == 0:
            if self.room:
                self.room.make_room(len(tokenizer.data))
            keep_copy(self._folder, tokenizer)
        assert self._engine
        manifest.engines = list(dict.fromkeys([*manifest.engines, *self._engine.libraries]))
        for reason, examples in draft.examples.items():
            known = manifest.first_bad_records if reason == "bad" else manifest.first_matches.setdefault(reason, [])
            known[:] = list(dict.fromkeys([*known, *examples]))[:MOST_EXAMPLES]
        manifest.shards.append(replace(draft.shard, cursor=manifest.cursor_before(draft.number)))
        if draft.is_last:  # after the shard, because an interrupt saves whatever has been set
            manifest.status = "complete"
        self._saver.save_when_due()

    def _note_end_of_source(self, number: int) -> None:
        """There was no token for the shard of that number."""
        if number < len(self._manifest.shards):
            raise self._not_as_recorded(number)
        if number == 0:
            source = describe(self._origin.source)
            raise SharderError(
                f"There are no documents in {source}. Check the source, --column, --where, --map and --decontaminate."
            )
        self._manifest.status = "complete"
        self._saver.save()

    def _check_as_recorded(self, draft: Draft) -> None:
        if draft.number == len(self._manifest.shards):  # where the source was complete
            raise self._not_as_recorded(draft.number - 1)
        shard = self._manifest.shards[draft.number]
        if (draft.shard.sha256, draft.shard.index_sha256) != (shard.sha256, shard.index_sha256):
            raise self._not_as_recorded(draft.number)

    def _not_as_recorded(self, number: int) -> SharderError:
        why = (
            f"The source has changed, or the tokenizer libraries have (they were "
            f"{units.some(self._manifest.engines)}). Restore them, or build into a new folder."
        )
        if self._manifest.own_recipe.map:
            why = (
                "The function of --map gives other text than when that was made, or else the source has changed. "
                "Restore it, or build into a new folder."
            )
        if (earlier := self._manifest.earlier_rules) and number < earlier.num_shards:
            why = f"It was made by {earlier}. That could give wrong data, so build into a new folder."
        name = self._manifest.shards[number].file
        message = f"Making {name} again did not give its recorded hash, so nothing was replaced. {why}"
        return _NotAsRecordedError(message)

    def _distrust(self, error: DisagreementError) -> SharderError:
        """Mark the folder for good, because the engine that was caught has made some of its shards."""
        self._manifest.distrust = (
            f"{error.finding}, so the shards of this run cannot be trusted. Build into a new folder with "
            "SHARDER_ENGINE=reference, and please report this."
        )
        self._saver.save()
        return SharderError(self._manifest.distrust)

    def _before_write(self, meter: Meter, slot: Slot, num_tokens: int, num_documents: int) -> None:
        if num_tokens == 0:
            self._hold.check()
        if self.room:
            self._reserve(self.room, slot, num_tokens, num_documents)
        meter.note_written(slot, num_tokens)

    def _reserve(self, room: Room, slot: Slot, num_tokens: int, num_documents: int) -> None:
        """Under --push, the shards that are on their way must stay, so the build may have to wait for them."""
        while self._pusher:
            num_pushed = self._pusher.mirror.num_listed
            room.set_priorities(spared=range(num_pushed, slot.number), wanted=())
            try:
                return room.reserve(slot, num_tokens, num_documents)
            except NoRoomError:
                if not self._pusher.wait_beyond(num_pushed):
                    raise
        room.reserve(slot, num_tokens, num_documents)

    def _note_chunk(self, meter: Meter, watch: Watch, is_remaking: bool, summary: Summary) -> None:
        meter.note_chunk(summary)
        watch.see(summary)
        if self._dependencies:
            self._dependencies.note_chunk(summary.usage, summary.seconds, summary.num_tokens)
            if not is_remaking:
                self._dependencies.save_if_grown()
        if self._engine is None:
            self._engine = summary.engine
            log.log(logging.WARNING if summary.engine.is_broken else logging.INFO, "%s", summary.engine)
