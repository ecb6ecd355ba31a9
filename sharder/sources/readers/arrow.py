"""Arrow batches as rows, and Arrow files in both the stream and the file layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import pyarrow as pa

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.sources.chunks import Chunk, Row, as_text, in_chunks
from sharder.sources.readers import columns
from sharder.sources.storage import File, Reader

BATCH_ROWS = 128
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


def _holds_strings(kind: Any) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in _AS_BYTES


def needed_columns(name: str, schema: Any, reading: Reading) -> tuple[str, ...]:
    """The text column, then those that --where tests."""
    strings = [field.name for field in schema if _holds_strings(field.type)]
    text = columns.text_column(name, reading, schema.names, strings)
    kind = schema.field(text).type
    if not (text in strings or kind in _AS_BYTES.values() or pa.types.is_null(kind)):
        raise SharderError(f"{name}: the column {text!r} holds {kind}, not text. Choose another with --column.")
    return (text, *columns.tested_columns(name, reading, schema.names))


def _texts(array: Any) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type not in _AS_BYTES:
        return [as_text(value) for value in array.to_pylist()]
    values: list[Any] = array.view(_AS_BYTES[array.type]).to_pylist()
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return [as_text(value) for value in values]
    return values


def batch_rows(arrays: Sequence[Any], first_row: int) -> Iterator[Row]:
    """The rows of a text array and the arrays that --where tests."""
    tested = zip(*(_values(array) for array in arrays[1:]), strict=True) if len(arrays) > 1 else repeat(())
    return zip(count(first_row), _texts(arrays[0]), tested, strict=False)


def _values(array: Any) -> Any:
    if pa.types.is_float32(array.type):  # as it prints: widened to a double, 0.7 would be less than 0.7
        array = array.cast(pa.string()).cast(pa.float64())
    return array.to_pylist()


def interpolate(row: int, rows: range, stored: range) -> int:
    """About where a row lies in the stored bytes of its batch."""
    return stored.start + len(stored) * (row - rows.start) // max(1, len(rows))


def unreadable(name: str, what: str, error: object) -> SharderError:
    return SharderError(f"{name} is cut short, damaged or not {what} ({error}). Download or export it again.")


def nth_record(batches: Iterator[Any], row: int) -> dict[str, Any]:
    while row >= (batch := next(batches)).num_rows:
        row -= batch.num_rows
    return dict(batch.slice(row, 1).to_pylist()[0])


@dataclass(frozen=True)
class ArrowFile:
    file: File
    reading: Reading

    def _batches(self, reader: Reader) -> tuple[Any, Iterator[Any]]:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if self.file.read(0, min(6, self.file.size)) == b"ARROW1":
            whole = pa.ipc.open_file(reader, options=options)
            return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
        stream = pa.ipc.open_stream(reader, options=options)
        if self.file.read(self.file.size - 4, self.file.size) != bytes(4):
            raise pa.ArrowInvalid("it has no end marker")  # Arrow takes a cut between two batches for the end
        return stream.schema, iter(stream)

    def chunks(self, start: Cursor) -> Iterator[Chunk]:
        reader = Reader(self.file)
        batch_range = byte_range = range(0)

        def rows() -> Iterator[Row]:
            nonlocal batch_range, byte_range
            schema, batches = self._batches(reader)
            names = needed_columns(self.file.name, schema, self.reading)
            for batch in batches:
                first = batch_range.stop
                batch_range, byte_range = range(first, first + batch.num_rows), range(byte_range.stop, reader.tell())
                for at in range(max(0, start.row - first), batch.num_rows, BATCH_ROWS):
                    yield from batch_rows([batch[name].slice(at, BATCH_ROWS) for name in names], first + at)

        try:
            yield from in_chunks(rows(), self.file.name, lambda row: interpolate(row, batch_range, byte_range))
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.file.name, "an Arrow file", error) from error

    def record(self, at: Cursor) -> dict[str, Any]:
        return nth_record(self._batches(Reader(self.file))[1], at.row)
