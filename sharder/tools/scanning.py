"""Going through all of a folder's documents on every core, in flat memory, for `stats` and `grep`.

The splits are read as one stream, so a document that runs on into the next shard or split is whole. The work is done
in threads, by libraries that release the GIL.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sharder import progress, threads
from sharder.errors import DamagedError
from sharder.folder import manifests
from sharder.folder.manifest import Split
from sharder.reading.documents import files_in_shard, starts_in_shard
from sharder.reading.stream import EvictedError, Stream, TokenArray
from sharder.workers.resources import num_cpus

T = TypeVar("T")

BATCH_TOKENS = 1 << 20
_MOST_THREADS = 16  # each takes up to 40 MB, and more of them would only wait for the GIL
_NUM_RESTARTS = 3


@dataclass(frozen=True)
class Batch:
    """Consecutive documents that begin in one shard: about BATCH_TOKENS of them, or a single longer one."""

    split: Split
    first_number: int | None  # in the split. None for the end of a document whose start is not there
    edges: NDArray[np.int64]  # each document's first token in the stream, and then the last one's end
    files: NDArray[np.uint32]  # each document's source file

    @property
    def tokens(self) -> range:
        return range(self.edges[0], self.edges[-1])

    @property
    def is_one_document(self) -> bool:
        return len(self.edges) == 2


@dataclass(frozen=True)
class Skipped:
    """The shards that a scan could not read, because they are evicted."""

    shards: int
    tokens: int


def with_whole_stream(folder: Path, scan: Callable[[Stream], T]) -> T:
    """`scan` begins again if a builder evicts a shard under it."""
    for _ in range(_NUM_RESTARTS):
        try:
            return scan(_open(folder))
        except EvictedError:
            pass
    return scan(_open(folder))


def _open(folder: Path) -> Stream:
    stream = Stream(folder, manifests.load(folder), split=None)
    stream.check()
    return stream


def skipped_in(stream: Stream) -> Skipped:
    evicted = [shard for shard in stream.shards if shard.evicted]
    return Skipped(len(evicted), sum(shard.tokens for shard in evicted))


def scan(stream: Stream, work: Callable[[Batch], T], title: str) -> Iterator[tuple[Batch, T]]:
    """Each batch of the shards that are on disk, in order, with the result of its work."""
    started = ((batch, threads.start(work, batch)) for batch in _batches(stream))
    depth = min(num_cpus(), _MOST_THREADS)
    with progress.bar(title, stream.num_tokens - skipped_in(stream).tokens, " tokens", leave=False) as bar:
        for batch, future in threads.buffered(started, lambda: depth):
            yield batch, threads.result(future)
            bar.update(len(batch.tokens))


def read_ids(stream: Stream, tokens: range) -> TokenArray:
    ids = stream.read_unmapped(tokens)
    vocab_size = stream.manifest.vocab_size
    if vocab_size and len(ids) and ids.max() >= vocab_size:
        path = stream.path(stream.shard_at(tokens[int(ids.argmax())]))
        remedy = stream.manifest.remedy(stream.folder)
        raise DamagedError(f"{path} has the id {ids.max()}, beyond the vocabulary of {vocab_size:,}. {remedy}")
    return ids


def read_in_parts(stream: Stream, tokens: range) -> Iterator[TokenArray]:
    """For one document, which can be larger than the memory."""
    for start in tokens[::BATCH_TOKENS]:
        yield read_ids(stream, range(start, min(start + BATCH_TOKENS, tokens.stop)))


def _batches(stream: Stream) -> Iterator[Batch]:
    first_numbers = []
    num_documents = {"val": 0, "train": 0}
    for shard in stream.shards:
        first_numbers.append(num_documents[shard.split])
        num_documents[shard.split] += shard.documents
    for is_evicted, run in groupby(range(len(stream.shards)), lambda at: stream.shards[at].evicted):
        if not is_evicted:
            yield from _batches_of_run(stream, list(run), first_numbers)


def _batches_of_run(stream: Stream, run: list[int], first_numbers: list[int]) -> Iterator[Batch]:
    """Of consecutive shards. A shard's last document ends where the next shard that has any begins its first."""
    with_documents = [at for at in run if stream.shards[at].documents]
    run_end = np.array([stream.starts[run[-1] + 1]])
    all_starts = chain((starts_in_shard(stream, at) for at in with_documents), [run_end])
    first_starts = next(all_starts)
    if first_starts[0] > stream.starts[run[0]]:
        edges = np.array([stream.starts[run[0]], first_starts[0]])
        yield Batch(stream.shards[run[0]].split, None, edges, np.zeros(1, np.uint32))
    pairs = pairwise(chain([first_starts], all_starts))
    for at, (starts, next_starts) in zip(with_documents, pairs, strict=True):
        edges, files = np.append(starts, next_starts[0]), files_in_shard(stream, at)
        for first, stop in pairwise(_cuts(edges)):
            yield Batch(stream.shards[at].split, first_numbers[at] + first, edges[first : stop + 1], files[first:stop])


def _cuts(edges: NDArray[np.int64]) -> list[int]:
    """The documents at which batches begin, and then the number of documents."""
    regular = np.searchsorted(edges, np.arange(edges[0], edges[-1], BATCH_TOKENS))
    long = np.flatnonzero(np.diff(edges) > BATCH_TOKENS)
    return sorted({*regular.tolist(), *long.tolist(), *(long + 1).tolist(), len(edges) - 1})
