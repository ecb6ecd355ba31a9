"""Trying a --map function on the source's first rows, before it makes a shard."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import xxhash

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Reading
from sharder.sources.chunks import Bad, Chunk, Record, as_record, mapped, rows_that_count
from sharder.transforms.map.row_function import Function, RowFunction
from sharder.workers.pool import Pool, Task

_ROWS_TRIED = 500
_NOT_OF_THE_ROW_ALONE = (
    ", so its shards could never be made again. Make it depend on the row alone: seed any randomness from the row, "
    "sort any set, and keep nothing between calls. To leave out copies, use --dedup all."
)
_NOT_AS_IN_THE_CALLER = (
    " here and in a worker. A worker imports installed libraries afresh, so it does not see a setting that your "
    "script has changed in one. Change that setting inside the function."
)
_KEPT_BYTES = 1000


class Answer(NamedTuple):
    """What the function has made of a row. Only the start of a text is kept, because a text can be large."""

    place: str
    text: bytes | Bad | None
    digest: int = 0  # of the whole text


@contextmanager
def trying(function: RowFunction, reading: Reading, sample: list[Chunk]) -> Iterator[Callable[[], list[Answer]]]:
    """Start two fresh processes on the first rows: one goes through them twice, and the other backwards.

    This gives a function that waits for their answers, and raises if they differ.
    """

    def first_answers() -> list[Answer]:
        first, *others = (answers for begun in passes for answers in threads.result(begun))
        for answers in others:
            _refuse_a_difference(first, answers, function, _NOT_OF_THE_ROW_ALONE)
        if function.original is not None:
            _refuse_a_difference(first, _answers(reading, sample, (1,), function)[0], function, _NOT_AS_IN_THE_CALLER)
        return first

    with closing(Pool(1)) as one, closing(Pool(1)) as other:
        task = Task[Function, list[list[Answer]]](f"--map {function.name}", function)
        passes = [
            threads.start(next, pool.map(partial(_answers, replace(reading, function=None), sample, steps), [task]))
            for pool, steps in ((one, (1, 1)), (other, (-1,)))
        ]
        yield first_answers


def _refuse_a_difference(first: list[Answer], second: list[Answer], function: RowFunction, why: str) -> None:
    for one, other in zip(first, second, strict=True):
        if one != other:
            raise SharderError(f"{one.place}: --map {function.name} gives different answers for this row{why}")


def _answers(reading: Reading, sample: list[Chunk], steps: tuple[int, ...], function: Function) -> list[list[Answer]]:
    """Run the function on the first rows once for each step: 1 goes forwards, and -1 goes backwards."""
    rows = list(islice(_rows_of(sample, reading), _ROWS_TRIED))
    return [[_answer(function, *each) for each in rows[::step]][::step] for step in steps]


def _answer(function: Function, chunk: Chunk, row: int, record: Record) -> Answer:
    text = mapped(function, deepcopy(record), chunk, row)
    if isinstance(text, bytes):
        return Answer(chunk.place_of(row), text.lstrip()[:_KEPT_BYTES], xxhash.xxh3_64_intdigest(text))
    return Answer(chunk.place_of(row), text)


def _rows_of(sample: list[Chunk], reading: Reading) -> Iterator[tuple[Chunk, int, Record]]:
    for chunk in sample:
        for number, content in rows_that_count(chunk, reading):
            if not isinstance(content, str):
                yield chunk, number, as_record(content)
