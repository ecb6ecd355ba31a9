"""Documents that a Python program hands over: a datasets.Dataset, an IterableDataset or any iterable."""

import os
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sharder.errors import UsageError
from sharder.folder.recipe import Cursor, Reading, Source, SourceFile
from sharder.sources import kinds, local
from sharder.sources.chunks import Chunk, Decoded, in_chunks
from sharder.sources.readers.jsonl import choose_keys, record_row


class Names(list[str]):
    """Strings that are known not to be documents."""


def as_names(source: object) -> list[str] | None:
    """The paths, globs or Hub id that a source argument gives, or None if it holds documents."""
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, Names):
        return source
    if isinstance(source, dict) or not isinstance(source, Iterable):
        splits = f" Pick one of its splits: {', '.join(map(str, source))}." if isinstance(source, dict) else ""
        raise UsageError(f"A source is a path, a Hub id, a list of paths or an iterable of documents.{splits}")
    if not isinstance(source, list | tuple) or not source:
        return None
    if any(isinstance(item, os.PathLike) for item in source):
        return [os.fspath(item) for item in source]
    if not all(isinstance(item, str) and 0 < len(item) < 1000 and item.isprintable() for item in source):
        return None
    if all(kinds.kind(item) or _found(item) for item in source):
        return list(source)
    if files := [item for item in source if _found(item)]:
        other = next(item for item in source if item not in files)
        raise UsageError(
            f"{files[0]!r} is a path but {other!r} is not. Correct the path, or pass iter(...) if these are documents."
        )
    return None


def _found(name: str) -> bool:
    return os.path.lexists(name) or (len(Path(name).parts) > 1 and name[0] != "~" and bool(local.matches(name)))


class RecordFeed:
    """One pass over the records. Only a Dataset can be recognised again, by its fingerprint, and entered midway."""

    any_thread = False  # a database cursor, for one, belongs to its thread

    def __init__(self, records: Iterable[Any], reading: Reading) -> None:
        self._records, self._reading = records, reading
        self._previewed: list[Chunk] = []
        self._rest = self._read(0)
        name = type(records).__name__
        fingerprint = getattr(records, "_fingerprint", None) if hasattr(records, "select") else None
        # Progress is measured in rows here, so they stand in for bytes.
        file = SourceFile(name, len(records) if isinstance(records, Sized) else 0)
        self.source = Source("python", name, fingerprint, files=(file,))

    def preview(self) -> Iterator[Chunk]:
        for chunk in self._rest:
            self._previewed.append(chunk)
            yield chunk

    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        if self.source.revision:
            return self._read(start.row)
        previewed, self._previewed = self._previewed, []
        return chain(previewed, self._rest)

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return iter(chunks)

    def _read(self, first_row: int) -> Iterator[Chunk]:
        records: Any = self._records
        if first_row:
            records = records.select(range(first_row, len(records)))
        if hasattr(records, "with_format"):
            records = records.with_format(None)
        name, items = f"The {self.source.root}", iter(records)
        sample = list(islice(items, 16))
        if sample and isinstance(sample[0], os.PathLike):
            raise UsageError(
                "An iterator is read as documents. To read the files that it names, pass sorted(...) of it."
            )
        keys = choose_keys(name, self._reading, sample)
        rows = (record_row(number, record, *keys) for number, record in enumerate(chain(sample, items), first_row))
        yield from in_chunks(rows, Decoded(name), lambda row: row)
