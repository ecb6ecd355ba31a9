"""What only the stream's order can settle: which documents are copies, and where a shuffled validation ends.

The first of some equal documents is the one that is kept. So a start of the stream is the same whatever follows, and
making a shard needs only the hashes of the documents before it.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from sharder.building.job import Job
from sharder.folder import layout
from sharder.folder.document_hashes import NO_HASH
from sharder.folder.manifest import COPY_REASONS
from sharder.transforms.dedup import HashSet
from sharder.transforms.tokens import Outline, Tokens


class Sieve:
    """Follows the stream from a job's start. It must see each piece before any of that is written."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._manifest = job.manifest
        self._dedup = job.feed.reading.dedup
        self._earlier = job.earlier.before(job.next_number)
        self._seen = HashSet()
        self.position = layout.tokens_before(job.manifest, job.next_number) - job.start.token  # of the next piece
        self._is_in_a_begun_document = job.next_number > 0

    def copies_in(self, piece: Outline) -> NDArray[np.intp]:
        """The numbers of the documents to leave out of the next piece."""
        lengths = np.diff(piece.starts, append=piece.num_tokens)
        is_copy = np.zeros(len(lengths), np.bool_)
        if self._dedup == "all":
            is_copy = self._are_copies(piece, num_kept_in_mind=len(lengths))
        self._end_validation_among(lengths[~is_copy])
        if self._dedup == "val":
            num_in_val = int(np.searchsorted(piece.starts, self._manifest.val_tokens - self.position))
            is_copy = self._are_copies(piece, num_kept_in_mind=num_in_val)
            is_copy[:num_in_val] = False
        self.position += piece.num_tokens - int(lengths[is_copy].sum())
        return np.flatnonzero(is_copy)

    def _are_copies(self, piece: Outline, num_kept_in_mind: int) -> NDArray[np.bool_]:
        """Whether each equals an earlier one that was kept in mind, as that many of these will be."""
        hashes = piece.hashes
        distinct, firsts, of_each = np.unique(hashes, return_index=True, return_inverse=True)
        is_known = self._earlier.has(distinct) | self._seen.has(distinct)
        is_new = ~is_known & (firsts < num_kept_in_mind)
        self._seen.add(distinct[is_new])
        is_later = np.arange(len(hashes)) > firsts[of_each]
        are_copies: NDArray[np.bool_] = (is_known[of_each] | (is_new[of_each] & is_later)) & (hashes != NO_HASH)
        if self._is_in_a_begun_document and piece.num_tokens:  # whose own hash is among the earlier ones
            self._is_in_a_begun_document = False
            are_copies[:1] = False
        return are_copies

    def _end_validation_among(self, lengths: NDArray[np.int64]) -> None:
        """A shuffled validation ends before the document in which --val-tokens falls, or after the very first.

        The manifest's `val_end` changes the capacity of the slots around it, so drafters ask `Job.slot` as they go.
        """
        manifest = self._manifest
        if not manifest.is_shuffled or manifest.val_end is not None or not manifest.val_tokens:
            return
        bounds = self.position + np.append(0, np.cumsum(lengths))
        number = int(np.searchsorted(bounds, manifest.val_tokens, "right")) - 1
        if number < len(lengths):
            self._job.end_validation(int(bounds[number] or bounds[number + 1]))


def sifted(pieces: Iterable[Tokens], job: Job) -> Iterator[Tokens]:
    sieve = Sieve(job)
    for piece in pieces:
        yield piece.without(sieve.copies_in(piece.outline), COPY_REASONS[job.feed.reading.dedup])
