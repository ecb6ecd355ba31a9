"""--dedup: drop exact duplicates, either of any earlier document ("all") or of a validation document ("val").

The workers hash each document's tokens, and the main process keeps the first of equal documents. So the start of the
stream never depends on what follows it, and making a shard needs only the hashes of the documents before it. Those are
stored beside each shard (format/layout.py).
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from sharder import units
from sharder.errors import SharderError
from sharder.folder import files
from sharder.folder.state import FolderState
from sharder.format import layout
from sharder.format.layout import NO_HASH, Hashes, hash_documents
from sharder.format.manifest import Manifest, Shard
from sharder.format.recipe import Dedup, Reading
from sharder.options import choice
from sharder.terminal import get_logger
from sharder.transforms import Build, Description, Transform, WorkerStep
from sharder.transforms.tokens import StreamState, Tokens

log = get_logger(__name__)

_REASONS = {"all": "copy", "val": "val_copy"}  # as the manifest counts them
_MOST_BYTES_PER_HASH = 16
_GROWTH = 4


class Deduplicator(Transform):
    """Drops duplicates from the stream, and stores the hashes that later runs need."""

    name = "dedup"

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._asked: Dedup | None = None if self.given is None else choice(self.given, "--dedup", get_args(Dedup))
        # The hashes of the folder's first shards. The background process reads them once for its many runs.
        self._earlier = HashSet()
        self._num_earlier_shards = 0
        self._unstored: deque[Hashes] = deque()  # of the documents that have passed, until their shard is written

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return replace(reading, dedup=self._asked or (begun.dedup if begun else "val"))

    def open(self, reading: Reading, folder_state: FolderState | None) -> None:
        self.needs_whole_documents = reading.dedup != "none"

    def worker_step(self, reading: Reading) -> WorkerStep | None:
        return None if reading.dedup == "none" else _HashDocuments()

    def before_shards(self, build: Build, first: int) -> None:
        """Work out again the hashes of earlier shards that have been lost."""
        folder, manifest = build.folder_state.folder, build.folder_state.manifest
        end = layout.num_hashed_shards(manifest, first)
        unread = range(self._num_earlier_shards if self._num_earlier_shards <= end else 0, end)
        lost = next((number for number in unread if layout.read_hash_file(folder, manifest, number) is None), None)
        if lost is not None:
            log.info(
                "Reading the source of earlier shards again, for the hashes that --dedup needs of their documents."
            )
            build.rebuild_on_trial(lost, end)

    def stream(self, pieces: Iterator[Tokens], state: StreamState) -> Iterator[Tokens]:
        manifest = state.folder_state.manifest
        if manifest.dedup == "none":
            yield from pieces
            return
        earlier, seen = self._hashes_before(state.folder_state, state.first), HashSet()
        self._unstored.clear()
        for piece in pieces:
            # A run can begin inside a document. That document belongs to an earlier shard, and must not be dropped.
            is_new = piece.starts >= layout.tokens_before(manifest, state.first) - state.position
            if manifest.dedup == "all":
                num_remembered = len(piece.starts)
                is_dropped = _are_duplicates(piece.hashes, num_remembered, earlier, seen) & is_new
            else:
                state.find_end_of_validation(piece)
                num_remembered = int(np.searchsorted(piece.starts, manifest.val_tokens - state.position))
                is_dropped = _are_duplicates(piece.hashes, num_remembered, earlier, seen) & is_new
                is_dropped[:num_remembered] = False
            if len(to_store := piece.hashes[:num_remembered][(is_new & ~is_dropped)[:num_remembered]]):
                self._unstored.append(to_store)
            yield piece.without(np.flatnonzero(is_dropped), _REASONS[manifest.dedup])

    def _hashes_before(self, folder_state: FolderState, first: int) -> "HashSet":
        end = layout.num_hashed_shards(folder_state.manifest, first)
        if end < self._num_earlier_shards:
            self._earlier, self._num_earlier_shards = HashSet(), 0
        while self._num_earlier_shards < end:
            hashes = layout.read_hash_file(folder_state.folder, folder_state.manifest, self._num_earlier_shards)
            if hashes is None:
                path = folder_state.folder / layout.hash_file_name(self._num_earlier_shards)
                raise SharderError(f"{path} was deleted or altered during this run. Run the same command again.")
            self._earlier.add(hashes)
            self._num_earlier_shards += 1
        return self._earlier

    def shard_written(self, folder_state: FolderState, number: int, shard: Shard) -> None:
        if layout.num_hashed_shards(folder_state.manifest, number + 1) > number:
            _write_hashes(folder_state.folder, number, shard, self._take_unstored(shard.documents))

    def _take_unstored(self, num_hashes: int) -> Iterator[Hashes]:
        while num_hashes:
            hashes = self._unstored.popleft()
            if len(hashes) > num_hashes:
                self._unstored.appendleft(hashes[num_hashes:])
            yield (taken := hashes[:num_hashes])
            num_hashes -= len(taken)

    @staticmethod
    def describe(manifest: Manifest) -> Description:
        memory_bytes = None  # at most, for the whole source
        if manifest.estimated_documents is not None and manifest.estimated_tokens is not None:
            share = 1 if manifest.dedup == "all" else min(1, manifest.val_tokens / (manifest.estimated_tokens or 1))
            memory_bytes = round(_MOST_BYTES_PER_HASH * manifest.estimated_documents * share)
        if manifest.dedup == "val":
            plan_line = "Copies: training's copies of validation documents are left out."
        elif memory_bytes is None:
            plan_line = (
                f"Copies: all are left out, which takes {_MOST_BYTES_PER_HASH} bytes of memory for each document."
            )
        else:
            memory = units.size(memory_bytes)
            plan_line = f"Copies: all are left out, which takes up to {memory} of memory for the whole source."
        advice = None
        if manifest.is_complete and not manifest.numbers("train") and _REASONS[manifest.dedup] in manifest.skipped:
            advice = "The rest were copies of its documents. To keep copies, build again with --dedup none."
        return Description(
            plan_lines=[plan_line],
            plan_keys={"dedup": manifest.dedup, "dedup_memory_bytes": memory_bytes},
            summary_keys={"dedup": manifest.dedup},
            info_rows={"dedup": manifest.dedup},
            reasons={_REASONS["all"]: "equal to an earlier one", _REASONS["val"]: "equal to one in validation"},
            why_no_training_data=advice,
        )


TRANSFORM = Deduplicator


class _HashDocuments(WorkerStep):
    def finish(self, tokens: Tokens) -> Tokens:
        if tokens.summary.part:  # a long document is hashed when its parts are joined
            return tokens
        return replace(tokens, hashes=hash_documents(tokens.ids, tokens.starts))


def _write_hashes(folder: Path, number: int, shard: Shard, parts: Iterable[Hashes]) -> None:
    """Store the hashes of a shard's documents. The file is not synced, since it can be worked out again."""
    temp_file, digest = files.temp_path(folder), xxhash.xxh3_64()
    with temp_file.open("wb") as file:
        for hashes in parts:
            digest.update(hashes.data)
            file.write(hashes.data)
        file.write(layout.hash_file_checksum(digest, shard.sha256))
    files.publish(temp_file, folder / layout.hash_file_name(number))


