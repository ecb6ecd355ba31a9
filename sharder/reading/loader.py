"""The Loader: batches as a pure function of (seed, position)."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from sharder.errors import SharderError, UsageError
from sharder.folder import records
from sharder.reading import mixing, tensors
from sharder.reading.shards import whole_number
from sharder.reading.track import Settings, Track, TrackState, open_track

_STATE_VERSION = 1


@dataclass(frozen=True)
class _State:
    version: int
    position: int
    settings: Settings
    data: tuple[TrackState, ...]


def _from_environment(value: int | None, name: str, otherwise: int) -> int | str:
    text = os.environ.get(name, "").strip()
    return value if value is not None else int(text) if text.isdecimal() else text or otherwise


class Loader:
    """An endless run of `(x, y)` batches, each int64 of shape (batch_size, seq_len), with y one token ahead of x.

    `path` is a folder of shards, or a dict of folders and their weights in a mix. `batch_size` is per rank, and
    `rank` and `world_size` default to torchrun's variables. The train split is shuffled and val is not, unless
    `shuffle` says otherwise; `shuffle_group=K` shuffles within K shards at a time. With a `device` such as "cpu"
    or "cuda", batches are torch tensors there.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Mapping[Any, float],
        batch_size: int,
        seq_len: int,
        split: str = "train",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle: bool | None = None,
        shuffle_group: int | None = None,
        device: Any = None,
    ) -> None:
        self._batch_size = whole_number(batch_size, "batch_size", 1)
        self._world_size = whole_number(_from_environment(world_size, "WORLD_SIZE", 1), "world_size", 1)
        # One rank of a larger job may ask for all the data, as for validation.
        self._rank = whole_number(_from_environment(0 if world_size == 1 and not rank else rank, "RANK", 0), "rank", 0)
        if self._rank >= self._world_size:
            raise UsageError(f"rank must be from 0 to {self._world_size - 1} with this world_size; got {self._rank}.")
        self._settings = Settings.checked(split, seq_len, seed, shuffle, shuffle_group)
        self._to_device = tensors.mover(device)
        mix = path if isinstance(path, Mapping) else {path: 1}
        self._weights = mixing.whole_weights(list(mix.values()))
        self._tracks = [open_track(folder, split, self._settings, len(mix)) for folder in mix]
        for one, other in pairwise(self._tracks):
            _check_same_tokenizer(one, other)
        self._position = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Any]:
        batch = self._batch_at(self._position)
        self._position += self._world_size * self._batch_size
        for track, count in self._served():
            track.served(count)
        self._expect()
        return batch

    def _expect(self) -> None:
        own_start = self._position + self._rank * self._batch_size
        for track, count in zip(self._tracks, mixing.counts(self._weights, own_start), strict=True):
            track.expect(count)

    def batch(self, index: int) -> tuple[Any, Any]:
        """This rank's batch number `index` from the start. The loader stays where it is."""
        return self._batch_at(whole_number(index, "index", 0) * self._world_size * self._batch_size)

    def _served(self) -> list[tuple[Track, int]]:
        return list(zip(self._tracks, mixing.counts(self._weights, self._position), strict=True))

    def _batch_at(self, position: int) -> tuple[Any, Any]:
        start = position + self._rank * self._batch_size
        positions = range(start, start + self._batch_size)
        if len(self._tracks) == 1:
            pieces = self._tracks[0].read(positions)
        else:
            spans = map(range, *(mixing.counts(self._weights, end) for end in (positions.start, positions.stop)))
            each = [iter(track.read(span)) for track, span in zip(self._tracks, spans, strict=True)]
            pieces = [next(each[turn]) for turn in mixing.turns(self._weights, positions)]
        windows = np.frombuffer(b"".join(pieces), self._tracks[0].stream.dtype).reshape(self._batch_size, -1)
        both = np.empty((2, self._batch_size, self._settings.seq_len), np.int64)
        both[0], both[1] = windows[:, :-1], windows[:, 1:]
        moved = self._to_device(both)
        return moved[0], moved[1]

    @property
    def epoch(self) -> int:
        """How many times the data has been served in full; in a mix, the data that is repeated least."""
        for track, count in self._served():
            track.settle(count)
        return min(track.order.group(count).epoch for track, count in self._served())

    def reset(self) -> None:
        """Go back to the first batch."""
        self._position = 0
        for track in self._tracks:
            track.reset()

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-ready dict, the same on every rank."""
        data = tuple(
            track.state(count, weight) for (track, count), weight in zip(self._served(), self._weights, strict=True)
        )
        return dict(json.loads(records.dumps(_State(_STATE_VERSION, self._position, self._settings, data))))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with exactly the next windows, whatever the batch size and world size were."""
        saved = _parse_state(state)
        for name, value in vars(saved.settings).items():
            if value != (now := getattr(self._settings, name)):
                raise SharderError(
                    f"The state was saved with {name}={value}, and this loader has {name}={now}. Use the same."
                )
        if (weights := [each.weight for each in saved.data]) != self._weights:
            was, now = (":".join(map(str, each)) for each in (weights, self._weights))
            raise SharderError(
                f"The state was saved with folders mixed {was}, and this loader has {now}. Use the same mix."
            )
        streams = [track.check(each) for track, each in zip(self._tracks, saved.data, strict=True)]
        self._position = saved.position
        for (track, count), each, stream in zip(self._served(), saved.data, streams, strict=True):
            track.restore(each, count, stream)
        self._expect()

    def positions(self, x: Any) -> Any:
        """Each token's position in its document, counted afresh in each row: int64, like `x`."""
        return tensors.positions(self._document_starts(x))

    def cu_seqlens(self, x: Any) -> Any:
        """Where each document begins in `x.flatten()`, then its length: int32, for variable-length attention."""
        return tensors.cu_seqlens(self._document_starts(x))

    def _document_starts(self, x: Any) -> Any:
        stream = self._tracks[0].stream
        if stream.manifest.delimiter is None:
            raise SharderError(
                f"The delimiter of {stream.folder} is unknown. Run `sharder adopt` on it with --delimiter."
            )
        return tensors.document_starts(x, stream.manifest.delimiter, stream.manifest.delimiter_first)


