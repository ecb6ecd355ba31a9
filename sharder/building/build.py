"""A build from start to end: look at the folder, decide, take the lock, and have the builder do the work."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sharder import doubts, units
from sharder.building import drafters, earlier_rules, maintenance, preview
from sharder.building.builder import Builder
from sharder.building.decide import (
    Present,
    Work,
    decide,
    how_to_add_files,
    shards_to_make,
    shards_to_push,
    with_fixed_file,
    with_recorded_dedup,
    without_excluded_files,
)
from sharder.building.filling import Outcome
from sharder.building.job import Drafter
from sharder.building.plan import Plan, final_bytes, make_plan
from sharder.building.pushing import outcome_of, push_folder, pushing_beside, warn_of_storage_limit
from sharder.building.request import Request
from sharder.cache.budget import refuse_budget_under_readers
from sharder.folder import files, layout, llmc, published, tokenizer_copy
from sharder.folder.ledger import Ledger
from sharder.folder.local import LastRun
from sharder.folder.lock import Hold, locked
from sharder.folder.manifest import COPY_REASONS
from sharder.folder.recipe import Reading
from sharder.folder.saving import Saver
from sharder.safe_text import get_logger
from sharder.sources.items.files import ItemSource
from sharder.sources.origins import Origin, origin_of
from sharder.tokenizing.for_transformers import keep_copy
from sharder.tokenizing.tokenizer import Tokenizer, load_folder_tokenizer
from sharder.transforms import decontaminate as decontamination
from sharder.transforms.map import given_functions
from sharder.workers import ray_pool as cluster

log = get_logger(__name__)


def build_folder(request: Request) -> Outcome:
    """Bring the folder to what was asked, or raise BusyError."""
    if request.ray:
        cluster.check_installed()
    outcome = _build_if_needed(request)
    if request.push and not request.dry_run and outcome.pushed is None:  # as no shard had to be made
        return replace(outcome, pushed=push_folder(request.folder, request.push, request.is_public))
    return outcome


def _build_if_needed(request: Request) -> Outcome:
    # First without the lock, which would leave a trace, and which a builder may hold.
    request, ledger, work = _look_and_decide(request)
    if work is None:
        return _do_nothing(request, ledger)
    if request.dry_run:
        request = _with_function(request, ledger)
        if _may_have_changed(request, ledger, adds_shards=bool(work.add)):
            log.warning("--map, or what it uses, may have changed. A run would first try all recorded shards with it.")
        with _open(request, ledger, work) as opened:
            return Outcome(opened.ledger, _plan(request, opened))
    with files.explaining_disk_errors(request.folder), locked(request.folder) as hold:
        request, ledger, work = _look_and_decide(request)  # again: another process may have got there first
        return _do_nothing(request, ledger) if work is None else _build(request, ledger, work, hold)


def _look_and_decide(request: Request) -> tuple[Request, Ledger | None, Work | None]:
    # The files are listed first. The other way round, a running build's newest shards would look like strangers.
    present = _list_files(request.folder)
    if ledger := Ledger.load_if_present(request.folder):
        ledger.manifest = without_excluded_files(request, ledger.manifest)
        ledger.manifest = with_fixed_file(request, ledger)
        request = with_recorded_dedup(request, ledger)
    request = request.with_remembered(ledger)
    tries_function = _is_quick_to_check(request, ledger) or _may_have_changed(request, ledger, adds_shards=False)
    return request, ledger, decide(request, ledger, present, tries_function)


def _may_have_changed(request: Request, ledger: Ledger | None, adds_shards: bool) -> bool:
    """A finished folder neither needs its source nor downloads it again just because too little is known of --map."""
    if ledger is None or request.function is None:
        return False
    return given_functions.may_have_changed(ledger, request.function, adds_shards or request.origin.is_on_this_disk())


def _is_quick_to_check(request: Request, ledger: Ledger | None) -> bool:
    """Return whether this run checks all recorded shards with --map, although it knows of no change."""
    if ledger is None or request.function is None or request.dry_run or not os.access(request.folder, os.W_OK):
        return False
    return request.origin.is_on_this_disk() and given_functions.is_quick_to_check(ledger)


def _with_function(request: Request, ledger: Ledger | None) -> Request:
    """`resume` needs no --map where this user has given it before."""
    if ledger is None or request.function or not request.reading.whole_rows:
        return request
    return replace(request, reading=replace(request.reading, function=given_functions.recall(ledger)))


def _remember_function(request: Request, ledger: Ledger) -> None:
    if request.function and not request.dry_run:
        given_functions.remember(ledger, request.function)


def _list_files(folder: Path) -> Present:
    sizes = {}
    for prefix in ("", "index/", "tokenizer/"):
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder / prefix) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # it has just been evicted, or is a broken link
                    sizes[prefix + entry.name] = entry.stat().st_size
    return sizes


def _do_nothing(request: Request, ledger: Ledger | None) -> Outcome:
    assert ledger
    _remember_function(request, ledger)
    for doubt in request.origin.doubts:
        if doubt.word not in request.run.allow:
            log.warning("%s is built already. %s", request.folder, doubt.message)
    _warn_before_work(request, ledger)
    return Outcome(ledger)


@dataclass(frozen=True)
class _Opened:
    """A run whose source is open. Its ledger has what is asked, and is not saved yet."""

    ledger: Ledger
    work: Work
    origin: Origin
    drafter: Drafter


def _open(request: Request, ledger: Ledger | None, work: Work) -> AbstractContextManager[_Opened]:
    if ledger is None or work.afresh:
        return _open_new_folder(request, ledger)
    return _open_known_folder(request, ledger, work)


@contextmanager
def _open_new_folder(request: Request, begun: Ledger | None) -> Iterator[_Opened]:
    """Read a sample of the source and make a new manifest. `begun` is an earlier start that has no shard yet."""
    origin = request.origin.pin(None, request.reading)
    if request.is_from_manifest:
        origin = origin.confirm(range(len(origin.source.files)))
    origin.refuse_doubts(request.reading)
    recorded_items = begun.manifest.item_files if begun and request.item_sources is None else None
    item_sources = decontamination.pinned_sources(request.item_sources, recorded_items)
    with _start_drafter(request, origin, request.reading, item_sources, request.load_tokenizer) as drafter:
        tokenizer = drafter.tokenizer
        tokenizer_copy.check_place(request.folder, tokenizer.record())
        manifest = preview.new_manifest(request, drafter, decontamination.item_files_of(item_sources, drafter.items))
        ledger = Ledger(request.folder, manifest, LastRun(), request.max_disk)
        ledger.note_run(request.run_options_for(ledger.manifest))
        soon_present = {tokenizer.record().file: len(tokenizer.data)}  # a budget must allow for it
        yield _Opened(ledger, shards_to_make(request, ledger, soon_present), origin, drafter)


@contextmanager
def _open_known_folder(request: Request, ledger: Ledger, work: Work) -> Iterator[_Opened]:
    manifest = ledger.manifest
    _warn_before_work(request, ledger)
    origin = request.origin.pin(manifest.own_recipe.source, request.reading)
    source = origin.source  # local files may have moved
    counts_on_source = bool(work.add or request.max_disk)  # for more than the shards whose hashes are known
    if counts_on_source and not manifest.is_complete:
        doubts.refuse(request.origin.doubts or origin.recorded_doubts(request.reading), request.run.allow)
    if request.is_from_manifest and (counts_on_source or work.remake or work.tries_function):
        trust_ends = not counts_on_source or "touched-source" in request.run.allow
        origin = origin.confirm(range(len(source.files)), trust_ends)
    earlier_rules.record_guessed_column(manifest, origin)
    item_sources = decontamination.pinned_sources(request.item_sources, manifest.item_files)
    ledger.max_disk = request.max_disk
    ledger.note_run(request.run_options_for(manifest))
    reading = replace(
        manifest.own_recipe.reading, on_error=request.run.on_error, allow=request.run.allow, function=request.function
    )
    with _start_drafter(
        request, origin, reading, item_sources, partial(_folders_tokenizer, request, ledger)
    ) as drafter:
        item_files = decontamination.item_files_of(item_sources, drafter.items)
        manifest.revise_recipe(replace(manifest.own_recipe, source=source, decontaminate=item_files))
        yield _Opened(ledger, work, origin, drafter)


def _plan(request: Request, opened: _Opened) -> Plan:
    plan = make_plan(opened.ledger, opened.origin, opened.work.remake)
    if not request.dry_run:
        log.info("%s", plan)
    if not plan.fits:
        log.warning("%s", plan.warning())
    if request.push:
        warn_of_storage_limit(request.push, request.is_public, final_bytes(opened.ledger))
    return plan


def _build(request: Request, known: Ledger | None, work: Work, hold: Hold) -> Outcome:
    if known and _changes_only_the_limit(request, known, work):
        return _record_limit(request, known)
    files.check_can_rewrite(request.folder)
    request = _with_function(request, known)
    if known and not work.afresh:
        refuse_budget_under_readers(known, request.max_disk)
    with (
        _open(request, known, work) as opened,
        pushing_beside(opened.ledger, request.push, request.is_public) as pusher,
    ):
        ledger, plan = opened.ledger, _plan(request, opened)
        builder = Builder(hold, ledger, opened.origin, opened.drafter, pusher)
        if work.add or builder.room or work.tries_function:
            builder.try_doubtful_shards()
        if work.add:  # before the new limit is saved, so that a refusal leaves a finished folder finished
            builder.check_can_add_shards()
        _remember_function(request, ledger)
        if builder.room and not work.afresh:
            if pusher:
                pusher.catch_up()  # before any shard is evicted
            builder.room.confirm_if_too_full()

        def with_push(work: Work) -> Work:
            if pusher and builder.room:
                return shards_to_push(ledger, _list_files(request.folder), pusher.mirror.num_listed)
            return work

        with Saver(hold, ledger).running(partial(_bytes_lacking, opened)):
            num_val_shards = layout.num_val_shards(ledger.manifest)
            builder.carry_out(with_push(opened.work))
            if layout.num_val_shards(ledger.manifest) != num_val_shards:  # as a shuffled folder's can turn out
                ledger.note_run(request.run_options_for(ledger.manifest))
                if pusher:
                    pusher.catch_up()
                builder.carry_out(with_push(shards_to_make(request, ledger, _list_files(request.folder))))
        if pusher:
            pusher.catch_up()
    _warn_of_surprises(ledger)
    return Outcome(ledger, plan, tuple(builder.brought), outcome_of(pusher.mirror) if pusher else None)


def _bytes_lacking(opened: _Opened) -> int | None:
    plan = make_plan(opened.ledger, opened.origin, remake=())
    return plan.write_bytes - plan.free_bytes if plan.write_bytes else None


def _changes_only_the_limit(request: Request, ledger: Ledger, work: Work) -> bool:
    if work != Work() or request.max_disk or ledger.max_disk:
        return False
    assert ledger.manifest.tokenizer
    return (ledger.folder / ledger.manifest.tokenizer.file).exists()


def _record_limit(request: Request, ledger: Ledger) -> Outcome:
    """This keeps what a build that ended early has made. It needs no source, whose loss may have ended that build."""
    _remember_function(request, ledger)
    ledger.note_run(request.run_options_for(ledger.manifest))
    ledger.last_run = replace(ledger.last_run, is_running=False, error=None)
    ledger.save()
    _warn_of_surprises(ledger)
    return Outcome(ledger)


def _warn_before_work(request: Request, ledger: Ledger) -> None:
    manifest = ledger.manifest
    source = manifest.own_recipe.source
    is_unseen = source.can_be_read_again and (request.is_from_manifest or request.origin.is_remote)
    if is_unseen and (added := origin_of(source).files_added_since(request.reading, request.folder)):
        log.warning("The source now also has %s. %s", units.some(added, 3), how_to_add_files(request.folder))
    if not request.max_disk:
        return
    max_shards = request.run_options_for(manifest).max_shards
    if max_shards is not None and max_shards < len(manifest.shards):
        log.warning(
            "%s has recorded %d shards already, so its loaders read those, and not only %d.",
            request.folder,
            len(manifest.shards),
            max_shards,
        )


def _folders_tokenizer(request: Request, ledger: Ledger) -> Tokenizer:
    """The folder's copy. If that is gone, as when only the manifest has been brought along, it is put back."""
    record = ledger.manifest.tokenizer
    assert record
    if (ledger.folder / record.file).exists():
        return load_folder_tokenizer(ledger)
    tokenizer = maintenance.load_tokenizer_again(ledger, None if request.is_from_manifest else request.load_tokenizer)
    if not request.dry_run:
        keep_copy(ledger.folder, tokenizer)
    return tokenizer


