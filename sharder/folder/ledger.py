"""Loading and saving manifest.json. A manifest can hold anything at all, so loading checks every part of it."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sharder.errors import DamagedError, SharderError
from sharder.folder import files, journal, news, records
from sharder.folder.manifest import Manifest, Shard
from sharder.folder.recipe import Recipe, Round
from sharder.paths import quoted

NEWEST_VERSION = 2
NAME = "manifest.json"
_ALWAYS_SAVE_UP_TO_SHARDS = 200
_RUN_TIME_PER_SAVING_TIME = 20


def exists(folder: Path) -> bool:
    return (folder / NAME).exists()


class Stamps(NamedTuple):
    """The stamps of the two files that `load` reads."""

    manifest: files.Stamp | None
    journal: files.Stamp | None


def stamp(folder: Path) -> Stamps:
    """This changes whenever what `load` would return does."""
    return Stamps(files.stamp(folder / NAME), files.stamp(folder / journal.NAME))


def load(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        journal_data = journal.read(folder)
        manifest = _parse(path, files.retry_while_in_use(path.read_bytes))
        journal.apply(folder, journal_data, manifest)
        _check(manifest)
    except (FileNotFoundError, NotADirectoryError):
        if not folder.is_dir():
            raise SharderError(f"There is no folder {folder}. Give the folder that holds the shards.") from None
        raise SharderError(
            f"{folder} has no {NAME}. For shards made elsewhere, run: sharder adopt {quoted(folder)}"
        ) from None
    except OSError as error:
        raise SharderError(f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise DamagedError(
            f"{path} is damaged or is not sharder's: {error}. It was left as it is. Restore it from a copy, "
            "build into another folder, or move it and index/ away and run `sharder adopt` on the shards."
        ) from error
    return manifest


def load_if_present(folder: Path) -> Manifest | None:
    return load(folder) if exists(folder) else None


def _parse(path: Path, data: bytes) -> Manifest:
    content = json.loads(data)
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid version")
    if version > NEWEST_VERSION:
        raise SharderError(
            f"{path} has format version {version}, and this sharder reads up to {NEWEST_VERSION}. Upgrade sharder."
        )
    manifest = records.load(Manifest, content)
    if content.get("total_tokens") != manifest.total_tokens:
        raise ValueError("total_tokens is not the sum of the shards")
    return manifest


def _check(manifest: Manifest) -> None:
    for shard in manifest.shards:
        if not is_inside(shard.file):
            raise ValueError(f"the file name {shard.file!r} reaches outside the folder")
        if not 0 < shard.tokens <= manifest.shard_size or shard.documents > shard.tokens:
            raise ValueError(f"{shard.file} cannot hold {shard.tokens} tokens and {shard.documents} documents")
    if len({shard.file for shard in manifest.shards}) < len(manifest.shards):
        raise ValueError("a shard is listed twice")
    if manifest.recipe:
        _check_recipe(manifest, manifest.recipe)


def _check_recipe(manifest: Manifest, recipe: Recipe) -> None:
    for shard in manifest.shards:
        for cursor in (shard.cursor, shard.end):
            if cursor is None or cursor.file >= len(recipe.source.files):
                raise ValueError(f"{shard.file} has no cursor into the source")
        if recipe.reading.shuffle and not (shard.end and _is_a_round_of(recipe, shard.end.round)):
            raise ValueError(f"{shard.file} does not end in a round of the shuffled source")
    if not is_inside(recipe.prefix) or "/" in recipe.prefix:
        raise ValueError(f"the prefix {recipe.prefix!r} reaches outside the folder")
    if not (manifest.shard_size and manifest.tokenizer and manifest.vocab_size and recipe.source.files):
        raise ValueError("the recipe is incomplete")
    if manifest.delimiter is None or manifest.format == "raw":
        raise ValueError("the recipe has no delimiter, or a format that sharder does not build")


def _is_a_round_of(recipe: Recipe, found: Round | None) -> bool:
    return found is not None and all(place.file < len(recipe.source.files) for place in found.places())


def is_inside(name: str) -> bool:
    """Whether a name stays within its folder on every system."""
    if re.search(r"[\\:\x00-\x1f\ud800-\udfff]", name):
        return False
    return all(part.strip(". ") for part in name.split("/"))  # which rules out "..", and a leading slash


def save(folder: Path, manifest: Manifest) -> None:
    """With a line for each key and for each shard, so that people can read it."""
    manifest.generation += 1
    head = {
        "version": manifest.version,
        "status": manifest.status,
        "total_tokens": manifest.total_tokens,
        "total_documents": manifest.total_documents,
        "skipped": manifest.skipped,
    }
    head |= {key: value for key, value in vars(manifest).items() if key != "shards"}
    keys = "".join(f' "{key}": {records.dumps(value)},\n' for key, value in head.items())
    shards = ",".join(f"\n  {records.dumps(shard)}" for shard in manifest.shards)
    with files.synced_draft(folder, f'{{\n{keys} "shards": [{shards}\n ]\n}}\n'.encode()) as draft:
        if manifest.max_disk and (draft_stamp := files.stamp(draft)):  # renaming the draft keeps its stamp
            news.write(folder, manifest, draft_stamp)
        files.publish(draft, folder / NAME)
    journal.remove(folder)


class Recorder:
    """Makes each shard's record durable at once.

    Rewriting the manifest for every shard takes quadratic time. So once it is long, records go to the journal
    whenever rewriting would take more than a twentieth of the run.
    """

    def __init__(self, folder: Path, manifest: Manifest, before_write: Callable[[], None]) -> None:
        self._before_write = before_write
        self._folder = folder
        self._manifest = manifest
        self._next_save = 0.0

    def record(self, number: int, shard: Shard) -> None:
        self._manifest.put(number, shard)
        if self._may_use_journal():
            self._before_write()
            journal.append(self._folder, journal.Entry(self._manifest.generation, number, shard))
        else:
            self.save()

    def save(self) -> None:
        self._before_write()
        started = time.monotonic()
        save(self._folder, self._manifest)
        self._next_save = started + _RUN_TIME_PER_SAVING_TIME * (time.monotonic() - started)

    def _may_use_journal(self) -> bool:
        if self._manifest.max_disk:  # a journal's size is hard to foresee
            return False
        return len(self._manifest.shards) > _ALWAYS_SAVE_UP_TO_SHARDS and time.monotonic() < self._next_save
