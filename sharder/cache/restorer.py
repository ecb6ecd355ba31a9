"""All that the cache knows of where shards come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from sharder.cache.budget import NoRoomError, Room
from sharder.folder.ledger import Ledger
from sharder.folder.lock import Hold
from sharder.folder.saving import Saver


class Restorer(ABC):
    """Brings shards to a folder whose lock the caller holds: the builder from their source, the puller from a remote.

    It asks the folder's Room for space before it writes. Whenever it is killed, every file that has its name is whole.
    """

    def __init__(self, hold: Hold, ledger: Ledger) -> None:
        self._hold = hold
        self._ledger = ledger
        self._folder = ledger.folder
        self._manifest = ledger.manifest
        self._saver = Saver(hold, ledger)
        self.room = Room(ledger, self.confirm) if ledger.max_disk else None
        self.brought: list[int] = []

    @abstractmethod
    def confirm(self, numbers: Sequence[int]) -> None:
        """Raise unless those shards can be had again."""

    @abstractmethod
    def bring(self, first: int, go_on: Callable[[int], bool]) -> None:
        """Bring that shard, and then each next one for as long as `go_on` wants it. That may wait for its answer."""

    @abstractmethod
    def _bring_over_damage(self, numbers: list[int]) -> None: ...

    def repair(self, numbers: list[int]) -> None:
        """Damaged shards can fill a small budget. Those for training are then evicted, to come when needed."""
        try:
            self._bring_over_damage(numbers)
        except NoRoomError:
            assert self.room
            left = [number for number in numbers if number not in self.brought]
            self.room.evict_damaged([number for number in left if self._manifest.shards[number].split == "train"])
            self._bring_over_damage([number for number in left if self._manifest.shards[number].split == "val"])

    def fit_budget(self) -> None:
        """Before any shard is brought, since the budget may be new."""
        if self.room:
            self.room.evict_lone_indexes()
            self.room.make_room()
