"""One finite pass over a split in its stored order, for a validation loss that can be compared."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from sharder.reading.folder_reader import FolderReader
from sharder.reading.ranks import Ranks


def one_pass(
    readers: Sequence[FolderReader], ranks: Ranks, shape: tuple[int, int], max_targets: int | None, ignore_index: int
) -> Iterator[NDArray[np.int64]]:
    """This rank's batches of that shape, each as one array of x and y. The folders come in turn."""
    batch_tokens = shape[0] * shape[1]
    for number, reader in enumerate(readers):
        share = None if max_targets is None else _equal_share(max_targets, number, len(readers))
        # Padding with the delimiter would make every padded token a document for cu_seqlens.
        padding = 1 if reader.stream.manifest.delimiter == 0 else 0
        for step in _steps(reader, ranks.world_size * batch_tokens, share):
            own = step[ranks.rank * batch_tokens :][:batch_tokens]
            both = np.empty((2, batch_tokens), np.int64)
            both[0, len(own) :] = padding
            both[1, len(own) :] = ignore_index
            if own:
                tokens = reader.read_tokens(range(own.start, own.stop + 1))
                both[0, : len(own)] = tokens[:-1]
                both[1, : len(own)] = tokens[1:]
            yield both.reshape(2, *shape)


def _equal_share(total: int, number: int, num_shares: int) -> int:
    return (number + 1) * total // num_shares - number * total // num_shares


def _steps(reader: FolderReader, step_tokens: int, max_targets: int | None) -> Iterator[range]:
    """The inputs of all ranks together, step by step. Under a budget, the split's end is known only once it is met."""
    for start in count(0, step_tokens):
        stop = start + step_tokens
        if max_targets is not None:
            stop = min(stop, max_targets)
        stop = reader.num_tokens_up_to(stop + 1) - 1
        if stop <= start:
            return
        yield range(start, stop)
