"""Counting the documents that are exact copies of others, in bounded memory.

Documents are compared by a 64-bit hash of their tokens. Among 100 million, the chance that any two are wrongly taken
for equal is 1 in 3,700.
"""

import numpy as np
from numpy.typing import NDArray

from sharder.folder.manifest import Split
from sharder.units import divide_up

_MOST_HASHES = 50_000_000  # 400 MB


class Copies:
    """Give it every document's hash, `num_passes` times over, and end each pass.

    A pass keeps only the hashes with one remainder, so equal ones are always kept in the same pass.
    """

    def __init__(self, num_documents: int) -> None:
        self.num_passes = max(1, divide_up(num_documents, _MOST_HASHES))
        self.within: dict[Split, int] = {"train": 0, "val": 0}  # documents that equal an earlier one of their split
        self.val_in_train: list[int] = []  # by their numbers
        self.num_shared_texts = 0  # distinct ones that both splits have
        self._remainder = 0
        self._begin_pass()

    def _begin_pass(self) -> None:
        # These grow in place, where joining a list of arrays would take twice the memory.
        self._hashes = {"train": bytearray(), "val": bytearray()}
        self._val_numbers = bytearray()

    def add(self, split: Split, first_number: int, hashes: NDArray[np.uint64]) -> None:
        kept = np.flatnonzero(hashes % np.uint64(self.num_passes) == self._remainder)
        self._hashes[split] += hashes[kept].tobytes()
        if split == "val":
            self._val_numbers += (first_number + kept).astype(np.int64).tobytes()

    def end_pass(self) -> None:
        train = np.frombuffer(self._hashes["train"], np.uint64)
        val = np.frombuffer(self._hashes["val"], np.uint64)
        train.sort()
        self.within["train"] += int(np.count_nonzero(train[1:] == train[:-1]))
        self.within["val"] += len(val) - len(np.unique(val))
        is_in_train = np.searchsorted(train, val, "right") > np.searchsorted(train, val, "left")
        self.val_in_train += np.frombuffer(self._val_numbers, np.int64)[is_in_train].tolist()
        self.num_shared_texts += len(np.unique(val[is_in_train]))
        self._remainder += 1
        self._begin_pass()
