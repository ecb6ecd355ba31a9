"""Arrow batches as rows, and Arrow files in both the stream and the file layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, repeat

import pyarrow as pa

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.remote.read_ahead import Reader
from sharder.remote.storage import File
from sharder.sources.chunks import Bad, Chunk, Row, TextColumn, as_text, in_chunks
from sharder.sources.readers import columns
from sharder.sources.readers.columns import Column, Holds

BATCH_ROWS = 128
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


def needed_columns(
    name: str, schema: pa.Schema, reading: Reading, sizes: Mapping[str, int]
) -> tuple[TextColumn, tuple[Column, ...]]:
    """The choice of the text, and the columns to read: the text's, and then those that --where tests.

    `sizes` has the bytes of each top-level column in the file's first rows.
    """
    types = dict(_nested_types(schema, ()))
    found = [Column(path, _holds(kind), sizes.get(path[0], 0)) for path, kind in _nested_types(schema, ())]
    choice = columns.text_column(name, reading, found)
    text = columns.by_name(choice.name, found)
    columns.check_holds_text(name, text, found)
    kind = types[text.path]
    if not (text.holds == "strings" or kind in _AS_BYTES.values() or pa.types.is_null(kind)):
        raise SharderError(f"{name}: the column {text.name!r} holds {kind}, not text. Choose another with --column.")
    tested = columns.tested_columns(name, reading, found)
    for column in tested:
        if column.holds in ("lists", "columns"):
            raise SharderError(
                f"{name}: --where cannot test {column.name!r}, which holds {types[column.path]}. "
                f"Name a single value, as in {column.name}.KEY."
            )
    return choice, (text, *tested)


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


def array_of(batch: pa.RecordBatch, column: Column) -> pa.Array:
    array = batch[column.path[0]]
    for name in column.path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # which is null wherever the outer one is
    return array


def batch_rows(arrays: Sequence[pa.Array], first_row: int) -> Iterator[Row]:
    """The rows of a text array and the arrays that --where tests."""
    text, *tested = arrays
    values = zip(*map(_values, tested), strict=True) if tested else repeat(())
    return zip(count(first_row), _texts(text), values, strict=False)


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


def _values(array: pa.Array) -> list[object]:
    if pa.types.is_float32(array.type):  # as it prints: widened to a double, 0.7 would be less than 0.7
        array = array.cast(pa.string()).cast(pa.float64())
    return list(array.to_pylist())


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
        self.ahead = self._reader.ahead
        self._batch_rows = self._batch_bytes = range(0)  # of the batch that is being read
        try:
            schema, batches = self._open()
            first = next(batches, None)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(file.name, "an Arrow file", error) from error
        sizes = {}
        self._batches = batches
        if first is not None:
            sizes = {name: array.nbytes for name, array in zip(schema.names, first.columns, strict=True)}
            self._batches = chain([first], batches)
        self.column, self._columns = needed_columns(file.name, schema, reading, sizes)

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
                part = batch.slice(at, BATCH_ROWS)
                yield from batch_rows([array_of(part, column) for column in self._columns], first + at)

    def record(self, at: Cursor) -> dict[str, object]:
        return nth_record(self._batches, at.row)
