"""Which shards to make, or why to refuse. Nothing here touches a file or the network."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from sharder import units
from sharder.building.filling import FIRST_TRAIN_SHARDS, num_kept_under_budget
from sharder.building.request import Request
from sharder.cache import sizes
from sharder.errors import DamagedError, SharderError
from sharder.folder import index, layout
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Source
from sharder.options import changed_flags
from sharder.paths import quoted
from sharder.tokenizing import from_tiktoken
from sharder.transforms import decontaminate as decontamination

# The size of each entry in a folder, and in its index/ and tokenizer/, by its path within the folder.
Present = Mapping[str, int]


@dataclass(frozen=True)
class ShardRun:
    """Consecutive shards, by number."""

    first: int
    end: int | None  # None to go on until the source ends


@dataclass(frozen=True)
class Work:
    """What a run does. With no shard to make, it still has a new budget or status to record."""

    remake: tuple[ShardRun, ...] = ()  # shards that are recorded already
    add: ShardRun | None = None
    afresh: bool = False  # the folder needs a new manifest first, and `shards_to_make` then says the rest
    tries_function: bool = False  # the recorded shards are tried with --map, even with none to add


def decide(request: Request, ledger: Ledger | None, present: Present, tries_function: bool = False) -> Work | None:
    """The work that gives the folder what was asked, or None if it has that already. A refusal is raised."""
    if ledger and ledger.pulled:
        raise SharderError(
            f"{request.folder} was pulled from {ledger.pulled.url}. Choose another folder with --out; or to go on with "
            f"it, run: sharder resume {quoted(request.folder)}"
        )
    if ledger is None or (ledger.manifest.recipe and not ledger.manifest.shards):  # no shard ties it to a recipe yet
        same_build = ledger.manifest if ledger and not any(_recipe_differences(request, ledger)) else None
        _refuse_foreign_shards(request.folder, same_build, present)
        return Work(afresh=True)
    manifest = ledger.manifest
    _refuse_another_build(request, ledger)
    ledger.refuse_if_distrusted()
    work = replace(shards_to_make(request, ledger, present), tries_function=tries_function)
    assert manifest.tokenizer
    needs_tokenizer = request.is_from_manifest and manifest.tokenizer.file not in present
    if work == Work() and not needs_tokenizer and not _must_record(request, ledger):
        return None
    _refuse_foreign_shards(request.folder, manifest, present)
    return work


def with_recorded_dedup(request: Request, ledger: Ledger) -> Request:
    """Use the folder's recorded --dedup if the flag is not given. A folder without shards may take another recipe."""
    if request.is_dedup_given or ledger.manifest.recipe is None:
        return request
    as_begun = replace(request, reading=replace(request.reading, dedup=ledger.manifest.dedup))
    return as_begun if ledger.manifest.shards or not any(_recipe_differences(as_begun, ledger)) else request


def without_excluded_files(request: Request, manifest: Manifest) -> Manifest:
    """Let a new --exclude take files out of the recipe that the build has not come to, such as one that stopped it."""
    if manifest.recipe is None or not manifest.shards or manifest.is_complete or manifest.is_shuffled:
        return manifest
    source = manifest.recipe.source
    exclude = request.origin.source.selection.exclude
    num_reached = manifest.cursor_before(len(manifest.shards)).file + 1
    files = tuple(file for file in source.files if not request.origin.excludes(file))
    excludes_more = files != source.files and set(exclude) > set(source.selection.exclude)
    if excludes_more and files[:num_reached] == source.files[:num_reached]:
        source = replace(source, files=files, selection=replace(source.selection, exclude=exclude))
        return _with_source(manifest, source)
    return manifest


def with_fixed_file(request: Request, ledger: Ledger) -> Manifest:
    """Let the local file that has stopped a build be fixed, if no shard holds any of it."""
    manifest = ledger.manifest
    fixed = [file for file in request.origin.source.files if file.path == ledger.last_run.failed_file]
    if not fixed or manifest.recipe is None or manifest.is_shuffled:
        return manifest
    source = manifest.recipe.source
    num_reached = manifest.cursor_before(len(manifest.shards)).file + 1
    later = tuple(fixed[0] if file.path == fixed[0].path else file for file in source.files[num_reached:])
    source = replace(source, files=source.files[:num_reached] + later)
    return _with_source(manifest, source)