def _parse_state(state: Mapping[str, Any]) -> _State:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > _STATE_VERSION:
        raise SharderError(
            f"The state has version {version}, and this sharder reads up to {_STATE_VERSION}. Upgrade it."
        )
    try:
        saved = records.load(_State, dict(state) if version else state)
        for each in saved.data:
            steps = [(0, 0), *((growth.position, growth.shards) for growth in each.growths)]
            if not each.shards or any(
                a[0] > b[0] or not b[0] or not a[1] < b[1] <= each.shards for a, b in pairwise(steps)
            ):
                raise ValueError("its shard counts do not fit together")
    except ValueError as error:
        raise UsageError(f"This is no loader state: {error}. Pass what state_dict() returned.") from None
    return saved


def _check_same_tokenizer(one: Track, other: Track) -> None:
    def described(track: Track) -> tuple[object, ...]:
        manifest = track.stream.manifest
        return (
            manifest.tokenizer and manifest.tokenizer.sha256,
            manifest.dtype,
            manifest.delimiter,
            manifest.delimiter_first,
        )

    def named(track: Track) -> str:
        manifest = track.stream.manifest
        name = manifest.tokenizer.name if manifest.tokenizer else "an unknown tokenizer"
        side = "before" if manifest.delimiter_first else "after"
        return (
            f"{track.stream.folder} has {name} ({manifest.dtype}, delimiter {manifest.delimiter} {side} each document)"
        )

    if described(one) != described(other):
        raise SharderError(f"These cannot be mixed: {named(one)}, and {named(other)}. Build both with one --tokenizer.")
