"""Adapters for accelerate and Lightning: whether one of them is reading a loader, and what it does with the batches.

accelerate shares a data set out among the processes, and both frameworks read ahead of training. Neither tells the
data set, but both are on the call stack when they read it. A forked worker has its parent's stack. So each adapter is
a function that looks for its framework on the stack, and describes it as a Caller.

The loader asks the adapters only if the program has imported one of the frameworks. It then asks for every batch,
because the same loader can be read by hand first and by a framework later.
"""

import math
import sys
import threading
from dataclasses import dataclass
from types import FrameType
from typing import Any

from sharder.errors import UsageError
from sharder.loader.ranks import num_dataloader_workers

_ACCELERATE = "accelerate.data_loader"
_TRAINER = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_LIGHTNING_ITERATORS = ("lightning.pytorch.utilities.combined_loader", "pytorch_lightning.utilities.combined_loader")
_TORCHDATA = "torchdata.stateful_dataloader"
_FETCHER = "torch.utils.data._utils.fetch"
FRAMEWORK_MODULES = (_ACCELERATE, *_LIGHTNING)
_EVALUATING = ("evaluation_loop", "prediction_loop")  # modules of Lightning, and methods of the Trainer

_TO_RESUME_UNDER_ACCELERATE = (
    "Leave the Loader unprepared, and take its batches yourself:\n"
    "    accelerator.register_for_checkpointing(loader)\n"
    "    x, y = next(loader)"
)


@dataclass(frozen=True)
class Caller:
    """The code that reads a loader's batches. The defaults describe a plain loop."""

    is_evaluating: bool = False  # the split does not tell, because that of a held-out folder is "train"

    # accelerate, also within transformers' Trainer
    is_accelerate: bool = False
    num_sharing: int = 1  # the number of processes among which it shares the batches out
    skips_batches: bool = False  # it resumes by skipping, so it counts on getting the same batches again
    is_stateful: bool = False  # whether torchdata saves the data set's state

    # Lightning's training loop
    is_one_ahead: bool = False
    has_trained: bool = False  # whether it has taken steps already, perhaps before a checkpoint

    def check_position_is_known(self) -> None:
        """Raise if the loader cannot know which of its batches have been trained on."""
        if self.is_accelerate and not (self.is_stateful and self.num_sharing == 1):
            raise UsageError(
                "accelerate reads ahead of training, so a run that resumed from this state would miss batches. "
                f"{_TO_RESUME_UNDER_ACCELERATE}"
            )

    def check_has_not_read_ahead(self, harm: str) -> None:
        if self.is_one_ahead or self.is_accelerate:
            raise UsageError(
                f"{harm}, because accelerate or Lightning has read that already. Take the batches yourself, as "
                "docs/reference/frameworks.md shows."
            )

    def check_may_start_over(self) -> None:
        """Raise if a resumed run would get the first batch again."""
        if self.has_trained:
            raise UsageError(
                "Lightning has trained already, and this Loader is at its first batch, so the data would repeat. Train "
                "with one StatefulDataLoader, from torchdata, so that checkpoints have its state. To go on from a "
                "checkpoint that has none, call loader.load_state_dict; if this is new data, loader.reset()."
            )


PLAIN_LOOP = Caller()


def find_caller() -> Caller:
    """Ask each adapter whether its framework is reading now."""
    return _find_accelerate() or _find_lightning() or PLAIN_LOOP


# accelerate


def _find_accelerate() -> Caller | None:
    if _ACCELERATE not in sys.modules:
        return None
    # skip_first_batches also wraps a DataLoader that was never prepared.
    prepared = [each for each in _running_objects(_ACCELERATE) if type(each).__name__ != "SkipDataLoader"]
    if not prepared:
        return None
    return Caller(
        is_evaluating=any(frame.f_code.co_name in _EVALUATING for frame in _running_frames(_TRAINER)),
        is_accelerate=True,
        num_sharing=sys.modules["accelerate"].PartialState().num_processes,
        skips_batches=any(getattr(each, "skip_batches", 0) for each in prepared),
        is_stateful=bool(_running_objects(_TORCHDATA)),
    )


def refuse_if_shared_out_again() -> None:
    """Raise if accelerate shares out the batches of a loader that serves only one rank's rows already.

    accelerate has a flag for whether it is iterating over any prepared data set. Unless that is set, this is cheap.
    """
    if _ACCELERATE not in sys.modules:
        return
    state = sys.modules["accelerate.state"]
    is_iterating = state.GradientState._shared_state and state.GradientState().in_dataloader
    if not (is_iterating or num_dataloader_workers()):  # a worker may have been forked before the flag was set
        return
    if (caller := _find_accelerate()) and caller.num_sharing > 1:
        raise UsageError(
            "accelerate shares this data set out, and its Loader has done that already, so rows would be lost. "
            "Prepare loader.as_dataset() instead; or make the Loader with rank=0, world_size=1."
        )
    is_in_thread = threading.current_thread() is not threading.main_thread()  # whose stack does not show whom it feeds
    if is_in_thread and is_iterating and state.PartialState().num_processes > 1:
        raise UsageError(
            "A thread reads the Loader while accelerate shares out a data set. If the one feeds the other, rows would "
            f"be lost. {_TO_RESUME_UNDER_ACCELERATE}"
        )


def find_trainer() -> Any:
    """Return the Trainer of transformers that is running, or None."""
    return next(iter(_running_objects(_TRAINER)), None)


# Lightning


def _find_lightning() -> Caller | None:
    if not any(name in sys.modules for name in _LIGHTNING):
        return None
    loops, iterators = _running_objects(_LIGHTNING), _running_objects(_LIGHTNING_ITERATORS)
    if not (loops and iterators):
        return None
    if any(type(each).__module__.endswith(_EVALUATING) for each in loops):
        return Caller(is_evaluating=True)
    return Caller(
        # It reads ahead to find the end of data that has neither a length nor a limit. len() would refuse infinity.
        is_one_ahead=any(hasattr(each, "prefetch_batches") for each in loops) and iterators[0].__len__() == math.inf,
        has_trained=any(each.trainer.global_step for each in loops if hasattr(each, "trainer")),
    )


def items_per_fetch() -> int:
    """Return the batch size of the DataLoader that is reading."""
    for frame in _running_frames(_FETCHER):
        return len(frame.f_locals.get("possibly_batched_index") or [None])
    return 1


def _running_frames(modules: str | tuple[str, ...]) -> list[FrameType]:
    """Return the frames of these modules that are on the stack, from the innermost."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            found.append(frame)
        frame = frame.f_back
    return found


def _running_objects(modules: str | tuple[str, ...]) -> list[Any]:
    """Return the objects of these modules whose methods are running, from the innermost."""
    return [frame.f_locals["self"] for frame in _running_frames(modules) if "self" in frame.f_locals]
