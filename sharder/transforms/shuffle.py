"""Implement --shuffle, which permutes the documents within each round of about 128 MB of text.

A shuffled source is read in *rounds*, and each round takes documents from all over the source.
sources/shuffle_rounds.py decides which documents a round contains. The order of the documents is part of the released
format (docs/reference/format.md), so it must not change.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from sharder import units
from sharder.errors import SharderError
from sharder.format.layout import splitmix
from sharder.format.recipe import Cursor, Reading
from sharder.tokenizer.engine import Ids
from sharder.transforms import Transform
from sharder.transforms.tokens import LeftOut, StreamState, Tokens

_MOST_BYTES_IN_MEMORY = 200_000_000  # A round's ids beyond this size go to a temporary file.
_BLOCK_TOKENS = 2_000_000
_BLOCK_DOCUMENTS = 20_000  # Each document needs about 200 bytes while its block is assembled.


def document_keys(files: NDArray[np.int64], rows: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """Return the keys by which a round's documents are sorted.

    Each key depends only on the seed and on the document's own file and row.
    """
    row_key, file_key = np.frombuffer(hashlib.sha256(f"{seed} documents".encode()).digest(), "<u8", 2)
    return splitmix(splitmix(rows.astype(np.uint64) ^ row_key) ^ splitmix(files.astype(np.uint64) ^ file_key))


class Shuffle(Transform):
    """Collect the tokens of one round at a time, and yield the round's documents in shuffled order."""

    name = "shuffle"
    needs_whole_documents = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._seed = units.parse_optional_count(options.get("seed"), "--seed") or 0

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return replace(reading, shuffle=bool(self.given), seed=self._seed)

    def stream(self, pieces: Iterator[Tokens], state: StreamState) -> Iterator[Tokens]:
        seed = state.folder_state.manifest.own_recipe.reading.seed
        parts: list[Tokens] = []
        num_bytes = 0
        with ExitStack() as stack:
            overflow: IO[bytes] | None = None
            for piece in pieces:
                num_bytes += piece.ids.nbytes
                if num_bytes > _MOST_BYTES_IN_MEMORY:
                    # Prefer the shard folder, because the system's temporary folder may be in memory. A disk budget
                    # does not include space for this file, so use the system's folder in that case.
                    place = None if state.folder_state.max_disk else state.temporary_folder
                    overflow = overflow or stack.enter_context(TemporaryFile(dir=place))
                    piece = replace(piece, ids=cast(Ids, _IdsOnDisk(overflow, piece.ids)))
                parts.append(piece)
                assert piece.summary.round
                if piece.summary.round.is_last:
                    mixed = MixedRound(parts, seed, state.start)
                    parts, num_bytes = [], 0
                    yield from mixed.blocks()
                    del mixed  # Free the memory before the next round is collected.
                    stack.close()
                    overflow = None


TRANSFORM = Shuffle


class _IdsOnDisk:
    """Keep an array of ids in a file, and support the operations that MixedRound needs: `len` and slicing.

    A round's size is measured in the source, and --map can expand a round into more tokens than fit in memory. The file
    is not memory-mapped, because mapped pages would count as the process's memory.
    """

    def __init__(self, file: IO[bytes], ids: Ids) -> None:
        self._file, self._dtype, self._length = file, ids.dtype, len(ids)
        self._byte_offset = file.seek(0, os.SEEK_END)
        file.write(ids.tobytes())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> Ids:
        wanted = range(self._length)[part]
        self._file.seek(self._byte_offset + wanted.start * self._dtype.itemsize)
        return np.frombuffer(self._file.read(len(wanted) * self._dtype.itemsize), self._dtype)


class MixedRound:
    """Put the documents of one round in shuffled order.

    If the cursor `start` is inside this round, the order starts with the document that contains the cursor.
    """

    def __init__(self, parts: list[Tokens], seed: int, start: Cursor) -> None:
        assert parts[0].summary.round
        self._round = parts[0].summary.round.round
        self._parts = parts
        self._left_out = LeftOut()
        for part in parts:
            # The + 1 includes the rows after the last token.
            self._left_out += part.left_out_before(range(len(part.ids) + 1))
        keys = np.concatenate([document_keys(part.files, part.rows, seed) for part in parts])
        order = np.argsort(keys, kind="stable")
        del keys  # A round can have millions of documents, so keep little data for each document.
        if start.round == self._round:
            is_start = np.concatenate([(part.files == start.file) & (part.rows == start.row) for part in parts])
            order = _from_document(order, is_start)
            self._left_out = LeftOut()  # An earlier run counted these rows with the round's first token.
        self._order = order  # Documents are numbered consecutively across all parts.
        self._firsts = np.cumsum([0, *(len(part.starts) for part in parts)])
        self._bounds = np.zeros(len(order) + 1, np.int64)
        lengths = np.concatenate([np.diff(part.starts, append=len(part.ids)).astype(np.uint32) for part in parts])
        np.cumsum(lengths[order], dtype=np.int64, out=self._bounds[1:])

    def blocks(self) -> Iterator[Tokens]:
        """Yield the shuffled documents in one or more blocks. The first block counts the round's dropped rows."""
        first, left_out = 0, self._left_out
        while True:
            stop = int(np.searchsorted(self._bounds, self._bounds[first] + _BLOCK_TOKENS))
            stop = min(stop, first + _BLOCK_DOCUMENTS, len(self._order))
            yield self._block(slice(first, stop), left_out)
            if stop == len(self._order):
                return
            first, left_out = stop, LeftOut()

    def _block(self, documents: slice, left_out: LeftOut) -> Tokens:
        bounds = self._bounds[documents.start : documents.stop + 1]
        numbers = self._order[documents]
        owners = np.searchsorted(self._firsts, numbers, side="right") - 1
        files, rows, starts = np.empty((3, len(numbers)), np.int64)
        hashes = np.empty(len(numbers), np.uint64)
        by_owner = np.argsort(owners)
        present, firsts = np.unique(owners[by_owner], return_index=True)
        for owner, places in zip(present.tolist(), np.split(by_owner, firsts[1:]), strict=False):
            part, own = self._parts[owner], numbers[places] - self._firsts[owner]
            files[places], rows[places], starts[places] = part.files[own], part.rows[own], part.starts[own]
            hashes[places] = part.hashes[own]
        arrays = [part.ids for part in self._parts]
        spans = zip(owners.tolist(), starts.tolist(), (starts + np.diff(bounds)).tolist(), strict=True)
        no_ids = arrays[0][:0]  # This gives a block without documents an empty array of the correct dtype.
        return Tokens(
            ids=np.concatenate([no_ids, *(arrays[owner][start:stop] for owner, start, stop in spans)]),
            starts=bounds[:-1] - bounds[0],
            files=files,
            rows=rows,
            hashes=hashes,
            skipped={reason: np.zeros(count, np.int64) for reason, count in left_out.counts.items()},
            examples=left_out.examples,
            beginning=Cursor(round=self._round),
            summary=self._parts[0].summary,
        )


def _from_document(order: NDArray[np.intp], is_wanted: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the rest of `order`, starting at the document that `is_wanted` marks."""
    places = np.flatnonzero(is_wanted[order])
    if not len(places):
        raise SharderError(
            "The source no longer contains the document at which the last shard ends. Restore the original source."
        )
    return order[places[0] :]
