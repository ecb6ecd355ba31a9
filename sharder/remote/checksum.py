"""Checking a download against the SHA-256 that its listing gives."""

import hashlib
import re
import threading

from sharder.remote.file_errors import DamagedFileError
from sharder.remote.storage import File

SHA256 = "sha256:"  # the prefix of such a digest in an entry


def is_sha256(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


class Checksum:
    """Hashes one pass over a file. The hash is checked only if all of the file's bytes come by in order."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._position = 0
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()

    def add(self, start: int, data: memoryview) -> None:
        with self._lock:
            if start <= self._position < start + len(data):
                self._digest.update(data[self._position - start :])
                self._position = start + len(data)
        if self._position == self.file.size and self._digest.hexdigest() != self.file.sha256:
            raise DamagedFileError(
                self.file.name,
                f"{self.file.name} has arrived with another SHA-256 than the Hub lists. Run the same command again; "
                "if this comes back, the mirror or proxy is at fault.",
            )
