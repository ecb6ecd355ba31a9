"""Index benchmark examples, and find the examples that share a run of 50 letters with a text.

Every run of 50 letters contains a *short run* of 32 letters that starts at a multiple of 16 in the text. The index
therefore contains every short run of every example, and a search looks up the text only at every 16th letter. Bit masks
of the indexed hashes reject most lookups quickly. The remaining candidates are compared letter by letter, so a hash
collision never causes a match.

    text    ....|.......[=======|===============]....|....      | is looked up, and [=] is the shared run
                                 ------ 32 ------

A short run that many examples share is called *common*, and is not indexed.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.format.layout import splitmix
from sharder.transforms.decontaminate.letters import (
    BETWEEN_TEXTS,
    MATCH_LETTERS,
    PATTERN_BITS,
    PLACE_BITS,
    PLACE_MASK,
    SHORT_RUN_LETTERS,
    SLACK,
    Letters,
    bits_of,
    buckets_of,
    letters_of,
    passage,
    places_of,
    run_hashes,
    sums,
    words_of,
)

_STRIDE = 16
_LOOKUPS_AT_ONCE = 1 << 11
_LETTERS_SHOWN = 80

_MANY_EXAMPLES = 10  # A short run is common if at least this many examples contain it.
_MANY_TIMES = 100  # A short run is also common if it occurs this many times, even in one example, as in a row of zeros.
# A whole field is common if this many examples have it, or one in _SHARE_WITH_A_FIELD of them (but at least
# _MANY_EXAMPLES). A field that fewer examples share is probably a passage that those examples ask about.
_MANY_WITH_A_FIELD = 100
_SHARE_WITH_A_FIELD = 20
# A match needs this many letters that are outside all common runs. The short runs of such a match are not common, so
# they are in the index.
_LEAST_OWN_LETTERS = 32

_BETWEEN_FIELDS = b"\0"  # This must differ from BETWEEN_TEXTS, or the two separators would match each other.
_RUNS_AT_ONCE = 1 << 16


class Match(NamedTuple):
    """Describe a run of letters that a text shares with a field of an example."""

    text: int  # This is the text's number among the searched texts.
    field: int  # This is the field's number in the index.
    letter: int  # The run starts at this position in the text's letters.
    field_letter: int  # The run starts at this position in the index's letters.


@dataclass(frozen=True)
class ExampleIndex:
    """Search texts for the examples of one or more benchmark files.

    The index consists of a few flat arrays, because it is sent to every worker.
    """

    places: list[str]  # These are the locations of the examples, for messages.
    rows: NDArray[np.int64]  # Equal rows become one example. This is the number of rows for each example.
    file_starts: NDArray[np.int64]  # These are the first example of each file, followed by the number of examples.
    example_fields: NDArray[np.int64]  # Each row is a pair of an example's number and one of its fields.
    first_examples: NDArray[np.int64]  # For each field, this is the first example that has the field.
    letters: Letters  # These are the letters of all fields.
    field_starts: NDArray[np.int64]  # These are the positions in `letters` where the fields start.
    can_begin: NDArray[np.bool_]  # For each letter, this says whether a match can start there.
    has_common_run: NDArray[np.bool_]  # For each field, this says whether it contains a common run.
    # The remaining arrays hold the short runs that are not common, in buckets chosen by the top bits of their hashes.
    run_starts: NDArray[np.uint32]
    bucket_starts: NDArray[np.uint32]
    masks: NDArray[np.uint64]  # Each bucket has a mask, in which each of its runs sets four bits.

    def file_of(self, field: int) -> int:
        return int(np.searchsorted(self.file_starts, self.first_examples[field], "right")) - 1

    def place_of(self, field: int) -> str:
        return self.places[int(self.first_examples[field])]

    def examples_of(self, file: int) -> NDArray[np.int64]:
        return np.arange(self.file_starts[file], self.file_starts[file + 1])

    def too_short(self, file: int) -> NDArray[np.int64]:
        """Return the examples of a file that no text can match."""
        can_match = np.logical_or.reduceat(self.can_begin, self.field_starts)
        return np.setdiff1d(self.examples_of(file), self._examples_with(can_match))

    def with_common_text(self, file: int) -> NDArray[np.int64]:
        """Return the examples of a file that contain a common run."""
        return np.intersect1d(self.examples_of(file), self._examples_with(self.has_common_run))

    def _examples_with(self, is_wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        examples, fields = self.example_fields.T
        return np.compress(is_wanted[fields], examples)

    def num_rows(self, examples: NDArray[np.int64]) -> int:
        return int(self.rows[examples].sum())

    def matches(self, texts: Sequence[bytes]) -> list[Match]:
        """Return the first match for each pair of a text and a field, sorted by text and then by field."""
        letters = letters_of(BETWEEN_TEXTS.join([BETWEEN_TEXTS * (SLACK - 1), *texts, BETWEEN_TEXTS * MATCH_LETTERS]))
        probes, buckets = self._likely_probes(letters)
        found: dict[tuple[int, int], Match] = {}
        text_starts = None
        for at in range(0, len(probes), _LOOKUPS_AT_ONCE):
            some = slice(at, at + _LOOKUPS_AT_ONCE)
            here, there = self._shared_runs(letters, *self._equal_runs(letters, probes[some], buckets[some]))
            if not len(here):
                continue
            if text_starts is None:
                text_starts = np.flatnonzero(letters == BETWEEN_TEXTS[0])[SLACK - 1 :] + 1
            numbers = np.searchsorted(text_starts, here, "right") - 1
            fields = np.searchsorted(self.field_starts, there, "right") - 1
            _, firsts = np.unique(numbers * len(self.field_starts) + fields, return_index=True)
            for each in np.stack([numbers, fields, here - text_starts[numbers], there], axis=1)[firsts].tolist():
                found.setdefault((each[0], each[1]), Match(*each))
        return sorted(found.values())

    def shared_text(self, text: bytes, match: Match) -> str:
        """Return the matching passage of `text`, extended to up to 80 letters while the example still matches."""
        ours = letters_of(text)[match.letter : match.letter + _LETTERS_SHOWN]
        theirs = self.letters[match.field_letter : match.field_letter + len(ours)]
        length = int(np.logical_and.accumulate(ours[: len(theirs)] == theirs).sum())
        return " ".join(passage(text, range(match.letter, match.letter + length)).split())

    def _likely_probes(self, letters: Letters) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the positions and the buckets of the short runs that the masks do not reject."""
        words = letters[: len(letters) // _STRIDE * _STRIDE].view("<u8")
        hashes = run_hashes(words[:-2:2], words[1:-2:2], words[2::2], words[3::2])
        buckets, bits = buckets_of(hashes, len(self.masks)), bits_of(hashes)
        passed = np.flatnonzero(self.masks.take(buckets) & bits == bits)
        return passed * _STRIDE, buckets[passed]

    def _equal_runs(
        self, letters: Letters, probes: NDArray[np.intp], buckets: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the pairs of positions, in the text and in the index, at which the same short run starts."""
        firsts = self.bucket_starts[buckets].astype(np.intp)
        counts = self.bucket_starts[buckets + 1] - firsts
        entries = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        here, there = np.repeat(probes, counts), self.run_starts[entries].astype(np.intp)
        for offset in range(0, SHORT_RUN_LETTERS, 8):
            equal = words_of(letters)[here + offset] == words_of(self.letters)[there + offset]
            here, there = here[equal], there[equal]
        return here, there

    def _shared_runs(
        self, letters: Letters, here: NDArray[np.intp], there: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Extend equal short runs to matches, and return where each match starts in the text and in the index.

        A short run that is not inside a match is omitted. If it is inside several matches, the first match is used.
        """
        width = SLACK + MATCH_LETTERS
        here, there = here - SLACK, there - SLACK
        equal = sliding_window_view(letters, width)[here] == sliding_window_view(self.letters, width)[there]
        is_shared = sums(equal, MATCH_LETTERS) == MATCH_LETTERS
        is_shared &= sliding_window_view(self.can_begin, SLACK + 1)[there]
        having = np.flatnonzero(is_shared.any(axis=1))
        shifts = is_shared[having].argmax(axis=1)
        return here[having] + shifts, there[having] + shifts


class Example(NamedTuple):
    """Hold one row of a benchmark file."""

    place: str  # This is the row's location, for messages.
    fields: tuple[bytes, ...]  # These are the letters of each field that is at least as long as a short run.
    digest: int  # This is a hash of all fields. Rows with the same digest count as one example.

    @classmethod
    def of(cls, place: str, fields: list[bytes]) -> Self:
        distinct = dict.fromkeys(fields)
        long = tuple([field for field in distinct if len(field) >= SHORT_RUN_LETTERS])
        return cls(place, long, xxhash.xxh3_128_intdigest(_BETWEEN_FIELDS.join(distinct)))


class _Catalogue:
    """Collect the distinct examples of the benchmark files, and the fields to index."""

    def __init__(self) -> None:
        self.places: list[str] = []
        self.rows: list[int] = []
        self.file_starts = [0]
        self.fields: list[bytes] = []
        self.first_examples: list[int] = []
        self.example_fields: list[int] = []  # This list alternates between an example's number and a field's number.

    def add_file(self, examples: Sequence[Example]) -> None:
        """Add the examples of one file.

        A field that a few examples share is indexed once. A field that many examples share is added once for each
        example, so that its runs count as common.
        """
        rows = Counter([example.digest for example in examples])
        distinct = {example.digest: example for example in reversed(examples)}  # This keeps the first of equal rows.
        num_examples_with = Counter([field for example in distinct.values() for field in example.fields])
        many = min(_MANY_WITH_A_FIELD, max(_MANY_EXAMPLES, len(distinct) / _SHARE_WITH_A_FIELD))
        numbers: dict[bytes, int] = {}
        for number, digest in enumerate(rows, len(self.places)):
            example = distinct[digest]
            self.places.append(example.place)
            for field in example.fields:
                if field not in numbers or num_examples_with[field] >= many:
                    numbers[field] = len(self.fields)
                    self.fields.append(field)
                    self.first_examples.append(number)
                self.example_fields += (number, numbers[field])
        self.rows += rows.values()
        self.file_starts.append(len(self.places))


def index_of(files: Sequence[Sequence[Example]]) -> ExampleIndex:
    """Build the index from the examples of each file."""
    catalogue = _Catalogue()
    for examples in files:
        catalogue.add_file(examples)
    fields, first_examples = catalogue.fields, np.array(catalogue.first_examples, np.int64)
    field_starts = np.cumsum([SLACK, *(len(field) + 1 for field in fields)], dtype=np.int64)[:-1]
    padded = [_BETWEEN_FIELDS * (SLACK - 1), *fields, _BETWEEN_FIELDS * MATCH_LETTERS]
    letters = np.frombuffer(_BETWEEN_FIELDS.join(padded), np.uint8)
    if len(letters) > PLACE_MASK:
        raise SharderError(
            f"The benchmark examples are over the limit of {PLACE_MASK:,} letters. Use only the test files."
        )

    keys = _sorted_keys(letters)
    num_buckets = 1 << min(max(1, len(keys).bit_length() - 2), 64 - PLACE_BITS - PATTERN_BITS)
    masks, bucket_starts = np.zeros(num_buckets, np.uint64), np.zeros(num_buckets + 1, np.uint32)
    run_starts = np.empty(len(keys), np.uint32)
    begins_common_run = np.zeros(len(letters), np.bool_)
    filled = 0
    for some in _in_parts(keys):
        is_common = _are_common(some, letters, field_starts, first_examples, catalogue.file_starts)
        begins_common_run[places_of(some[is_common])] = True
        rare = some[~is_common]
        run_starts[filled : filled + len(rare)] = rare & PLACE_MASK
        filled += len(rare)
        buckets = buckets_of(rare, num_buckets)
        np.bitwise_or.at(masks, buckets, bits_of(rare))
        np.add.at(bucket_starts, buckets + 1, np.uint32(1))
    del keys, some
    return ExampleIndex(
        places=catalogue.places,
        rows=np.array(catalogue.rows, np.int64),
        file_starts=np.array(catalogue.file_starts, np.int64),
        example_fields=np.array(catalogue.example_fields, np.int64).reshape(-1, 2),
        first_examples=first_examples,
        letters=letters,
        field_starts=field_starts,
        can_begin=_can_begin(letters, begins_common_run),
        has_common_run=np.logical_or.reduceat(begins_common_run, field_starts),
        run_starts=run_starts[:filled],
        bucket_starts=np.cumsum(bucket_starts, dtype=np.uint32),
        masks=masks,
    )


def _sorted_keys(letters: Letters) -> NDArray[np.uint64]:
    """Return the sorted keys of all short runs.

    Each key contains both a hash and a position, because sorting the positions by a separate array of hashes would be
    much slower.
    """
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
    """Split the sorted keys into one or more parts, and keep equal runs in the same part."""
    cuts = np.searchsorted(keys, keys[_RUNS_AT_ONCE::_RUNS_AT_ONCE] & ~PLACE_MASK).tolist()
    return (keys[start:stop] for start, stop in pairwise([0, *cuts, len(keys)]))


def _are_common(
    keys: NDArray[np.uint64],
    letters: Letters,
    field_starts: NDArray[np.int64],
    first_examples: NDArray[np.int64],
    file_starts: list[int],
) -> NDArray[np.bool_]:
    """Return, for each key, whether its run is common in its benchmark file.

    A key contains only part of a hash. Where many keys share that part, the runs are compared by a stronger 64-bit
    hash.
    """
    is_common = np.zeros(len(keys), np.bool_)
    begins_crowd = keys[_MANY_EXAMPLES - 1 :] ^ keys[: 1 - _MANY_EXAMPLES] <= PLACE_MASK
    if not begins_crowd.any():
        return is_common
    crowded = np.flatnonzero(sums(np.pad(begins_crowd, _MANY_EXAMPLES - 1), _MANY_EXAMPLES))
    places = places_of(keys[crowded])
    hashes = run_hashes(*(splitmix(words_of(letters)[places + offset]) for offset in range(0, SHORT_RUN_LETTERS, 8)))
    order = np.argsort(hashes, kind="stable")
    hashes, examples = hashes[order], first_examples[np.searchsorted(field_starts, places[order], "right") - 1]
    begins_group = _changes(hashes) | _changes(np.searchsorted(file_starts, examples, "right"))
    groups = np.cumsum(begins_group) - 1
    num_examples, num_times = np.bincount(groups, begins_group | _changes(examples)), np.bincount(groups)
    is_common[crowded[order]] = ((num_examples >= _MANY_EXAMPLES) | (num_times >= _MANY_TIMES))[groups]
    return is_common


def _can_begin(letters: Letters, begins_common_run: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return, for each letter, whether a match can start there.

    A match must stay inside one field, and must have enough letters outside the common runs.
    """
    is_own = sums(np.pad(begins_common_run, (SHORT_RUN_LETTERS - 1, 0)), SHORT_RUN_LETTERS) == 0
    can_begin = (sums(is_own, MATCH_LETTERS) >= _LEAST_OWN_LETTERS) & (
        sums(letters == _BETWEEN_FIELDS[0], MATCH_LETTERS) == 0
    )
    return np.pad(can_begin, (0, MATCH_LETTERS - 1))


def _changes(values: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Return, for each value, whether it differs from the previous value. The first result is always True."""
    return np.append(True, values[1:] != values[:-1])
