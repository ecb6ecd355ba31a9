"""A seeded permutation of any length in O(1) memory: a Feistel network with cycle walking.

This is a released format (docs/format.md). Changing it changes what every saved seed means.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8


def _mix(values: Any) -> Any:
    """SplitMix64's finaliser. With a weaker one, the output's parity follows an input bit."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


def permute(indices: range, length: int, key: str) -> list[int]:
    """Where each of the indices goes, among `length` places."""
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8", _ROUNDS)
    num_bits = max(2, (length - 1).bit_length())
    values: NDArray[Any] = np.arange(indices.start, indices.stop, dtype=np.uint64)
    walking = np.arange(len(values))
    while len(walking):
        current, low_bits = values[walking], num_bits // 2
        for round_key in round_keys:
            high_bits = num_bits - low_bits
            low = current & ((1 << low_bits) - 1)
            high = ((current >> low_bits) ^ _mix(low ^ round_key)) & ((1 << high_bits) - 1)
            current, low_bits = (low << high_bits) | high, high_bits
        values[walking] = current
        walking = walking[current >= length]
    return list(values.tolist())
