"""Which framework is asking for batches, and what it does with them.

accelerate shares a data set out among the processes, and it and Lightning read ahead of training. Neither tells the
data set, but both are on the stack when it is read. A forked worker has its parent's stack.
"""

import math
import sys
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

TO_RESUME_UNDER_ACCELERATE = (
    "Leave the Loader unprepared, and take its batches yourself:\n"
    "    accelerator.register_for_checkpointing(loader)\n"
    "    x, y = next(loader)\n"
    "transformers' Trainer needs no state: it skips the batches that it has had."
)


@dataclass(frozen=True)
class Caller:
    """The defaults are those of a plain loop."""

    is_accelerate: bool = False
    num_sharing: int = 1  # the processes among which accelerate shares the batches out
    skips_what_it_had: bool = False  # as accelerate does to resume, so it counts on the same batches again
    is_one_ahead: bool = False  # as Lightning is
    has_trained: bool = False  # whether Lightning has taken steps already, perhaps before a checkpoint
    is_stateful: bool = False  # whether torchdata saves the data set's state
    mask_obstacle: str | None = None  # what to change in a Trainer whose model would ignore the documents' ends

    @property
    def hides_position(self) -> bool:
        """Whether the loader cannot know which of its batches have been trained on."""
        return self.is_accelerate and not (self.is_stateful and self.num_sharing == 1)

    def refuse_to_begin_again(self) -> None:
        """At a training loader's first batch."""
        if self.has_trained and not self.is_stateful:
            raise UsageError(
                "Lightning has trained already, and this Loader is at its first batch, so the data would repeat. Use "
                "torchdata's StatefulDataLoader in place of DataLoader, so that checkpoints have the loader's state. "
                "If this is new data, take the batches in training_step, as docs/frameworks.md shows."
            )


PLAIN_LOOP = Caller()


def find_caller() -> Caller:
    if not any(map(sys.modules.__contains__, (_ACCELERATE, *_LIGHTNING))):
        return PLAIN_LOOP
    frames = list(_stack())
    is_stateful = bool(_objects_of(frames, _TORCHDATA))
    # skip_first_batches also wraps a DataLoader that was never prepared.
    prepared = [each for each in _objects_of(frames, _ACCELERATE) if type(each).__name__ != "SkipDataLoader"]
    if prepared:
        trainers = _objects_of(frames, _TRAINER)
        return Caller(
            is_accelerate=True,
            num_sharing=sys.modules["accelerate"].PartialState().num_processes,
            skips_what_it_had=any(getattr(each, "skip_batches", 0) for each in prepared),
            is_stateful=is_stateful,
            mask_obstacle=_mask_obstacle(trainers[0]) if trainers else None,
        )
    loops, iterators = _objects_of(frames, _LIGHTNING), _objects_of(frames, _LIGHTNING_ITERATORS)
    if loops and iterators:
        # It reads ahead to find the end of data that has neither a length nor a limit. len() would refuse infinity.
        is_one_ahead = any(hasattr(each, "prefetch_batches") for each in loops) and iterators[0].__len__() == math.inf
        has_trained = any(each.trainer.global_step for each in loops if hasattr(each, "trainer"))
        return Caller(is_one_ahead=is_one_ahead, has_trained=has_trained, is_stateful=is_stateful)
    return PLAIN_LOOP


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _objects_of(frames: list[FrameType], modules: str | tuple[str, ...]) -> list[Any]:
    """Those whose methods are running, in those modules, from the innermost."""
    own = [frame for frame in frames if str(frame.f_globals.get("__name__")).startswith(modules)]
    return [frame.f_locals["self"] for frame in own if "self" in frame.f_locals]


def _mask_obstacle(trainer: Any) -> str | None:
    """These models keep attention within documents by `position_ids`, but only with no mask and no cache."""
    if type(trainer.data_collator).__name__ in ("DataCollatorWithPadding", "DataCollatorForLanguageModeling"):
        return "Give the Trainer data_collator=transformers.default_data_collator, which adds no attention_mask."
    if getattr(getattr(trainer.model, "config", None), "use_cache", False):
        return "Set model.config.use_cache = False."
    return None
