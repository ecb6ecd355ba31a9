"""A Loader inside torch's DataLoader and transformers' Trainer.

A pass over the data set often has to read from a copy of the loader. Passes is what the loader and those copies know
of each other, also across processes. For the Trainer, the data set checks the model's inputs, and finds where a
resumed run is.

This module imports torch, so only `Loader.as_dataset` imports it.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from sharder.errors import SharderError, UsageError
from sharder.loader import state as states
from sharder.loader import tensors
from sharder.loader.frameworks import (
    PLAIN_LOOP,
    Caller,
    find_caller,
    find_trainer,
    items_per_fetch,
    refuse_if_shared_out_again,
)
from sharder.loader.mix import Mix, XAndY
from sharder.loader.ranks import ONLY_RANK, Ranks
from sharder.loader.tensors import Batch

_NUM_PLACES = 256  # one for each rank, since a launcher's processes can all get their loader from one parent

DatasetFormat = Literal["xy", "hf"]
FORMATS: tuple[DatasetFormat, ...] = ("xy", "hf")
TrainerRow = dict[str, NDArray[np.generic]]
_NO_TARGET = -100
_SECOND_PASS = (
    "A second pass over as_dataset() would repeat the batches of the first, which read from a copy of the Loader, as "
    'it does in a worker, under accelerate and with format="hf". Train without those; or in one pass, which has no '
    "end. To begin again on purpose, as after a look at the first batch, call loader.reset()."
)

_TRANSFORMERS_COLLATORS = "transformers.data.data_collator"
_TRAINER_STATE_KEY = "sharder"


class Passes:
    """Its counts lie in shared memory, which a DataLoader's workers keep."""

    def __init__(self) -> None:
        self._reached = torch.zeros(_NUM_PLACES, dtype=torch.int64).share_memory_()  # the last position of a copy
        self._num_changes = torch.zeros(_NUM_PLACES, dtype=torch.int64).share_memory_()  # of the loader
        self._num_known_changes = 0  # in a worker, those from before it started
        self.are_shared_out = False  # by accelerate, whose first process may then read for all

    def have_read_past(self, mix: Mix) -> bool:
        return int(self._reached[_place_of(mix)]) > mix.position

    def read(self, copy: Mix, original: Mix, caller: Caller, may_repeat: bool) -> Iterator[XAndY]:
        """Yield the batches of a new pass. Unless passes may repeat, this ends any earlier one."""
        place, num_changes, reached = _place_of(original), self._num_known_changes, 0
        if not may_repeat:
            self._reached[place] = reached
        while True:
            batch = copy.take(caller)
            if self._num_changes[place] > num_changes or (not may_repeat and self._reached[place] != reached):
                raise UsageError(
                    "The Loader was changed after this pass over as_dataset() had begun, which reads from a copy. "
                    "Begin a new pass, and do not use persistent_workers."
                )
            if not may_repeat:
                self._reached[place] = reached = copy.position
            yield batch

    def note_change(self, mix: Mix) -> None:
        """Record that the loader has changed, so that earlier copies no longer stand for it."""
        self._num_known_changes += 1
        self._num_changes[_place_of(mix)] = self._num_known_changes

    def forget(self, mix: Mix) -> None:
        """Forget that any pass has read ahead."""
        self._reached[_place_of(mix)] = 0
        self.are_shared_out = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reached.share_memory_()  # after a plain pickle
        self._num_changes.share_memory_()


def _place_of(mix: Mix) -> int:
    return mix.ranks.confirmed().rank % _NUM_PLACES


