"""The chunk, which is the unit of work, and the rules that turn its rows into documents."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from sharder.folder.recipe import Reading, Round
from sharder.remote.file_errors import BadRecordError
from sharder.remote.storage import File
from sharder.tokenizing.joined import Joined

CHUNK_BYTES = 4_000_000
MAX_RECORD_BYTES = 64_000_000
_ROW_OVERHEAD_BYTES = 64  # so that empty rows fill a chunk too. The shuffled order, a released format, depends on it


@dataclass(frozen=True)
class Bad:
    """Stands for the text of a row that cannot be read."""

    reason: str


TOO_LONG = Bad(f"the record is over the limit of {MAX_RECORD_BYTES // 10**6} MB")
ENCODING_CAVEAT = "--encoding applies to all files, so use it only if they all have the same encoding"
NOT_UTF8 = Bad(
    "the text is not valid UTF-8 (convert this file to UTF-8, for example with iconv, or leave it out with --exclude; "
    f"{ENCODING_CAVEAT})"
)

Record = dict[str, object]  # a whole row, by column

# A row's number, its content, and the values of the columns that --where tests. The content is one of these:
#   bytes    its text, as valid UTF-8
#   Joined   the texts of a run of rows, with no value to test and none over the limit
#   Record   all its columns, where whole rows are read from a file that has columns
#   None     null text
#   Bad      it cannot be read
#   str      the reason why a transform has dropped it
Row = tuple[int, bytes | Joined | Record | Bad | str | None, Sequence[object]]
RowStep = Callable[[Iterator[Row], "Chunk"], Iterator[Row]]  # the `rows` method of a transform's worker step


def as_record(content: object) -> Record:
    """Of a whole row. Plain text has no columns."""
    if isinstance(content, bytes):
        return {"text": content.decode()}
    assert isinstance(content, dict)
    return content


def texts_in(value: object) -> list[str | bytes]:
    """Every string and all bytes in a record, however it is nested, the outer ones first. Keys are none."""
    texts: list[str | bytes] = []
    values = [value]
    for each in values:  # which grows
        if isinstance(each, (str, bytes)):
            texts.append(each)
        elif isinstance(each, dict):
            values += each.values()
        elif isinstance(each, (list, tuple)):
            values += each
    return texts


@dataclass(frozen=True)
class Decoder(ABC):
    """Turns a chunk's bytes into rows. It is made where the file is planned and sent to the workers."""

    name: str  # of the file

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.name}, row {row}"

    @abstractmethod
    def rows(self, data: bytes, chunk: "Chunk") -> Iterator[Row]: ...


@dataclass(frozen=True)
class Unread:
    """Bytes of a stored file that nobody has read yet. A worker reads local ones; remote ones are fetched for it."""

    decoder: Decoder
    file: File
    start: int
    end: int


@dataclass(frozen=True)
class Undecoded:
    """Bytes for a worker to decode."""

    decoder: Decoder
    data: bytes | memoryview

    def __reduce__(self) -> tuple[type, tuple[Decoder, pickle.PickleBuffer]]:
        return Undecoded, (self.decoder, pickle.PickleBuffer(self.data))  # which is sent without being copied first


@dataclass(frozen=True)
class Decoded:
    """Rows that could only be decoded in sequence, and so were decoded where the file is planned."""

    name: str
    rows: list[Row]
    by_line: bool = False  # whether people would count them as lines, from 1


@dataclass(frozen=True)
class TextColumn:
    """The column that a file's text is taken from."""

    name: str
    is_unusual: bool = False  # taken for being the only one of strings, and not for its name
    warning: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class InRound:
    """Where a chunk of a shuffled source stands."""

    round: Round
    is_last: bool


