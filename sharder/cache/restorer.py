"""All that the cache knows of where shards come from."""

from collections.abc import Callable, Sequence
from typing import Protocol


class Restorer(Protocol):
    """Brings shards to this disk. It asks the folder's Room for space before it writes."""

    def confirm(self, numbers: Sequence[int]) -> None:
        """Raise unless those shards can be had again."""

    def bring(self, first: int, go_on: Callable[[int], bool]) -> None:
        """Bring that shard, and then each next one for as long as `go_on` wants it. That may wait for its answer."""
