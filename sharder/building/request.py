"""What a caller asked for, checked and in plain types."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

from sharder import units
from sharder.building.filling import Limits, parse_limits
from sharder.cache import presence
from sharder.errors import SharderError, UsageError
from sharder.folder import layout, llmc
from sharder.folder.ledger import Ledger
from sharder.folder.local import RunOptions
from sharder.folder.manifest import Format, Manifest
from sharder.folder.recipe import Dedup, Reading, Selection, Source
from sharder.options import BuildOptions, ResumeOptions, ShardOptions, as_strings, check_options, choice
from sharder.paths import parse_path, quoted
from sharder.remote.locations import parse_address
from sharder.sources import presets
from sharder.sources.items.files import ItemSource, locate_items
from sharder.sources.locate import is_gone, locate
from sharder.sources.origins import HubOrigin, Origin, PythonOrigin, origin_of
from sharder.sources.presets import Preset
from sharder.sources.settings import parse_reading, parse_selection
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.transforms.map.row_function import RowFunction

_FORMATS: tuple[Format, ...] = ("npy", "llmc")


@dataclass(frozen=True, kw_only=True)
class Request(Limits):
    """One call of a build command or function."""

    folder: Path
    preset: Preset | None

    # The data, which a folder keeps for good.
    origin: Origin
    reading: Reading
    is_dedup_given: bool  # or else `reading` has the default for a new folder
    item_sources: tuple[ItemSource, ...] | None  # of --decontaminate. None for the recorded ones
    prefix: str
    format: Format
    shard_size: int
    val_tokens: int | None  # None where it follows from the size of the source
    tokenizer: str
    tokenizer_sha256: str | None  # of a local one or an object, which are known by their content
    tokenizer_object: Tokenizer | None  # if the caller gave one
    delimiter: str | None

    # This run.
    run: RunOptions  # without its limit: see `run_options_for`
    push: str | None
    is_public: bool
    ray: str | None
    is_from_manifest: bool = False  # whether the source is the recorded one, which has not been looked at

    @property
    def function(self) -> RowFunction | None:
        """Of --map, if it was given."""
        return cast(RowFunction | None, self.reading.function)

    def run_options_for(self, manifest: Manifest) -> RunOptions:
        """With --max-tokens as a number of shards, which depends on how many validation takes."""
        if self.max_tokens is None:
            return replace(self.run, max_shards=self.max_shards)
        num_train_shards = units.divide_up(self.max_tokens, manifest.shard_size)
        return replace(self.run, max_shards=layout.num_val_shards(manifest) + num_train_shards)

    def with_remembered(self, ledger: Ledger | None) -> "Request":
        """What has once been allowed in a folder stays so."""
        if ledger is None:
            return self
        allow = ledger.options_after(self.run).allow
        return replace(self, run=replace(self.run, allow=allow), reading=replace(self.reading, allow=allow))

    def load_tokenizer(self) -> Tokenizer:
        return self.tokenizer_object or loading.load(self.tokenizer, self.delimiter)


def preset_request(preset: Preset, size: str, given: ShardOptions) -> Request:
    given = check_options(ShardOptions, given)
    options = check_options(BuildOptions, given)  # the keywords that a preset does not take get their defaults
    size = presets.parse_preset_size(size)
    selection = Selection(options["revision"], size, data_files=(f"{presets.SIZES[size]}/**",))
    origin = HubOrigin(Source("hub", preset.repo, None, selection), is_preset=True)
    options["prefix"] = preset.prefixes[choice(options["format"], "--format", _FORMATS)]
    if options["val_tokens"] is None:
        options["val_tokens"] = options["shard_size"]
    default_folder = f"{preset.folder}_full" if size == "full" else f"{preset.folder}{size}"
    folder = parse_path(options["out"] or default_folder, "--out")
    reading = _reading_of(options, "val" if options["shuffle"] else "none")  # for build-nanogpt's and llm.c's bytes
    return _make_request(folder, origin, reading, options, preset)


def build_request(source: object, given: BuildOptions) -> Request:
    options = check_options(BuildOptions, given)
    folder = parse_path(options["out"] or "shards", "--out")
    selection, reading = parse_selection(options), _reading_of(options, "val")
    begun = Ledger.load_if_present(folder)
    if (
        begun
        and begun.manifest.can_be_made_again
        and is_gone(source, selection, recorded := begun.manifest.own_recipe.source)
    ):
        # That is no matter if the folder has all that is asked.
        return replace(_make_request(folder, origin_of(recorded), reading, options, None), is_from_manifest=True)
    return _make_request(folder, locate(source, selection, reading, folder), reading, options, None)


def resume_request(ledger: Ledger, given: ResumeOptions) -> Request:
    """The recipe is the folder's own. So are the limit and the budget, unless others are given."""
    options = check_options(BuildOptions, given)
    folder, manifest = ledger.folder, ledger.manifest
    recipe, tokenizer = manifest.recipe, manifest.tokenizer
    if recipe is None or tokenizer is None:
        raise SharderError(f"{folder} holds shards that were made elsewhere, so sharder cannot make more of them.")
    origin: Origin
    if manifest.can_be_made_again:
        origin = origin_of(recipe.source)
    elif _keeps_what_there_is(ledger, options):
        origin = PythonOrigin(recipe.source, records=())
    elif recipe.source.is_detached:
        raise SharderError(
            f"{folder} has come from another machine without its source. To complete it, run: sharder pull URL --out "
            f"{quoted(folder)}"
        )
    else:
        raise SharderError(
            f"{folder} was built from a Python {recipe.source.root}. Call sharder.build with that again."
        )
    options.update({"prefix": recipe.prefix, "delimiter": recipe.delimiter, "val_tokens": recipe.val_tokens})
    options.update({"format": manifest.format, "shard_size": manifest.shard_size})
    # A finished manifest that has come alone has no limit under a new budget, which makes shards as training goes.
    keeps_limit = not (options["max_disk"] and ledger.last_run.is_assumed and ledger.is_finished)
    if options["max_shards"] is None and options["max_tokens"] is None and keeps_limit:
        options["max_shards"] = ledger.max_shards
    if options["max_disk"] is None:
        options["max_disk"] = ledger.max_disk
    asked = parse_reading(options)
    on_error = ledger.options_after(RunOptions(on_error=asked.on_error)).on_error
    reading = replace(recipe.reading, on_error=on_error, allow=asked.allow, function=asked.function)
    request = _make_request(folder, origin, reading, options, None)
    request = replace(request, tokenizer=tokenizer.name, tokenizer_sha256=tokenizer.sha256)
    return replace(request, is_from_manifest=True, item_sources=None)


