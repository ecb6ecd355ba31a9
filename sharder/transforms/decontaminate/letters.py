"""Reduce a text to its letters, and hash runs of letters for building and searching the index.

Case, accents, spacing and punctuation are removed, and each letter becomes one byte. A kana becomes two bytes and an
ideograph becomes three, so that a run of a given length carries about the same information in any script.
"""

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from sharder.format.layout import splitmix

Letters = NDArray[np.uint8]

BETWEEN_TEXTS = b"\xff"  # This byte never occurs in UTF-8 or as a letter, and `letters_of` keeps it unchanged.
_BLOCK_BYTES = 1 << 21  # Text is processed in blocks, because the work needs up to 20 times as much memory.
_KANA = range(0x3000, 0x3400)
_IDEOGRAPHS = (range(0x3400, 0xA4D0), range(0x20000, 0x40000))
# This caches the letter bytes of each code point that has been seen, padded with spaces.
_codes = np.zeros(1 << 21, "<u4")

MATCH_LETTERS = 50  # This is about 11 words of English.
# A *short run* has this length. The index looks up short runs, and marks some of them as common.
SHORT_RUN_LETTERS = 32
SLACK = MATCH_LETTERS - SHORT_RUN_LETTERS

# A run's key has the top bits of the run's hash in its high bits, and the run's position in its low PLACE_BITS bits.
PLACE_BITS = 28
PLACE_MASK = np.uint64(2**PLACE_BITS - 1)
# This many bits of a hash, just above the position bits, select which four bits the run sets in a mask.
PATTERN_BITS = 12
_PATTERNS: NDArray[np.uint64] = np.bitwise_or.reduce(
    1 << splitmix(np.arange(4 << PATTERN_BITS, dtype=np.uint64)).reshape(4, -1) % 64
)
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64)


def letters_of(data: bytes) -> Letters:
    """Return the letters of a UTF-8 text. Invalid UTF-8 gives meaningless letters, but raises no error."""
    parts = [np.compress(kept, coded) for _, coded, kept in _blocks(data)]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])


def passage(data: bytes, letters: range) -> str:
    """Return the part of the original text that spans the given range of its letters."""
    offsets: list[int] = []
    num_before = 0
    for start, _, kept in _blocks(data):
        places = start + np.flatnonzero(kept)
        offsets += places[max(0, letters.start - num_before) : letters.stop - num_before].tolist()
        num_before += len(places)
        if num_before >= letters.stop:
            break
    return data[offsets[0] : _end_of_character(data, offsets[-1] + 1)].decode(errors="ignore")


def _end_of_character(data: bytes, offset: int) -> int:
    """Return the first offset at or after `offset` that is not in the middle of a UTF-8 character."""
    rest = data[offset : offset + 3]
    return offset + len(rest) - len(rest.lstrip(bytes(range(0x80, 0xC0))))


def _blocks(data: bytes) -> Iterator[tuple[int, Letters, NDArray[np.bool_]]]:
    """Process a text in blocks, and yield three values for each block.

    The values are the block's offset, its bytes with each character replaced by its letter code, and a mask that says
    which of those bytes are letters.
    """
    start = 0
    while start < len(data):
        stop = _end_of_character(data, start + _BLOCK_BYTES)
        # The three spaces of padding make it safe to read 4 bytes at any offset.
        coded = np.frombuffer(bytearray().join([data[start:stop], b"   "]), np.uint8)
        _code_beyond_ascii(coded)
        is_alphabetic = (coded | np.uint8(0x20)) - np.uint8(ord("a")) < 26
        kept = is_alphabetic | (coded - np.uint8(ord("0")) < 10) | (coded > 0x7F)
        coded |= is_alphabetic.view(np.uint8) * np.uint8(0x20)
        yield start, coded, kept
        start = stop


def _code_beyond_ascii(text: Letters) -> None:
    """Replace each non-ASCII character with its letter code, in place. No code is longer than its character."""
    firsts = np.flatnonzero(text[:-3] - np.uint8(0xC2) <= 0xF4 - 0xC2)
    if not len(firsts):
        return
    words = np.ndarray(len(text) - 3, ">u4", text, strides=1)[firsts].astype(np.uint32)
    lengths = np.uint32(2) + (words >= 0xE0000000) + (words >= 0xF0000000)
    bits = (words >> 24 & 0x7F >> lengths) << 18 | words >> 4 & 0x3F000 | words >> 2 & 0xFC0 | words & 0x3F
    points = bits >> 24 - 6 * lengths
    if not (codes := _codes[points]).all():
        for point in np.unique(points[codes == 0]).tolist():
            _codes[point] = int.from_bytes(_code_of(point).ljust(4), "little")
        codes = _codes[points]
    code_bytes = codes.view(np.uint8).reshape(-1, 4)
    for at in range(4):
        having = np.flatnonzero(lengths > at) if at > 1 else slice(None)
        text[firsts[having] + at] = code_bytes[having, at]


def _code_of(point: int) -> bytes:
    """Return the letter bytes for a code point, or no bytes if the code point is not a letter.

    Unicode guarantees that a character's case and normalization never change, so all Python versions agree.
    """
    if not _is_letter(point):
        return b""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(point)).upper().casefold())
    code = b"".join(_bytes_of(ord(each)) for each in plain if _is_letter(ord(each)))
    return code[: len(chr(point).encode())]


def _bytes_of(point: int) -> bytes:
    if point < 0x80:
        return bytes([point])
    width = 1
    if point in _KANA:
        width = 2
    elif any(point in block for block in _IDEOGRAPHS):
        width = 3
    return bytes(0x80 + point // 127**place % 127 for place in range(width))


def _is_letter(point: int) -> bool:
    return bisect_right(_letter_bounds(), point) % 2 == 1


@cache
def _letter_bounds() -> list[int]:
    """Return the bounds of the ranges in letters.txt: each first code point, then the last code point plus one."""
    lines = files(__package__).joinpath("letters.txt").read_text().splitlines()
    ranges = [each.split("-") for line in lines if not line.startswith("#") for each in line.split()]
    return [bound for first, last in ranges for bound in (int(first, 16), int(last, 16) + 1)]


def sums(flags: NDArray[np.bool_], width: int) -> NDArray[np.uint8]:
    """Return the sum of each window of `width` consecutive flags.

    The running sum can overflow uint8, but the difference between two running sums is still correct.
    """
    running = np.cumsum(flags, axis=-1, dtype=np.uint8)
    sums = running[..., width - 1 :].copy()
    sums[..., 1:] -= running[..., :-width]
    return sums


def words_of(letters: Letters) -> NDArray[np.uint64]:
    """Return, for each position, the eight letters that start there as one 64-bit word."""
    return np.ndarray(len(letters) - 7, "<u8", letters, strides=1)


def run_hashes(*words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash short runs, each given as four 64-bit words. A hash's top bits are mixed enough to choose a bucket."""
    hashes: NDArray[np.uint64] = words[0] * _FACTORS[0]
    for each, factor in zip(words[1:], _FACTORS[1:], strict=True):
        hashes += each * factor
    return hashes


def places_of(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Return the position that is stored in each key."""
    return (keys & PLACE_MASK).astype(np.intp)


def buckets_of(hashes: NDArray[np.uint64], num_buckets: int) -> NDArray[np.intp]:
    return (hashes >> np.uint64(65 - num_buckets.bit_length())).view(np.int64)


def bits_of(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return, for each hash, the bits that the hash sets in its bucket's mask."""
    return _PATTERNS.take((hashes >> np.uint64(PLACE_BITS)).view(np.int64) & len(_PATTERNS) - 1)
