"""Where a split's documents begin and end, and where they came from, by the folder's index."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharder.errors import DamagedError, SharderError
from sharder.folder import index
from sharder.reading.stream import Stream
from sharder.units import quoted


class Documents:
    """A split's documents are those that begin in it. Number -1 is what comes before the first of them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._firsts = list(accumulate((shard.documents for shard in stream.shards), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def check_indexed(self) -> None:
        if not all(shard.index_sha256 for shard in self._stream.shards):
            raise SharderError(
                f"{self._stream.folder} has no index of documents, because its delimiter is unknown. "
                f"Run: sharder adopt {quoted(self._stream.folder)} --delimiter ID"
            )

    def _entries(self, at: int) -> NDArray[Any]:
        stream, count = self._stream, self._stream.shards[at].documents
        path = stream.folder / index.name(stream.numbers[at])
        if not count:
            return np.empty(0, index.DTYPE)
        try:
            if (found := path.stat().st_size) == index.size(count):
                return np.memmap(path, index.DTYPE, "r", index.HEADER_BYTES, count)
        except FileNotFoundError:
            raise stream.absence(at, path) from None
        remedy = stream.manifest.remedy(stream.folder)
        raise DamagedError(f"{path} is damaged: expected {index.size(count):,} bytes, found {found:,}. {remedy}")

    def _entry(self, number: int) -> tuple[int, int, int]:
        """The first token, source file and source row."""
        if number < 0:
            cursor = self._stream.shards[0].cursor
            return (0, cursor.file, cursor.row) if cursor else (0, 0, 0)
        at = bisect_right(self._firsts, number) - 1
        offset, file, row = self._entries(at)[number - self._firsts[at]].item()
        return self._stream.starts[at] + offset, file, row

    def entries(self, numbers: range) -> NDArray[Any]:
        """Their index entries, with offsets that count from the start of the stream."""
        parts = [np.zeros(int(numbers.start < 0), index.DTYPE)]
        for at in range(
            max(0, bisect_right(self._firsts, numbers.start) - 1), bisect_right(self._firsts, numbers.stop - 1)
        ):
            parts.append(
                np.array(self._entries(at)[max(0, numbers.start - self._firsts[at]) : numbers.stop - self._firsts[at]])
            )
            parts[-1]["offset"] += self._stream.starts[at]
        return np.concatenate(parts)

    def span(self, number: int) -> range:
        stop = self._entry(number + 1)[0] if number + 1 < len(self) else self._stream.num_tokens
        return range(self._entry(number)[0], stop)

    def origin(self, number: int) -> tuple[int, int]:
        return self._entry(number)[1:]

    def at(self, token: int) -> int:
        at = self._stream.shard_at(token)
        return self._firsts[at] + bisect_right(self._entries(at)["offset"], token - self._stream.starts[at]) - 1
