"""Join texts into one buffer with a marker before each text, so that gigatoken can encode them in one call.

One call for a whole batch takes 10% less time than one call for each text. gigatoken receives the marker as an added
token, and encodes the text between two markers independently of its neighbours. For the tokenizers that are run this
way, the marker is a risky character (see checks.py), so the reference tokenizer encodes any text that contains the
marker.
"""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

MARKER = "\U0001ffff"
MARKER_BYTES = 4


def as_words(data: bytearray | memoryview) -> NDArray[np.uint32]:
    """Return a view of `data` that has the four bytes at each offset as one number. A marker is one such number."""
    return np.ndarray(max(0, len(data) - MARKER_BYTES + 1), "<u4", data, strides=1)


@dataclass(frozen=True)
class Joined:
    """Hold several texts in one buffer. It works like a list of the texts, and copies a text out on each access."""

    data: bytes | memoryview
    bounds: NDArray[np.int64]  # These are the offset of each marker, followed by the length of the buffer.

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return cls(MARKER.encode().join([b"", *texts]), np.append(0, np.cumsum(lengths + MARKER_BYTES)))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> bytes:
        return bytes(self.data[self.bounds[number] + MARKER_BYTES : self.bounds[number + 1]])

    def __iter__(self) -> Iterator[bytes]:
        # Read each marker and each text in turn. This needs no Python code for each text.
        sizes = np.stack([np.full(len(self), MARKER_BYTES), self.lengths], axis=1)
        return islice(map(io.BytesIO(self.data).read, sizes.ravel().tolist()), 1, None, 2)

    def strings(self) -> Iterator[str]:
        return (str(self.data[start + MARKER_BYTES : end], "utf-8") for start, end in pairwise(self.bounds.tolist()))

    def part(self, first: int, stop: int) -> "Joined":
        """Return the texts from number `first` up to `stop`, without copying them."""
        if stop - first == len(self):
            return self
        bounds = self.bounds[first : stop + 1]
        return Joined(memoryview(self.data)[bounds[0] : bounds[-1]], bounds - bounds[0])

    def parts(self, num_bytes: int) -> Iterator["Joined"]:
        """Split the texts into parts, where the texts of each part start within the same `num_bytes` bytes.

        The data of each part is a bytes object, because gigatoken requires that type.
        """
        cuts = np.searchsorted(self.bounds, range(0, len(self.data), num_bytes)).tolist()
        for first, stop in pairwise([*cuts, len(self)]):
            if first < stop:
                part = self.part(first, stop)
                yield Joined(bytes(part.data), part.bounds)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.bounds) - MARKER_BYTES

    @property
    def text_bytes(self) -> int:
        return len(self.data) - MARKER_BYTES * len(self)

    def holding(self, wanted: bytes) -> set[int]:
        """Return the numbers of the texts that contain any of the bytes in `wanted`, which must not be spaces."""
        data, bounds = bytearray(self.data), self.bounds.tolist()
        as_words(data)[self.bounds[:-1]] = int.from_bytes(b"    ")  # The markers must not be found.
        numbers = set()
        for byte in wanted:
            following = 0
            while (place := data.find(byte, bounds[following])) >= 0:
                following = bisect_right(bounds, place)
                numbers.add(following - 1)
        return numbers

    def texts_at(self, places: NDArray[np.intp]) -> set[int]:
        """Return the numbers of the texts that contain the characters at the offsets `places`, ignoring markers."""
        numbers = np.searchsorted(self.bounds, places, side="right") - 1
        return set(numbers[places != self.bounds[numbers]].tolist())