class LoaderDataset(IterableDataset):  # type: ignore[misc]
    """A loader's batches from where it stands, in order; or with the format "hf", their rows.

    A pass moves the loader where that stays exact. Otherwise it reads from a copy, and tells the loader that it has.
    The first worker serves all batches, and any others end at once: one process assembles them hundreds of times faster
    than a GPU uses them, and this way there is one state, and one lease under --max-disk.
    """

    def __init__(self, mix: Mix, passes: Passes, format: DatasetFormat) -> None:
        self._mix = mix
        self._passes = passes
        self._format = format
        self._copy: Mix | None = None  # that the current pass reads from
        self._num_rows_left = 0  # of its last batch
        self._parents_caller: Caller | None = None  # in a worker that was spawned, and has none of its parent's stack

    def set_epoch(self, epoch: int) -> None:
        """Prepare a pass under accelerate. Unlike `__iter__`, this runs on every rank, and never in a worker."""
        caller, trainer = find_caller(), find_trainer()
        if trainer:
            _check_trainer_inputs(trainer, self._format)
        if self._may_repeat(caller):
            return
        if trainer and trainer.train_dataset is self and self._format == "hf":
            self._passes.forget(self._mix)  # any earlier pass was a look at the data, or another run
            _continue_trainer_run(trainer, self._mix)
        self._passes.are_shared_out = caller.num_sharing > 1

    def _may_repeat(self, caller: Caller) -> bool:
        return self._mix.split == "val" or caller.is_evaluating

    def __iter__(self) -> Iterator[Batch | TrainerRow]:
        self._copy, self._num_rows_left = None, 0
        return self._serve() if _is_serving_process() else iter(())

    def _serve(self) -> Iterator[Batch | TrainerRow]:
        mix, is_in_worker = self._mix, get_worker_info() is not None
        caller = self._parents_caller or find_caller()
        mix.look_again()
        mix.take_back_what_was_read_ahead()
        self._refuse_wrong_pass(caller)
        if self._format == "hf":
            yield from self._rows(caller)
        elif is_in_worker and mix.device_type != "cpu":
            raise UsageError(
                "A DataLoader's workers cannot put batches on a GPU. Leave device out of the Loader, and move each "
                "batch in the training loop; or pass num_workers=0."
            )
        elif is_in_worker or caller.is_accelerate or self._may_repeat(caller):
            yield from map(mix.deliver, self._read_from_copy(caller))
        else:
            while True:
                yield mix.deliver(mix.take(caller))

    def _refuse_wrong_pass(self, caller: Caller) -> None:
        if not caller.is_accelerate and self._mix.ranks.world_size > 1:
            refuse_if_shared_out_again()
        may_read_again = self._may_repeat(caller) or caller.skips_batches
        if self._passes.have_read_past(self._mix) and not may_read_again:
            raise UsageError(_SECOND_PASS)
        items_per_batch = self._mix.batch_size if self._format == "hf" else 1
        if caller.is_one_ahead and items_per_fetch() != items_per_batch:
            raise UsageError(
                "Lightning reads one batch ahead, so its batches must be the Loader's, or a resumed run would miss "
                f"rows. Give the DataLoader batch_size={items_per_batch if self._format == 'hf' else None}."
            )

    def _copy_for(self, caller: Caller) -> Mix:
        self._copy = copy.deepcopy(self._mix)
        if caller.num_sharing > 1:
            self._copy.ranks = _for_accelerate(self._mix.ranks, caller.num_sharing)
        return self._copy

    def _read_from_copy(self, caller: Caller) -> Iterator[XAndY]:
        return self._passes.read(self._copy_for(caller), self._mix, caller, self._may_repeat(caller))

    def _rows(self, caller: Caller) -> Iterator[TrainerRow]:
        if self._may_repeat(caller):  # an evaluation must end
            source = self._copy_for(caller).once(None, _NO_TARGET)
        else:
            source = self._read_from_copy(caller)
        # A batch that is all padding has no mean loss, so it is there only for ranks that must take equal steps.
        keeps_padding = self._mix.ranks.world_size > 1 and not caller.is_accelerate
        for x, y in source:
            positions = tensors.positions(self._mix.document_starts(x))
            # The model takes each label for the target of the token before. After a piece that was cut, it is not.
            labels = x.copy()
            labels[:, 1:][x[:, 1:] != y[:, :-1]] = _NO_TARGET
            for row in range(len(x)):
                self._num_rows_left = len(x) - row - 1
                if keeps_padding or y[row, 0] != _NO_TARGET:
                    yield {"input_ids": x[row], "labels": labels[row], "position_ids": positions[row]}

    def state_dict(self) -> dict[str, object]:
        """Return the state for torchdata's StatefulDataLoader, which asks each worker."""
        if not _is_serving_process():
            return {}
        if self._num_rows_left:
            raise UsageError("A state lies between two of the Loader's batches. Give the DataLoader its batch_size.")
        if self._copy is None and self._passes.have_read_past(self._mix):  # it asks before a pass begins
            raise UsageError(_SECOND_PASS)
        return states.to_dict((self._copy or self._mix).state())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if _is_serving_process():
            self._mix.restore(states.from_dict(state))
            self._copy, self._num_rows_left = None, 0
            self._passes.forget(self._mix)

    def __getstate__(self) -> dict[str, object]:
        caller = find_caller()
        return vars(self) | {"_parents_caller": None if caller == PLAIN_LOOP else caller}


