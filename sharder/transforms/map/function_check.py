"""Trying a --map function on the source's first rows, before it makes a shard."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import NamedTuple

import xxhash

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Reading
from sharder.sources.chunks import Bad, Chunk
from sharder.transforms.map.row_function import Function, RowFunction, is_mappable, mapped
from sharder.transforms.where import FilterRows
from sharder.workers.pool import ProcessPool, Task

_ROWS_TRIED = 500
_NOT_OF_THE_ROW_ALONE = (
    ", so its shards could never be made again. Make it depend on the row alone: seed any randomness from the row, "
    "sort any set, and keep nothing between calls. To leave out copies, use --dedup all."
)
_NOT_AS_IN_THE_CALLER = (
    " here and in a worker. A worker imports installed libraries afresh, so it does not see a setting that your "
    "script has changed in one. Change that setting inside the function."
)


class Answer(NamedTuple):
    """What the function has made of a row."""

    place: str
    text: int | Bad | None  # the hash of a text, because a text can be large


@contextmanager
def checking(function: RowFunction, reading: Reading, sample: list[Chunk]) -> Iterator[None]:
    """Start two fresh processes on the first rows: one goes through them twice, and the other backwards.

    The end of the block waits for their answers, and raises if they differ.
    """
    with closing(ProcessPool(1)) as one, closing(ProcessPool(1)) as other:
        task = Task[Function, list[list[Answer]]](f"--map {function.name}", function)
        passes = [
            threads.start(next, pool.map(partial(_answers, reading, sample, steps), [task]))
            for pool, steps in ((one, (1, 1)), (other, (-1,)))
        ]
        yield
        first, *others = (answers for begun in passes for answers in threads.result(begun))
    for answers in others:
        _refuse_a_difference(first, answers, function, _NOT_OF_THE_ROW_ALONE)
    if function.original is not None:
        _refuse_a_difference(first, _answers(reading, sample, (1,), function)[0], function, _NOT_AS_IN_THE_CALLER)


def _refuse_a_difference(first: list[Answer], second: list[Answer], function: RowFunction, why: str) -> None:
    for one, other in zip(first, second, strict=True):
        if one != other:
            raise SharderError(f"{one.place}: --map {function.name} gives different answers for this row{why}")


def _answers(reading: Reading, sample: list[Chunk], steps: tuple[int, ...], function: Function) -> list[list[Answer]]:
    """Run the function on the first rows once for each step: 1 goes forwards, and -1 goes backwards."""
    rows = list(islice(_rows_of(sample, reading), _ROWS_TRIED))
    return [[_answer(function, *each) for each in rows[::step]][::step] for step in steps]


def _answer(function: Function, chunk: Chunk, row: int, content: object) -> Answer:
    text = mapped(function, deepcopy(content), chunk, row)
    return Answer(chunk.place_of(row), xxhash.xxh3_64_intdigest(text) if isinstance(text, bytes) else text)


def _rows_of(sample: list[Chunk], reading: Reading) -> Iterator[tuple[Chunk, int, object]]:
    """Yield the rows that a build would give to the function."""
    for chunk in sample:
        for number, content, _ in FilterRows(reading).rows(chunk.own_rows(), chunk):
            if is_mappable(content):
                yield chunk, number, content
