"""The Loader: batches as a pure function of the seed and the position.

The position counts the windows that all ranks together have had, and is all that moves. mixing.py says which folder
serves each position, and that folder's track (track.py) finds and reads the window.
"""

import logging
import os
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from sharder.errors import SharderError
from sharder.options import whole_number
from sharder.reading import mixing, ranks, state, tensors
from sharder.reading.order import Settings
from sharder.reading.stream import Stream, parse_split
from sharder.reading.tensors import Array, Batch
from sharder.reading.track import TrackSpec, open_track
from sharder.units import parse_path

if TYPE_CHECKING:
    from pathlib import Path

    import torch

log = logging.getLogger(__name__)


class Loader:
    """An endless run of `(x, y)` batches, each int64 of shape (batch_size, seq_len), with y one token ahead of x.

    `path` is a folder of shards, or a dict of folders and their weights in a mix. `batch_size` is per rank. `rank` and
    `world_size` default to those of torch.distributed, or else to torchrun's variables. The train split is shuffled
    and val is not, unless `shuffle` says otherwise; `shuffle_group=K` shuffles within K shards at a time. With a
    `device` such as "cpu" or "cuda", batches are torch tensors there.

    A pickled or forked copy goes on by itself from the same position.
    """

    def __init__(
        self,
        path: "str | os.PathLike[str] | Mapping[str, float] | Mapping[Path, float]",
        batch_size: int,
        seq_len: int,
        split: str = "train",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle: bool | None = None,
        shuffle_group: int | None = None,
        device: "str | int | torch.device | None" = None,
    ) -> None:
        self._batch_size = whole_number(batch_size, "batch_size", 1)
        self._ranks = ranks.find_ranks(rank, world_size)
        self._split = parse_split(split)
        self._settings = Settings.checked(self._split, seq_len, seed, shuffle, shuffle_group)
        self._destination = tensors.destination(device)
        mix = dict(path) if isinstance(path, Mapping) else {path: 1.0}
        self._weights = mixing.whole_weights(list(mix.values()))
        folders = [parse_path(folder, "the folder").absolute() for folder in mix]
        self._tracks = [open_track(TrackSpec(folder, self._split, self._settings, len(mix))) for folder in folders]
        for one, other in pairwise(self._tracks):
            _check_same_tokenizer(one.stream, other.stream)
        self._position = 0
        self._is_limit_shared = False  # whether all ranks are known to go through the same shards
        self._join_ranks()
        if not self._is_limit_shared:
            self._warn_if_ranks_may_differ()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if (worker := ranks.dataloader_worker()) and worker.num_workers > 1:
            _warn_once_of_workers(os.getpid(), worker.num_workers)
        return self._take_batch()

    def _take_batch(self) -> Batch:
        self._join_ranks()
        batch = self._batch_at(self._position)
        next_position = self._position + self._ranks.world_size * self._batch_size
        self._expect(next_position)
        self._position = next_position  # last, so that a batch that failed can be asked for again
        for track in self._tracks:
            track.warn_once_of_repeats()
        return batch

    def batch(self, index: int) -> Batch:
        """This rank's batch number `index` from the start. The loader stays where it is."""
        self._join_ranks()
        return self._batch_at(whole_number(index, "index", 0) * self._ranks.world_size * self._batch_size)

    def _batch_at(self, position: int) -> Batch:
        start = position + self._ranks.rank * self._batch_size
        pieces = self._read(range(start, start + self._batch_size))
        windows = np.frombuffer(b"".join(pieces), self._tracks[0].stream.dtype).reshape(self._batch_size, -1)
        both = np.empty((2, self._batch_size, self._settings.seq_len), np.int64)
        both[0] = windows[:, :-1]
        both[1] = windows[:, 1:]
        moved = self._destination.move(both)
        return moved[0], moved[1]

    def _read(self, positions: range) -> list[bytes]:
        if len(self._tracks) == 1:
            return self._tracks[0].read(positions)
        starts = mixing.counts(self._weights, positions.start)
        stops = mixing.counts(self._weights, positions.stop)
        pieces = [
            iter(track.read(range(start, stop))) for track, start, stop in zip(self._tracks, starts, stops, strict=True)
        ]
        return [next(pieces[turn]) for turn in mixing.turns(self._weights, positions)]

    def _expect(self, position: int) -> None:
        own_start = position + self._ranks.rank * self._batch_size
        for track, count in zip(self._tracks, mixing.counts(self._weights, own_start), strict=True):
            track.expect(count)

    def _track_positions(self) -> list[int]:
        return mixing.counts(self._weights, self._position)

    def _join_ranks(self) -> None:
        """torch.distributed may be initialised after the loader is made, so every use begins with this."""
        if not ranks.is_distributed():
            return
        if self._ranks.is_provisional:
            self._ranks = ranks.find_ranks(None, None)
        if not self._is_limit_shared and self._ranks.world_size > 1 and ranks.can_agree():
            pairs = zip(self._tracks, self._track_positions(), strict=True)
            self._tracks = [track.agreed_with_other_ranks(position) for track, position in pairs]
            self._is_limit_shared = True

    def _warn_if_ranks_may_differ(self) -> None:
        if self._ranks.world_size == 1 or self._settings.group_size is not None:
            return
        for track in self._tracks:
            if track.stream.is_unfinished and track.stream.manifest.status == "building":
                log.warning(
                    "Ranks that open %s at different moments while it grows get overlapping windows. Initialise "
                    "torch.distributed before the first batch, so that they can agree; or pass shuffle_group.",
                    track.stream.folder,
                )

    @property
    def epoch(self) -> int:
        """How many times the data has been served in full; in a mix, the data that is repeated least."""
        pairs = zip(self._tracks, self._track_positions(), strict=True)
        return min(track.epoch_at(position) for track, position in pairs)

    def reset(self) -> None:
        """Go back to the first batch."""
        self._position = 0
        for track in self._tracks:
            track.forget_growths()

    def state_dict(self) -> dict[str, object]:
        """A small JSON-ready dict, the same on every rank."""
        self._join_ranks()
        parts = zip(self._tracks, self._track_positions(), self._weights, strict=True)
        data = tuple(track.state_at(position, weight) for track, position, weight in parts)
        return state.to_dict(state.State(state.VERSION, self._position, self._settings, data))

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Go on with exactly the next windows, whatever the batch size and world size were."""
        saved = self._parse_own_state(state)
        parts = zip(self._tracks, saved.data, mixing.counts(self._weights, saved.position), strict=True)
        self._tracks = [track.restored(track_state, position) for track, track_state, position in parts]
        self._position = saved.position
        self._is_limit_shared = self._settings.group_size is None  # the state of a whole-split shuffle says which
        self._join_ranks()
        self._expect(self._position)

    def _parse_own_state(self, content: Mapping[str, object]) -> state.State:
        saved = state.from_dict(content)
        for name, value in vars(saved.settings).items():
            if value != (now := getattr(self._settings, name)):
                raise SharderError(
                    f"The state was saved with {name}={value}, and this loader has {name}={now}. Use the same."
                )
        if (weights := [each.weight for each in saved.data]) != self._weights:
            raise SharderError(
                f"The state was saved with folders mixed {':'.join(map(str, weights))}, and this loader has "
                f"{':'.join(map(str, self._weights))}. Use the same mix."
            )
        return saved

    def as_dataset(self) -> "torch.utils.data.IterableDataset[Batch]":
        """This loader's batches, in order, for torch's DataLoader with `batch_size=None` and any number of workers.

        Each pass begins where the loader stands, and does not move it. To resume, use torchdata's StatefulDataLoader.
        """
        tensors.import_torch("as_dataset()")
        from sharder.reading.dataset import LoaderDataset

        self._join_ranks()
        return LoaderDataset(self, warn_of_second_pass=self._split == "train", is_on_cpu=self._destination.is_on_cpu)

    def __getstate__(self) -> dict[str, object]:
        self._join_ranks()  # which a spawned worker could not
        return vars(self)

    def positions(self, x: Array) -> Array:
        """Each token's position in its document, counted afresh in each row: int64, like `x`."""
        return tensors.positions(self._document_starts(x))

    def cu_seqlens(self, x: Array) -> Array:
        """Where each document begins in `x.flatten()`, then its length: int32, for variable-length attention."""
        return tensors.cu_seqlens(self._document_starts(x))

    def _document_starts(self, x: Array) -> Array:
        stream = self._tracks[0].stream
        if stream.manifest.delimiter is None:
            raise SharderError(
                f"The delimiter of {stream.folder} is unknown. Run `sharder adopt` on it with --delimiter."
            )
        return tensors.document_starts(x, stream.manifest.delimiter, stream.manifest.delimiter_first)


@cache
def _warn_once_of_workers(process_id: int, num_workers: int) -> None:
    log.warning(
        "A Loader is being iterated in one of %d DataLoader workers. Each has its own copy, so every batch is served "
        "%d times. Give the DataLoader loader.as_dataset() instead.",
        num_workers,
        num_workers,
    )


def _check_same_tokenizer(one: Stream, other: Stream) -> None:
    if _tokenizer_facts(one) != _tokenizer_facts(other):
        raise SharderError(
            f"These cannot be mixed: {_describe_tokenizer(one)}, and {_describe_tokenizer(other)}. "
            "Build both with one --tokenizer."
        )


def _tokenizer_facts(stream: Stream) -> tuple[object, ...]:
    manifest = stream.manifest
    sha256 = manifest.tokenizer.sha256 if manifest.tokenizer else None
    return sha256, manifest.dtype, manifest.delimiter, manifest.delimiter_first


def _describe_tokenizer(stream: Stream) -> str:
    manifest = stream.manifest
    name = manifest.tokenizer.name if manifest.tokenizer else "an unknown tokenizer"
    side = "before" if manifest.delimiter_first else "after"
    return f"{stream.folder} has {name} ({manifest.dtype}, delimiter {manifest.delimiter} {side} each document)"
