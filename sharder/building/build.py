"""Bringing a folder to the state that a request describes, from whatever state it is in."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from sharder import files, units
from sharder import manifest as manifests
from sharder.building.pipeline import Pipeline, check_ours, disk_errors, marked_as_building, runs, working
from sharder.building.plan import Plan, default_val_tokens, estimate, make_plan
from sharder.building.request import Request, check_same_recipe
from sharder.building.runner import Runner
from sharder.errors import DamagedError, SharderError
from sharder.formats import index, layout, published
from sharder.lock import locked
from sharder.manifest import Manifest
from sharder.recipe import Recipe, Source
from sharder.sources.feed import Feed
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer, kept_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    plan: Plan | None = None  # None if there was nothing to do
    made: tuple[int, ...] = ()


def run(request: Request, wait: bool) -> Outcome:
    """With `wait`, a folder that another process is writing is waited for."""
    folder = request.folder
    if folder.exists() and not folder.is_dir():
        raise SharderError(f"{folder} is a file. Choose a folder with --out.")
    manifest = _existing(request)
    if manifest and _is_done(request, manifest):
        return Outcome(manifest)
    if not (folder / files.PRIVATE).exists() and not manifests.exists(folder):  # before leaving any trace in it
        _check_no_foreign_shards(folder, None)
    inputs = _inputs(request, manifest)
    if request.options.dry_run:
        return _build(request, manifest, *inputs)
    with disk_errors(folder), locked(folder, wait):
        if (now := _existing(request)) != manifest:  # another process got there first
            if now and _is_done(request, now):
                return Outcome(now)
            manifest, inputs = now, _inputs(request, now)
        _check_no_foreign_shards(folder, manifest)
        return _build(request, manifest, *inputs)


def _existing(request: Request) -> Manifest | None:
    """The folder's manifest if it is this request's. One that has no shard yet gives way to any recipe."""
    if not manifests.exists(request.folder):
        return None
    manifest = manifests.load(request.folder)
    try:
        check_same_recipe(request, manifest)
    except SharderError:
        if manifest.shards or manifest.recipe is None:
            raise
        return None
    return manifest


def _check_no_foreign_shards(folder: Path, manifest: Manifest | None) -> None:
    unrecorded = manifest and layout.slot(manifest, len(manifest.shards)).file  # a kill can leave this one
    shards = [
        name for name in layout.strays(folder, manifest) if name.endswith((".npy", ".bin")) and name != unrecorded
    ]
    if shards:
        raise SharderError(
            f"{folder} holds shards that are not this build's: {units.some(shards, 3)}. They were left alone. "
            "Choose another folder with --out, or move them away."
        )


def _missing(request: Request, manifest: Manifest) -> list[int]:
    """The recorded shards that are wanted and are not in the folder."""
    missing = []
    for number, shard in enumerate(manifest.shards[: request.options.max_shards]):
        path = request.folder / shard.file
        if shard.evicted or not path.exists() or not (request.folder / index.name(number)).exists():
            missing.append(number)
        elif (found := path.stat().st_size) != (expected := layout.shard_bytes(manifest, shard.tokens)):
            raise DamagedError(f"{path} has {found:,} bytes, not {expected:,}. {manifest.remedy(request.folder)}")
    return missing


def _is_done(request: Request, manifest: Manifest) -> bool:
    max_shards = request.options.max_shards
    enough = manifest.status == "stopped" and max_shards is not None and len(manifest.shards) >= max_shards
    return (enough or manifest.status == "complete") and not _missing(request, manifest)


def _inputs(request: Request, manifest: Manifest | None) -> tuple[Source, Tokenizer]:
    options, source = request.options, request.source
    if manifest and manifest.recipe:
        source = manifest.recipe.source if source.kind == "hub" else source  # the pinned revision; moved local files
        if manifest.shards:
            return source, kept_in(request.folder, manifest)
    elif source.kind == "hub":
        from sharder.sources import hub

        # The listing is the quicker to fail when there is no network, and it fetches no data.
        source = hub.resolve(source, is_preset=bool(request.preset))
    return source, loading.load(options.tokenizer, options.delimiter)


def _new_manifest(request: Request, tokenizer: Tokenizer, feed: Feed, runner: Runner) -> Manifest:
    options, val_tokens = request.options, request.val_tokens
    total: int | None
    if request.preset and options.tokenizer == "gpt2" and not options.where:
        total = round(feed.source.size * request.preset.tokens_per_byte)
    else:
        found = estimate(feed, runner)
        total = found.total_tokens
        if val_tokens is None:
            val_tokens = default_val_tokens(found, options.shard_size)
            if total is None:
                log.warning(
                    "The source's length is unknown, so validation gets %s tokens; val_tokens sets it.", val_tokens
                )
    recipe = Recipe(feed.source, options.reading(), request.prefix, val_tokens or 0, options.delimiter)
    return Manifest(
        "building", tokenizer.dtype, options.shard_size, [], options.format, recipe=recipe, estimated_tokens=total
    )


def _keep_tokenizer(folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    record = tokenizer.record()
    abandoned = manifests.load(folder).tokenizer if manifests.exists(folder) else None
    if abandoned and abandoned != record:
        check_ours(folder / abandoned.file, abandoned.sha256)
        (folder / abandoned.file).unlink(missing_ok=True)
    check_ours(folder / record.file, record.sha256)
    manifest.tokenizer, manifest.vocab_size, manifest.delimiter = record, tokenizer.vocab_size, tokenizer.delimiter
    manifests.save(folder, manifest)  # first, so that the copy is never there without a record of whose it is
    with files.writing(folder, record.file) as file:
        file.write(tokenizer.data)


def _build(request: Request, manifest: Manifest | None, source: Source, tokenizer: Tokenizer) -> Outcome:
    folder, options, reading = request.folder, request.options, request.options.reading()
    with working(source, reading, tokenizer, options.workers, request.records) as (feed, runner):
        manifest = manifest or _new_manifest(request, tokenizer, feed, runner)
        assert manifest.recipe
        manifest.recipe = replace(manifest.recipe, source=source, reading=reading)
        manifest.max_shards = options.max_shards
        missing = _missing(request, manifest)
        plan = make_plan(folder, manifest, missing, options.max_shards)
        if not options.dry_run:
            log.info("%s", plan)
        if not plan.fits:
            log.warning("%s", plan.warning())
        if options.dry_run:
            return Outcome(manifest, plan)
        if not manifest.shards:
            _keep_tokenizer(folder, manifest, tokenizer)
        made: list[int] = []
        with marked_as_building(folder, manifest, options.max_shards):
            pipeline = Pipeline(folder, manifest, runner)
            for numbers in runs(missing):
                made += pipeline.make(numbers.start, numbers.stop)
            if not manifest.ended:
                made += pipeline.make(len(manifest.shards), options.max_shards)
            if not manifest.shards:
                manifest.status = "stopped"
                raise SharderError(f"There are no documents in {source}. Check the source, --column and --where.")
    _warn_of_surprises(folder, manifest)
    return Outcome(manifest, plan, tuple(made))


def _warn_of_surprises(folder: Path, manifest: Manifest) -> None:
    if not manifest.numbers("train"):
        advice = "Build again with a smaller --val-tokens" if manifest.status == "complete" else "Raise --max-shards"
        log.warning("There is no training data: every token went to validation. %s.", advice)
    if strays := layout.strays(folder, manifest):
        log.warning("build-nanogpt would take %s in %s for a shard. Move it away.", units.some(strays, 3), folder)
    if (comparison := published.compare(manifest)) and comparison.different:
        log.warning("%s", comparison)
