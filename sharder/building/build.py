"""Bringing a folder to the state that a request describes, from whatever state it is in."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from sharder import units
from sharder.building.keeper import Keeper
from sharder.building.pipeline import Pipeline, marked_as_building, runs
from sharder.building.plan import Estimate, Plan, default_val_tokens, estimate, make_plan
from sharder.building.request import Request, check_same_recipe
from sharder.building.runner import Runner, working, working_on_ray
from sharder.building.tokens import Tokenize
from sharder.errors import DamagedError, SharderError, UsageError, missing_extra
from sharder.folder import budget, files, index, layout, llmc, manifests, published, tokenizer_copy
from sharder.folder.lock import BusyError, holder, locked
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Recipe, Source
from sharder.sources.feed import Feed
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer, load_folder_tokenizer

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
    if request.options.ray and not find_spec("ray"):
        raise missing_extra("--ray", "ray", "ray")
    if (request.options.max_disk or request.options.ray) and request.records:
        raise UsageError("max_disk and ray need files that can be read again. Save the documents as Parquet first.")
    if not (folder / files.PRIVATE).exists() and not manifests.exists(folder):  # before leaving any trace in it
        _check_no_foreign_shards(folder, None)
    announced = False
    while not ((manifest := _existing(request)) and _is_done(request, manifest)):
        if request.options.dry_run:
            return _build(request, manifest)
        try:
            with files.explaining_disk_errors(folder), locked(folder):
                if _existing(request) == manifest:  # else another process got there first
                    _check_no_foreign_shards(folder, manifest)
                    return _build(request, manifest)
        except BusyError:
            if not wait:
                raise
            if not announced:
                log.warning("Waiting for %s, which is writing %s.", holder(folder), folder)
            announced = True
    return Outcome(manifest)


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
        name
        for name in layout.strays(layout.entry_names(folder), manifest)
        if name.endswith((".npy", ".bin")) and name != unrecorded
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
        if request.options.max_disk and shard.split == "train":
            break
        if shard.evicted or not path.exists() or not (request.folder / index.name(number)).exists():
            missing.append(number)
        elif (found := path.stat().st_size) != (expected := layout.shard_bytes(manifest, shard.tokens)):
            raise DamagedError(f"{path} has {found:,} bytes, not {expected:,}. {manifest.remedy(request.folder)}")
    return missing


def _is_done(request: Request, manifest: Manifest) -> bool:
    max_shards, max_disk = request.options.max_shards, request.options.max_disk
    if max_disk:
        enough = manifest.max_shards == max_shards and (
            manifest.is_finished or len(manifest.shards) >= _first_shards(manifest)
        )
    else:
        stopped = manifest.status == "stopped" and max_shards is not None and len(manifest.shards) >= max_shards
        enough = stopped or manifest.status == "complete"
    return enough and manifest.max_disk == max_disk and not _missing(request, manifest)


def _first_shards(manifest: Manifest) -> int:
    """How many a --max-disk folder starts with."""
    return layout.num_val_shards(manifest) + 2


def _inputs(request: Request, manifest: Manifest | None) -> tuple[Source, Tokenizer]:
    options, source = request.options, request.source
    if manifest and manifest.recipe:
        source = manifest.recipe.source if source.kind == "hub" else source  # the pinned revision; moved local files
        if manifest.shards:
            return source, load_folder_tokenizer(request.folder, manifest)
    elif source.kind == "hub":
        from sharder.sources import hub

        # The listing is the quicker to fail when there is no network, and it fetches no data.
        source = hub.resolve(source, is_preset=bool(request.preset))
    return source, loading.load(options.tokenizer, options.delimiter)


def _new_manifest(request: Request, tokenizer: Tokenizer, feed: Feed, runner: Runner) -> Manifest:
    options, val_tokens = request.options, request.val_tokens
    if (preset := request.preset) and options.tokenizer == "gpt2" and not options.where:
        size = feed.source.size
        found = Estimate(0, round(size * preset.tokens_per_byte), round(size * preset.documents_per_byte))
    else:
        found = estimate(feed, runner)
    if val_tokens is None:
        val_tokens = default_val_tokens(found, options.shard_size)
        if found.total_tokens is None:
            log.warning("The source's length is unknown, so validation gets %s tokens; val_tokens sets it.", val_tokens)
    manifest = Manifest("building", tokenizer.dtype, options.shard_size, [], options.format)
    manifest.recipe = Recipe(feed.source, options.reading(), request.prefix, val_tokens, options.delimiter)
    manifest.estimated_tokens, manifest.estimated_documents = found.total_tokens, found.total_documents
    return manifest


def _keep_tokenizer(folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    record = tokenizer.record()
    tokenizer_copy.check_place(folder, record)
    manifest.tokenizer, manifest.vocab_size, manifest.delimiter = record, tokenizer.vocab_size, tokenizer.delimiter
    manifests.save(folder, manifest)
    tokenizer_copy.keep(folder, record, tokenizer.data)


def _working(request: Request, source: Source, work: Tokenize) -> AbstractContextManager[tuple[Feed, Runner]]:
    options = request.options
    if options.ray and not options.dry_run:
        return working_on_ray(source, work, options.workers, options.ray, request.folder)
    return working(source, work, options.workers, request.records)


def _build(request: Request, manifest: Manifest | None) -> Outcome:
    folder, options, reading = request.folder, request.options, request.options.reading()
    source, tokenizer = _inputs(request, manifest)
    with _working(request, source, Tokenize(tokenizer, reading)) as (feed, runner):
        manifest = manifest or _new_manifest(request, tokenizer, feed, runner)
        assert manifest.recipe
        manifest.recipe = replace(manifest.recipe, source=source, reading=reading)
        manifest.max_shards, manifest.max_disk, manifest.workers = options.max_shards, options.max_disk, options.workers
        if options.max_disk and options.max_disk < (
            least := budget.smallest(manifest, len(tokenizer.data), manifest.max_shards)
        ):
            raise UsageError(
                f"--max-disk {units.size(options.max_disk)} cannot hold validation and two training shards. "
                f"The smallest that works is --max-disk {units.size_at_least(least)}; or choose a smaller --shard-size."
            )
        missing = _missing(request, manifest)
        plan = make_plan(folder, manifest, missing)
        if not options.dry_run:
            log.info("%s", plan)
        if not plan.fits:
            log.warning("%s", plan.warning())
        if options.dry_run:
            return Outcome(manifest, plan)
        if not manifest.shards:
            _keep_tokenizer(folder, manifest, tokenizer)
        with marked_as_building(folder, manifest):
            made = list(_make(Pipeline(folder, manifest, runner), missing))
            if not manifest.shards:
                manifest.status = "stopped"
                raise SharderError(f"There are no documents in {source}. Check the source, --column and --where.")
    _warn_of_surprises(folder, manifest)
    return Outcome(manifest, plan, tuple(made))


def _make(pipeline: Pipeline, missing: list[int]) -> Iterator[int]:
    manifest, end, on_write = pipeline.manifest, pipeline.manifest.max_shards, None
    if manifest.max_disk:
        keeper = Keeper(pipeline)
        keeper.make_room()
        end, on_write = min(end or 2**62, _first_shards(manifest)), keeper.reserve
    for numbers in runs(missing):
        yield from pipeline.make(numbers.start, numbers.stop, on_write=on_write)
    if manifest.status != "complete" and (end is None or len(manifest.shards) < end):
        yield from pipeline.make(len(manifest.shards), end, on_write=on_write)


def _warn_of_surprises(folder: Path, manifest: Manifest) -> None:
    if not manifest.numbers("train"):
        advice = "Build again with a smaller --val-tokens" if manifest.status == "complete" else "Raise --max-shards"
        log.warning("There is no training data: every token went to validation. %s.", advice)
    if manifest.format == "llmc" and not manifest.max_disk:
        for warning in llmc.warnings({shard.file: shard.tokens for shard in manifest.shards}, manifest.dtype):
            log.warning("%s", warning)
    if strays := layout.strays(layout.entry_names(folder), manifest):
        log.warning("A trainer would take %s in %s for a shard. Move it away.", units.some(strays, 3), folder)
    if (comparison := published.compare(manifest)) and comparison.different:
        log.warning("%s", comparison)
