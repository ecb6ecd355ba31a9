"""The chunk, which is the unit of work, and the rules that turn its rows into documents."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sharder.errors import SharderError
from sharder.folder.recipe import Reading
from sharder.sources.where import parse_conditions

CHUNK_BYTES = 4_000_000
MAX_RECORD_BYTES = 64_000_000


@dataclass(frozen=True)
class Bad:
    """Stands for the text of a row that cannot be read."""

    reason: str


TOO_LONG = Bad(f"the record is over the limit of {MAX_RECORD_BYTES // 10**6} MB")
NOT_UTF8 = Bad("the text is not valid UTF-8 (if the file has another encoding, name it, as in --encoding cp1252)")

# A row's number, its valid UTF-8 text (None for null), and the values of the columns that --where tests.
Row = tuple[int, bytes | Bad | None, Sequence[object]]


class Decoder(Protocol):
    """Turns the chunks of one file into rows. It is made where the file is planned and sent to the workers."""

    def place(self, row: int) -> str: ...

    def rows(self, chunk: "Chunk") -> Iterator[Row]: ...


@dataclass(frozen=True)
class Span:
    """Bytes of a stored file that a chunk needs and does not have yet."""

    start: int
    end: int


@dataclass(frozen=True)
class Chunk:
    decoder: Decoder
    data: Any  # what the decoder expects, a Span to fetch, or a function that reads it
    rows: range
    stored_offset: int  # how much of the stored file has been read at the chunk's end
    byte_offset: int = 0  # in a text file, where the chunk begins
    continued: bool = False  # whether it goes on with the document of the chunk before
    file: int = 0
    first_row: int = 0  # the rows before it are in earlier shards

    def decoded_by(self, decoder: Any) -> "Chunk":
        return replace(self, decoder=decoder)

    def num_bytes(self) -> int:
        """Roughly how much it holds."""
        if isinstance(self.data, list):  # rows, of which only the last can take it past the usual size
            return len(last) if self.data and isinstance(last := self.data[-1][1], bytes) else 0
        return len(self.data) if isinstance(self.data, Sized) else 0

    def place(self) -> str:
        last = self.decoder.place(self.rows.stop - 1).rpartition(" ")[2]
        return self.decoder.place(self.rows.start) + (f" to {last}" if len(self.rows) > 1 else "")


@dataclass(frozen=True)
class Decoded:
    """The decoder of chunks that already hold their rows."""

    name: str

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def rows(self, chunk: Chunk) -> Iterator[Row]:
        yield from chunk.data


def in_chunks(rows: Iterator[Row], decoder: Decoder, stored_offset: Callable[[int], int]) -> Iterator[Chunk]:
    """Gather rows that can only be decoded in sequence."""

    def chunk() -> Chunk:
        return Chunk(decoder, batch, range(batch[0][0], batch[-1][0] + 1), stored_offset(batch[-1][0] + 1))

    batch: list[Row] = []
    num_bytes = 0
    for number, text, values in rows:
        if isinstance(text, bytes) and len(text) > MAX_RECORD_BYTES:
            text = TOO_LONG
        batch.append((number, text, values))
        num_bytes += 64 + (len(text) if isinstance(text, bytes) else 0)
        if num_bytes >= CHUNK_BYTES:
            yield chunk()
            batch, num_bytes = [], 0
    if batch:
        yield chunk()


def holding(chunks: Iterator[Chunk], row: int) -> Chunk:
    return next(chunk for chunk in chunks if row in chunk.rows)


def as_text(value: object) -> bytes | Bad | None:
    """A cell as valid UTF-8. Surrogates are treated as tiktoken treats them: pairs join, lone ones become U+FFFD."""
    if isinstance(value, bytes):
        try:
            value = value.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return Bad("the text is not valid UTF-8")
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
    return None if value is None else Bad(f"the text is not a string but {value!r:.40}")


def bad_record(place: str, bad: Bad, skippable: bool = True) -> SharderError:
    advice = "Correct it, or add --on-error skip to leave such records out." if skippable else "Correct the file."
    return SharderError(f"{place}: {bad.reason}. {advice}")


def documents(chunk: Chunk, reading: Reading) -> Iterator[tuple[int, bytes | str]]:
    """Each row's number with its text, or with the reason (a str) why it is left out."""
    conditions = parse_conditions(reading.where)
    if callable(chunk.data):
        chunk = replace(chunk, data=chunk.data())
    for number, text, values in chunk.decoder.rows(chunk):
        if number < chunk.first_row:
            continue
        if conditions and not isinstance(text, Bad):
            try:
                if not all([each.holds(value) for each, value in zip(conditions, values, strict=True)]):  # noqa: C419
                    yield number, "filtered"
                    continue
            except ValueError as error:
                text = Bad(str(error))
        if isinstance(text, bytes) and len(text) > MAX_RECORD_BYTES:
            text = TOO_LONG
        if isinstance(text, Bad):
            if reading.on_error == "fail":
                raise bad_record(chunk.decoder.place(number), text)
            yield number, "bad"
        else:
            yield number, "null" if text is None else text
