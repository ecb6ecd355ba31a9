"""What `Loader.state_dict()` holds. It is a released format (docs/format.md)."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from sharder.errors import SharderError, UsageError
from sharder.folder import records
from sharder.reading.groups import Growth
from sharder.reading.order import Settings

VERSION = 1


@dataclass(frozen=True)
class TrackState:
    """One folder's part."""

    weight: int
    first: str  # a digest of the first shard
    shards: int  # how many the order has relied on so far
    digest: str  # of those
    growths: tuple[Growth, ...]


@dataclass(frozen=True)
class State:
    version: int
    position: int
    settings: Settings
    data: tuple[TrackState, ...]


def to_dict(state: State) -> dict[str, object]:
    content = json.loads(records.dumps(state))
    for track in content["data"]:
        # torch.distributed.checkpoint loads only the keys that a fresh state has. It makes keys of the dicts in a
        # list, and takes a tuple as one value.
        if track["growths"]:
            track["growths"] = tuple(track["growths"])
    return dict(content)


def from_dict(content: object) -> State:
    if isinstance(content, Mapping):
        content = dict(content)
        version = content.get("version")
        if isinstance(version, int) and version > VERSION:
            raise SharderError(f"The state has version {version}, and this sharder reads up to {VERSION}. Upgrade it.")
    try:
        state = records.load(State, content)
        if state.version < 1:
            raise ValueError("it has no valid version")
        for track in state.data:
            _check_counts(track)
    except ValueError as error:
        raise UsageError(f"This is no loader state: {error}. Pass what state_dict() returned.") from None
    return state


def _check_counts(track: TrackState) -> None:
    positions = [1, *(growth.position for growth in track.growths)]
    lengths = [1, *(growth.shards for growth in track.growths), track.shards]
    if any(before > after for before, after in (*pairwise(positions), *pairwise(lengths))):
        raise ValueError("its shard counts do not fit together")
