"""What a loader and the passes that read from copies of it know of each other, also across processes."""

from collections.abc import Iterator

import torch

from sharder.errors import UsageError
from sharder.reading.frameworks import Caller
from sharder.reading.mix import Mix, XAndY

_NUM_PLACES = 256  # one for each rank, since a launcher's processes can all get their loader from one parent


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
