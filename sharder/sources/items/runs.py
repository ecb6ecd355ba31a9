"""Runs of letters: how long they are, and how the index and its searches hash them."""

import numpy as np
from numpy.typing import NDArray

from sharder.folder.splitmix import mix
from sharder.sources.items.letters import Letters

MATCH_LETTERS = 50  # about 11 words of English
SHORT_RUN_LETTERS = 32  # what is looked up, and what can be common
SLACK = MATCH_LETTERS - SHORT_RUN_LETTERS

# A run's key is the top of its hash, and below that its place among the letters.
PLACE_BITS = 28
PLACE_MASK = np.uint64(2**PLACE_BITS - 1)
PATTERN_BITS = 12  # of a hash, just above the place. They choose four bits of a mask
_PATTERNS: NDArray[np.uint64] = np.bitwise_or.reduce(
    1 << mix(np.arange(4 << PATTERN_BITS, dtype=np.uint64)).reshape(4, -1) % 64
)
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64)


def sums(flags: NDArray[np.bool_], width: int) -> NDArray[np.uint8]:
    """Of each that many in a row. The running sum wraps round, which its differences undo."""
    running = np.cumsum(flags, axis=-1, dtype=np.uint8)
    sums = running[..., width - 1 :].copy()
    sums[..., 1:] -= running[..., :-width]
    return sums


def words_of(letters: Letters) -> NDArray[np.uint64]:
    """The eight letters from each place on, as one number."""
    return np.ndarray(len(letters) - 7, "<u8", letters, strides=1)


def run_hashes(*words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Of short runs, from their four words. Its top bits are good enough to choose a bucket."""
    hashes: NDArray[np.uint64] = words[0] * _FACTORS[0]
    for each, factor in zip(words[1:], _FACTORS[1:], strict=True):
        hashes += each * factor
    return hashes


def places_of(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (keys & PLACE_MASK).astype(np.intp)


def buckets_of(hashes: NDArray[np.uint64], num_buckets: int) -> NDArray[np.intp]:
    return (hashes >> np.uint64(65 - num_buckets.bit_length())).view(np.int64)


def bits_of(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return _PATTERNS.take((hashes >> np.uint64(PLACE_BITS)).view(np.int64) & len(_PATTERNS) - 1)
