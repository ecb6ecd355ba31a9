"""Define the chunk, which is the unit of work, and the rules that turn its rows into documents.

A `Feed` gives a source as an ordered series of chunks, starting from any cursor. Workers call `text_problems` on what
they tokenize, to find documents that can be read but do not look like text to train on.
"""

import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from sharder.format.recipe import Cursor, Reading, Round, Source
from sharder.options import InputProblem
from sharder.paths import quoted
from sharder.sources import file_names
from sharder.storage.errors import BadRecordError
from sharder.storage.files import File
from sharder.tokenizer.joined import Joined

CHUNK_BYTES = 4_000_000
MAX_RECORD_BYTES = 64_000_000
_ROW_OVERHEAD_BYTES = 64  # so that empty rows fill a chunk too. The shuffled order, a released format, depends on it

ENCODING_CAVEAT = "--encoding applies to all files, so use it only if they all have the same encoding"

Record = dict[str, object]  # a whole row, by column

_COMMON_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "</s>", "<eos>")
_AS_IN_A_MENTION = rb"""["'`)\]>.,;:?!\\|*]| +[a-z(=,"'`#|-]"""  # what follows a token that a sentence or code names
_MANY_MARKERS = 20
_STRUCK_THROUGH = re.compile(rb"<s>(?<=[^\n]<s>)(?<!</s><s>)(?<!</s> <s>)[^\n<]*</s>")  # HTML, within a line
_ADDRESS = re.compile(rb"https?://\S+")
_CONTROL_BYTES = bytes({*range(0x20)} - set(b"\a\b\t\n\v\f\r\x1b"))
_BINARY_SHARE = 0.02  # of control characters. Random bytes have 9%


@dataclass(frozen=True)
class Bad:
    """Stands for the text of a row that cannot be read."""

    reason: str


TOO_LONG = Bad(f"the record is over the limit of {MAX_RECORD_BYTES // 10**6} MB")

NOT_UTF8 = Bad(
    "the text is not valid UTF-8 (convert this file to UTF-8, for example with iconv, or leave it out with --exclude; "
    f"{ENCODING_CAVEAT})"
)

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


class Feed(ABC):
    """An open source: the files of file_feed.py, or the records of python.py."""

    source: Source
    reading: Reading
    any_thread = True  # whether another thread than the caller's may run `chunks`

    @abstractmethod
    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        """The chunks from the one that holds `start` through the one that holds `stop`. Some still need `fetch`."""

    @abstractmethod
    def preview(self) -> Iterator[Chunk]:
        """The chunks from the start, without using them up."""

    def chunks_with_fixed_cuts(self) -> Iterator[Chunk]:
        """All of them, cut as every release cuts them, for a sample: validation's size or a tokenizer rests on it."""
        return self.chunks(Cursor())

    @abstractmethod
    def with_reading(self, reading: Reading) -> "Feed":
        """The same feed, for a run that is more or less strict."""

    def fetch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        return iter(chunks)

    def check_reachable(self, file_numbers: Sequence[int]) -> None:  # noqa: B027
        """Raise unless those files can still be downloaded, if they need to be."""

    def describe_order(self) -> str | None:
        """For the plan. None if it is the source's own."""
        return None

    def bytes_downloaded(self) -> int:
        """By this process, so far."""
        return 0


def text_problems(
    texts: Sequence[bytes], chunk: Chunk, is_plain: bool, markers: Sequence[str]
) -> Iterator[InputProblem]:
    """`texts` are some of the chunk's documents, and `is_plain` says whether it is of a text file."""
    text = b"\n".join(texts)
    if text.find(0) != text.rfind(0) and len(text.translate(None, _CONTROL_BYTES)) < (1 - _BINARY_SHARE) * len(text):
        yield InputProblem(
            "binary",
            f"{chunk.name} is full of NULs and other control characters, as a binary file is, or UTF-16 without a "
            "byte-order mark. Convert the file to UTF-8, leave it out with --exclude, or add --encoding utf-16-le "
            f"({ENCODING_CAVEAT}).",
        )
    if chunk.column and 2 * sum(bool(_ADDRESS.fullmatch(each)) for each in texts) > len(texts) > 1:
        yield InputProblem(
            "addresses", f"In {chunk.name}, the column {chunk.column.name!r} holds addresses. Check --column."
        )
    if b"<" not in text and b"[" not in text:  # which is much faster than looking for each marker
        return
    text = _STRUCK_THROUGH.sub(b"", text)
    for marker in dict.fromkeys([*_COMMON_MARKERS, *markers]):
        if marker.encode() not in text:
            continue
        problem = f"{chunk.name} holds {marker}, which would be tokenized as text, and not as that special token."
        if is_plain and _separates_documents(marker, text, chunk.name):
            advice = f"If it stands between documents, use --separator {quoted(_separator_for(marker, text))}."
            yield InputProblem("special-text", f"{problem} {advice}")
        elif not is_plain and _count_as_separator(marker, text) >= max(2, len(texts) / 2):
            yield InputProblem(
                "special-text", f"{problem} Sharder adds the delimiter itself, so take it out of the text."
            )


def _count_as_separator(marker: str, text: bytes) -> int:
    return len(re.findall(rb"%s(?!%s)" % (re.escape(marker.encode()), _AS_IN_A_MENTION), text))


def _separates_documents(marker: str, text: bytes, name: str) -> bool:
    """Code and Markdown show such tokens in examples, so there it takes many."""
    total, separating = text.count(marker.encode()), _count_as_separator(marker, text)
    if PurePath(file_names.unpacked_name(name)).suffix.lower() != ".txt":
        return separating >= max(_MANY_MARKERS, 0.9 * total)
    has_its_own_line = marker.encode() in text.splitlines()
    is_all_over = text.count(f" {marker} ".encode()) >= 10 * _MANY_MARKERS  # as in a corpus in lower case
    return is_all_over or (2 * separating > total and (separating > 1 or has_its_own_line))


def _separator_for(marker: str, text: bytes) -> str:
    """With the line ends around it, if it always has them."""
    on_own_lines = rf"\n{marker}\n"
    has_both = text.count(f"\n{marker}\n".encode()) == text.count(marker.encode())
    return on_own_lines if has_both else marker
