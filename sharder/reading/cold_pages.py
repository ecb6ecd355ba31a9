"""Asking the system for the next batch's pages while the trainer takes its step. Windows is not asked.

A shuffled batch that is not in the page cache takes about a hundred reads, and a fault waits for each in turn.
"""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

from sharder.errors import SharderError
from sharder.reading.stream import Stream

_BATCHES_AFTER_A_FAULT = 200
_SURROUNDINGS_BYTES = 1 << 17


class ColdPages:
    """Asking takes almost as long as a warm batch, so it is done only for a while after a read from disk."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._num_faults = _num_major_faults()
        self._batches_left = 0

    def are_likely(self) -> bool:
        """Call it once for each batch."""
        before, self._num_faults = self._num_faults, _num_major_faults()
        self._batches_left = _BATCHES_AFTER_A_FAULT if self._num_faults > before else self._batches_left - 1
        return self._batches_left > 0

    def ask_for(self, pieces: Sequence[Sequence[int]]) -> None:
        """A group of shards is read in full before long, so there each piece brings its surroundings too."""
        stream, files, token_bytes = self._stream, self._stream.files, self._stream.dtype.itemsize
        unit = mmap.PAGESIZE if files.random_access else _SURROUNDINGS_BYTES
        with suppress(SharderError, OSError):  # whatever is wrong is reported when they are read
            for start, num_inputs in pieces:
                at = stream.shard_at(start)
                memory, offset = files.maps.get(at) or files.map(at)
                offset += (start - stream.starts[at]) * token_bytes
                before = offset % unit
                memory.madvise(mmap.MADV_WILLNEED, offset - before, max(unit, before + (num_inputs + 1) * token_bytes))


def _num_major_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
