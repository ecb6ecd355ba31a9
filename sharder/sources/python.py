"""Documents that a Python program hands over: a datasets.Dataset, an IterableDataset or any iterable."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from sharder.errors import UsageError
from sharder.folder.recipe import Cursor, OnError, Reading, Source
from sharder.sources.chunks import Chunk, in_chunks
from sharder.sources.readers.jsonl import choose_keys, record_row


class RecordFeed:
    """One pass over the records. Only a Dataset can be entered midway."""

    any_thread = False  # a database cursor, for one, belongs to its thread

    def __init__(self, source: Source, records: Iterable[object], reading: Reading) -> None:
        self.source = source
        self.reading = reading
        self._records = records
        self._previewed: list[Chunk] = []
        self._rest = self._read(0)

    def with_on_error(self, on_error: OnError) -> "RecordFeed":
        """There is only one pass, so this is the same object."""
        self.reading = replace(self.reading, on_error=on_error)
        return self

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
        keys = choose_keys(name, self.reading, sample)
        rows = (record_row(number, record, *keys) for number, record in enumerate(chain(sample, items), first_row))
        yield from in_chunks(rows, name, lambda row: row)