def _start_drafter(
    request: Request,
    origin: Origin,
    reading: Reading,
    item_sources: list[ItemSource],
    load_tokenizer: Callable[[], Tokenizer],
) -> AbstractContextManager[Drafter]:
    workers = request.run.workers
    if request.ray and not request.dry_run:
        return drafters.on_ray(origin, reading, item_sources, load_tokenizer(), workers, request.ray, request.folder)
    return drafters.on_this_machine(origin, reading, item_sources, load_tokenizer, workers)


def _warn_of_surprises(ledger: Ledger) -> None:
    folder, manifest = ledger.folder, ledger.manifest
    if not manifest.numbers("train"):
        advice = "Build again with a smaller --val-tokens" if manifest.is_complete else "Raise --max-shards"
        if manifest.is_complete and COPY_REASONS[manifest.dedup] in manifest.skipped:
            advice = "The rest were copies of its documents. To keep copies, build again with --dedup none"
        log.warning("There is no training data: every token went to validation. %s.", advice)
    if manifest.format == "llmc" and not ledger.max_disk:
        for warning in llmc.warnings({shard.file: shard.tokens for shard in manifest.shards}, manifest.dtype):
            log.warning("%s", warning)
    if strays := layout.strays(layout.entry_names(folder), manifest):
        log.warning("A trainer would take %s in %s for a shard. Move it away.", units.some(strays, 3), folder)
    if (comparison := published.compare(manifest)) and comparison.different:
        log.warning("%s", comparison)