def _is_serving_process() -> bool:
    worker = get_worker_info()
    return worker is None or worker.id == 0


def _for_accelerate(own: Ranks, num_sharing: int) -> Ranks:
    """Return ranks that read the whole job's batches, which accelerate then deals out in turn."""
    if own.world_size not in (1, num_sharing):
        raise UsageError(
            f"accelerate shares the data out among {num_sharing} processes, and the Loader is one of {own.world_size} "
            "ranks already. Leave rank and world_size out of it; or do not prepare it, and call next(loader)."
        )
    return ONLY_RANK


def _check_trainer_inputs(trainer: Any, format: str) -> None:
    """Raise unless attention will stay within documents. That needs `position_ids`, no mask and no cache."""
    collator = trainer.data_collator
    classes = [each for each in type(collator).__mro__ if each.__module__ == _TRANSFORMERS_COLLATORS]
    if format != "hf":
        if classes or getattr(collator, "__module__", None) == _TRANSFORMERS_COLLATORS:
            raise UsageError('The Trainer takes rows, and not (x, y). Give it loader.as_dataset(format="hf").')
        return
    crossing = "Attention would cross from one document into the next"
    if classes and classes[0].__name__ not in ("DefaultDataCollator", "DataCollatorMixin"):
        raise UsageError(
            f"{crossing}, because {classes[0].__name__} adds a mask or other positions. Give the Trainer "
            "data_collator=transformers.default_data_collator."
        )
    if getattr(getattr(trainer.model, "config", None), "use_cache", False):
        raise UsageError(
            f"{crossing}, because the model uses a cache. Leave use_cache out of the TrainingArguments, or set "
            "trainer.model.config.use_cache = False."
        )


def _continue_trainer_run(trainer: Any, mix: Mix) -> None:
    """Put the loader where the Trainer's next step gets the first rows that the run has not had.

    To resume, the Trainer skips as many steps as it has taken, but at today's rows per step, and of whatever data it
    is given. So the run's data and pace are noted in the one part of its checkpoints that takes new keys.
    """
    args, step = trainer.args, trainer.state.global_step
    rows_per_step = trainer.get_total_train_batch_size(args)
    if trainer.accelerator.split_batches:
        rows_per_step //= args.world_size
    num_skipped = 0 if args.ignore_data_skip else step * rows_per_step
    record = trainer.state.stateful_callbacks.get(_TRAINER_STATE_KEY)
    if record and _restore_same_data(mix, states.from_dict(record["state"])):
        position = record["position"] + (step - record["step"]) * record["rows_per_step"]
        if num_skipped > position:
            raise UsageError(
                f"The Trainer would skip {num_skipped:,} rows to resume, and this Loader has served only {position:,}. "
                "Pass ignore_data_skip=True to the TrainingArguments: it then goes on with exactly the next row."
            )
        start = record["state"]
        mix.move_to(position - num_skipped)
    else:
        position, start = mix.position + num_skipped, states.to_dict(mix.state())
    record = {"state": start, "step": step, "position": position, "rows_per_step": rows_per_step}
    trainer.state.stateful_callbacks[_TRAINER_STATE_KEY] = record


def _restore_same_data(mix: Mix, saved: states.State) -> bool:
    """Restore the Trainer's saved state. Return False if the caller has chosen other data on purpose."""
    try:
        mix.restore(saved)
    except SharderError as error:
        if mix.was_placed:
            return False
        raise UsageError(
            f"The Trainer's checkpoint is from another Loader. {error}\nTo go on with other data, call loader.reset() "
            "first, and pass ignore_data_skip=True to the TrainingArguments."
        ) from error
    return True
