"""Looking at a --map function before it makes a shard. It is run in fresh processes, and never in this one."""

import hashlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Reading
from sharder.sources.chunks import Bad, Chunk, Record, as_record, mapped, rows_that_count
from sharder.sources.row_function import RowFunction, load
from sharder.workers.pool import Pool, Task

T = TypeVar("T")

_ROWS_TRIED = 500


def identified(function: RowFunction) -> RowFunction:
    """With a fingerprint that also covers the user's own modules that it imports.

    Another fingerprint may still give the same text, and the same one another, as from a data file that has changed. So
    it only says how many recorded shards the builder must try.
    """
    modules = _in_a_fresh_process(_digests_of_own_modules, function)
    return replace(function, fingerprint=hashlib.sha256(repr((function.own_digest, modules)).encode()).hexdigest())


def _in_a_fresh_process(work: Callable[[RowFunction], T], function: RowFunction) -> T:
    with closing(Pool(1)) as pool:
        (result,) = pool.map(work, [Task(f"--map {function.name}", function)])
    return result


def _digests_of_own_modules(function: RowFunction) -> list[tuple[str, str]]:
    before = set(sys.modules)
    load(function)
    digests = []
    for name in sorted(set(sys.modules) - before):
        path = Path(getattr(sys.modules[name], "__file__", None) or "")
        if str(path) != function.path and path.is_file() and not _is_installed(path):
            digests.append((name, hashlib.sha256(path.read_bytes()).hexdigest()))
    return digests


def _is_installed(path: Path) -> bool:
    folders = (Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix, "DLLs"), Path(__file__).parent.parent)
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or any(map(path.is_relative_to, folders))


class Answer(NamedTuple):
    """What the function has made of a row."""

    place: str
    text: bytes | Bad | None


def first_answers(function: RowFunction, reading: Reading, sample: list[Chunk]) -> list[Answer]:
    """For the source's first rows. They must be the same a second time, and backwards in another process."""
    passes = [
        threads.start(_in_a_fresh_process, partial(_answers, reading, sample, steps), function)
        for steps in ((1, 1), (-1,))
    ]
    first, *others = (answers for each in passes for answers in threads.result(each))
    for answers in others:
        for one, other in zip(first, answers, strict=True):
            if one != other:
                raise SharderError(
                    f"{one.place}: --map {function.name} gives different answers for this row, so its shards could "
                    "never be made again. Make it depend on the row alone: seed any randomness from the row, sort any "
                    "set, and keep nothing between calls. To leave out copies, use --dedup all."
                )
    return first


def _answers(
    reading: Reading, sample: list[Chunk], steps: tuple[int, ...], function: RowFunction
) -> list[list[Answer]]:
    """For each step, a pass over the rows in that direction. They are copied, since the function may change them."""
    rows = list(islice(_rows_of(sample, reading), _ROWS_TRIED))
    return [
        [
            Answer(chunk.place_of(row), mapped(function, deepcopy(record), chunk, row))
            for chunk, row, record in rows[::step]
        ][::step]
        for step in steps
    ]


def _rows_of(sample: list[Chunk], reading: Reading) -> Iterator[tuple[Chunk, int, Record]]:
    for chunk in sample:
        for number, content in rows_that_count(chunk, reading):
            if not isinstance(content, str):
                yield chunk, number, as_record(content)
