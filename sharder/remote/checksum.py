"""Holding a download against the SHA-256 that its listing gives, whenever all of the file comes by in order."""

import hashlib
import re
import threading

from sharder.remote.file_errors import DamagedFileError

SHA256 = "sha256:"  # how such a digest begins in a recipe


def is_sha256(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


class Checksum:
    """Of one pass over one file. After a gap in the bytes, it checks nothing."""

    def __init__(self, name: str, size: int, expected: str) -> None:
        self.expected = expected
        self._name = name
        self._size = size
        self._position = 0
        self._lock = threading.Lock()
        self._digest = hashlib.sha256()

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        return Checksum, (self._name, self._size, self.expected)  # another process begins afresh

    def add(self, start: int, data: bytes | memoryview) -> None:
        """From any thread."""
        with self._lock:
            if start <= self._position < start + len(data):
                self._digest.update(data[self._position - start :])
                self._position = start + len(data)
        if self._position == self._size and self._digest.hexdigest() != self.expected:
            raise DamagedFileError(
                self._name,
                f"{self._name} has arrived with another SHA-256 than the Hub lists. Run the same command again; if "
                "this comes back, the mirror or proxy is at fault.",
            )
