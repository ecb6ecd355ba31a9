"""What a data set must see to when transformers' Trainer reads it: the model's inputs, and where a resumed run is."""

from typing import Any

from sharder.errors import SharderError, UsageError
from sharder.reading import state as states
from sharder.reading.mix import Mix

_OWN_COLLATORS = "transformers.data.data_collator"
_RECORD = "sharder"


def check_inputs(trainer: Any, format: str) -> None:
    """Raise unless attention will stay within documents. That needs `position_ids`, no mask and no cache."""
    collator = trainer.data_collator
    classes = [each for each in type(collator).__mro__ if each.__module__ == _OWN_COLLATORS]
    if format != "hf":
        if classes or getattr(collator, "__module__", None) == _OWN_COLLATORS:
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


def go_on_with_run(trainer: Any, mix: Mix) -> None:
    """Put the loader where the Trainer's next step gets the first rows that the run has not had.

    To resume, the Trainer skips as many steps as it has taken, but at today's rows per step, and of whatever data it
    is given. So the run's data and pace are noted in the one part of its checkpoints that takes new keys.
    """
    args, step = trainer.args, trainer.state.global_step
    rows_per_step = trainer.get_total_train_batch_size(args)
    if trainer.accelerator.split_batches:
        rows_per_step //= args.world_size
    num_skipped = 0 if args.ignore_data_skip else step * rows_per_step
    record = trainer.state.stateful_callbacks.get(_RECORD)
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
    trainer.state.stateful_callbacks[_RECORD] = record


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
