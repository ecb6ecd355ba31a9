"""Implement --shuffle, which permutes the documents within each round of about 128 MB of text.

A shuffled source is read in *rounds*, and each round takes documents from all over the source.
sources/shuffle_rounds.py decides which documents a round contains. The order of the documents is part of the released
format (docs/reference/format.md), so it must not change.
"""

import hashlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sharder import units
from sharder.concurrency.resources import release_freed_memory
from sharder.errors import SharderError
from sharder.format.layout import splitmix
from sharder.format.recipe import Cursor, Reading
from sharder.tokenizer.engine import Ids
from sharder.transforms import Transform
from sharder.transforms.tokens import LeftOut, StreamState, Summary, Tokens

_MOST_BYTES_IN_MEMORY = 200_000_000  # If a round's ids exceed this size, they go to a temporary file.
_BLOCK_TOKENS = 2_000_000
_BLOCK_DOCUMENTS = 20_000
_MANY_DOCUMENTS = 200_000  # After a piece with more documents, the memory of the earlier pieces is worth releasing.


def document_keys(files: NDArray[np.integer], rows: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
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
        # Prefer the shard folder, because the system's temporary folder may be in memory. A disk budget does not
        # include space for a temporary file, so use the system's folder in that case.
        place = None if state.folder_state.max_disk else state.temporary_folder
        while True:
            with closing(MixedRound(seed, place)) as mixed:
                if not mixed.collect(pieces):
                    return
                yield from mixed.blocks(state.start)


TRANSFORM = Shuffle


class MixedRound:
    """Collect the documents of one round, and put them in shuffled order.

    A round can have millions of documents, so each piece is copied into a few growing arrays and then freed.
    """

    _summary: Summary  # `collect` sets this attribute.

    def __init__(self, seed: int, temporary_folder: Path | None = None) -> None:
        self._seed = seed
        self._ids = _Ids(temporary_folder)
        self._files, self._rows, self._hashes = array("I"), array("q"), array("Q")
        self._left_out = LeftOut()

    def collect(self, pieces: Iterator[Tokens]) -> bool:
        """Take the pieces of one round from an iterator. Return False if the iterator ends before a round does."""
        for piece in pieces:
            self._summary = piece.summary
            self._ids.add(piece.ids, piece.starts)
            self._files.frombytes(piece.files.astype(np.uint32).tobytes())
            self._rows.frombytes(piece.rows.tobytes())
            self._hashes.frombytes(piece.hashes.tobytes())
            # The + 1 includes the rows after the last token.
            self._left_out += piece.left_out_before(range(len(piece.ids) + 1))
            if len(piece.starts) > _MANY_DOCUMENTS:
                release_freed_memory()
            assert piece.summary.round
            if piece.summary.round.is_last:
                return True
        return False

    def blocks(self, start: Cursor) -> Iterator[Tokens]:
        """Yield the shuffled documents in one or more blocks. The first block counts the round's dropped rows.

        If the cursor `start` is inside this round, start with the document that contains the cursor.
        """
        assert self._summary.round
        this_round, left_out = self._summary.round.round, self._left_out
        files, rows, hashes = np.asarray(self._files), np.asarray(self._rows), np.asarray(self._hashes)
        order = _shuffled_order(files, rows, self._seed)
        if start.round == this_round:
            order = _from_document(order, (files == start.file) & (rows == start.row))
            left_out = LeftOut()  # An earlier run counted these rows with the round's first token.
        while True:
            ids, starts = self._ids.take(order[:_BLOCK_DOCUMENTS], _BLOCK_TOKENS)
            numbers, order = order[: len(starts)], order[len(starts) :]
            yield Tokens(
                ids=ids,
                starts=starts,
                files=files[numbers].astype(np.int64),
                rows=rows[numbers],
                hashes=hashes[numbers],
                skipped={reason: np.zeros(count, np.int64) for reason, count in left_out.counts.items()},
                examples=left_out.examples,
                beginning=Cursor(round=this_round),
                summary=self._summary,
            )
            if not len(order):
                return
            left_out = LeftOut()

    def close(self) -> None:
        """Free the memory and the temporary file before the next round is collected."""
        self._ids.close()
        del self._files, self._rows, self._hashes


class _Ids:
    """Store the ids of a round's documents one after another, in memory or in a temporary file.

    A round's size is measured in the source, and --map can expand a round into more tokens than fit in memory. The file
    is not memory-mapped, because mapped pages would count as the process's memory.
    """

    def __init__(self, temporary_folder: Path | None) -> None:
        self._dtype: np.dtype[np.unsignedinteger] = np.dtype(np.uint16)  # `add` sets the real type.
        self._temporary_folder = temporary_folder
        self._in_memory = bytearray()
        self._file: IO[bytes] | None = None
        self._bounds = array("q", [0])  # Document n has the bytes from _bounds[n] up to _bounds[n + 1].

    def add(self, ids: Ids, starts: NDArray[np.int64]) -> None:
        self._dtype = ids.dtype
        ends = np.append(starts, len(ids))[1:]
        self._bounds.frombytes((self._bounds[-1] + ends * self._dtype.itemsize).tobytes())
        if self._file is None and self._bounds[-1] > _MOST_BYTES_IN_MEMORY:
            self._file = TemporaryFile(dir=self._temporary_folder)  # noqa: SIM115
            self._file.write(self._in_memory)
            self._in_memory = bytearray()
        if self._file:
            self._file.write(ids.data)
        else:
            self._in_memory += ids.data

    def take(self, numbers: NDArray[np.intp], num_tokens: int) -> tuple[Ids, NDArray[np.int64]]:
        """Return the ids and the starts of as many of these documents as it takes to reach `num_tokens`."""
        import pyarrow as pa

        bounds, itemsize = np.asarray(self._bounds), self._dtype.itemsize
        sizes = bounds[numbers + 1] - bounds[numbers]
        starts = (np.cumsum(sizes) - sizes) // itemsize
        count = np.searchsorted(starts, num_tokens)
        numbers, sizes, starts = numbers[:count], sizes[:count], starts[:count]
        if self._file:
            data = b"".join(map(self._read, bounds[numbers].tolist(), sizes.tolist()))
        else:  # A Python loop over millions of short documents would take seconds.
            buffers = [None, pa.py_buffer(self._bounds), pa.py_buffer(self._in_memory)]
            documents = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
            indexes = pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(numbers.astype(np.int64))])
            data = bytes(documents.take(indexes).buffers()[2])
        return np.frombuffer(data, self._dtype, sizes.sum() // itemsize), starts

    def _read(self, offset: int, num_bytes: int) -> bytes:
        assert self._file
        self._file.seek(offset)
        return self._file.read(num_bytes)

    def close(self) -> None:
        del self._in_memory, self._bounds
        if self._file:
            self._file.close()


def _shuffled_order(files: NDArray[np.uint32], rows: NDArray[np.int64], seed: int) -> NDArray[np.intp]:
    """Return the numbers of a round's documents, sorted by their keys. Temporary arrays cover only one block."""
    firsts = range(0, len(rows), _BLOCK_DOCUMENTS)
    keys = np.empty(len(rows), np.uint64)
    for block in (slice(first, first + _BLOCK_DOCUMENTS) for first in firsts):
        keys[block] = document_keys(files[block], rows[block], seed)
    order = np.argsort(keys)
    # Only equal keys need a stable sort, which takes five times as long. They are very rare.
    if all(np.diff(keys[order[first : first + _BLOCK_DOCUMENTS + 1]]).all() for first in firsts):
        return order
    return np.argsort(keys, kind="stable")


def _from_document(order: NDArray[np.intp], is_wanted: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the rest of `order`, starting at the document that `is_wanted` marks."""
    places = np.flatnonzero(is_wanted[order])
    if not len(places):
        raise SharderError(
            "The source no longer contains the document at which the last shard ends. Restore the original source."
        )
    return order[places[0] :]
