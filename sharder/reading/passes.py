"""What a loader and the passes that read from copies of it know of each other, also across processes."""

from collections.abc import Iterator

import torch

from sharder.errors import UsageError
from sharder.reading.batches import Batches, XAndY
from sharder.reading.frameworks import Caller

_NUM_PLACES = 256  # one for each rank, since a launcher's processes can all get their loader from one parent


class Passes:
    """Its counts lie in shared memory, which a DataLoader's workers keep."""

    def __init__(self) -> None:
        self._reached = torch.zeros(_NUM_PLACES, dtype=torch.int64).share_memory_()  # the last position of a copy
        self._num_changes = torch.zeros(_NUM_PLACES, dtype=torch.int64).share_memory_()  # of the loader
        self._num_known_changes = 0  # in a worker, those from before it started
        self.are_shared_out = False  # by accelerate, whose first process may then read for all

    def have_read_past(self, batches: Batches) -> bool:
        return int(self._reached[_place_of(batches)]) > batches.position

    def read(self, copy: Batches, original: Batches, caller: Caller, may_repeat: bool) -> Iterator[XAndY]:
        """A new pass, which ends any earlier one that is not to be repeated."""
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

    def note_change(self, batches: Batches) -> None:
        """For the loader. The copies that were made before no longer stand for it."""
        self._num_known_changes += 1
        self._num_changes[_place_of(batches)] = self._num_known_changes

    def forget(self, batches: Batches) -> None:
        """That any has been read."""
        self._reached[_place_of(batches)] = 0
        self.are_shared_out = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reached.share_memory_()  # after a plain pickle
        self._num_changes.share_memory_()


def _place_of(batches: Batches) -> int:
    return batches.ranks.confirmed().rank % _NUM_PLACES
