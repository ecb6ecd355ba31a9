"""Turn Arrow batches into rows, and read Arrow files in both the stream layout and the file layout."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, repeat

import numpy as np
import pyarrow as pa

from sharder.errors import SharderError
from sharder.format.recipe import Cursor, Reading
from sharder.sources.chunks import Bad, Chunk, Record, Row, TextColumn, as_text, in_chunks
from sharder.sources.readers import columns
from sharder.sources.readers.columns import Column, Holds, NarrowFloat, as_printed
from sharder.storage.files import File, Reader

BATCH_ROWS = 128
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
_NARROW_FLOATS: dict[pa.DataType, NarrowFloat] = {pa.float16(): np.float16, pa.float32(): np.float32}


@dataclass(frozen=True)
class NeededColumns:
    """The columns that are read from a table."""

    text: TextColumn | None  # None where whole rows are read
    kept: tuple[Column, ...]  # the text's, or a whole row's
    tested: tuple[Column, ...]  # by --where
    numbers_as_printed: bool

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.kept + self.tested

    def rows_of(self, batch: pa.RecordBatch, first_row: int) -> Iterator[Row]:
        return self.rows([array_of(batch, column) for column in self.columns], first_row)

    def rows(self, arrays: Sequence[pa.Array], first_row: int) -> Iterator[Row]:
        """From an array for each of the columns."""
        kept, tested = arrays[: len(self.kept)], arrays[len(self.kept) :]
        values = zip(*map(self._values, tested), strict=True) if tested else repeat(())
        if self.text:
            return zip(count(first_row), _texts(kept[0]), values, strict=False)
        batch = pa.RecordBatch.from_arrays(list(kept), [column.name for column in self.kept])
        return zip(count(first_row), _records(batch), values, strict=False)

    def _values(self, array: pa.Array) -> list[object]:
        stored_as = _narrow_float(array.type)
        if stored_as and (self.numbers_as_printed or array.type == pa.float32()):  # under both rules, see Reading
            return [as_printed(value, stored_as) for value in array.to_pylist()]
        return list(array.to_pylist())


def needed_columns(name: str, schema: pa.Schema, reading: Reading, sizes: Mapping[str, int]) -> NeededColumns:
    """Choose the columns to read. `sizes` has the bytes of each column in the file's first rows, by its name."""
    types = dict(_nested_types(schema, ()))
    found = [
        Column(path, _holds(kind), sizes.get(".".join(path), 0), _holds(kind) == "lists" and _has_strings(kind))
        for path, kind in _nested_types(schema, ())
    ]
    if reading.whole_rows:
        choice, kept = None, columns.kept_columns(name, reading, found)
        _refuse_clashing_names(name, kept, found)
    else:
        choice = columns.text_column(name, reading, found)
        text = columns.by_name(choice.name, found)
        columns.check_holds_text(name, text, found)
        kind, kept = types[text.path], (text,)
        if not (text.holds == "strings" or kind in _AS_BYTES.values() or pa.types.is_null(kind)):
            raise SharderError(
                f"{name}: the column {text.name!r} holds {kind}, not text. Choose another with --column."
            )
    tested = columns.tested_columns(name, reading, found)
    for column in tested:
        if column.holds in ("lists", "columns"):
            raise SharderError(
                f"{name}: --where cannot test {column.name!r}, which holds {types[column.path]}. "
                f"Name a single value, as in {column.name}.KEY."
            )
    return NeededColumns(choice, kept, tested, reading.numbers_as_printed)


def _refuse_clashing_names(name: str, kept: Sequence[Column], found: Sequence[Column]) -> None:
    """A struct `a` with a field `b` has the name of a column `a.b` too."""
    counts, outermost = Counter(column.name for column in found), {column.name for column in kept}
    if clashing := [column.name for column in found if counts[column.name] > 1 and column.path[0] in outermost]:
        raise SharderError(
            f"{name} has several columns that are named {clashing[0]!r}. Rename one, or name only others with --column."
        )


