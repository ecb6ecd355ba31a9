"""The Loader: batches as a pure function of the seed and the position.

The Loader checks its arguments, and refuses any use that would repeat or lose batches. Its mix keeps the position and
says which folder serves each row. That folder's reader then finds and reads the row.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from sharder.errors import SharderError, UsageError
from sharder.loader import ranks, tensors
from sharder.loader import state as states
from sharder.loader.frameworks import FRAMEWORK_MODULES, PLAIN_LOOP, find_caller, refuse_if_shared_out_again
from sharder.loader.mix import ANOTHER_SEQ_LEN, FolderName, Mix, Weights, XAndY
from sharder.loader.order import Settings, truth_value
from sharder.loader.stream import parse_split
from sharder.loader.tensors import Array, Batch
from sharder.options import Number, choice, whole_number
from sharder.units import parse_optional_count

if TYPE_CHECKING:
    import torch

    from sharder.loader.dataset import Passes

# The arguments that hold for the loader's whole life.
_FIXED = ("path", "split", "rank", "world_size", "seed", "shuffle", "shuffle_group", "pack", "device", "verify")
_USE_AS_DATASET = (
    "Give the DataLoader loader.as_dataset() itself, with a collate_fn for any changes of yours; or pass num_workers=0."
)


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
        verify = truth_value(verify, "verify")
        self._mix = Mix(path, split, settings, own_ranks, batch_size, device=device, verify=verify)
        self._process_id = os.getpid()
        self._passes: Passes | None = None  # once there is a data set

    def __iter__(self) -> Self:
        self._mix.take_back_what_was_read_ahead()
        return self

    def __next__(self) -> Batch:
        self._refuse_own_data_set(moves=True)
        self._refuse_if_left_behind("next(loader) would repeat batches")
        caller = PLAIN_LOOP if sys.modules.keys().isdisjoint(FRAMEWORK_MODULES) else find_caller()
        return self._mix.deliver(self._mix.take(caller))

    def _refuse_own_data_set(self, moves: bool) -> None:
        """Raise if the user has wrapped this loader in a data set that repeats or loses batches."""
        if moves and self._is_workers_copy():
            raise UsageError(f"This Loader is a DataLoader worker's copy, so batches would repeat. {_USE_AS_DATASET}")
        if self._mix.ranks.confirmed().world_size > 1:
            refuse_if_shared_out_again()

    def _is_workers_copy(self) -> bool:
        """Return whether this is a DataLoader worker, and the loader has other copies that serve the same rows."""
        num_workers = ranks.num_dataloader_workers()
        return num_workers > 1 or (num_workers == 1 and self._process_id != os.getpid())

    def _refuse_if_left_behind(self, harm: str) -> None:
        if self._passes and (self._passes.are_shared_out or self._passes.have_read_past(self._mix)):
            raise UsageError(
                f"{harm}: a pass over as_dataset() has gone ahead with a copy of this Loader, as it does in a worker, "
                'under accelerate and with format="hf". Train without those, or from the start with next(loader). For '
                "a state, use torchdata's StatefulDataLoader; the Trainer needs none. See docs/reference/frameworks.md."
            )

    def batch(self, index: int) -> Batch:
        """Return this rank's batch number `index`, at the present batch size. The loader does not move."""
        self._refuse_own_data_set(moves=False)
        return self._mix.deliver(self._mix.numbered(whole_number(index, "index", 0)))

    def once(self, max_tokens: Number | None = None, ignore_index: int = -100) -> Iterator[Batch]:
        """Return one pass, in which each token after the split's first is a target exactly once over all ranks.

        The rows are plain windows in their stored order, whatever the seed, shuffle and packing, so that the summed
        loss can be compared between runs. All ranks take equal steps, and padding has the target `ignore_index`.
        `max_tokens` keeps to the first that many targets; the folders of a mix share them equally. The loader stays
        where it is.
        """
        max_targets = parse_optional_count(max_tokens, "max_tokens", 1)
        ignore_index = whole_number(ignore_index, "ignore_index", -(2**31))
        return map(self._deliver_once, self._mix.once(max_targets, ignore_index))

    def _deliver_once(self, batch: XAndY) -> Batch:
        self._refuse_own_data_set(moves=ranks.num_dataloader_workers() > 1)
        return self._mix.deliver(batch)

    @property
    def batch_size(self) -> int:
        """Rows per rank. A new one holds from the next batch on: set it on every rank at the same step."""
        return self._mix.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        if (value := whole_number(value, "batch_size", 1)) != self.batch_size:
            self._announce_change("batch_size")
            self._mix.batch_size = value

    @property
    def seq_len(self) -> int:
        return self._mix.settings.seq_len

    @seq_len.setter
    def seq_len(self, value: int) -> None:
        if value != self.seq_len:
            raise UsageError(f"seq_len decides the order, so it cannot be changed. {ANOTHER_SEQ_LEN}")

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and type(self) is Loader:  # a subclass may use those names
            raise UsageError(f"A Loader's {name} cannot be changed. Open a new one with that argument.")
        super().__setattr__(name, value)

    def set_weights(self, weights: Weights) -> None:
        """Change the mix from the next batch on. Call it on every rank at the same step.

        It needs a weight for each of the loader's folders, and 0 pauses one. Each folder keeps its place, and the state
        remembers the change. Weights that hold already change nothing.
        """
        schedule = self._mix.schedule_with(weights)
        if schedule is not self._mix.schedule:
            self._announce_change("set_weights")
            self._mix.schedule = schedule

    def _announce_change(self, name: str) -> None:
        """Tell any data sets of a change, or raise if the next batch has been read already."""
        harm = f"{name} cannot hold from the next batch on"
        self._refuse_if_left_behind(harm)
        self._mix.caller.check_has_not_read_ahead(harm)
        if self._passes:
            self._passes.note_change(self._mix)

    @property
    def epoch(self) -> int:
        """How many times the data has been served in full; in a mix, the data that is repeated least."""
        self._refuse_if_left_behind("The epoch is not known")
        return self._mix.epoch()

    @property
    def epochs(self) -> dict[FolderName, float]:
        """How many times each folder has been served, as a fraction, under the name that it was given by."""
        self._refuse_if_left_behind("The epochs are not known")
        return self._mix.epochs()

    @property
    def vocab_size(self) -> int:
        """The highest id of the folder's tokenizer, plus one."""
        stream = self._mix.readers[0].stream
        if stream.manifest.vocab_size is None:
            raise SharderError(
                f"The vocabulary of {stream.folder} is unknown. Run `sharder adopt` on it with --vocab-size."
            )
        return stream.manifest.vocab_size

    def reset(self) -> None:
        """Go back to the first batch, and to the weights that the loader was opened with."""
        has_moved = self._mix.position > 0 or self._mix.schedule is not self._mix.opening_schedule
        self._mix.reset()
        self._end_passes(has_moved)

    def _end_passes(self, has_moved: bool) -> None:
        if self._passes:
            self._passes.forget(self._mix)
            if has_moved:
                self._passes.note_change(self._mix)

    def state_dict(self) -> dict[str, object]:
        """Return a small JSON-ready dict, which is the same on every rank."""
        self._refuse_if_left_behind("A run that resumed from this state would repeat its batches")
        return states.to_dict(self._mix.state())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Continue with exactly the next rows, whatever the batch size and world size were."""
        self._mix.restore(states.from_dict(state))
        self._end_passes(has_moved=True)

    def as_dataset(self, format: str = "xy") -> "torch.utils.data.IterableDataset[Any]":
        """Return this loader's batches, for torch's DataLoader with `batch_size=None` and any number of workers.

        With `format="hf"` it gives their rows, as dicts of `input_ids`, `labels` and `position_ids`, for transformers'
        Trainer. Under accelerate, each rank gets the rows that it would get without.
        """
        tensors.import_torch("as_dataset()")
        from sharder.loader.dataset import FORMATS, LoaderDataset, Passes

        if self._passes is None and self._is_workers_copy():
            raise UsageError(f"as_dataset() was called in a worker, so batches would repeat. {_USE_AS_DATASET}")
        self._mix.look_again()
        self._passes = self._passes or Passes()
        return LoaderDataset(self._mix, self._passes, choice(format, "format", FORMATS))

    def positions(self, x: "ArrayLike | torch.Tensor") -> Array:
        """Return each token's position in its document, restarting in each row: int64, and a tensor if `x` is one."""
        return tensors.positions(self._mix.document_starts(tensors.as_ids(x)))

    def cu_seqlens(self, x: "ArrayLike | torch.Tensor", size: int | None = None) -> Array:
        """Return where each document begins in `x.flatten()`, then its length: int32, for variable-length attention.

        `size` fixes the number of entries by repeating the last, so that torch.compile meets one shape, and nothing
        waits for the GPU.
        """
        if size is not None:
            size = whole_number(size, "size", 2)
        return tensors.cu_seqlens(self._mix.document_starts(tensors.as_ids(x)), size)
