"""Convert the manifest of a version 1 or version 2 folder to the current format. The next save writes version 3."""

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
# The old versions stored this text in `error` when a folder failed the tokenizer check. It must match exactly.
_DISTRUST = "so the shards of this run cannot be trusted"
_TIKTOKEN = re.compile(r"gpt2|[a-z]+\d+k_[a-z]+")


@dataclass(frozen=True)
class _OldKeys:
    """Hold the keys of an old manifest that describe the run rather than the data."""

    status: Literal["building", "stopped", "complete"]
    max_shards: int | None = None
    max_disk: int | None = None
    workers: int | None = None
    error: str | None = None
    generation: int = 0


@dataclass(frozen=True)
class _JournalEntry:
    """Hold one line of the journal, in which the old versions recorded new shards between two saves."""

    generation: int  # The entry applies only to the saved manifest with this generation.
    number: int
    shard: Shard


def migrate(folder: Path | None, content: dict[str, object]) -> tuple[Manifest, LocalState]:
    """Convert the content of an old manifest to the current records. If `folder` is given, read its journal too."""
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
        manifest.eos = manifest.delimiter  # In tiktoken's encodings, <|endoftext|> is both the delimiter and EOS.
    if (recipe := manifest.recipe) is None:
        return manifest, LocalState(None, LastRun())
    manifest.needs_trial = bool(manifest.shards)  # The old versions read some files differently.
    source = recipe.source
    # The typed arguments were not recorded, so assume that the user named the only file, or else the root folder.
    if source.kind == "local" and not source.names:
        source = replace(
            source, names=(str(Path(source.root, source.files[0].path if len(source.files) == 1 else "")),)
        )
    manifest.recipe = replace(recipe, source=source, reading=recipe.reading.as_recorded())
    options = RunOptions(old.max_shards, recipe.reading.on_error, old.workers)
    return manifest, LocalState(old.max_disk, LastRun(options, old.status == "building", old.error))


def _add_journal(folder: Path, manifest: Manifest, generation: int) -> None:
    """Add the shards from the journal to the manifest.

    A build that was killed left its newest shards in the journal, one on each line. A last line without a line break is
    incomplete, and is ignored.
    """
    if not (folder / _JOURNAL).exists():
        return
    for line_number, line in enumerate((folder / _JOURNAL).read_bytes().split(b"\n")[:-1], 1):
        try:
            entry = records.load(_JournalEntry, json.loads(line))
        except ValueError as error:
            raise ValueError(f"line {line_number} of its journal, {_JOURNAL}, is not valid ({error})") from None
        if (entry.generation, entry.number) == (generation, len(manifest.shards)):
            manifest.shards.append(entry.shard)
    check_manifest(manifest)
