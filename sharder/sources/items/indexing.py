"""Making the index of some files' items, without the text that many of them share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.folder.splitmix import mix
from sharder.sources.items.index import ItemIndex
from sharder.sources.items.letters import Letters
from sharder.sources.items.runs import (
    MATCH_LETTERS,
    PATTERN_BITS,
    PLACE_BITS,
    PLACE_MASK,
    SHORT_RUN_LETTERS,
    SLACK,
    bits_of,
    buckets_of,
    places_of,
    run_hashes,
    sums,
    words_of,
)

_MANY_ITEMS = 10  # that have a short run, for it to be common
_MANY_TIMES = 100  # or else, even in one item, as in a row of zeros
_MANY_WITH_A_FIELD = 100  # or one item in _SHARE_WITH_A_FIELD. Fewer have it as the passage that they ask about
_SHARE_WITH_A_FIELD = 20
_LEAST_OWN_LETTERS = 32  # of a match, that lie in no common run. So its short runs are not common, and are in the index

_BETWEEN_FIELDS = b"\0"  # not BETWEEN_TEXTS, or it would match that
_RUNS_AT_ONCE = 1 << 16


class Item(NamedTuple):
    """A row of a file of items."""

    place: str  # for people
    fields: tuple[bytes, ...]  # the letters of those that are long enough to matter
    digest: int  # of all its fields. Rows that have the same count as one item

    @classmethod
    def of(cls, place: str, fields: list[bytes]) -> Self:
        distinct = dict.fromkeys(fields)
        long = tuple([field for field in distinct if len(field) >= SHORT_RUN_LETTERS])
        return cls(place, long, xxhash.xxh3_128_intdigest(_BETWEEN_FIELDS.join(distinct)))


class _Catalogue:
    """The distinct items of some files, and the fields to index."""

    def __init__(self) -> None:
        self.places: list[str] = []
        self.rows: list[int] = []
        self.file_starts = [0]
        self.fields: list[bytes] = []
        self.first_items: list[int] = []
        self.holdings: list[int] = []  # an item and a field in turn

    def add_file(self, items: Sequence[Item]) -> None:
        """A field that a few items share is indexed once. One that many share is kept for each, and so is common."""
        rows = Counter([item.digest for item in items])
        distinct = {item.digest: item for item in reversed(items)}  # the first of each
        holders = Counter([field for item in distinct.values() for field in item.fields])
        many = min(_MANY_WITH_A_FIELD, max(_MANY_ITEMS, len(distinct) / _SHARE_WITH_A_FIELD))
        numbers: dict[bytes, int] = {}
        for number, digest in enumerate(rows, len(self.places)):
            item = distinct[digest]
            self.places.append(item.place)
            for field in item.fields:
                if field not in numbers or holders[field] >= many:
                    numbers[field] = len(self.fields)
                    self.fields.append(field)
                    self.first_items.append(number)
                self.holdings += (number, numbers[field])
        self.rows += rows.values()
        self.file_starts.append(len(self.places))


def index_of(files: Sequence[Sequence[Item]]) -> ItemIndex:
    catalogue = _Catalogue()
    for items in files:
        catalogue.add_file(items)
    fields, first_items = catalogue.fields, np.array(catalogue.first_items, np.int64)
    field_starts = np.cumsum([SLACK, *(len(field) + 1 for field in fields)], dtype=np.int64)[:-1]
    padded = [_BETWEEN_FIELDS * (SLACK - 1), *fields, _BETWEEN_FIELDS * MATCH_LETTERS]
    letters = np.frombuffer(_BETWEEN_FIELDS.join(padded), np.uint8)
    if len(letters) > PLACE_MASK:
        raise SharderError(f"The items are over the limit of {PLACE_MASK:,} letters. Name just the test files.")

    keys = _sorted_keys(letters)
    num_buckets = 1 << min(max(1, len(keys).bit_length() - 2), 64 - PLACE_BITS - PATTERN_BITS)
    masks, bucket_starts = np.zeros(num_buckets, np.uint64), np.zeros(num_buckets + 1, np.uint32)
    run_starts = np.empty(len(keys), np.uint32)
    begins_common_run = np.zeros(len(letters), np.bool_)
    filled = 0
    for some in _in_parts(keys):
        is_common = _are_common(some, letters, field_starts, first_items, catalogue.file_starts)
        begins_common_run[places_of(some[is_common])] = True
        rare = some[~is_common]
        run_starts[filled : filled + len(rare)] = rare & PLACE_MASK
        filled += len(rare)
        buckets = buckets_of(rare, num_buckets)
        np.bitwise_or.at(masks, buckets, bits_of(rare))
        np.add.at(bucket_starts, buckets + 1, np.uint32(1))
    del keys, some
    return ItemIndex(
        places=catalogue.places,
        rows=np.array(catalogue.rows, np.int64),
        file_starts=np.array(catalogue.file_starts, np.int64),
        holdings=np.array(catalogue.holdings, np.int64).reshape(-1, 2),
        first_items=first_items,
        letters=letters,
        field_starts=field_starts,
        can_begin=_can_begin(letters, begins_common_run),
        has_common_run=np.logical_or.reduceat(begins_common_run, field_starts),
        run_starts=run_starts[:filled],
        bucket_starts=np.cumsum(bucket_starts, dtype=np.uint32),
        masks=masks,
    )


def _sorted_keys(letters: Letters) -> NDArray[np.uint64]:
    """One for each short run. Sorting the places by an array of hashes would be far slower."""
    is_run = sums(letters == _BETWEEN_FIELDS[0], SHORT_RUN_LETTERS) == 0
    keys = np.empty(np.count_nonzero(is_run), np.uint64)
    filled = 0
    for start in range(0, len(is_run), _RUNS_AT_ONCE):
        runs = np.flatnonzero(is_run[start : start + _RUNS_AT_ONCE])
        words = words_of(letters)[start : start + _RUNS_AT_ONCE + SHORT_RUN_LETTERS - 8].copy()
        hashes = run_hashes(words[:-24], words[8:-16], words[16:-8], words[24:])[runs]
        keys[filled : filled + len(runs)] = hashes & ~PLACE_MASK | (start + runs).astype(np.uint64)
        filled += len(runs)
    keys.sort()
    return keys


def _in_parts(keys: NDArray[np.uint64]) -> Iterator[NDArray[np.uint64]]:
    """At least one. Equal runs stay together."""
    cuts = np.searchsorted(keys, keys[_RUNS_AT_ONCE::_RUNS_AT_ONCE] & ~PLACE_MASK).tolist()
    return (keys[start:stop] for start, stop in pairwise([0, *cuts, len(keys)]))


def _are_common(
    keys: NDArray[np.uint64],
    letters: Letters,
    field_starts: NDArray[np.int64],
    first_items: NDArray[np.int64],
    file_starts: list[int],
) -> NDArray[np.bool_]:
    """Whether each run is in many items of its file. Where many keys begin alike, a hash of 64 good bits says."""
    is_common = np.zeros(len(keys), np.bool_)
    begins_crowd = keys[_MANY_ITEMS - 1 :] ^ keys[: 1 - _MANY_ITEMS] <= PLACE_MASK
    if not begins_crowd.any():
        return is_common
    crowded = np.flatnonzero(sums(np.pad(begins_crowd, _MANY_ITEMS - 1), _MANY_ITEMS))
    places = places_of(keys[crowded])
    hashes = run_hashes(*(mix(words_of(letters)[places + offset]) for offset in range(0, SHORT_RUN_LETTERS, 8)))
    order = np.argsort(hashes, kind="stable")
    hashes, items = hashes[order], first_items[np.searchsorted(field_starts, places[order], "right") - 1]
    begins_group = _changes(hashes) | _changes(np.searchsorted(file_starts, items, "right"))
    groups = np.cumsum(begins_group) - 1
    num_items, num_times = np.bincount(groups, begins_group | _changes(items)), np.bincount(groups)
    is_common[crowded[order]] = ((num_items >= _MANY_ITEMS) | (num_times >= _MANY_TIMES))[groups]
    return is_common


def _can_begin(letters: Letters, begins_common_run: NDArray[np.bool_]) -> NDArray[np.bool_]:
    is_own = sums(np.pad(begins_common_run, (SHORT_RUN_LETTERS - 1, 0)), SHORT_RUN_LETTERS) == 0
    can_begin = (sums(is_own, MATCH_LETTERS) >= _LEAST_OWN_LETTERS) & (
        sums(letters == _BETWEEN_FIELDS[0], MATCH_LETTERS) == 0
    )
    return np.pad(can_begin, (0, MATCH_LETTERS - 1))


def _changes(values: NDArray[np.integer]) -> NDArray[np.bool_]:
    return np.append(True, values[1:] != values[:-1])