def _with_source(manifest: Manifest, source: Source) -> Manifest:
    revised = replace(manifest)
    revised.revise_recipe(replace(manifest.own_recipe, source=source))
    return revised


def shards_to_make(request: Request, ledger: Ledger, present: Present) -> Work:
    """The part of `decide` that needs a manifest with the request's recipe."""
    _refuse_small_budget(request, ledger, present)
    manifest = ledger.manifest
    max_shards = request.run_options_for(manifest).max_shards
    keep_up_to = add_up_to = max_shards
    if request.max_disk:
        keep_up_to = _at_most(num_kept_under_budget(manifest, present.__contains__), max_shards)
        add_up_to = _at_most(layout.num_val_shards(manifest) + FIRST_TRAIN_SHARDS, max_shards)
    wanted = range(_at_most(len(manifest.shards), keep_up_to))
    missing = [number for number in wanted if _is_missing(ledger, number, present)]
    add = None if manifest.is_finished_at(add_up_to) else ShardRun(len(manifest.shards), add_up_to)
    return Work(in_runs(missing), add)


def shards_to_push(ledger: Ledger, present: Present, num_pushed: int) -> Work:
    """Under a budget, --push goes on to the end. What the remote lacks must come by in order, so it is made again."""
    manifest = ledger.manifest
    num_recorded, num_val = len(manifest.shards), layout.num_val_shards(manifest)
    validation = [number for number in range(min(num_val, num_recorded)) if _is_missing(ledger, number, present)]
    unpushed = range(max(num_pushed, num_val), num_recorded)
    first = next((number for number in unpushed if _is_missing(ledger, number, present)), num_recorded)
    add = None if ledger.is_finished else ShardRun(num_recorded, ledger.max_shards)
    return Work(in_runs([*validation, *range(first, num_recorded)]), add)


def _at_most(number: int, limit: int | None) -> int:
    return number if limit is None else min(number, limit)


def in_runs(numbers: Iterable[int]) -> tuple[ShardRun, ...]:
    runs: list[ShardRun] = []
    for number in sorted(numbers):
        if runs and runs[-1].end == number:
            runs[-1] = replace(runs[-1], end=number + 1)
        else:
            runs.append(ShardRun(number, number + 1))
    return tuple(runs)


def _is_missing(ledger: Ledger, number: int, present: Present) -> bool:
    shard = ledger.manifest.shards[number]
    if shard.file not in present or index.name(number) not in present:
        return True
    found, expected = present[shard.file], layout.shard_bytes(ledger.manifest, shard.tokens)
    if found != expected:
        raise DamagedError(f"{ledger.folder / shard.file} has {found:,} bytes, not {expected:,}. {ledger.remedy}")
    return False


def _must_record(request: Request, ledger: Ledger) -> bool:
    """Whether the ledger must change although no shard is made."""
    if request.push and request.max_disk:  # which may have evicted shards to make again
        return True
    if request.max_disk != ledger.max_disk or ledger.status == "building":  # that run was killed, or must be waited for
        return True
    options = ledger.options_after(request.run_options_for(ledger.manifest))
    if not ledger.is_finished and ledger.manifest.is_finished_at(options.max_shards):  # it keeps what there is
        return True
    return bool(request.max_disk) and options != ledger.options_after(ledger.last_run.options)  # for its builder


def _refuse_foreign_shards(folder: Path, manifest: Manifest | None, present: Present) -> None:
    shards = layout.stray_shards(present, manifest)
    if manifest:  # those that a kill has left are made again and compared
        shards = sorted(set(shards).difference(layout.unrecorded(manifest, present)))
    if shards:
        raise SharderError(
            f"{folder} holds shards that are not this build's: {units.some(shards, 3)}. They were left alone. "
            f"Choose another folder with --out, or move them away. To use them as they are, run: sharder adopt "
            f"{quoted(folder)}"
        )