@dataclass(frozen=True)
class Chunk:
    """A run of rows in one source file."""

    content: Unread | Undecoded | Decoded
    rows: range
    stored_offset: int  # how much of the stored file has been read at the chunk's end
    byte_offset: int = 0  # in a text file, where the chunk begins
    continued: bool = False  # whether it goes on with the document of the chunk before
    goes_on: bool = False  # whether the next chunk does so with this one's
    text_before: bytes = b""  # the end of the chunk that it continues
    file: int = 0  # its number among the source's files
    column: TextColumn | None = None  # None for plain text
    first_row: int = 0  # the rows before it are in earlier shards, or in earlier parts of this chunk
    stop_row: int | None = None  # the rows from it on are in later parts of this chunk
    round: InRound | None = None

    @property
    def name(self) -> str:
        """Of its file."""
        return self.content.name if isinstance(self.content, Decoded) else self.content.decoder.name

    @property
    def is_part(self) -> bool:
        """Whether the chunk holds only a part of one very long document."""
        return self.continued or self.goes_on

    def decode(self) -> Iterator[Row]:
        match self.content:
            case Unread(decoder, file, start, end):
                return decoder.rows(file.read(start, end), self)
            case Undecoded(decoder, data):
                return decoder.rows(bytes(data), self)
            case Decoded(_, rows):
                return iter(rows)

    def own_rows(self) -> Iterator[Row]:
        """Decode the rows from `first_row` up to `stop_row`."""
        for row in self.decode():
            number, content, values = row
            if isinstance(content, Joined):
                if (first := max(0, self.first_row - number)) < len(content):
                    yield number + first, content.part(first, len(content)), values
            elif self.stop_row is not None and number >= self.stop_row:
                return
            elif number >= self.first_row:
                yield row

    def parts_from(self, row: int, most_parts: int) -> tuple["Chunk", ...]:
        """Cut the rows from `row` on into chunks, given that the rows before it were just too much for one task.

        The last part takes all the rows that are left over.
        """
        step = max(1, (row - max(self.first_row, self.rows.start)) * 3 // 4)
        stop = self.rows.stop if self.stop_row is None else self.stop_row
        *starts, last_start = range(row, max(stop, row + 1), step)[:most_parts]
        within_round = self.round and replace(self.round, is_last=False)
        parts = [replace(self, first_row=start, stop_row=start + step, round=within_round) for start in starts]
        return *parts, replace(self, first_row=last_start)

    def num_bytes(self) -> int:
        """Roughly how much it holds, if that is more than usual."""
        match self.content:
            case Undecoded(_, data):
                return len(data)
            case Decoded(_, [*_, (_, bytes(last_text), _)]):  # only the last row can take it past the usual size
                return len(last_text)
        return 0

    def place_of(self, row: int) -> str:
        if not isinstance(self.content, Decoded):
            return self.content.decoder.place(row)
        if self.content.by_line:
            return f"{self.content.name}, line {row + 1}"
        return f"{self.content.name}, row {row}"

    def place(self) -> str:
        """Such as "a.jsonl, line 1 to 900"."""
        first = self.place_of(self.rows.start)
        if len(self.rows) < 2:
            return first
        return f"{first} to {self.place_of(self.rows[-1]).rpartition(' ')[2]}"


def in_chunks(
    rows: Iterator[Row], name: str, stored_offset: Callable[[int], int], chunk_bytes: int | None = None
) -> Iterator[Chunk]:
    """Gather rows that can only be decoded in sequence."""

    def chunk() -> Chunk:
        numbers = range(batch[0][0], batch[-1][0] + 1)
        return Chunk(Decoded(name, batch), numbers, stored_offset(numbers.stop))

    batch: list[Row] = []
    num_bytes = 0
    for number, text, values in rows:
        if isinstance(text, bytes) and len(text) > MAX_RECORD_BYTES:
            text = TOO_LONG
        batch.append((number, text, values))
        num_bytes += _ROW_OVERHEAD_BYTES + (len(text) if isinstance(text, bytes) else sum(map(len, texts_in(text))))
        if num_bytes >= (chunk_bytes or CHUNK_BYTES):
            yield chunk()
            batch, num_bytes = [], 0
    if batch:
        yield chunk()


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
    if value is None:
        return None
    return Bad(f"the text is not a string but {value!r:.40}")


def bad_record(name: str, place: str, bad: Bad, skippable: bool = True) -> BadRecordError:
    advice = "Correct it, or add --on-error skip to leave such records out." if skippable else "Correct the file."
    return BadRecordError(name, f"{place}: {bad.reason}. {advice}")


def documents(chunk: Chunk, reading: Reading, steps: Sequence[RowStep] = ()) -> Iterator[tuple[int, bytes | str]]:
    """Yield each row's number with its text, or with the reason (a str) why it is left out."""
    for number, text in documents_and_runs(chunk, reading, steps):
        if isinstance(text, Joined):
            yield from enumerate(text, number)
        else:
            yield number, text


def documents_and_runs(
    chunk: Chunk, reading: Reading, steps: Sequence[RowStep]
) -> Iterator[tuple[int, bytes | Joined | str]]:
    """Do what `documents` does, but keep texts that are joined already together, under the number of the first."""
    assert steps or not reading.where  # the readers only decode the columns that --where tests
    rows = chunk.own_rows()
    for step in steps:
        rows = step(rows, chunk)
    for number, content, _ in rows:
        if isinstance(content, bytes) and len(content) > MAX_RECORD_BYTES:
            content = TOO_LONG
        if isinstance(content, Bad):
            if reading.on_error == "fail":
                raise bad_record(chunk.name, chunk.place_of(number), content)
            content = "bad"
        assert not isinstance(content, dict)
        yield number, "null" if content is None else content
