"""What a caller asked for, and whether a folder was built from the same recipe."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Recipe, Source
from sharder.options import ShardOptions
from sharder.sources import local
from sharder.sources.presets import Preset
from sharder.sources.python import RecordFeed
from sharder.tokenizing import loading
from sharder.units import some


@dataclass(frozen=True)
class Request:
    folder: Path
    source: Source  # a Hub source has no files yet
    prefix: str
    options: ShardOptions
    preset: Preset | None = None
    records: RecordFeed | None = None

    @property
    def val_tokens(self) -> int | None:
        """None where it follows from the size of the source."""
        given: int | None = self.options.val_tokens
        return self.options.shard_size if given is None and self.preset else given


def check_same_recipe(request: Request, manifest: Manifest) -> None:
    """Needs no network."""
    folder, recipe = request.folder, manifest.recipe
    if recipe is None:
        raise SharderError(f"{folder} holds shards that were made elsewhere. Choose another folder with --out.")
    if differences := list(_differences(request, manifest, recipe)):
        raise SharderError(
            f"{folder} was built from another recipe: {'; '.join(differences)}. "
            "Repeat the earlier command to continue it, or choose another folder with --out."
        )


def _differences(request: Request, manifest: Manifest, recipe: Recipe) -> Iterator[str]:
    yield from _source_differences(recipe.source, request.source, request.preset)
    options = request.options
    reading = replace(options.reading(), on_error=recipe.reading.on_error)  # skipping changes no finished shard
    pairs = {name: (value, getattr(reading, name)) for name, value in vars(recipe.reading).items()} | {
        "prefix": (recipe.prefix, request.prefix),
        "delimiter": (recipe.delimiter, options.delimiter),
        "format": (manifest.format, options.format),
        "shard_size": (manifest.shard_size, options.shard_size),
        "val_tokens": (recipe.val_tokens, recipe.val_tokens if request.val_tokens is None else request.val_tokens),
    }
    assert manifest.tokenizer
    if loading.is_local(options.tokenizer):
        tokenizer = loading.load(options.tokenizer, options.delimiter or str(manifest.delimiter))
        if tokenizer.record().sha256 != manifest.tokenizer.sha256:
            yield f"--tokenizer was {manifest.tokenizer.name}, and {options.tokenizer} is not that file as it was then"
    else:
        pairs["tokenizer"] = manifest.tokenizer.name, options.tokenizer
    yield from _changed(pairs)


def _changed(pairs: dict[str, tuple[object, object]]) -> Iterator[str]:
    def shown(value: object) -> str:
        if value is None or value is False or value == ():
            return "not given"
        return some(value) if isinstance(value, tuple) else "given" if value is True else f"{value!r}".strip("'")

    for name, (before, now) in pairs.items():
        if before != now:
            yield f"--{name.replace('_', '-')} was {shown(before)} and is now {shown(now)}"


def _source_differences(before: Source, now: Source, preset: Preset | None) -> Iterator[str]:
    if before.kind != now.kind or (before.kind != "local" and before.root != now.root):
        yield f"the source was {before.root} and is now {now.root}"
    elif before.kind == "python":
        if now.revision is None:
            yield "it came from a Python iterable, which cannot be recognised or resumed"
        elif now.revision != before.revision:
            yield "the Dataset has another fingerprint"
    elif before.kind == "hub":
        old, new = before.selection, now.selection
        pinned = new.revision in (None, old.revision or "main") or (before.revision or "").startswith(
            new.revision or ""
        )
        yield from _changed({"revision": (before.revision, before.revision if pinned else new.revision)})
        if preset:
            yield from _changed({"size": (old.config, new.config)})
        else:
            names = {"config": "config", "source_split": "split", "data_files": "data_files"}
            yield from _changed({flag: (getattr(old, key), getattr(new, key)) for flag, key in names.items()})
    else:
        yield from _file_differences(before, now)


def _file_differences(before: Source, now: Source) -> Iterator[str]:
    """The files may have moved together."""
    old, new = [file.path for file in before.files], [file.path for file in now.files]
    if old == new:
        for then, file in zip(before.files, now.files, strict=True):
            if how := local.change(then, file):
                yield f"{Path(now.root, file.path)} has changed since ({how})"
        return
    old, new = ([os.path.normpath(Path(each.root, file.path)) for file in each.files] for each in (before, now))
    gone, added = sorted(set(old) - set(new)), sorted(set(new) - set(old))
    if gone:
        yield f"the source no longer has {some(gone, 3)}"
    if added:
        yield f"the source now also has {some(added, 3)}"
    if not gone and not added:
        yield "the source files are in another order"
