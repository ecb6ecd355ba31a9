"""What `info` says of a folder beside its manifest: which shards are there, and what decides its data."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sharder import units
from sharder.errors import SharderError
from sharder.folder import ledger
from sharder.folder.manifest import Chosen, Manifest, Shard
from sharder.reading.stream import Stream
from sharder.terminal import opening_words
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.tokenizer import load_folder_tokenizer

ShardState = Literal["present", "evicted", "lost"]

_OPENING_TOKENS = 400


@dataclass(frozen=True)
class Info:
    manifest: Manifest
    states: list[ShardState]  # of its shards
    chosen: Chosen


def info(folder: Path) -> Info:
    manifest = ledger.load(folder)
    return Info(manifest, _states(folder, manifest), _chosen_for(folder, manifest))


def _states(folder: Path, manifest: Manifest) -> list[ShardState]:
    states = [_state(folder, shard) for shard in manifest.shards]
    if "lost" in states and manifest.max_disk:  # a builder may have evicted it since the manifest was read
        shards_now = ledger.load(folder).shards
        return [_state(folder, shards_now[at]) if state == "lost" else state for at, state in enumerate(states)]
    return states


def _state(folder: Path, shard: Shard) -> ShardState:
    if shard.evicted:
        return "evicted"
    return "present" if (folder / shard.file).exists() else "lost"


def _chosen_for(folder: Path, manifest: Manifest) -> Chosen:
    """As recorded, or else as far as the tokenizer and the first shard show it."""
    if manifest.chosen:
        return manifest.chosen
    column = units.some(manifest.recipe.reading.column) if manifest.recipe else None
    delimiter = opening = None
    if manifest.tokenizer and manifest.delimiter is not None:
        with suppress(SharderError):  # `info` also describes a folder that has lost files
            decode = load_reference(load_folder_tokenizer(folder, manifest)).decode
            delimiter = decode([manifest.delimiter])
            if manifest.shards:
                opening = opening_words(decode(_first_ids(folder, manifest)))
    return Chosen(column or None, delimiter, opening)


def _first_ids(folder: Path, manifest: Manifest) -> list[int]:
    """Of the first document that is not empty."""
    stream = Stream(folder, manifest, None)
    ids: list[int] = []
    for each in stream.read(0, min(_OPENING_TOKENS, manifest.shards[0].tokens)).tolist():
        if each != manifest.delimiter:
            ids.append(each)
        elif ids:
            break
    return ids
