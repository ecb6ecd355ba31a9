"""Byte ranges of remote files, whatever serves them: exactly the bytes asked for, or an error."""

import mmap
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sharder import threads
from sharder.errors import SharderError
from sharder.remote.link import Link
from sharder.remote.retry import Patience
from sharder.remote.storage import RANGE_BYTES, Fetching, File
from sharder.units import divide_up

_USUAL_LENGTHS = range(RANGE_BYTES * 2 // 3, RANGE_BYTES * 4 // 3)
_MOST_SPARE_BUFFERS = 3


@dataclass(frozen=True)
class RemoteFile(File):
    """A file that is downloaded."""

    downloads: "Ranges"
    version: str = ""  # what each answer must show, where the address alone does not pin the bytes
    is_remote = True

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        return self.downloads.ranges_ahead(range_bytes)

    def read(self, start: int, end: int) -> bytes:
        return self.view(start, end).tobytes() if start < end else b""

    def view(self, start: int, end: int) -> memoryview:
        return self.downloads.read(self, range(start, end))


class ChangedError(SharderError):
    def __init__(self, name: str) -> None:
        super().__init__(name)

    def __str__(self) -> str:
        return (
            f"{super().__str__()} has changed or gone since it was listed, so none of it is used. Put it back as it "
            "was, or use a new folder."
        )


class _Buffers:
    """Memory for ranges. That of a usual one is used again, because fresh pages take longer than receiving does.

    It is mapped, because the allocator would keep large blocks in each fetching thread's own arena.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_MOST_SPARE_BUFFERS)

    def take(self, num_bytes: int) -> memoryview:
        if num_bytes not in _USUAL_LENGTHS:
            return memoryview(mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY))
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = mmap.mmap(-1, _USUAL_LENGTHS.stop, access=mmap.ACCESS_COPY)
        owner = np.frombuffer(memory, np.uint8, num_bytes)  # which lives as long as any view of it
        weakref.finalize(owner, self._spare.append, memory)
        return owner.data


class Ranges(ABC):
    """One client's downloads, from any thread. A range that breaks goes on from where it was."""

    def __init__(self, patience: Patience, fetching: Fetching) -> None:
        self.patience = patience
        # A copy for another process is made once the network is known to work, so it waits even for its first answer.
        self.fetching_of_copy = replace(fetching, patient=True)
        self._link = Link(fetching.most_connections)
        self._buffers = _Buffers()

    @abstractmethod
    def _blocks(self, file: RemoteFile, wanted: range) -> Iterator[bytes]:
        """All those bytes, by one request. A TransientError has the rest asked for again."""

    @property
    def _sends_whole_files(self) -> bool:
        return False

    def bytes_received(self) -> int:
        return self._link.bytes_received

    def ranges_ahead(self, range_bytes: int) -> int:
        """More than there are connections, so that none waits for the oldest range to be read."""
        if self._sends_whole_files:
            return 1
        usual = self._link.connections * 9 // 8 + 2
        return max(2, usual * RANGE_BYTES // max(range_bytes, RANGE_BYTES * 3 // 4))

    def read(self, file: RemoteFile, wanted: range) -> memoryview:
        """A long range comes in parts, each on a connection of its own."""
        data = self._buffers.take(len(wanted))
        num_parts = 1 if self._sends_whole_files else max(1, round(len(wanted) / RANGE_BYTES))
        step = divide_up(len(wanted), num_parts)
        parts = [slice(start, start + step) for start in range(0, len(wanted), step)]
        for fetching in [self._link.start(partial(self._fill, data[part], file, wanted[part])) for part in parts]:
            threads.result(fetching)
        return data

    def _fill(self, data: memoryview, file: RemoteFile, wanted: range) -> None:
        num_filled = 0

        def read_the_rest() -> None:
            nonlocal num_filled
            for block in self._blocks(file, wanted[num_filled:]):
                self.patience.raise_if_cancelled()
                data[num_filled : num_filled + len(block)] = block
                num_filled += len(block)

        self.patience.retrying(read_the_rest, progress=lambda: num_filled)
