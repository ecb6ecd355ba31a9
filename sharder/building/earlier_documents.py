"""The documents of the shards before a run's first, whose copies --dedup leaves out."""

from pathlib import Path

from sharder.building.hash_set import HashSet
from sharder.errors import SharderError
from sharder.folder import document_hashes, layout
from sharder.folder.manifest import Manifest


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
