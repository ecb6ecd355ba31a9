"""A set of 64-bit hashes in 8 bytes each, and at most 16 while it merges."""

import numpy as np
from numpy.typing import NDArray

from sharder.folder.document_hashes import Hashes

MOST_BYTES_EACH = 16
_GROWTH = 4


class HashSet:
    """Sorted arrays, each several times as long as the next, so that there are few to search and few to merge."""

    def __init__(self) -> None:
        self._sorted: list[Hashes] = []

    def add(self, hashes: Hashes) -> None:
        if not len(hashes):
            return
        added = np.sort(hashes)
        while self._sorted and len(self._sorted[-1]) < _GROWTH * len(added):
            added = np.concatenate([self._sorted.pop(), added])
            added.sort(kind="stable")  # which finds the two halves, and only merges them
        self._sorted.append(added)

    def has(self, hashes: Hashes) -> NDArray[np.bool_]:
        """It is fastest if they are sorted."""
        found = np.zeros(len(hashes), np.bool_)
        for each in self._sorted:
            nearest = each.take(np.searchsorted(each, hashes), mode="clip")
            found[nearest == hashes] = True
        return found
