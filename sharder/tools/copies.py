"""Counting the documents that are exact copies of others, in bounded memory.

Documents are compared by a 64-bit hash of their tokens. Among 100 million, the chance that any two are wrongly taken
for equal is 1 in 3,700.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sharder.folder.manifest import Split
from sharder.folder.splitmix import mix
from sharder.reading.stream import TokenArray
from sharder.units import divide_up

_MOST_HASHES = 50_000_000  # 400 MB
MOST_SHORT_TOKENS = 100  # beyond which a call of xxh3 for each document is the faster way
_SHORT_AT_ONCE = 20_000  # each takes the room of the longest
_IS_WITHIN = np.tri(MOST_SHORT_TOKENS + 1, k=-1, dtype=np.bool_)  # by a document's length, and a place
_WEIGHTS = mix(np.arange(1, 2 * MOST_SHORT_TOKENS + 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def hashes_between(ids: TokenArray, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Of the documents between those places."""
    hashes = np.empty(len(starts), np.uint64)
    is_short = stops - starts <= MOST_SHORT_TOKENS
    short, padded = np.flatnonzero(is_short), np.pad(ids, (0, MOST_SHORT_TOKENS))
    for some in np.split(short, range(_SHORT_AT_ONCE, len(short), _SHORT_AT_ONCE)):
        hashes[some] = _hashes_of_short(padded, starts[some], stops[some] - starts[some])
    data, spans = ids.data, zip(starts[~is_short].tolist(), stops[~is_short].tolist(), strict=True)
    hashes[~is_short] = np.array([xxhash.xxh3_64_intdigest(data[start:stop]) for start, stop in spans], np.uint64)
    return hashes


def _hashes_of_short(ids: TokenArray, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.uint64]:
    """All at once: the sum of a document's ids, each times a random weight for its place, and a part for its length."""
    width = lengths.max(initial=0)
    rows = sliding_window_view(ids, width)[starts]
    rows *= _IS_WITHIN[:, :width].take(lengths, axis=0)
    return mix(np.einsum("ij,j->i", rows, _WEIGHTS[:width]) + _WEIGHTS[::-1].take(lengths))


def num_passes_for(num_documents: int) -> int:
    return max(1, divide_up(num_documents, _MOST_HASHES))


class Copies:
    """Of one folder. Give it every document's hash, `num_passes` times over, and end each pass with `end_pass`.

    A pass keeps only the hashes with one remainder, so equal ones are always kept in the same pass.
    """

    def __init__(self, num_passes: int) -> None:
        self.within: dict[Split, int] = {"train": 0, "val": 0}  # documents that equal an earlier one of their split
        self.val_in_train: dict[Copies, list[int]] = defaultdict(list)  # their numbers, by whose training has them
        self.num_shared_texts = 0  # distinct ones that both its splits have
        self._num_passes = num_passes
        self._remainder = 0
        self._begin_pass()

    def _begin_pass(self) -> None:
        # These grow in place, where joining a list of arrays would take twice the memory.
        self._hashes = {"train": bytearray(), "val": bytearray()}
        self._val_numbers = bytearray()

    def add(self, split: Split, first_number: int, hashes: NDArray[np.uint64]) -> None:
        kept = np.flatnonzero(hashes % np.uint64(self._num_passes) == self._remainder)
        self._hashes[split] += hashes[kept].tobytes()
        if split == "val":
            self._val_numbers += (first_number + kept).astype(np.int64).tobytes()

    @staticmethod
    def end_pass(folders: "Sequence[Copies]") -> None:
        for trained in folders:
            train = np.frombuffer(trained._hashes["train"], np.uint64)
            train.sort()
            trained.within["train"] += int(np.count_nonzero(train[1:] == train[:-1]))
            for each in folders:
                val = np.frombuffer(each._hashes["val"], np.uint64)
                is_in_train = np.searchsorted(train, val, "right") > np.searchsorted(train, val, "left")
                each.val_in_train[trained] += np.frombuffer(each._val_numbers, np.int64)[is_in_train].tolist()
                if each is trained:
                    each.within["val"] += len(val) - len(np.unique(val))
                    each.num_shared_texts += len(np.unique(val[is_in_train]))
        for each in folders:
            each._remainder += 1
            each._begin_pass()