def _keeps_what_there_is(ledger: Ledger, options: BuildOptions) -> bool:
    max_shards = units.parse_optional_count(options["max_shards"], "--max-shards", 1)
    return max_shards == len(ledger.manifest.shards) and not presence.absent(ledger)


def _reading_of(options: BuildOptions, default_dedup: Dedup) -> Reading:
    seed = units.parse_optional_count(options["seed"], "--seed") or 0
    if seed and not options["shuffle"]:
        raise UsageError("--seed is the seed of --shuffle. Add that, or leave it out.")
    dedup = default_dedup if options["dedup"] is None else choice(options["dedup"], "--dedup", get_args(Dedup))
    return replace(parse_reading(options), shuffle=bool(options["shuffle"]), seed=seed, dedup=dedup)


def _make_request(
    folder: Path, origin: Origin, reading: Reading, options: BuildOptions, preset: Preset | None
) -> Request:
    delimiter = None if options["delimiter"] is None else str(options["delimiter"])
    tokenizer_object = None
    if isinstance(options["tokenizer"], str | os.PathLike):
        tokenizer = os.fspath(options["tokenizer"])
        tokenizer_sha256 = loading.local_sha256(tokenizer)
    else:
        tokenizer_object = loading.from_object(options["tokenizer"], delimiter)
        tokenizer, tokenizer_sha256 = tokenizer_object.name, tokenizer_object.record().sha256
    request = Request(
        folder=folder,
        preset=preset,
        origin=origin,
        reading=reading,
        is_dedup_given=options["dedup"] is not None,
        item_sources=tuple(map(locate_items, dict.fromkeys(as_strings(options["decontaminate"])))),
        prefix=options["prefix"],
        format=choice(options["format"], "--format", _FORMATS),
        shard_size=units.parse_count(options["shard_size"], "--shard-size", 1),
        val_tokens=units.parse_optional_count(options["val_tokens"], "--val-tokens"),
        tokenizer=tokenizer,
        tokenizer_sha256=tokenizer_sha256,
        tokenizer_object=tokenizer_object,
        delimiter=delimiter,
        run=RunOptions(
            on_error=reading.on_error,
            allow=reading.allow,
            workers=units.parse_optional_count(options["workers"], "--workers", 1),
        ),
        push=None if options["push"] is None else parse_address(options["push"]),
        is_public=bool(options["public"]),
        ray=options["ray"] or None,
        **vars(parse_limits(options)),
    )
    _check(request)
    return request


def _check(request: Request) -> None:
    if request.is_public and not request.push:
        raise UsageError("--public is for a repository that --push makes on the Hub. Add --push, or leave it out.")
    if request.reading.shuffle and not request.origin.source.can_be_read_again:
        raise UsageError("shuffle needs files, which can be read in any order. Save the documents as Parquet first.")
    if request.ray and request.max_disk:
        raise UsageError(
            "Give --ray or --max-disk, not both: a folder under a budget is filled by the trainer's own machine."
        )
    if (request.ray or request.max_disk) and not request.origin.source.can_be_read_again:
        raise UsageError("max_disk and ray need files that can be read again. Save the documents as Parquet first.")
    if request.format == "llmc" and request.shard_size > llmc.MAX_TOKENS:
        raise UsageError("llm.c cannot seek in a file over 2 GiB. Choose a --shard-size of at most 1B.")
    if not re.fullmatch(r"\w[\w.-]*", request.prefix) or re.search("train|val", request.prefix):
        raise UsageError(
            f"--prefix {request.prefix!r} will not do. Use letters, digits, '_', '-' and '.', without 'train' or "
            "'val': trainers pick shards by those words."
        )
