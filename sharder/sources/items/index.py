"""Finding the items with which a text shares a run of 50 letters.

Every such run holds a shorter one, of 32, that begins at a multiple of 16 in the text. So the index has each short run
of each item, and a text is looked up at every 16th letter. Most of those end at a mask that says which hashes there
are. What is left is compared letter by letter, so no match rests on a hash.

    text    ....|.......[=======|===============]....|....      | is looked up, and [=] is the shared run
                                 ------ 32 ------
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.folder.splitmix import mix
from sharder.sources.items.letters import BETWEEN_TEXTS, Letters, letters_of, passage

SHARED_RUN = 50  # about 11 words of English
LEAST_RUN = 32  # that can be common, and how many letters of a shared run must not be
_MANY_ITEMS = 10
_MANY_TIMES = 100  # even in one item, as in a row of zeros

_SLACK = SHARED_RUN - LEAST_RUN
_STRIDE = 16
_BETWEEN_FIELDS = b"\0"  # not BETWEEN_TEXTS, or it would match that
_PLACE_BITS = 28
_PLACE_MASK = np.uint64(2**_PLACE_BITS - 1)
_RUNS_AT_ONCE = 1 << 16
_LOOKUPS_AT_ONCE = 1 << 11
_LETTERS_SHOWN = 80
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64)
_PATTERN_BITS = 12  # of a hash, just above a key's place. They choose four bits of a mask
_PATTERNS: NDArray[np.uint64] = np.bitwise_or.reduce(
    1 << mix(np.arange(4 << _PATTERN_BITS, dtype=np.uint64)).reshape(4, -1) % 64
)


class Item(NamedTuple):
    """A row of a file of items."""

    place: str  # for people
    fields: tuple[bytes, ...]  # the letters of those that are long enough to matter
    digest: int  # of all its fields. Rows that have the same count as one item

    @classmethod
    def of(cls, place: str, fields: list[bytes]) -> Self:
        distinct = dict.fromkeys(fields)
        long = tuple([field for field in distinct if len(field) >= LEAST_RUN])
        return cls(place, long, xxhash.xxh3_128_intdigest(_BETWEEN_FIELDS.join(distinct)))


class Match(NamedTuple):
    """A text shares a run with an item."""

    text: int  # its number among those searched
    item: int  # in the index
    letter: int  # where the run begins in the text
    item_letter: int  # and in the index


@dataclass(frozen=True)
class ItemIndex:
    """The items of some files. It is sent to each worker, so it is a few flat arrays."""

    letters: Letters  # of all fields
    can_begin: NDArray[np.bool_]  # whether a shared run can begin at that letter
    item_starts: NDArray[np.int64]  # among the letters
    places: list[str]  # of the items
    rows: NDArray[np.int64]  # how many rows each item stands for
    file_starts: NDArray[np.int64]  # among the items, and then their end
    # The short runs that are not common, in buckets by the top bits of their hashes.
    run_starts: NDArray[np.uint32]
    bucket_starts: NDArray[np.uint32]
    masks: NDArray[np.uint64]  # of a bucket: four bits for each of its runs

    @property
    def num_bytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray))

    def file_of(self, item: int) -> int:
        return int(np.searchsorted(self.file_starts, item, "right")) - 1

    def num_items(self, file: int) -> int:
        return int(self.rows[self.file_starts[file] : self.file_starts[file + 1]].sum())

    def too_short(self, file: int) -> list[int]:
        """Those of its items that no text can match."""
        items = np.arange(self.file_starts[file], self.file_starts[file + 1])
        return list(items[~np.logical_or.reduceat(self.can_begin, self.item_starts)[items]].tolist())

    def num_too_short(self, file: int) -> int:
        return int(self.rows[self.too_short(file)].sum())

    def matches(self, texts: Sequence[bytes]) -> list[Match]:
        """The first for each text and item that have any, sorted by those."""
        letters = letters_of(BETWEEN_TEXTS.join([BETWEEN_TEXTS * (_SLACK - 1), *texts, BETWEEN_TEXTS * SHARED_RUN]))
        probes, buckets = self._likely_probes(letters)
        found: dict[tuple[int, int], Match] = {}
        text_starts = None
        for at in range(0, len(probes), _LOOKUPS_AT_ONCE):
            some = slice(at, at + _LOOKUPS_AT_ONCE)
            here, there = self._shared_runs(letters, *self._equal_runs(letters, probes[some], buckets[some]))
            if not len(here):
                continue
            if text_starts is None:
                text_starts = np.flatnonzero(letters == BETWEEN_TEXTS[0])[_SLACK - 1 :] + 1
            numbers = np.searchsorted(text_starts, here, "right") - 1
            items = np.searchsorted(self.item_starts, there, "right") - 1
            _, firsts = np.unique(numbers * len(self.places) + items, return_index=True)
            for each in np.stack([numbers, items, here - text_starts[numbers], there], axis=1)[firsts].tolist():
                found.setdefault((each[0], each[1]), Match(*each))
        return sorted(found.values())

    def shared_text(self, text: bytes, match: Match) -> str:
        """As the text has it: the match's run, and a little more if they go on alike."""
        ours = letters_of(text)[match.letter : match.letter + _LETTERS_SHOWN]
        theirs = self.letters[match.item_letter : match.item_letter + len(ours)]
        length = int(np.logical_and.accumulate(ours[: len(theirs)] == theirs).sum())
        return " ".join(passage(text, range(match.letter, match.letter + length)).split())

    def _likely_probes(self, letters: Letters) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where the short runs begin that pass the masks, and their buckets."""
        words = letters[: len(letters) // _STRIDE * _STRIDE].view("<u8")
        hashes = _hashes(words[:-2:2], words[1:-2:2], words[2::2], words[3::2])
        buckets, bits = _buckets_of(hashes, len(self.masks)), _bits_of(hashes)
        passed = np.flatnonzero(self.masks.take(buckets) & bits == bits)
        return passed * _STRIDE, buckets[passed]

    def _equal_runs(
        self, letters: Letters, probes: NDArray[np.intp], buckets: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Pairs of places, in the text and in the index, at which the same short run begins."""
        firsts = self.bucket_starts[buckets].astype(np.intp)
        counts = self.bucket_starts[buckets + 1] - firsts
        entries = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        here, there = np.repeat(probes, counts), self.run_starts[entries].astype(np.intp)
        for offset in range(0, LEAST_RUN, 8):
            equal = _words_of(letters)[here + offset] == _words_of(self.letters)[there + offset]
            here, there = here[equal], there[equal]
        return here, there

    def _shared_runs(
        self, letters: Letters, here: NDArray[np.intp], there: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For those short runs that lie within a shared run, where the first such begins."""
        width = _SLACK + SHARED_RUN
        here, there = here - _SLACK, there - _SLACK
        equal = sliding_window_view(letters, width)[here] == sliding_window_view(self.letters, width)[there]
        is_shared = _sums(equal, SHARED_RUN) == SHARED_RUN
        is_shared &= sliding_window_view(self.can_begin, _SLACK + 1)[there]
        having = np.flatnonzero(is_shared.any(axis=1))
        shifts = is_shared[having].argmax(axis=1)
        return here[having] + shifts, there[having] + shifts


def index_of(files: Sequence[Sequence[Item]]) -> ItemIndex:
    distinct: list[Item] = []
    rows: list[int] = []
    file_starts = [0]
    for items in files:
        numbers: dict[int, int] = {}
        for item in items:
            if numbers.setdefault(item.digest, len(distinct)) == len(distinct):
                distinct.append(item)
                rows.append(0)
            rows[numbers[item.digest]] += 1
        file_starts.append(len(distinct))
    texts = [_BETWEEN_FIELDS.join(item.fields) + _BETWEEN_FIELDS for item in distinct]
    item_starts = np.cumsum([_SLACK, *map(len, texts[:-1])], dtype=np.int64)
    letters = np.frombuffer(b"".join([_BETWEEN_FIELDS * _SLACK, *texts, _BETWEEN_FIELDS * SHARED_RUN]), np.uint8)
    del texts
    if len(letters) > _PLACE_MASK:
        raise SharderError(f"The items are over the limit of {_PLACE_MASK:,} letters. Name just the test files.")

    keys = _sorted_keys(letters)
    num_buckets = 1 << min(max(1, len(keys).bit_length() - 2), 64 - _PLACE_BITS - _PATTERN_BITS)
    masks, bucket_starts = np.zeros(num_buckets, np.uint64), np.zeros(num_buckets + 1, np.uint32)
    run_starts = np.empty(len(keys), np.uint32)
    begins_common_run = np.zeros(len(letters), np.bool_)
    filled = 0
    for some in _in_parts(keys):
        is_common = _are_common(some, letters, item_starts, file_starts)
        begins_common_run[_places_of(some[is_common])] = True
        rare = some[~is_common]
        run_starts[filled : filled + len(rare)] = rare & _PLACE_MASK
        filled += len(rare)
        buckets = _buckets_of(rare, num_buckets)
        np.bitwise_or.at(masks, buckets, _bits_of(rare))
        np.add.at(bucket_starts, buckets + 1, np.uint32(1))
    del keys, some
    return ItemIndex(
        letters=letters,
        can_begin=_can_begin(letters, begins_common_run),
        item_starts=item_starts,
        places=[item.place for item in distinct],
        rows=np.array(rows, np.int64),
        file_starts=np.array(file_starts, np.int64),
        run_starts=run_starts[:filled],
        bucket_starts=np.cumsum(bucket_starts, dtype=np.uint32),
        masks=masks,
    )


def _sorted_keys(letters: Letters) -> NDArray[np.uint64]:
    """One for each short run: the top of its hash, and below that its place. Sorting by another array is far slower."""
    is_run = _sums(letters == _BETWEEN_FIELDS[0], LEAST_RUN) == 0
    keys = np.empty(np.count_nonzero(is_run), np.uint64)
    filled = 0
    for start in range(0, len(is_run), _RUNS_AT_ONCE):
        runs = np.flatnonzero(is_run[start : start + _RUNS_AT_ONCE])
        words = _words_of(letters)[start : start + _RUNS_AT_ONCE + LEAST_RUN - 8].copy()
        hashes = _hashes(words[:-24], words[8:-16], words[16:-8], words[24:])[runs]
        keys[filled : filled + len(runs)] = hashes & ~_PLACE_MASK | (start + runs).astype(np.uint64)
        filled += len(runs)
    keys.sort()
    return keys


def _in_parts(keys: NDArray[np.uint64]) -> Iterator[NDArray[np.uint64]]:
    """At least one. Equal runs stay together."""
    cuts = np.searchsorted(keys, keys[_RUNS_AT_ONCE::_RUNS_AT_ONCE] & ~_PLACE_MASK).tolist()
    return (keys[start:stop] for start, stop in pairwise([0, *cuts, len(keys)]))


def _are_common(
    keys: NDArray[np.uint64], letters: Letters, item_starts: NDArray[np.int64], file_starts: list[int]
) -> NDArray[np.bool_]:
    """Whether each run is in many items of its file. Where many keys begin alike, a hash of 64 good bits says."""
    is_common = np.zeros(len(keys), np.bool_)
    begins_crowd = keys[_MANY_ITEMS - 1 :] ^ keys[: 1 - _MANY_ITEMS] <= _PLACE_MASK
    if not begins_crowd.any():
        return is_common
    crowded = np.flatnonzero(_sums(np.pad(begins_crowd, _MANY_ITEMS - 1), _MANY_ITEMS))
    places = _places_of(keys[crowded])
    hashes = _hashes(*(mix(_words_of(letters)[places + offset]) for offset in range(0, LEAST_RUN, 8)))
    order = np.argsort(hashes, kind="stable")
    hashes, items = hashes[order], np.searchsorted(item_starts, places[order], "right") - 1
    begins_group = _changes(hashes) | _changes(np.searchsorted(file_starts, items, "right"))
    groups = np.cumsum(begins_group) - 1
    num_items, num_times = np.bincount(groups, begins_group | _changes(items)), np.bincount(groups)
    is_common[crowded[order]] = ((num_items >= _MANY_ITEMS) | (num_times >= _MANY_TIMES))[groups]
    return is_common


def _can_begin(letters: Letters, begins_common_run: NDArray[np.bool_]) -> NDArray[np.bool_]:
    is_own = _sums(np.pad(begins_common_run, (LEAST_RUN - 1, 0)), LEAST_RUN) == 0
    can_begin = (_sums(is_own, SHARED_RUN) >= LEAST_RUN) & (_sums(letters == _BETWEEN_FIELDS[0], SHARED_RUN) == 0)
    return np.pad(can_begin, (0, SHARED_RUN - 1))


def _sums(flags: NDArray[np.bool_], width: int) -> NDArray[np.uint8]:
    """Of each that many in a row. The running sum wraps round, which its differences undo."""
    running = np.cumsum(flags, axis=-1, dtype=np.uint8)
    sums = running[..., width - 1 :].copy()
    sums[..., 1:] -= running[..., :-width]
    return sums


def _changes(values: NDArray[np.integer]) -> NDArray[np.bool_]:
    return np.append(True, values[1:] != values[:-1])


def _words_of(letters: Letters) -> NDArray[np.uint64]:
    """The eight letters from each place on, as one number."""
    return np.ndarray(len(letters) - 7, "<u8", letters, strides=1)


def _hashes(*words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Of short runs, from their four words. Its top bits are good enough to choose a bucket."""
    hashes: NDArray[np.uint64] = words[0] * _FACTORS[0]
    for each, factor in zip(words[1:], _FACTORS[1:], strict=True):
        hashes += each * factor
    return hashes


def _places_of(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (keys & _PLACE_MASK).astype(np.intp)


def _buckets_of(hashes: NDArray[np.uint64], num_buckets: int) -> NDArray[np.intp]:
    return (hashes >> np.uint64(65 - num_buckets.bit_length())).view(np.int64)


def _bits_of(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return _PATTERNS.take((hashes >> np.uint64(_PLACE_BITS)).view(np.int64) & len(_PATTERNS) - 1)
