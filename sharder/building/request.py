"""What a caller asked for, checked and in plain types."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from sharder import units
from sharder.errors import UsageError
from sharder.folder import llmc, manifests
from sharder.folder.manifest import Format, RunOptions
from sharder.folder.recipe import Reading, Selection, Source
from sharder.options import BuildOptions, ShardOptions, check_options, choice
from sharder.sources import presets
from sharder.sources.locate import locate
from sharder.sources.origins import HubOrigin, Origin
from sharder.sources.presets import Preset
from sharder.sources.settings import parse_reading, parse_selection
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer

_FORMATS: tuple[Format, ...] = ("npy", "llmc")


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call of a build command or function."""

    folder: Path
    preset: Preset | None

    # The data, which a folder keeps for good.
    origin: Origin
    reading: Reading
    prefix: str
    format: Format
    shard_size: int
    val_tokens: int | None  # None where it follows from the size of the source
    tokenizer: str
    tokenizer_sha256: str | None  # of a local one or an object, which are known by their content
    tokenizer_object: Tokenizer | None  # if the caller gave one
    delimiter: str | None

    # This run.
    run: RunOptions
    max_disk: int | None
    ray: str | None
    dry_run: bool
    quiet: bool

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
    folder = units.parse_path(options["out"] or preset.folder + size.replace("full", "_full"), "--out")
    return _request(folder, origin, _reading_for(folder, options), options, preset)


def build_request(source: object, given: BuildOptions) -> Request:
    options = check_options(BuildOptions, given)
    folder = units.parse_path(options["out"] or "shards", "--out")
    reading = _reading_for(folder, options)
    return _request(folder, locate(source, parse_selection(options), reading, folder), reading, options, None)


def _reading_for(folder: Path, options: BuildOptions) -> Reading:
    """A folder that has shards keeps the rules under which it was begun."""
    reading = parse_reading(options)
    manifest = manifests.load(folder) if manifests.exists(folder) else None
    if manifest and manifest.recipe and manifest.shards:
        return replace(reading, strict=manifest.recipe.reading.strict)
    return reading


def _request(folder: Path, origin: Origin, reading: Reading, options: BuildOptions, preset: Preset | None) -> Request:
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
        prefix=options["prefix"],
        format=choice(options["format"], "--format", _FORMATS),
        shard_size=units.parse_count(options["shard_size"], "--shard-size", 1),
        val_tokens=units.parse_optional_count(options["val_tokens"], "--val-tokens"),
        tokenizer=tokenizer,
        tokenizer_sha256=tokenizer_sha256,
        tokenizer_object=tokenizer_object,
        delimiter=delimiter,
        run=RunOptions(
            max_shards=units.parse_optional_count(options["max_shards"], "--max-shards", 1),
            on_error=reading.on_error,
            workers=units.parse_optional_count(options["workers"], "--workers", 1),
        ),
        max_disk=None if options["max_disk"] is None else units.parse_size(options["max_disk"], "--max-disk"),
        ray=options["ray"] or None,
        dry_run=bool(options["dry_run"]),
        quiet=bool(options["quiet"]),
    )
    _check(request)
    return request


def _check(request: Request) -> None:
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
