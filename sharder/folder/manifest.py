"""manifest.json: the one thing that the building and reading halves share. docs/format.md describes each key."""

import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sharder.errors import DamagedError, SharderError
from sharder.folder import files, records
from sharder.folder.recipe import Cursor, Recipe, TokenizerRecord
from sharder.units import quoted

VERSION = 1
NAME = "manifest.json"
JOURNAL = f"{files.PRIVATE}/journal"

# In `error`, these words say that a spot check has caught the fast tokenizer giving wrong ids.
DISTRUST = "so the shards of this run cannot be trusted"

Split = Literal["train", "val"]
Dtype = Literal["uint8", "uint16", "uint32", "uint64"]
Format = Literal["npy", "llmc", "raw"]


@dataclass(frozen=True)
class Shard:
    file: str
    split: Split
    tokens: int
    sha256: str
    documents: int = 0  # that start in it
    index_sha256: str | None = None
    cursor: Cursor | None = None
    end: Cursor | None = None
    skipped: dict[str, int] = field(default_factory=dict)  # source rows left out, by reason
    evicted: bool = False


@dataclass
class Manifest:
    status: Literal["building", "stopped", "complete"]
    dtype: Dtype
    shard_size: int
    shards: list[Shard]
    format: Format = "npy"
    vocab_size: int | None = None
    delimiter: int | None = None
    delimiter_first: bool = True
    tokenizer: TokenizerRecord | None = None
    engines: list[str] = field(default_factory=list)
    recipe: Recipe | None = None  # None for shards made elsewhere
    estimated_tokens: int | None = None
    estimated_documents: int | None = None
    max_shards: int | None = None
    max_disk: int | None = None
    workers: int | None = None  # for the background builder of a --max-disk folder
    error: str | None = None  # why the last run ended early
    generation: int = 0  # ties the journal to one saved manifest

    @property
    def total_tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def skipped(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for shard in self.shards:
            total.update(shard.skipped)
        return dict(total)

    @property
    def ended(self) -> bool:
        """Whether the last build wants no further shard."""
        return self.status == "complete" or (self.max_shards is not None and len(self.shards) >= self.max_shards)

    def numbers(self, split: str) -> list[int]:
        return [number for number, shard in enumerate(self.shards) if shard.split == split]

    def put(self, number: int, shard: Shard) -> None:
        self.shards[number : number + 1] = [shard]

    def remedy(self, folder: Path) -> str:
        """The sentence that follows a report of damage."""
        if self.recipe is None or self.recipe.source.kind == "python":
            return "Sharder cannot read this folder's source again, so restore the file from where it came."
        return f"Run: sharder verify {quoted(folder)} --repair"


@dataclass(frozen=True)
class _Entry:
    """A line of the journal."""

    generation: int
    number: int
    shard: Shard


def exists(folder: Path) -> bool:
    return (folder / NAME).exists()


def load(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        content = json.loads(files.patiently(path.read_bytes))
        version = content.get("version") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no valid version")
        if version > VERSION:
            raise SharderError(
                f"{path} has format version {version}, and this sharder reads up to {VERSION}. Upgrade sharder."
            )
        manifest = records.load(Manifest, content)
        if content.get("total_tokens") != manifest.total_tokens:
            raise ValueError("total_tokens is not the sum of the shards")
        _replay(manifest, folder / JOURNAL)
        _check(manifest)
    except (FileNotFoundError, NotADirectoryError):
        if not folder.is_dir():
            raise SharderError(f"There is no folder {folder}. Give the folder that holds the shards.") from None
        raise SharderError(
            f"{folder} has no {NAME}. For shards made elsewhere, run: sharder adopt {quoted(folder)}"
        ) from None
    except OSError as error:
        raise SharderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise DamagedError(
            f"{path} is damaged or is not sharder's: {error}. It was left as it is. Restore it from a copy, "
            "build into another folder, or move it and index/ away and run `sharder adopt` on the shards."
        ) from error
    return manifest


def _replay(manifest: Manifest, journal: Path) -> None:
    try:
        for line in files.patiently(journal.read_bytes).splitlines():
            entry = records.load(_Entry, json.loads(line))
            if entry.generation == manifest.generation and entry.number <= len(manifest.shards):
                manifest.put(entry.number, entry.shard)
    except (FileNotFoundError, ValueError):  # no journal, or its last line was torn by a crash
        pass


def is_inside(name: str) -> bool:
    """Whether a name stays within its folder on every system."""
    return not re.search(r"[\\:\x00-\x1f\ud800-\udfff]", name) and all(part.strip(". ") for part in name.split("/"))


def _check(manifest: Manifest) -> None:
    recipe = manifest.recipe
    for shard in manifest.shards:
        if not is_inside(shard.file):
            raise ValueError(f"the file name {shard.file!r} reaches outside the folder")
        if not 0 < shard.tokens <= manifest.shard_size or shard.documents > shard.tokens:
            raise ValueError(f"{shard.file} cannot hold {shard.tokens} tokens and {shard.documents} documents")
        if recipe and not all(at and at.file < len(recipe.source.files) for at in (shard.cursor, shard.end)):
            raise ValueError(f"{shard.file} has no cursor into the source")
    if len({shard.file for shard in manifest.shards}) < len(manifest.shards):
        raise ValueError("a shard is listed twice")
    if recipe and not (is_inside(recipe.prefix) and "/" not in recipe.prefix):
        raise ValueError(f"the prefix {recipe.prefix!r} reaches outside the folder")
    if recipe and not (manifest.shard_size and manifest.tokenizer and manifest.vocab_size and recipe.source.files):
        raise ValueError("the recipe is incomplete")
    if recipe and (manifest.delimiter is None or manifest.format == "raw"):
        raise ValueError("the recipe has no delimiter, or a format that sharder does not build")


def save(folder: Path, manifest: Manifest) -> None:
    manifest.generation += 1
    totals = {
        "total_tokens": manifest.total_tokens,
        "total_documents": sum(shard.documents for shard in manifest.shards),
        "skipped": manifest.skipped,
    }
    head = {"version": VERSION, "status": manifest.status} | totals | vars(manifest)
    keys = "".join(f' "{key}": {records.dumps(value)},\n' for key, value in head.items() if key != "shards")
    shards = ",".join(f"\n  {records.dumps(shard)}" for shard in manifest.shards)
    with files.writing(folder, NAME) as file:
        file.write(f'{{\n{keys} "shards": [{shards}\n ]\n}}\n'.encode())
    files.patiently(lambda: (folder / JOURNAL).unlink(missing_ok=True))


class Recorder:
    """Makes each shard's record durable at once.

    Rewriting the manifest for every shard takes quadratic time. So once it is long, records go to a journal
    whenever rewriting would take more than a twentieth of the run.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.journaling = True
        self._save_due = 0.0

    def record(self, number: int, shard: Shard) -> None:
        self.manifest.put(number, shard)
        started = time.monotonic()
        if len(self.manifest.shards) <= 200 or started >= self._save_due or not self.journaling:
            save(self.folder, self.manifest)
            self._save_due = started + 20 * (time.monotonic() - started)
            return
        with (self.folder / JOURNAL).open("ab") as file:
            file.write(records.dumps(_Entry(self.manifest.generation, number, shard)).encode() + b"\n")
            files.sync(file)
