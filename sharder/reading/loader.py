"""The Loader: batches as a pure function of the seed and the position.

This is its public face. batches.py keeps the position, the mixture (mixture.py) says which folder serves each position,
and that folder's track (track.py) finds and reads the row.
"""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from sharder.errors import SharderError, UsageError
from sharder.options import Number, choice, whole_number
from sharder.reading import ranks, tensors
from sharder.reading import state as states
from sharder.reading.batches import Batches
from sharder.reading.callers import Caller, find_caller
from sharder.reading.mixture import ANOTHER_SEQ_LEN, FolderName, Mixture, Weights
from sharder.reading.order import Settings, truth_value
from sharder.reading.stream import parse_split
from sharder.reading.tensors import Array, Batch
from sharder.units import parse_optional_count

if TYPE_CHECKING:
    import torch

    from sharder.reading.passes import Passes

# The arguments that hold for the loader's whole life.
_FIXED = ("path", "split", "rank", "world_size", "seed", "shuffle", "shuffle_group", "pack", "device", "verify")


class Loader:
    """An endless run of `(x, y)` batches, each int64 of shape (batch_size, seq_len), with y one token ahead of x.

    `path` is a folder of shards, or a dict of folders and their weights in a mix. `batch_size` is per rank. `rank` and
    `world_size` default to those of torch.distributed or JAX, or else to torchrun's variables. The train split is
    shuffled and val is not, unless `shuffle` says otherwise; `shuffle_group=K` shuffles within K shards at a time.
    `pack=True` fills the rows with whole documents where it can. With a `device` such as "cpu" or "cuda", batches are
    torch tensors there. Each shard must have matched its hash on this machine once, unless `verify` is False.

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
        batch_size = whole_number(batch_size, "batch_size", 1)
        own_ranks = ranks.find_ranks(rank, world_size)
        split = parse_split(split)
        settings = Settings.checked(split, seq_len, seed, shuffle, shuffle_group, pack)
        tensors.device_type(device)  # a wrong one is better found before the shards are hashed
        self._mixture = Mixture(path, split, settings, verify=truth_value(verify, "verify"))
        self._batches = Batches(self._mixture, split, own_ranks, batch_size, device)
        self._passes: Passes | None = None  # once there is a data set

    def __iter__(self) -> Self:
        self._batches.take_back_what_was_read_ahead()
        return self

    def __next__(self) -> Batch:
        caller = find_caller()
        self._refuse_own_data_set(caller)
        return self._batches.deliver(self._batches.take(caller))

    def _refuse_own_data_set(self, caller: Caller) -> None:
        """Where that would repeat or lose batches. The data set of `as_dataset` does neither."""
        own_ranks = self._batches.ranks.confirmed()
        ranks.refuse_copies_in_workers(own_ranks, was_made_here=self._batches.process_id == os.getpid())
        if caller.num_sharing > 1 and own_ranks.world_size > 1:
            raise UsageError(
                "accelerate shares this data set out, and its Loader has done that already, so rows would be lost. "
                "Prepare loader.as_dataset() instead; or make the Loader with rank=0, world_size=1."
            )

    def batch(self, index: int) -> Batch:
        """This rank's batch number `index` from the start, at the present batch size. The loader stays where it is."""
        return self._batches.deliver(self._batches.numbered(whole_number(index, "index", 0)))

    def once(self, max_tokens: Number | None = None, ignore_index: int = -100) -> Iterator[Batch]:
        """One pass, in which each token after the split's first is a target exactly once over all ranks.

        The rows are plain windows in their stored order, whatever the seed, shuffle and packing, so that the summed
        loss can be compared between runs. All ranks take equal steps, and padding has the target `ignore_index`.
        `max_tokens` keeps to the first that many targets; the folders of a mix share them equally. The loader stays
        where it is.
        """
        max_targets = parse_optional_count(max_tokens, "max_tokens", 1)
        ignore_index = whole_number(ignore_index, "ignore_index", -(2**31))
        self._refuse_own_data_set(find_caller())
        return map(self._batches.deliver, self._batches.once(max_targets, ignore_index))

    @property
    def batch_size(self) -> int:
        """Rows per rank. A new one holds from the next batch on: set it on every rank at the same step."""
        return self._batches.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        if (value := whole_number(value, "batch_size", 1)) != self.batch_size:
            self._prepare_change("batch_size")
            self._batches.batch_size = value

    @property
    def seq_len(self) -> int:
        return self._mixture.settings.seq_len

    @seq_len.setter
    def seq_len(self, value: int) -> None:
        if value != self.seq_len:
            raise UsageError(f"seq_len decides the order, so it cannot be changed. {ANOTHER_SEQ_LEN}")

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED:
            raise UsageError(f"A Loader's {name} cannot be changed. Open a new one with that argument.")
        super().__setattr__(name, value)

    def set_weights(self, weights: Weights) -> None:
        """Change the mix from the next batch on. Call it on every rank at the same step.

        It needs a weight for each of the loader's folders, and 0 pauses one. Each folder keeps its place, and the state
        remembers the change. Weights that hold already change nothing.
        """
        schedule = self._mixture.schedule_with(self._batches.position, weights)
        if schedule is not self._mixture.schedule:
            self._prepare_change("set_weights")
            self._mixture.schedule = schedule

    def _prepare_change(self, name: str) -> None:
        caller = self._batches.caller
        if caller.is_one_ahead or caller.is_accelerate or (self._passes and self._passes.are_beyond(self._batches)):
            raise UsageError(
                f"{name} cannot hold from the next batch on, because that has been read already: by a DataLoader's "
                "worker, accelerate or Lightning. Take the batches yourself, with next(loader)."
            )
        self._end_passes()

    def _end_passes(self) -> None:
        if self._passes:
            self._passes.note_change(self._batches)

    @property
    def epoch(self) -> int:
        """How many times the data has been served in full; in a mix, the data that is repeated least."""
        return min(track.epoch_at(own) for track, own in self._mixture.tracks_in_use_at(self._position_known()))

    @property
    def epochs(self) -> dict[FolderName, float]:
        """How many times each folder has been served, as a fraction, under the name that it was given by."""
        passes = [track.passes_at(own) for track, own in self._mixture.tracks_at(self._position_known())]
        return dict(zip(self._mixture.names, passes, strict=True))

    def _position_known(self) -> int:
        """That of a pass over the data set, if it has come further."""
        return max(self._batches.position, self._passes.reached(self._batches) if self._passes else 0)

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
        self._batches.move_to(0)
        self._mixture.reset()
        self._end_passes()

    def state_dict(self) -> dict[str, object]:
        """A small JSON-ready dict, the same on every rank."""
        if self._passes:
            self._passes.refuse_stale_state(self._batches)
        return states.to_dict(self._batches.state())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Go on with exactly the next rows, whatever the batch size and world size were."""
        self._batches.restore(states.from_dict(state))
        self._end_passes()

    def as_dataset(self, format: str = "xy") -> "torch.utils.data.IterableDataset[Any]":
        """This loader's batches, in order, for torch's DataLoader with `batch_size=None` and any number of workers.

        With `format="hf"` it gives their rows, as dicts of `input_ids`, `labels` and `position_ids`, for transformers'
        Trainer. Under accelerate, each rank gets the rows that it would get without.
        """
        tensors.import_torch("as_dataset()")
        from sharder.reading.dataset import FORMATS, LoaderDataset
        from sharder.reading.passes import Passes

        self._batches.settle()
        self._passes = self._passes or Passes()
        return LoaderDataset(self._batches, self._passes, choice(format, "format", FORMATS))

    def positions(self, x: "ArrayLike | torch.Tensor") -> Array:
        """Each token's position in its document, counted afresh in each row: int64, and a tensor if `x` is one."""
        return tensors.positions(self._batches.document_starts(tensors.as_ids(x)))

    def cu_seqlens(self, x: "ArrayLike | torch.Tensor", size: int | None = None) -> Array:
        """Where each document begins in `x.flatten()`, then its length: int32, for variable-length attention.

        `size` fixes the number of entries by repeating the last, so that torch.compile meets one shape, and nothing
        waits for the GPU.
        """
        if size is not None:
            size = whole_number(size, "size", 2)
        return tensors.cu_seqlens(self._batches.document_starts(tensors.as_ids(x)), size)
