"""Finding the items with which a text shares a run of 50 letters.

Every such run holds a shorter one, of 32, that begins at a multiple of 16 in the text. So the index has each short run
of each item, and a text is looked up at every 16th letter. Most of those end at a mask that says which hashes there
are. What is left is compared letter by letter, so no match rests on a hash.

    text    ....|.......[=======|===============]....|....      | is looked up, and [=] is the shared run
                                 ------ 32 ------
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sharder.sources.items.letters import BETWEEN_TEXTS, Letters, letters_of, passage
from sharder.sources.items.runs import (
    MATCH_LETTERS,
    SHORT_RUN_LETTERS,
    SLACK,
    bits_of,
    buckets_of,
    run_hashes,
    sums,
    words_of,
)

_STRIDE = 16
_LOOKUPS_AT_ONCE = 1 << 11
_LETTERS_SHOWN = 80


class Match(NamedTuple):
    """A text shares a run with a field of an item."""

    text: int  # its number among those searched
    field: int  # in the index
    letter: int  # where the run begins in the text
    field_letter: int  # and in the index


@dataclass(frozen=True)
class ItemIndex:
    """The items of some files. It is sent to each worker, so it is a few flat arrays."""

    places: list[str]  # of the items
    rows: NDArray[np.int64]  # how many rows each item stands for
    file_starts: NDArray[np.int64]  # among the items, and then their end
    holdings: NDArray[np.int64]  # pairs of an item and a field that it has
    first_items: NDArray[np.int64]  # of each field, the first that has it
    letters: Letters  # of all fields
    field_starts: NDArray[np.int64]  # among those
    can_begin: NDArray[np.bool_]  # whether a match can begin at that letter
    has_common_run: NDArray[np.bool_]  # by field
    # The short runs that are not common, in buckets by the top bits of their hashes.
    run_starts: NDArray[np.uint32]
    bucket_starts: NDArray[np.uint32]
    masks: NDArray[np.uint64]  # of a bucket: four bits for each of its runs

    def file_of(self, field: int) -> int:
        return int(np.searchsorted(self.file_starts, self.first_items[field], "right")) - 1

    def place_of(self, field: int) -> str:
        return self.places[int(self.first_items[field])]

    def items_of(self, file: int) -> NDArray[np.int64]:
        return np.arange(self.file_starts[file], self.file_starts[file + 1])

    def too_short(self, file: int) -> NDArray[np.int64]:
        """Those of its items that no text can match."""
        can_match = np.logical_or.reduceat(self.can_begin, self.field_starts)
        return np.setdiff1d(self.items_of(file), self._items_with(can_match))

    def with_common_text(self, file: int) -> NDArray[np.int64]:
        return np.intersect1d(self.items_of(file), self._items_with(self.has_common_run))

    def _items_with(self, is_wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        items, fields = self.holdings.T
        return np.compress(is_wanted[fields], items)

    def num_rows(self, items: NDArray[np.int64]) -> int:
        return int(self.rows[items].sum())

    def matches(self, texts: Sequence[bytes]) -> list[Match]:
        """The first for each text and field that have any, sorted by those."""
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
        """As the text has it: the match's run, and a little more if they go on alike."""
        ours = letters_of(text)[match.letter : match.letter + _LETTERS_SHOWN]
        theirs = self.letters[match.field_letter : match.field_letter + len(ours)]
        length = int(np.logical_and.accumulate(ours[: len(theirs)] == theirs).sum())
        return " ".join(passage(text, range(match.letter, match.letter + length)).split())

    def _likely_probes(self, letters: Letters) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where the short runs begin that pass the masks, and their buckets."""
        words = letters[: len(letters) // _STRIDE * _STRIDE].view("<u8")
        hashes = run_hashes(words[:-2:2], words[1:-2:2], words[2::2], words[3::2])
        buckets, bits = buckets_of(hashes, len(self.masks)), bits_of(hashes)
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
        for offset in range(0, SHORT_RUN_LETTERS, 8):
            equal = words_of(letters)[here + offset] == words_of(self.letters)[there + offset]
            here, there = here[equal], there[equal]
        return here, there

    def _shared_runs(
        self, letters: Letters, here: NDArray[np.intp], there: NDArray[np.intp]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For those short runs that lie within a shared run, where the first such begins."""
        width = SLACK + MATCH_LETTERS
        here, there = here - SLACK, there - SLACK
        equal = sliding_window_view(letters, width)[here] == sliding_window_view(self.letters, width)[there]
        is_shared = sums(equal, MATCH_LETTERS) == MATCH_LETTERS
        is_shared &= sliding_window_view(self.can_begin, SLACK + 1)[there]
        having = np.flatnonzero(is_shared.any(axis=1))
        shifts = is_shared[having].argmax(axis=1)
        return here[having] + shifts, there[having] + shifts