def _are_duplicates(hashes: Hashes, num_remembered: int, earlier: "HashSet", seen: "HashSet") -> NDArray[np.bool_]:
    """Return whether each document equals an earlier one that is remembered. The first so many are added to `seen`."""
    distinct, firsts, of_each = np.unique(hashes, return_index=True, return_inverse=True)
    is_known = earlier.has(distinct) | seen.has(distinct)
    is_added = ~is_known & (firsts < num_remembered)
    seen.add(distinct[is_added])
    is_repeat = np.arange(len(hashes)) > firsts[of_each]
    are_duplicates: NDArray[np.bool_] = (is_known[of_each] | (is_added[of_each] & is_repeat)) & (hashes != NO_HASH)
    return are_duplicates


class HashSet:
    """A set of 64-bit hashes in 8 bytes each, and at most 16 while it merges.

    It is sorted arrays, each several times as long as the next, so that there are few to search and few to merge.
    """

    def __init__(self) -> None:
        self._sorted: list[Hashes] = []

    def add(self, hashes: Hashes) -> None:
        if not len(hashes):
            return
        added = np.sort(hashes)
        while self._sorted and len(self._sorted[-1]) < _GROWTH * len(added):
            added = np.concatenate([self._sorted.pop(), added])
            added.sort(kind="stable")  # which finds the two halves, and only merges them
        self._sorted.append(added)

    def has(self, hashes: Hashes) -> NDArray[np.bool_]:
        """It is fastest if they are sorted."""
        found = np.zeros(len(hashes), np.bool_)
        for each in self._sorted:
            nearest = each.take(np.searchsorted(each, hashes), mode="clip")
            found[nearest == hashes] = True
        return found
