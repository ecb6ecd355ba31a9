"""A build from start to end: look at the folder, decide, take the lock, and have the builder do the work."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sharder import units
from sharder.building import cluster, drafters, folder_tokenizer, preview
from sharder.building.builder import Builder
from sharder.building.decide import Present, Work, decide, shards_to_make, without_excluded_files
from sharder.building.job import Drafter
from sharder.building.plan import Plan, make_plan
from sharder.building.request import Request
from sharder.cache.room import refuse_budget_under_readers, warn_of_touched_files
from sharder.errors import SharderError
from sharder.folder import files, layout, ledger, llmc, published, tokenizer_copy
from sharder.folder.lock import BusyError, Hold, holder, locked
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Recipe
from sharder.paths import quoted
from sharder.sources.doubts import Doubts
from sharder.sources.origins import Origin
from sharder.tokenizing.tokenizer import Tokenizer, load_folder_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What a call of `build_folder` came to."""

    manifest: Manifest
    plan: Plan | None = None  # None if there was nothing to do
    made: tuple[int, ...] = ()  # the numbers of the shards that this call wrote


def build_folder(request: Request, wait: bool) -> Outcome:
    """Bring the folder to what was asked. With `wait`, another process that is writing it is waited for."""
    folder = request.folder
    if folder.exists() and not folder.is_dir():
        raise SharderError(f"{folder} is a file. Choose a folder with --out.")
    if request.ray:
        cluster.check_installed()
    has_waited = False
    while True:
        # First without the lock, which would leave a trace, and which a builder may hold.
        manifest, work = _look_and_decide(request)
        if work is None or request.dry_run:
            return _carry_out(request, manifest, work, hold=None)
        try:
            with files.explaining_disk_errors(folder), locked(folder) as hold:
                manifest, work = _look_and_decide(request)  # again, since another process may have got there first
                return _carry_out(request, manifest, work, hold)
        except BusyError:
            if not wait:
                raise
            if not has_waited:
                log.warning("Waiting for %s, which is writing %s.", holder(folder), folder)
            has_waited = True


def _look_and_decide(request: Request) -> tuple[Manifest | None, Work | None]:
    # The files are listed first. The other way round, a running build's newest shards would look like strangers.
    present = _list_files(request.folder)
    manifest = ledger.load_if_present(request.folder)
    if manifest:
        manifest = without_excluded_files(request, manifest)
    work = decide(request, manifest, present)
    if work and work.afresh:
        return None, work
    return manifest, work


def _list_files(folder: Path) -> Present:
    sizes = {}
    for prefix in ("", "index/", "tokenizer/"):
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder / prefix) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # it has just been evicted, or is a broken link
                    sizes[prefix + entry.name] = entry.stat().st_size
    return sizes


def _carry_out(request: Request, manifest: Manifest | None, work: Work | None, hold: Hold | None) -> Outcome:
    """Open the source, plan the work, and do it. A dry run has no hold, and ends after the plan."""
    folder = request.folder
    if manifest:
        _warn_before_work(request, manifest)
    if work is None:
        assert manifest
        _warn_of_a_shortfall(request, manifest)
        return Outcome(manifest)
    if manifest and hold:
        refuse_budget_under_readers(folder, manifest, request.max_disk)
    origin = request.origin.pin(manifest.own_recipe.source if manifest else None, request.reading)
    if request.is_from_manifest:
        origin = _confirm_source(request, origin, work)
    doubts = Doubts(origin.source, request.reading)
    doubts.check_flags()
    keeps_tokenizer = manifest is not None and (bool(manifest.shards) or request.is_from_manifest)
    load_tokenizer = request.load_tokenizer
    if manifest and keeps_tokenizer:
        load_tokenizer = partial(_load_or_restore_tokenizer, request, manifest, hold)
    with _start_drafter(request, origin, load_tokenizer) as drafter:
        manifest = manifest or _new_manifest(request, drafter, doubts)
        if not keeps_tokenizer:
            tokenizer = drafter.tokenizer
            _set_tokenizer(folder, manifest, tokenizer)
            soon_present = {tokenizer.record().file: len(tokenizer.data)}  # a budget must allow for it
            work = shards_to_make(request, manifest, soon_present)
        manifest.recipe = replace(manifest.own_recipe, source=origin.source)  # local files may have moved
        manifest.max_disk = request.max_disk
        manifest.note_run(request.run_options_for(manifest))
        plan = make_plan(folder, manifest, origin, work.remake)
        if not request.dry_run:
            log.info("%s", plan)
        if not plan.fits:
            log.warning("%s", plan.warning())
        if hold is None:
            return Outcome(manifest, plan)
        builder = Builder(hold, manifest, origin, drafter, request.run.on_error, doubts)
        with builder.running():
            _make_shards(request, manifest, builder, work)
    _warn_of_surprises(folder, manifest)
    _warn_of_a_shortfall(request, manifest)
    return Outcome(manifest, plan, tuple(builder.made))


def _confirm_source(request: Request, origin: Origin, work: Work) -> Origin:
    """A large file may have a new time if shards are only made again, since their hashes are the final check."""
    if not (work.remake or work.add):
        return origin
    allows_new_times = work.add is None or bool(request.max_disk)
    return origin.confirm(range(len(origin.source.files)), trust_ends=allows_new_times)


