"""What a loader and the passes that read from copies of it know of each other, also across processes."""

import torch

from sharder.errors import UsageError
from sharder.reading.batches import Batches
from sharder.reading.callers import TO_RESUME_UNDER_ACCELERATE

_NUM_PLACES = 256  # one for each rank, since a launcher's processes can all get their loader from one parent


class Passes:
    """It lies in shared memory, which a DataLoader's workers keep."""

    def __init__(self) -> None:
        self._reached = torch.zeros(_NUM_PLACES, dtype=torch.int64).share_memory_()  # the last position of a copy
        self._num_changes = torch.zeros(_NUM_PLACES, dtype=torch.int64).share_memory_()  # of the loader
        self.num_known_changes = 0  # in a worker, those from before it started

    def reached(self, batches: Batches) -> int:
        return int(self._reached[_place_of(batches)])

    def are_beyond(self, batches: Batches) -> bool:
        return self.reached(batches) > batches.position

    def refuse_stale_state(self, batches: Batches) -> None:
        if not self.are_beyond(batches):
            return
        raise UsageError(
            "A pass over as_dataset() has read from a copy of this Loader, so a run that resumed from this state would "
            "repeat its batches. Pass num_workers=0; or use torchdata's StatefulDataLoader, and save its state.\n"
            f"Under accelerate: {TO_RESUME_UNDER_ACCELERATE}"
        )

    def note_position(self, batches: Batches, position: int, num_changes_at_start: int) -> None:
        """For a copy of those batches that has come that far."""
        if int(self._num_changes[_place_of(batches)]) > num_changes_at_start:
            raise UsageError(
                "The Loader was changed after this pass over as_dataset() had begun, which reads from a copy. Begin a "
                "new pass, and do not use persistent_workers."
            )
        self._reached[_place_of(batches)] = position

    def note_change(self, batches: Batches) -> None:
        """For the loader. The passes that have begun can no longer go on."""
        self.num_known_changes += 1
        self._num_changes[_place_of(batches)] = self.num_known_changes
        self.forget(batches)

    def forget(self, batches: Batches) -> None:
        self._reached[_place_of(batches)] = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reached.share_memory_()  # after a plain pickle
        self._num_changes.share_memory_()


def _place_of(batches: Batches) -> int:
    return batches.ranks.confirmed().rank % _NUM_PLACES
