"""A seeded permutation of any length in O(1) memory: a Feistel network with cycle walking.

This is a released format (docs/format.md). Changing it changes what every saved seed means.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from sharder.folder.splitmix import mix

_ROUNDS = 8


def _lowest(values: NDArray[np.uint64], num_bits: int) -> NDArray[np.uint64]:
    return values & np.uint64((1 << num_bits) - 1)


def permute(indices: range, length: int, key: str) -> NDArray[np.int64]:
    """Return where each of the indices goes, among `length` places."""
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8", _ROUNDS)
    num_bits = max(2, (length - 1).bit_length())
    values = np.arange(indices.start, indices.stop, dtype=np.uint64)
    walking = np.arange(len(values))
    while len(walking):
        current, low_bits = values[walking], num_bits // 2
        for round_key in round_keys:
            high_bits = num_bits - low_bits
            low = _lowest(current, low_bits)
            high = _lowest((current >> np.uint64(low_bits)) ^ mix(low ^ round_key), high_bits)
            current, low_bits = (low << np.uint64(high_bits)) | high, high_bits
        values[walking] = current
        walking = walking[current >= length]
    return values.astype(np.int64)
