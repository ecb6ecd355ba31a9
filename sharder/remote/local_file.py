"""The File of a path."""

import os
from dataclasses import dataclass
from pathlib import Path

from sharder.errors import SharderError, cannot_read
from sharder.remote.storage import File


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