def _refuse_small_budget(request: Request, ledger: Ledger, present: Present) -> None:
    if request.max_disk is None:
        return
    manifest = ledger.manifest
    assert manifest.tokenizer
    max_shards = ledger.options_after(request.run_options_for(manifest)).max_shards
    sizes.refuse_small_budget(manifest, request.max_disk, present.get(manifest.tokenizer.file, 0), max_shards)


def _refuse_another_build(request: Request, ledger: Ledger) -> None:
    folder = request.folder
    if ledger.manifest.recipe is None or (ledger.manifest.recipe.source.is_detached and not request.is_from_manifest):
        raise SharderError(f"{folder} holds shards that were made elsewhere. Choose another folder with --out.")
    if differences := list(_recipe_differences(request, ledger)):
        way_on = "To continue it, repeat the earlier call"
        if ledger.manifest.can_be_made_again:
            way_on = f"To continue it as it was begun, run: sharder resume {quoted(folder)}"
        if len(differences) == 1 and request.origin.only_adds_to(ledger.manifest.recipe.source):
            raise SharderError(f"{folder} was built already, and {differences[0]}. {how_to_add_files(folder)} {way_on}")
        raise SharderError(
            f"{folder} was built from another recipe: {'; '.join(differences)}. "
            f"For the new one, choose another folder with --out. {way_on}"
        )


def how_to_add_files(folder: Path) -> str:
    return (
        "A folder keeps the files that it was begun with. To train on the new ones too and keep a run's checkpoint, "
        f"build just those into a second folder, and mix it in: open Loader({{{str(folder)!r}: 1, 'NEW': 0}}), restore "
        "its state, and call set_weights."
    )


def _was_found_by(typed: str, recorded: str) -> bool:
    """Whether a path that leads nowhere now is the one by which a local tokenizer was found, perhaps elsewhere."""
    path = PureWindowsPath(recorded)  # which takes either kind of slash
    is_local = bool(path.root)
    if not is_local or typed in from_tiktoken.NAMES:
        return False
    ending = tuple(part for part in PureWindowsPath(typed).parts if part not in ("..", "~"))
    if not ending:
        return False
    return path.parts[-len(ending) :] == ending


def _recipe_differences(request: Request, ledger: Ledger) -> Iterator[str]:
    manifest = ledger.manifest
    recipe = manifest.own_recipe
    before, now = recipe.reading, request.reading
    if not request.is_from_manifest:
        yield from request.origin.differences(recipe.source, trust_ends="touched-source" in now.allow)
    yield from before.differences(replace(now, column=now.column or recipe.guessed_column))
    yield from changed_flags(
        prefix=(recipe.prefix, request.prefix),
        delimiter=(recipe.delimiter, request.delimiter),
        format=(manifest.format, request.format),
        shard_size=(manifest.shard_size, request.shard_size),
    )
    if before.whole_rows != now.whole_rows or (request.function and not recipe.map):
        yield from changed_flags(map=(recipe.map and recipe.map.name, request.function and request.function.name))
    if request.item_sources is not None:
        yield from decontamination.differences(request.item_sources, recipe.decontaminate)
    if request.val_tokens is not None:
        yield from changed_flags(val_tokens=(recipe.val_tokens, request.val_tokens))
    assert manifest.tokenizer
    given = request.tokenizer_object
    if request.tokenizer_sha256 is None:
        if not _was_found_by(request.tokenizer, manifest.tokenizer.name):
            yield from changed_flags(tokenizer=(manifest.tokenizer.name, request.tokenizer))
    elif request.tokenizer_sha256 != manifest.tokenizer.sha256:
        yield f"--tokenizer was {manifest.tokenizer.name}, and {request.tokenizer} is not that file as it was then"
    elif given and (given.pattern, given.delimiter) != (manifest.tokenizer.pattern, manifest.delimiter):
        yield f"--tokenizer was {manifest.tokenizer.name}, and {given.name} has another pattern or BOS"
