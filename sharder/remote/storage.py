"""Source bytes behind one seam, whether they lie on this disk or on the Hub."""

import os
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from sharder import threads
from sharder.errors import SharderError, cannot_read
from sharder.remote.checksum import Checksum

# What one request should bring. Larger ones would waste less of a connection's time, and hold more memory.
RANGE_BYTES = 3_000_000
MOST_CONNECTIONS = 32
CONNECTIONS_FOR_A_WORKER = 12  # that keep it busy, at the rate that the Hub gives each


@dataclass(frozen=True)
class Fetching:
    """How to download, for a source that needs it."""

    most_connections: int = CONNECTIONS_FOR_A_WORKER
    patient: bool = False  # whether even the first request waits for the network
    pause_file: Path | None = None  # through which machines on one quota back off together


@dataclass(frozen=True)
class File(ABC):
    """A source file of known size, any part of which can be read."""

    name: str
    url: str
    size: int
    side_by_side: int = field(default=1, compare=False, kw_only=True)  # how many files share the link, in sequence
    checksum: Checksum | None = field(default=None, compare=False, kw_only=True)
    is_remote = False

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        """How many ranges of that size are worth having on their way."""
        return 1

    @abstractmethod
    def read(self, start: int, end: int) -> bytes:
        """Exactly those bytes, or a SharderError."""

    def view(self, start: int, end: int) -> memoryview:
        """The same without a copy."""
        return memoryview(self.read(start, end))


@dataclass(frozen=True)
class LocalFile(File):
    """A file on this disk. Each read checks that it is still the file that was recorded."""

    mtime_ns: int

    def read(self, start: int, end: int) -> bytes:
        try:
            with Path(self.name).open("rb") as file:
                file.seek(start)
                data = file.read(end - start)
                now = os.fstat(file.fileno())
        except OSError as error:
            raise cannot_read(self.name, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.mtime_ns):
            raise SharderError(f"{self.name} changed while it was being read. Restore it, or build into a new folder.")
        return data


def begin_fetching(file: File, wanted: range, before: Future[memoryview] | None) -> Future[memoryview]:
    """The range's own thread adds it to the file's checksum, once the range before it has been."""

    def fetch() -> memoryview:
        data = file.view(wanted.start, wanted.stop)
        if file.checksum:
            wait([before] if before else [])
            file.checksum.add(wanted.start, data)
        return data

    return threads.start(fetch)
