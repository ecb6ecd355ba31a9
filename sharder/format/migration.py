"""Convert the records of version 1 and version 2 folders to the current ones. The next save writes version 3."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sharder.format import records
from sharder.format.manifest import (
    PRIVATE_FOLDER,
    LastRun,
    LocalState,
    Manifest,
    RunOptions,
    Shard,
    check_manifest,
    parse_manifest,
)

_JOURNAL = f"{PRIVATE_FOLDER}/journal"
_DISTRUST = "so the shards of this run cannot be trusted"
_TIKTOKEN = re.compile(r"gpt2|[a-z]+\d+k_[a-z]+")


@dataclass(frozen=True)
class _OldKeys:
    """Those that were not about the data."""

    status: Literal["building", "stopped", "complete"]
    max_shards: int | None = None
    max_disk: int | None = None
    workers: int | None = None
    error: str | None = None
    generation: int = 0


@dataclass(frozen=True)
class _JournalEntry:
    generation: int  # of the saved manifest that it adds to
    number: int
    shard: Shard


def migrate(folder: Path | None, content: dict[str, object]) -> tuple[Manifest, LocalState]:
    old = records.load(_OldKeys, content)
    manifest = parse_manifest(content | {"status": "complete" if old.status == "complete" else "stopped"})
    if folder:
        _add_journal(folder, manifest, old.generation)
    if old.error and _DISTRUST in old.error:
        manifest.distrust = old.error
    has_own_delimiter = manifest.recipe is None or manifest.recipe.delimiter is None
    if (
        manifest.eos is None
        and has_own_delimiter
        and manifest.tokenizer
        and _TIKTOKEN.fullmatch(manifest.tokenizer.name)
    ):
        manifest.eos = manifest.delimiter  # <|endoftext|>, which is both
    if (recipe := manifest.recipe) is None:
        return manifest, LocalState(None, LastRun())
    manifest.needs_trial = bool(manifest.shards)  # those versions read some files differently
    source = recipe.source
    if source.kind == "local" and not source.names:  # one path can be told by where it led
        source = replace(
            source, names=(str(Path(source.root, source.files[0].path if len(source.files) == 1 else "")),)
        )
    manifest.recipe = replace(recipe, source=source, reading=recipe.reading.as_recorded())
    options = RunOptions(old.max_shards, recipe.reading.on_error, old.workers)
    return manifest, LocalState(old.max_disk, LastRun(options, old.status == "building", old.error))


def _add_journal(folder: Path, manifest: Manifest, generation: int) -> None:
    """A build that was killed has its last records there, a line each. A line without an end was torn by the kill."""
    if not (folder / _JOURNAL).exists():
        return
    for line_number, line in enumerate((folder / _JOURNAL).read_bytes().split(b"\n")[:-1], 1):
        try:
            entry = records.load(_JournalEntry, json.loads(line))
        except ValueError as error:
            raise ValueError(f"line {line_number} of {_JOURNAL}, which belongs to it, is not whole ({error})") from None
        if (entry.generation, entry.number) == (generation, len(manifest.shards)):
            manifest.shards.append(entry.shard)
    check_manifest(manifest)
