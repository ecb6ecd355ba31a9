"""--shuffle: permute the documents within each round of about 128 MB of text.

A shuffled source is read in rounds, each drawn from all over the source: sources/shuffle_rounds.py says which
documents a round has. Their order is a released format (docs/reference/format.md).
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

_MOST_BYTES_IN_MEMORY = 200_000_000  # of a round's ids
_BLOCK_TOKENS = 2_000_000
_BLOCK_DOCUMENTS = 20_000  # each takes some 200 bytes while its block is put together


def document_keys(files: NDArray[np.int64], rows: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """A round's documents are sorted by these. Each depends on where its document is, and on no other document."""
    row_key, file_key = np.frombuffer(hashlib.sha256(f"{seed} documents".encode()).digest(), "<u8", 2)
    return splitmix(splitmix(rows.astype(np.uint64) ^ row_key) ^ splitmix(files.astype(np.uint64) ^ file_key))


class Shuffle(Transform):
    """Gathers the tokens of one round at a time, and passes its documents on in their shuffled order."""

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
                    # The system's temporary folder may be in memory, but a budget has no room for this file.
                    place = None if state.folder_state.max_disk else state.temporary_folder
                    overflow = overflow or stack.enter_context(TemporaryFile(dir=place))
                    piece = replace(piece, ids=cast(Ids, _IdsOnDisk(overflow, piece.ids)))
                parts.append(piece)
                assert piece.summary.round
                if piece.summary.round.is_last:
                    mixed = MixedRound(parts, seed, state.start)
                    parts, num_bytes = [], 0
                    yield from mixed.blocks()
                    del mixed  # before the next round is gathered
                    stack.close()
                    overflow = None


TRANSFORM = Shuffle


class _IdsOnDisk:
    """Stands in for an array of ids, as far as MixedRound needs one: its length, and slices of it.

    A round is cut by the size of the source, and --map can turn that into more tokens than fit in memory. A memory map
    of the file would count as the process's memory.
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
    """The documents of one round, in their order. If `start` lies in it, they begin with the one that holds that."""

    def __init__(self, parts: list[Tokens], seed: int, start: Cursor) -> None:
        assert parts[0].summary.round
        self._round = parts[0].summary.round.round
        self._parts = parts
        self._left_out = LeftOut()
        for part in parts:
            self._left_out += part.left_out_before(range(len(part.ids) + 1))  # with those after its last token
        keys = np.concatenate([document_keys(part.files, part.rows, seed) for part in parts])
        order = np.argsort(keys, kind="stable")
        del keys  # a round can have millions of documents, so little is kept of each
        if start.round == self._round:
            is_start = np.concatenate([(part.files == start.file) & (part.rows == start.row) for part in parts])
            order = _from_document(order, is_start)
            self._left_out = LeftOut()  # they were counted with the round's first token
        self._order = order  # documents are numbered through all the parts
        self._firsts = np.cumsum([0, *(len(part.starts) for part in parts)])
        self._bounds = np.zeros(len(order) + 1, np.int64)
        lengths = np.concatenate([np.diff(part.starts, append=len(part.ids)).astype(np.uint32) for part in parts])
        np.cumsum(lengths[order], dtype=np.int64, out=self._bounds[1:])

    def blocks(self) -> Iterator[Tokens]:
        """At least one. The rows that the round has left out are counted with the first."""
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
        no_ids = arrays[0][:0]  # so that a block without documents has an array too, of the right dtype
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
    places = np.flatnonzero(is_wanted[order])
    if not len(places):
        raise SharderError("The document at which the last shard ends is no longer in the source. Restore the source.")
    return order[places[0] :]