def _make_shards(request: Request, manifest: Manifest, builder: Builder, work: Work) -> None:
    """A shuffled folder's validation can turn out to take other shards than foreseen. Then the limits move too."""
    num_val_shards = layout.num_val_shards(manifest)
    builder.carry_out(work)
    if layout.num_val_shards(manifest) != num_val_shards:
        manifest.note_run(request.run_options_for(manifest))
        builder.carry_out(shards_to_make(request, manifest, _list_files(request.folder)))


def _warn_before_work(request: Request, manifest: Manifest) -> None:
    if request.max_disk:
        warn_of_touched_files(request.origin, manifest)
    max_shards = request.run_options_for(manifest).max_shards
    if request.max_disk and max_shards is not None and max_shards < len(manifest.shards):
        log.warning(
            "%s has recorded %d shards already, so its loaders read those, and not only %d.",
            request.folder,
            len(manifest.shards),
            max_shards,
        )


def _load_or_restore_tokenizer(request: Request, manifest: Manifest, hold: Hold | None) -> Tokenizer:
    """The folder's copy. If that is gone, as when only the manifest has been brought along, it is put back."""
    folder, record = request.folder, manifest.tokenizer
    assert record
    if (folder / record.file).exists():
        return load_folder_tokenizer(folder, manifest)
    tokenizer = folder_tokenizer.load_again(
        folder, manifest, None if request.is_from_manifest else request.load_tokenizer
    )
    if hold:
        tokenizer_copy.restore(folder, record, tokenizer.data)
    return tokenizer


def _start_drafter(
    request: Request, origin: Origin, load_tokenizer: Callable[[], Tokenizer]
) -> AbstractContextManager[Drafter]:
    workers = request.run.workers
    if request.ray and not request.dry_run:
        return drafters.on_ray(origin, request.reading, load_tokenizer(), workers, request.ray, request.folder)
    return drafters.on_this_machine(origin, request.reading, load_tokenizer, workers)


def _new_manifest(request: Request, drafter: Drafter, doubts: Doubts) -> Manifest:
    source, preset = drafter.feed.source, request.preset
    if preset and request.tokenizer == "gpt2" and not request.reading.where:  # its size in tokens is known
        chosen = preview.inspect(preview.take_sample(drafter.feed, most_chunks=1), drafter, doubts)
        found = preview.Estimate(
            sampled_tokens=0,
            total_tokens=round(source.size * preset.tokens_per_byte),
            total_documents=round(source.size * preset.documents_per_byte),
        )
    else:
        sample = preview.take_sample(drafter.feed)
        chosen = preview.inspect(sample, drafter, doubts)
        found = preview.estimate(sample, drafter)
    val_tokens = request.val_tokens
    if val_tokens is None:
        val_tokens = preview.default_val_tokens(found, request.shard_size)
        if found.total_tokens is None:
            log.warning("The source's length is unknown, so validation gets %s tokens; val_tokens sets it.", val_tokens)
    return Manifest(
        status="stopped",  # until the builder starts
        dtype=drafter.tokenizer.dtype,
        shard_size=request.shard_size,
        shards=[],
        format=request.format,
        chosen=chosen,
        recipe=Recipe(source, request.reading, request.prefix, val_tokens, request.delimiter),
        estimated_tokens=found.total_tokens,
        estimated_documents=found.total_documents,
    )


def _set_tokenizer(folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    """Until its first shard, a folder takes the tokenizer as it is now. The builder writes the copy."""
    manifest.tokenizer = record = tokenizer.record()
    manifest.dtype = tokenizer.dtype
    manifest.vocab_size = tokenizer.vocab_size
    manifest.delimiter = tokenizer.delimiter
    manifest.eos = tokenizer.eos
    tokenizer_copy.check_place(folder, record)


def _warn_of_a_shortfall(request: Request, manifest: Manifest) -> None:
    train_tokens = sum(manifest.shards[number].tokens for number in manifest.numbers("train"))
    if request.max_tokens and manifest.is_complete and train_tokens < request.max_tokens:
        log.warning("The source has only %s training tokens, which is less than --max-tokens.", f"{train_tokens:,}")
    names = set(layout.entry_names(request.folder))
    num_absent = sum(shard.file not in names for shard in manifest.shards)
    if num_absent and not manifest.max_disk:
        log.warning(
            "Of the %d shards that the manifest lists, %d lie beyond this limit and are not here. For them, run: "
            "sharder resume %s",
            len(manifest.shards),
            num_absent,
            quoted(request.folder),
        )


def _warn_of_surprises(folder: Path, manifest: Manifest) -> None:
    if not manifest.numbers("train"):
        advice = "Build again with a smaller --val-tokens" if manifest.is_complete else "Raise --max-shards"
        log.warning("There is no training data: every token went to validation. %s.", advice)
    if manifest.format == "llmc" and not manifest.max_disk:
        for warning in llmc.warnings({shard.file: shard.tokens for shard in manifest.shards}, manifest.dtype):
            log.warning("%s", warning)
    if strays := layout.strays(layout.entry_names(folder), manifest):
        log.warning("A trainer would take %s in %s for a shard. Move it away.", units.some(strays, 3), folder)
    if (comparison := published.compare(manifest)) and comparison.different:
        log.warning("%s", comparison)
