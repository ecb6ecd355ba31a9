"""What `Loader.state_dict()` holds. It is a released format (docs/reference/format.md).

Its shape follows from torch.distributed.checkpoint, which loads just the keys that a fresh loader's state has, and
fails if one of them was not saved. It makes keys of the dicts in a list, and takes a tuple as one value. Therefore:

- What a run gains on its way, growths and changes of weight, goes into a key of version 1, as a tuple.
- A loader that lacks `pack` or a folder is never given those keys, and would take the state for its own. So each
  digest, which it is given, also names the number of folders and the packing.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import pairwise

from sharder.errors import SharderError, UsageError
from sharder.format import records
from sharder.loader.order import Growth, Phase, Schedule, Settings

VERSION = 2
_DIGEST = re.compile(r"(?P<digest>\S*)(?: folders=(?P<folders>\d+))?(?: packed=(?P<delimiter>\d+))?")


@dataclass(frozen=True)
class ReaderState:
    """One folder's part."""

    first: str  # a digest of the first shard
    shards: int  # how many the order has relied on so far
    digest: str  # of those
    growths: tuple[Growth, ...]


@dataclass(frozen=True)
class State:
    """All that a loader needs to go on."""

    position: int
    settings: Settings
    schedule: Schedule
    data: tuple[ReaderState, ...]
    packing_delimiter: int | None  # adopting a folder again can change it, and with it the rows


@dataclass(frozen=True)
class _WeightFrom:
    """One folder's weight from a position on."""

    position: int
    weight: int


@dataclass(frozen=True)
class _Saved:
    """The keys of the dict, but for the folders' weights."""

    version: int
    position: int
    settings: Settings
    data: tuple[ReaderState, ...]


def to_dict(state: State) -> dict[str, object]:
    settings = asdict(state.settings)
    if not state.settings.pack:
        del settings["pack"]
    return {
        "version": VERSION,
        "position": state.position,
        "settings": settings,
        "data": [_reader_to_dict(state, number) for number in range(len(state.data))],
    }


def _reader_to_dict(state: State, number: int) -> dict[str, object]:
    reader = state.data[number]
    weights = tuple(asdict(_WeightFrom(phase.position, phase.weights[number])) for phase in state.schedule.phases)
    digest = f"{reader.digest} folders={len(state.data)}"
    if state.settings.pack:
        digest += f" packed={state.packing_delimiter}"
    return {
        "weight": weights if len(weights) > 1 else weights[0]["weight"],
        "first": reader.first,
        "shards": reader.shards,
        "digest": digest,
        "growths": tuple(map(asdict, reader.growths)) if reader.growths else [],  # none are a list, as in JSON
    }


def from_dict(content: object) -> State:
    if not isinstance(content, Mapping):
        raise UsageError(f"This is no loader state: it is {content!r:.40}. Pass what state_dict() returned.")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise SharderError(f"The state has version {version}, and this sharder reads up to {VERSION}. Upgrade it.")
    try:
        saved = records.load(_Saved, dict(content))
        if saved.version < 1:
            raise ValueError("it has no valid version")
        for reader in saved.data:
            _check_counts(reader)
        schedule = _schedule_of([_weights_in(reader.get("weight")) for reader in content["data"]])
        marks = _DIGEST.fullmatch(saved.data[0].digest)
        if marks is None:
            raise ValueError("its digest is not one")
    except ValueError as error:
        raise UsageError(f"This is no loader state: {error}. Pass what state_dict() returned.") from None
    if marks["folders"] and int(marks["folders"]) != len(saved.data):
        raise SharderError(
            f"The state was saved with {marks['folders']} folders, and only {len(saved.data)} of them have been "
            "loaded. Open the loader with all of them."
        )
    delimiter = int(marks["delimiter"]) if marks["delimiter"] else None
    settings = replace(saved.settings, pack=delimiter is not None)
    data = tuple(replace(reader, digest=reader.digest.partition(" ")[0]) for reader in saved.data)
    return State(saved.position, settings, schedule, data, delimiter)


def _weights_in(weight: object) -> list[_WeightFrom]:
    if isinstance(weight, list | tuple):
        return [records.load(_WeightFrom, each) for each in weight]
    return [records.load(_WeightFrom, {"position": 0, "weight": weight})]


def _schedule_of(weights_by_folder: list[list[_WeightFrom]]) -> Schedule:
    if not weights_by_folder or not weights_by_folder[0]:
        raise ValueError("it has no folder with a weight")
    positions = [each.position for each in weights_by_folder[0]]
    are_alike = all([each.position for each in weights] == positions for weights in weights_by_folder)
    if not are_alike or positions[0] != 0 or positions != sorted(positions):
        raise ValueError("its changes of weight do not fit together")
    phases = [
        Phase(position, tuple(weights[number].weight for weights in weights_by_folder))
        for number, position in enumerate(positions)
    ]
    if not all(any(phase.weights) for phase in phases):
        raise ValueError("all its weights are 0")
    return Schedule(phases)


def _check_counts(reader: ReaderState) -> None:
    positions = [1, *(growth.position for growth in reader.growths)]
    lengths = [1, *(growth.shards for growth in reader.growths), reader.shards]
    if any(before > after for before, after in (*pairwise(positions), *pairwise(lengths))):
        raise ValueError("its shard counts do not fit together")
