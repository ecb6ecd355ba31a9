"""A Loader inside torch's DataLoader. This module imports torch, so only `Loader.as_dataset` imports it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from sharder.errors import UsageError
from sharder.reading import state as states
from sharder.reading import tensors
from sharder.reading.batches import Batches, XAndY
from sharder.reading.callers import PLAIN_LOOP, Caller, find_caller
from sharder.reading.passes import Passes
from sharder.reading.ranks import Ranks
from sharder.reading.tensors import Batch

Format = Literal["xy", "hf"]
FORMATS: tuple[Format, ...] = ("xy", "hf")
Row = dict[str, NDArray[np.generic]]
_NO_TARGET = -100


class LoaderDataset(IterableDataset):  # type: ignore[misc]
    """A loader's batches from where it stands, in order; or with the format "hf", their rows.

    A pass moves the loader where that stays exact. Otherwise it reads from a copy, and tells the loader that it has.
    The first worker serves all batches, and any others end at once: one process assembles them hundreds of times faster
    than a GPU uses them, and this way there is one state, and one lease under --max-disk.
    """

    def __init__(self, batches: Batches, passes: Passes, format: Format) -> None:
        self._batches = batches
        self._passes = passes
        self._format = format
        self._copy: Batches | None = None  # that the current pass reads from
        self._num_rows_left = 0  # of its last batch
        self._parents_caller: Caller | None = None  # in a worker that was spawned, and has none of its parent's stack

    def __iter__(self) -> Iterator[Batch | Row]:
        self._copy, self._num_rows_left = None, 0
        return self._serve() if _is_serving_process() else iter(())

    def _serve(self) -> Iterator[Batch | Row]:
        batches, is_in_worker = self._batches, get_worker_info() is not None
        caller = self._parents_caller or find_caller()
        batches.settle()
        batches.take_back_what_was_read_ahead()
        if batches.split == "train" and not caller.skips_what_it_had:
            self._refuse_second_pass()
        if self._format == "hf":
            yield from self._rows(caller)
        elif is_in_worker and batches.device_type != "cpu":
            raise UsageError(
                "A DataLoader's workers cannot put batches on a GPU. Leave device out of the Loader, and move each "
                "batch in the training loop; or pass num_workers=0."
            )
        elif is_in_worker or caller.is_accelerate or batches.split == "val":
            yield from map(batches.deliver, self._read_from_copy(caller))
        else:
            while True:
                yield batches.deliver(batches.take(caller))

    def _refuse_second_pass(self) -> None:
        if self._passes.are_beyond(self._batches):
            raise UsageError(
                "A second pass over as_dataset() would repeat the batches of the first, which read from a copy of the "
                "Loader. It has no end, so keep to one: batches = iter(dataloader), and then next(batches). To begin "
                "again on purpose, call loader.reset()."
            )

    def _copy_for(self, caller: Caller) -> Batches:
        self._copy = copy.deepcopy(self._batches)
        if caller.num_sharing > 1:
            self._copy.ranks = _for_accelerate(self._batches.ranks, caller.num_sharing)
        return self._copy

    def _read_from_copy(self, caller: Caller) -> Iterator[XAndY]:
        own, num_changes = self._copy_for(caller), self._passes.num_known_changes
        while True:
            batch = own.take(caller)
            if own.split == "train":
                self._passes.note_position(self._batches, own.position, num_changes)
            yield batch

    def _rows(self, caller: Caller) -> Iterator[Row]:
        if caller.mask_obstacle:
            raise UsageError(f"Attention would cross from one document into the next. {caller.mask_obstacle}")
        if self._batches.split == "train":
            source = self._read_from_copy(caller)
        else:  # an evaluation must end
            source = self._copy_for(caller).once(None, _NO_TARGET)
        for x, y in source:
            positions = tensors.positions(self._batches.document_starts(x))
            # The model takes each label for the target of the token before. After a piece that was cut, it is not.
            labels = x.copy()
            labels[:, 1:][x[:, 1:] != y[:, :-1]] = _NO_TARGET
            for row in np.flatnonzero(y[:, 0] != _NO_TARGET).tolist():  # but for those that are all padding
                self._num_rows_left = len(x) - row - 1
                yield {"input_ids": x[row], "labels": labels[row], "position_ids": positions[row]}

    def state_dict(self) -> dict[str, object]:
        """For torchdata's StatefulDataLoader, which asks each worker."""
        if not _is_serving_process():
            return {}
        if self._num_rows_left:
            raise UsageError("A state lies between two of the Loader's batches. Give the DataLoader its batch_size.")
        if self._copy is None:
            self._passes.refuse_stale_state(self._batches)
        return states.to_dict((self._copy or self._batches).state())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if _is_serving_process():
            self._batches.restore(states.from_dict(state))
            self._copy, self._num_rows_left = None, 0
            self._passes.forget(self._batches)

    def __getstate__(self) -> dict[str, object]:
        caller = find_caller()
        return vars(self) | {"_parents_caller": None if caller == PLAIN_LOOP else caller}


def _is_serving_process() -> bool:
    worker = get_worker_info()
    return worker is None or worker.id == 0


def _for_accelerate(own: Ranks, num_sharing: int) -> Ranks:
    """It deals the batches out in turn, so from those of the whole job each rank gets its own."""
    if own.world_size not in (1, num_sharing):
        raise UsageError(
            f"accelerate shares the data out among {num_sharing} processes, and the Loader is one of {own.world_size} "
            "ranks already. Leave rank and world_size out of it; or do not prepare it, and call next(loader)."
        )
    return Ranks(0, 1)
