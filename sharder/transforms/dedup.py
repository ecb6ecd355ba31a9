"""The documents of the shards before a run's first, whose copies --dedup leaves out."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.folder import document_hashes, layout
from sharder.folder.document_hashes import Hashes
from sharder.folder.manifest import Manifest

MOST_BYTES_PER_HASH = 16
_GROWTH = 4


class HashSet:
    """A set of 64-bit hashes in 8 bytes each, and at most 16 while it merges.

    It is sorted arrays, each several times as long as the next, so that there are few to search and few to merge.
    """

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


class EarlierDocuments:
    """The hashes of a folder's first shards. A budget's builder makes many runs of shards, and reads these once."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._hashes = HashSet()
        self._num_shards = 0

    def first_lost_before(self, number: int) -> int | None:
        """The first shard whose hashes must be worked out again before that one can be made."""
        first = self._num_shards if self._num_shards <= layout.num_hashed_shards(self._manifest, number) else 0
        return document_hashes.first_lost(self._folder, self._manifest, range(first, number))

    def before(self, number: int) -> HashSet:
        num_shards = layout.num_hashed_shards(self._manifest, number)
        if num_shards < self._num_shards:
            self._hashes, self._num_shards = HashSet(), 0
        while self._num_shards < num_shards:
            hashes = document_hashes.read(self._folder, self._manifest, self._num_shards)
            if hashes is None:
                path = self._folder / document_hashes.name(self._num_shards)
                raise SharderError(f"{path} was deleted or altered during this run. Run the same command again.")
            self._hashes.add(hashes)
            self._num_shards += 1
        return self._hashes
