"""The Loader: batches as a pure function of the seed and the position.

The position counts the rows that all ranks together have had, and is all that moves. The mixture (mixture.py) says
which folder serves each position, and that folder's track (track.py) finds and reads the row.
"""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.options import Number, whole_number
from sharder.reading import ranks, tensors
from sharder.reading import state as states
from sharder.reading.mixture import FolderName, Mixture, Weights
from sharder.reading.once import one_pass
from sharder.reading.order import Settings, truth_value
from sharder.reading.stream import parse_split
from sharder.reading.tensors import Array, Batch
from sharder.safe_text import get_logger
from sharder.units import parse_optional_count

if TYPE_CHECKING:
    import torch

log = get_logger(__name__)


class Loader:
    """An endless run of `(x, y)` batches, each int64 of shape (batch_size, seq_len), with y one token ahead of x.

    `path` is a folder of shards, or a dict of folders and their weights in a mix. `batch_size` is per rank. `rank` and
    `world_size` default to those of torch.distributed, or else to torchrun's variables. The train split is shuffled
    and val is not, unless `shuffle` says otherwise; `shuffle_group=K` shuffles within K shards at a time. `pack=True`
    fills the rows with whole documents where it can. With a `device` such as "cpu" or "cuda", batches are torch tensors
    there. Each shard must have matched its hash on this machine once, unless `verify` is False.

    A pickled or forked copy goes on by itself from the same position.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Weights,
        batch_size: int,
        seq_len: int,
        split: str = "train",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle: bool | None = None,
        shuffle_group: int | None = None,
        pack: bool = False,
        device: "str | int | torch.device | None" = None,
        verify: bool = True,
    ) -> None:
        self._batch_size = whole_number(batch_size, "batch_size", 1)
        self._ranks = ranks.find_ranks(rank, world_size)
        self._split = parse_split(split)
        self._settings = Settings.checked(self._split, seq_len, seed, shuffle, shuffle_group, pack)
        self._device = device  # as it was given, so that "cuda" means whichever GPU is current at each batch
        self._device_type = tensors.device_type(device)
        self._mixture = Mixture(path, self._split, self._settings, verify=truth_value(verify, "verify"))
        self._position = 0
        self._has_dataset = False
        self._is_limit_shared = False  # whether all ranks are known to go through the same shards
        self._join_ranks()
        if not self._is_limit_shared:
            self._warn_if_ranks_may_differ()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if (num_workers := ranks.num_dataloader_workers()) > 1:
            _warn_once_of_workers(os.getpid(), num_workers)
        return self._take_batch()

    def _take_batch(self) -> Batch:
        self._join_ranks()
        batch = self._batch_at(self._position)
        next_position = self._position + self._ranks.world_size * self._batch_size
        self._expect(next_position)
        self._position = next_position  # last, so that a batch that failed can be asked for again
        for track in self._mixture.tracks:
            track.warn_once_of_repeats()
        return batch

    def batch(self, index: int) -> Batch:
        """This rank's batch number `index` from the start. The loader stays where it is."""
        self._join_ranks()
        return self._batch_at(whole_number(index, "index", 0) * self._ranks.world_size * self._batch_size)

    def _batch_at(self, position: int) -> Batch:
        start = position + self._ranks.rank * self._batch_size
        both = np.empty((2, self._batch_size, self._settings.seq_len), np.int64)
        both[0], both[1] = self._mixture.read(range(start, start + self._batch_size))
        return self._deliver(both)

    def _deliver(self, both: NDArray[np.int64]) -> Batch:
        moved = tensors.move(both, self._device, is_cuda=self._device_type == "cuda")
        return moved[0], moved[1]

    def _expect(self, position: int) -> None:
        for track, own in self._mixture.tracks_in_use_at(position + self._ranks.rank * self._batch_size):
            track.expect(own)

    def once(self, max_tokens: Number | None = None, ignore_index: int = -100) -> Iterator[Batch]:
        """One pass, in which each token after the split's first is a target exactly once over all ranks.

        The rows are plain windows in their stored order, whatever the seed, shuffle and packing, so that the summed
        loss can be compared between runs. All ranks take equal steps, and padding has the target `ignore_index`.
        `max_tokens` keeps to the first that many targets; the folders of a mix share them equally. The loader stays
        where it is.
        """
        max_targets = parse_optional_count(max_tokens, "max_tokens", 1)
        ignore_index = whole_number(ignore_index, "ignore_index", -(2**31))
        self._join_ranks()
        shape = (self._batch_size, self._settings.seq_len)
        return map(self._deliver, one_pass(self._mixture.tracks, self._ranks, shape, max_targets, ignore_index))

    def set_weights(self, weights: Weights) -> None:
        """Change the mix from the next batch on. Call it on every rank at the same step.

        It needs a weight for each of the loader's folders, and 0 pauses one. Each folder keeps its place, and the state
        remembers the change. Weights that hold already change nothing.
        """
        before = self._mixture.schedule
        self._mixture.set_weights(self._position, weights)
        if self._has_dataset and self._mixture.schedule is not before:
            log.warning(
                "set_weights does not reach a pass over as_dataset() that has begun, which reads from a copy. To "
                "change the mix during training, take the batches from the Loader itself."
            )

    def _join_ranks(self) -> None:
        """torch.distributed may be initialised after the loader is made, so every use begins with this."""
        if not ranks.is_distributed():
            return
        if self._ranks.is_provisional:
            self._ranks = ranks.find_ranks(None, None)
        if not self._is_limit_shared and self._ranks.world_size > 1 and ranks.can_agree():
            pairs = self._mixture.tracks_at(self._position)
            self._mixture.tracks = [track.agreed_with_other_ranks(position) for track, position in pairs]
            self._is_limit_shared = True

    def _warn_if_ranks_may_differ(self) -> None:
        if self._ranks.world_size == 1 or self._settings.group_size is not None:
            return
        for track in self._mixture.tracks:
            if track.stream.is_unfinished and track.stream.ledger.last_run.is_running:
                log.warning(
                    "Ranks that open %s at different moments while it grows get overlapping windows. Initialise "
                    "torch.distributed before the first batch, so that they can agree; or pass shuffle_group.",
                    track.stream.folder,
                )

    @property
    def epoch(self) -> int:
        """How many times the data has been served in full; in a mix, the data that is repeated least."""
        return min(track.epoch_at(own) for track, own in self._mixture.tracks_in_use_at(self._position))

    @property
    def epochs(self) -> dict[FolderName, float]:
        """How many times each folder has been served, as a fraction, under the name that it was given by."""
        passes = [track.passes_at(own) for track, own in self._mixture.tracks_at(self._position)]
        return dict(zip(self._mixture.names, passes, strict=True))

    @property
    def vocab_size(self) -> int:
        """The highest id of the folder's tokenizer, plus one."""
        stream = self._mixture.tracks[0].stream
        if stream.manifest.vocab_size is None:
            raise SharderError(
                f"The vocabulary of {stream.folder} is unknown. Run `sharder adopt` on it with --vocab-size."
            )
        return stream.manifest.vocab_size

    def reset(self) -> None:
        """Go back to the first batch, and to the weights that the loader was opened with."""
        self._position = 0
        self._mixture.reset()

    def state_dict(self) -> dict[str, object]:
        """A small JSON-ready dict, the same on every rank."""
        self._join_ranks()
        return states.to_dict(self._mixture.state_at(self._position))

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Go on with exactly the next rows, whatever the batch size and world size were."""
        saved = states.from_dict(state)
        self._mixture.restore(saved)
        self._position = saved.position
        # The state of a whole-split shuffle says which shards, for the folders that it knows.
        self._is_limit_shared = self._settings.group_size is None and len(saved.data) == len(self._mixture.tracks)
        self._join_ranks()
        self._expect(self._position)

    def as_dataset(self) -> "torch.utils.data.IterableDataset[Batch]":
        """This loader's batches, in order, for torch's DataLoader with `batch_size=None` and any number of workers.

        Each pass begins where the loader stands, and does not move it. To resume, use torchdata's StatefulDataLoader.
        """
        tensors.import_torch("as_dataset()")
        from sharder.reading.dataset import LoaderDataset

        self._join_ranks()
        self._has_dataset = True
        return LoaderDataset(self, warn_of_second_pass=self._split == "train", is_on_cpu=self._device_type == "cpu")

    def __getstate__(self) -> dict[str, object]:
        self._join_ranks()  # which a spawned worker could not
        return vars(self)

    def positions(self, x: Array) -> Array:
        """Each token's position in its document, counted afresh in each row: int64, like `x`."""
        return tensors.positions(self._document_starts(x))

    def cu_seqlens(self, x: Array, size: int | None = None) -> Array:
        """Where each document begins in `x.flatten()`, then its length: int32, for variable-length attention.

        `size` fixes the number of entries by repeating the last, so that torch.compile meets one shape.
        """
        if size is not None:
            size = whole_number(size, "size", 2)
        return tensors.cu_seqlens(self._document_starts(x), size)

    def _document_starts(self, x: Array) -> Array:
        stream = self._mixture.tracks[0].stream
        if stream.manifest.delimiter is None:
            raise SharderError(
                f"The delimiter of {stream.folder} is unknown. Run `sharder adopt` on it with --delimiter."
            )
        # Packing cuts before each delimiter, also where the folder has it after its document.
        delimiter_first = stream.manifest.delimiter_first or self._settings.pack
        return tensors.document_starts(x, stream.manifest.delimiter, delimiter_first)


@cache
def _warn_once_of_workers(process_id: int, num_workers: int) -> None:
    log.warning(
        "A Loader is being iterated in one of %d DataLoader workers. Each has its own copy, so every batch is served "
        "%d times. Give the DataLoader loader.as_dataset() instead.",
        num_workers,
        num_workers,
    )