def _nested_types(fields: Iterable[pa.Field], outer: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    for field in fields:
        path = (*outer, field.name)
        yield path, field.type
        if pa.types.is_struct(field.type):
            yield from _nested_types(field.type, path)


def _holds(kind: pa.DataType) -> Holds:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_struct(kind):
        return "columns"
    if pa.types.is_nested(kind):
        return "lists"
    return "strings" if kind in _AS_BYTES else "other"


def _has_strings(kind: pa.DataType) -> bool:
    return _holds(kind) == "strings" or any(_has_strings(kind.field(at).type) for at in range(kind.num_fields))


def _sizes_of(fields: Iterable[pa.Field], arrays: Iterable[pa.Array], outer: str = "") -> Iterator[tuple[str, int]]:
    """Yield the name and the bytes of each column, and of the columns that are nested in it."""
    for field, array in zip(fields, arrays, strict=True):
        yield outer + field.name, array.nbytes
        if pa.types.is_struct(field.type):
            yield from _sizes_of(field.type, array.flatten(), f"{outer}{field.name}.")


def array_of(batch: pa.RecordBatch, column: Column) -> pa.Array:
    array = batch[column.path[0]]
    for name in column.path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # which is null wherever the outer one is
    return array


def _records(batch: pa.RecordBatch) -> list[Record | Bad]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:  # as for text that is not UTF-8, or a year beyond 9999
        if len(batch) == 1:
            return [Bad(f"a value cannot be read ({error})")]
        return [record for row in range(len(batch)) for record in _records(batch.slice(row, 1))]


def _texts(array: pa.Array) -> list[bytes | Bad | None]:
    if pa.types.is_dictionary(array.type):  # equal rows share one object, so that memory stays flat
        used = array.indices.unique().drop_null()
        by_index = dict(zip(used.to_pylist(), _texts(array.dictionary.take(used)), strict=True))
        return [by_index.get(index) for index in array.indices.to_pylist()]
    if array.type not in _AS_BYTES:
        return [as_text(value) for value in array.to_pylist()]
    values: list[bytes | Bad | None] = array.view(_AS_BYTES[array.type]).to_pylist()
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return [as_text(value) for value in values]
    return values


def _narrow_float(kind: pa.DataType) -> NarrowFloat | None:
    return _NARROW_FLOATS.get(kind.value_type if pa.types.is_dictionary(kind) else kind)


def narrow_floats(fields: Iterable[pa.Field]) -> dict[str, NarrowFloat]:
    """Return the float16 and float32 columns by their names, including nested columns."""
    types = {".".join(path): _narrow_float(kind) for path, kind in _nested_types(fields, ())}
    return {name: kind for name, kind in types.items() if kind}


def interpolate(row: int, rows: range, stored: range) -> int:
    """About where a row lies in the stored bytes of its batch."""
    return stored.start + len(stored) * (row - rows.start) // max(1, len(rows))


def unreadable(name: str, what: str, error: object) -> SharderError:
    if isinstance(error, MemoryError):
        return SharderError(f"There is too little memory to unpack {name}. Write it again in smaller parts.")
    return SharderError(f"{name} is cut short, damaged or not {what} ({error}). Download or export it again.")


def nth_record(batches: Iterator[pa.RecordBatch], row: int) -> dict[str, object]:
    """One row with all its columns. `row` counts from the start of the first batch."""
    batch = next(batches)
    while row >= batch.num_rows:
        row -= batch.num_rows
        batch = next(batches)
    return dict(batch.slice(row, 1).to_pylist()[0])


class ArrowFile:
    """An Arrow or Feather file, for one pass. It has no index of rows, so that pass begins at its start."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._reader = Reader(file)
        self.prefetcher = self._reader.prefetcher
        self._batch_rows = self._batch_bytes = range(0)  # of the batch that is being read
        try:
            schema, batches = self._open()
            first = next(batches, None)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(file.name, "an Arrow file", error) from error
        sizes = {}
        self._batches = batches
        if first is not None:
            sizes = dict(_sizes_of(schema, first.columns))
            self._batches = chain([first], batches)
        self._needed = needed_columns(file.name, schema, reading, sizes)
        self.column = self._needed.text

    def _open(self) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        file, options = self._file, pa.ipc.IpcReadOptions(use_threads=False)
        magic = file.read(0, min(6, file.size))
        if magic.startswith(b"FEA1"):
            raise pa.ArrowInvalid("it is in the first version of Feather")
        if magic == b"ARROW1":
            whole = pa.ipc.open_file(self._reader, options=options)
            return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
        stream = pa.ipc.open_stream(self._reader, options=options)
        if file.read(file.size - 4, file.size) != bytes(4):
            raise pa.ArrowInvalid("it has no end marker")  # Arrow takes a cut between two batches for the end
        return stream.schema, iter(stream)

    def chunks(self, start: Cursor, chunk_bytes: int | None = None) -> Iterator[Chunk]:
        def stored_offset(row: int) -> int:
            return interpolate(row, self._batch_rows, self._batch_bytes)

        try:
            yield from in_chunks(self._rows(start.row), self._file.name, stored_offset, chunk_bytes)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self._file.name, "an Arrow file", error) from error

    def _rows(self, first_row: int) -> Iterator[Row]:
        for batch in self._batches:
            first = self._batch_rows.stop
            self._batch_rows = range(first, first + batch.num_rows)
            self._batch_bytes = range(self._batch_bytes.stop, self._reader.tell())
            for at in range(max(0, first_row - first), batch.num_rows, BATCH_ROWS):
                yield from self._needed.rows_of(batch.slice(at, BATCH_ROWS), first + at)

    def record(self, at: Cursor) -> dict[str, object]:
        return nth_record(self._batches, at.row)


def is_utf8(data: bytes | memoryview) -> bool:
    """Arrow checks this several times as fast as decoding does."""
    offsets = pa.py_buffer(bytes(8) + len(data).to_bytes(8, "little"))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
