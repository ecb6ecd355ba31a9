"""Which framework is asking for batches, and what it does with them.

accelerate shares a data set out among the processes, and it and Lightning read ahead of training. Neither tells the
data set, but both are on the stack when it is read. A forked worker has its parent's stack.
"""

import math
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from sharder.errors import UsageError

_ACCELERATE = "accelerate.data_loader"
_TRAINER = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_LIGHTNING_ITERATORS = ("lightning.pytorch.utilities.combined_loader", "pytorch_lightning.utilities.combined_loader")
_TORCHDATA = "torchdata.stateful_dataloader"
_FETCHER = "torch.utils.data._utils.fetch"
_EVALUATING = ("evaluation_loop", "prediction_loop")  # modules of Lightning, and methods of the Trainer

TO_RESUME_UNDER_ACCELERATE = (
    "Leave the Loader unprepared, and take its batches yourself:\n"
    "    accelerator.register_for_checkpointing(loader)\n"
    "    x, y = next(loader)"
)


@dataclass(frozen=True)
class Caller:
    """The defaults are those of a plain loop."""

    is_evaluating: bool = False  # whatever the split, for a held-out folder's is "train"

    # accelerate, also within transformers' Trainer
    is_accelerate: bool = False
    num_sharing: int = 1  # the processes among which it shares the batches out
    skips_what_it_had: bool = False  # as it does to resume, so it counts on the same batches again
    is_stateful: bool = False  # whether torchdata saves the data set's state

    # Lightning's training loop
    is_one_ahead: bool = False
    has_trained: bool = False  # whether it has taken steps already, perhaps before a checkpoint

    @property
    def hides_position(self) -> bool:
        """Whether the loader cannot know which of its batches have been trained on."""
        return self.is_accelerate and not (self.is_stateful and self.num_sharing == 1)


PLAIN_LOOP = Caller()


def find_caller() -> Caller:
    if not any(map(sys.modules.__contains__, (_ACCELERATE, *_LIGHTNING))):
        return PLAIN_LOOP
    frames = list(_stack())
    # skip_first_batches also wraps a DataLoader that was never prepared.
    if prepared := [each for each in _objects_of(frames, _ACCELERATE) if type(each).__name__ != "SkipDataLoader"]:
        return Caller(
            is_evaluating=any(frame.f_code.co_name in _EVALUATING for frame in _frames_of(frames, _TRAINER)),
            is_accelerate=True,
            num_sharing=sys.modules["accelerate"].PartialState().num_processes,
            skips_what_it_had=any(getattr(each, "skip_batches", 0) for each in prepared),
            is_stateful=bool(_objects_of(frames, _TORCHDATA)),
        )
    _refuse_thread_beside_accelerate()
    loops, iterators = _objects_of(frames, _LIGHTNING), _objects_of(frames, _LIGHTNING_ITERATORS)
    if not (loops and iterators):
        return PLAIN_LOOP
    if any(type(each).__module__.endswith(_EVALUATING) for each in loops):
        return Caller(is_evaluating=True)
    return Caller(
        # It reads ahead to find the end of data that has neither a length nor a limit. len() would refuse infinity.
        is_one_ahead=any(hasattr(each, "prefetch_batches") for each in loops) and iterators[0].__len__() == math.inf,
        has_trained=any(each.trainer.global_step for each in loops if hasattr(each, "trainer")),
    )


def find_trainer() -> Any:
    """The Trainer of transformers that is running, or None."""
    return next(iter(_objects_of(list(_stack()), _TRAINER)), None)


def items_per_fetch() -> int:
    """The batch size of the DataLoader that is reading."""
    for frame in _frames_of(list(_stack()), _FETCHER):
        return len(frame.f_locals.get("possibly_batched_index") or [None])
    return 1


def _refuse_thread_beside_accelerate() -> None:
    """A thread that prefetches for a prepared data set has no sign of that on its own stack."""
    if _ACCELERATE not in sys.modules or threading.current_thread() is threading.main_thread():
        return
    state = sys.modules["accelerate.state"]
    is_shared_out = state.GradientState._shared_state and state.GradientState().in_dataloader
    if is_shared_out and state.PartialState().num_processes > 1:
        raise UsageError(
            "A thread reads the Loader while accelerate shares out a data set. If the one feeds the other, rows would "
            f"be lost. {TO_RESUME_UNDER_ACCELERATE}"
        )


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _frames_of(frames: list[FrameType], modules: str | tuple[str, ...]) -> list[FrameType]:
    return [frame for frame in frames if str(frame.f_globals.get("__name__")).startswith(modules)]


def _objects_of(frames: list[FrameType], modules: str | tuple[str, ...]) -> list[Any]:
    """Those whose methods are running, in those modules, from the innermost."""
    return [frame.f_locals["self"] for frame in _frames_of(frames, modules) if "self" in frame.f_locals]
