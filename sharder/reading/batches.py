"""One rank's way through a mixture: the part of a Loader that moves, whoever asks for its batches."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sharder.errors import UsageError
from sharder.reading import ranks, tensors
from sharder.reading.frameworks import PLAIN_LOOP, TO_RESUME_UNDER_ACCELERATE, Caller
from sharder.reading.mix import Mix
from sharder.reading.once import one_pass
from sharder.reading.ranks import Ranks
from sharder.reading.state import State
from sharder.reading.tensors import Array, Batch, Device

XAndY = NDArray[np.int64]  # of shape (2, batch_size, seq_len)


class Batches:
    """The position counts the rows that all ranks together have had. The mixture says what is at each."""

    def __init__(self, mixture: Mix, split: str, own_ranks: Ranks, batch_size: int, device: Device) -> None:
        self.mixture = mixture
        self.split = split
        self.ranks = own_ranks
        self.batch_size = batch_size
        self.device_type = tensors.device_type(device)
        self.position = 0
        self.caller = PLAIN_LOOP  # of the last batch
        self.was_placed = False  # by a state or a reset, and so on purpose
        self.process_id = os.getpid()
        self._device = device  # as it was given, so that "cuda" means whichever GPU is current at each batch
        self._last_position = 0  # at which the last batch began
        self._has_begun = False
        self._join_ranks()

    def _join_ranks(self) -> None:
        self.ranks = self.ranks.confirmed()
        if self.ranks.world_size > 1 and ranks.can_agree():
            self.mixture.agree_with_other_ranks(self.position)

    def look_again(self) -> None:
        """Every use begins with this. Until the first batch, the job's ranks and the folders may still change."""
        self._join_ranks()
        if not self._has_begun:
            self.mixture.look_again(self.position, has_other_ranks=self.ranks.world_size > 1)
            self._join_ranks()

    def _prepare_to_serve(self) -> None:
        self.look_again()
        self.ranks.refuse_if_unknown()
        self.mixture.refuse_if_cut_short()
        self._has_begun = True

    def take(self, caller: Caller) -> XAndY:
        """The next batch."""
        self._prepare_to_serve()
        position = self.position
        if caller.has_trained and position == 0 and not self.was_placed:
            raise UsageError(
                "Lightning has trained already, and this Loader is at its first batch, so the data would repeat. Train "
                "with one StatefulDataLoader, from torchdata, so that checkpoints have its state. To go on from a "
                "checkpoint that has none, call loader.load_state_dict; if this is new data, loader.reset()."
            )
        batch = self._read(position)
        next_position = position + self.ranks.world_size * self.batch_size
        self._expect(next_position)
        if self.position != position:
            raise UsageError("Another thread has just taken the same batch. Call next(loader) in one, or under a lock.")
        # Last, so that a batch that failed can be asked for again.
        self._last_position, self.position, self.caller = position, next_position, caller
        for track in self.mixture.tracks:
            track.warn_once_of_repeats()
        return batch

    def numbered(self, index: int) -> XAndY:
        self._prepare_to_serve()
        return self._read(index * self.ranks.world_size * self.batch_size)

    def once(self, max_targets: int | None, ignore_index: int) -> Iterator[XAndY]:
        self._prepare_to_serve()
        shape = (self.batch_size, self.mixture.settings.seq_len)
        return one_pass(self.mixture.tracks, self.ranks, shape, max_targets, ignore_index)

    def _read(self, position: int) -> XAndY:
        start = position + self.ranks.rank * self.batch_size
        both = np.empty((2, self.batch_size, self.mixture.settings.seq_len), np.int64)
        both[0], both[1] = self.mixture.read(range(start, start + self.batch_size))
        return both

    def _expect(self, position: int) -> None:
        start = position + self.ranks.rank * self.batch_size
        self.mixture.expect(range(start, start + self.batch_size))

    def deliver(self, both: XAndY) -> Batch:
        moved = tensors.move(both, self._device, is_cuda=self.device_type == "cuda")
        return moved[0], moved[1]

    def document_starts(self, x: Array) -> Array:
        stream = self.mixture.tracks[0].stream
        # Packing cuts before each delimiter, also where the folder has it after its document.
        delimiter_first = stream.manifest.delimiter_first or self.mixture.settings.pack
        return tensors.document_starts(x, stream.known_delimiter(), delimiter_first)

    def take_back_what_was_read_ahead(self) -> None:
        """At the start of a pass. Lightning drops the batch that it had left over from the one before."""
        if self.caller.is_one_ahead:
            self.move_to(self._last_position)

    def move_to(self, position: int) -> None:
        self.position, self.caller = position, PLAIN_LOOP

    def state(self) -> State:
        """From before the first batch that has not been trained on."""
        if self.caller.hides_position:
            raise UsageError(
                "accelerate reads ahead of training, so a run that resumed from this state would miss batches. "
                f"{TO_RESUME_UNDER_ACCELERATE}"
            )
        self.look_again()
        return self.mixture.state_at(self._last_position if self.caller.is_one_ahead else self.position)

    def restore(self, saved: State) -> None:
        self.mixture.restore(saved)
        self.move_to(saved.position)
        self.was_placed = True
        self._has_begun = False
        self._join_ranks()
        self._expect(self.position)

    def __getstate__(self) -> dict[str, object]:
        self.look_again()  # which a spawned worker could not
        return vars(self)
