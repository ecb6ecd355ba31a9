"""An open file of any storage, and the settings for downloading."""

import errno
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from sharder.errors import cannot_read
from sharder.remote.failures import ChangedError

# The size of a usual request. Larger ones would waste less of a connection's time, and hold more memory.
RANGE_BYTES = 3_000_000
MOST_CONNECTIONS = 32
CONNECTIONS_FOR_A_WORKER = 12  # enough to keep a worker busy, at the rate that the Hub gives each connection


@dataclass(frozen=True)
class Fetching:
    """How to download. A storage on this disk ignores it."""

    most_connections: int = CONNECTIONS_FOR_A_WORKER
    waits_for_network: bool = False  # whether even the first request is retried for the full time


@dataclass(frozen=True)
class File(ABC):
    """A file of known size, of which any range can be read. It can be pickled, and read in another process."""

    name: str  # for messages
    url: str
    size: int
    sha256: str | None = field(default=None, compare=False, kw_only=True)  # if the storage's listing gives it
    side_by_side: int = field(default=1, compare=False, kw_only=True)  # how many files are being read at once
    is_remote = False

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        """Return how many ranges of that size are worth requesting at a time."""
        return 1

    @abstractmethod
    def read(self, start: int, end: int) -> bytes:
        """Return exactly those bytes. Raises ChangedError if the file is no longer the one that was listed."""

    def view(self, start: int, end: int) -> memoryview:
        """Read those bytes without copying them."""
        return memoryview(self.read(start, end))


@dataclass(frozen=True)
class LocalFile(File):
    """A file on this disk. Each read checks its size and its modification time."""

    mtime_ns: int

    def read(self, start: int, end: int) -> bytes:
        try:
            with Path(self.name).open("rb") as file:
                file.seek(start)
                data = file.read(end - start)
                now = os.fstat(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            raise ChangedError(self.name) from None
        except OSError as error:
            if error.errno == errno.ESTALE:  # on NFS, it has been replaced or deleted
                raise ChangedError(self.name) from None
            raise cannot_read(self.name, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.mtime_ns):
            raise ChangedError(self.name)
        return data
