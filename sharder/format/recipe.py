"""Define the recipe, which alone determines the token stream, and the cursor, which names a place in that stream."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import ClassVar, Literal, NamedTuple, Self

from sharder.options import ALLOW_WORDS, changed_flags
from sharder.units import plural, size

OnError = Literal["fail", "skip"]
Dedup = Literal["all", "val", "none"]
FileType = Literal["text", "jsonl", "csv", "tsv", "parquet", "arrow"]
# What --as says. The last is train-tokenizer's: each file by its ending, and source code as text.
GivenType = Literal[FileType, "known or code"]
RANKS_FILE = "tokenizer/ranks.tiktoken"
JSON_FILE = "tokenizer/tokenizer.json"


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, as it was when it was pinned."""

    path: str  # relative to the source's root, with forward slashes
    size: int
    digest: str = ""  # see sources/origins.py and storage/interface.py
    mtime_ns: int = 0


@dataclass(frozen=True)
class Selection:
    """The part of a data set that was asked for, as typed, so that a rerun is recognised without the network."""

    revision: str | None = None
    config: str | None = None
    split: str | None = None
    data_files: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class PassedOver:
    """The files that a source's arguments lead to, but that are not read. This record is for people to check."""

    files: int
    bytes: int
    names: tuple[str, ...]  # a few relative paths, with the largest of the files that look like data first
    look_like_most_data: bool = False

    def __str__(self) -> str:
        shown = self.names[:3]
        more = f" and {self.files - len(shown):,} more" if self.files > len(shown) else ""
        return f"{plural(self.files, 'file')}, {size(self.bytes)} ({', '.join(shown)}{more})"


@dataclass(frozen=True)
class Source:
    """Where the documents come from, pinned to a list of files. A cursor's `file` is a place in that list."""

    kind: Literal["hub", "local", "python", "remote"]
    root: str  # a repository id, an absolute folder, the type of a Python object, or a folder's address
    revision: str | None = None  # the pinned commit, or a Dataset's fingerprint
    selection: Selection = Selection()
    files: tuple[SourceFile, ...] = ()
    # The files or addresses as they were typed, so that a rerun is recognised when the files are gone.
    names: tuple[str, ...] = ()
    is_detached: bool = False  # whether this record has come from another machine, and only says what the source was
    passed_over: PassedOver | None = field(default=None, compare=False)

    OMITTED_AT_DEFAULT: ClassVar[tuple[str, ...]] = ("is_detached", "passed_over")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def contents(self) -> list[tuple[int, str]]:
        """The size and the digest of each file. They stay the same when the files are moved."""
        return [(file.size, file.digest) for file in self.files]

    @property
    def can_be_read_again(self) -> bool:
        """Whether this record is enough to read it: a Python object is gone with its program."""
        return self.kind != "python" and not self.is_detached


@dataclass(frozen=True)
class Reading:
    """How source files become documents, and in which order. The fields are named after their keywords."""

    column: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    lines: bool = False
    separator: str | None = None
    encoding: str | None = None
    file_type: GivenType | None = None
    quotes: bool = True
    shuffle: bool = False
    seed: int = 0
    dedup: Dedup = "none"
    whole_rows: bool = False  # whether a row is read with all its columns, or all that `column` names, and not its text
    # False in a folder that was begun when --where compared numbers in their stored form. That folder keeps its rule.
    numbers_as_printed: bool = False
    transforms: tuple[str, ...] = ()  # "keyword=value" for each transform that has no field of its own

    # Of one run, and never in a manifest.
    on_error: OnError = "fail"
    allow: tuple[str, ...] = ()

    OMITTED_AT_DEFAULT: ClassVar[tuple[str, ...]] = (
        "whole_rows",
        "numbers_as_printed",
        "transforms",
        "on_error",
        "allow",
    )

    @property
    def tested_columns(self) -> tuple[str, ...]:
        """The column of each condition in `where`. A reader decodes these beside the text."""
        return tuple(re.split("[<>=!]", condition)[0] for condition in self.where)

    @property
    def transform_values(self) -> dict[str, str]:
        """The values in `transforms`, by keyword."""
        return {name: value for name, _, value in (each.partition("=") for each in self.transforms)}

    @property
    def allows_everything(self) -> bool:
        return self.allow == ALLOW_WORDS

    def as_recorded(self) -> Self:
        return replace(self, on_error="fail", allow=())

    def differences(self, now: "Reading") -> Iterator[str]:
        """Yield a clause for each recorded flag that has another value in `now`."""
        yield from changed_flags(
            column=(self.column, now.column),
            where=(self.where, now.where),
            lines=(self.lines, now.lines),
            separator=(self.separator, now.separator),
            encoding=(self.encoding, now.encoding),
            shuffle=(self.shuffle, now.shuffle),
            seed=(self.seed, now.seed),
            dedup=(self.dedup, now.dedup),
            no_quotes=(not self.quotes, not now.quotes),
            **{"as": (self.file_type, now.file_type)},
        )
        before, after = self.transform_values, now.transform_values
        yield from changed_flags(**{name: (before.get(name), after.get(name)) for name in before | after})

    def for_recorded_rows(self) -> Self:
        """Return a reading that refuses nothing, for rows that were accepted when their shard was made."""
        return replace(self, on_error="skip", allow=ALLOW_WORDS)


@dataclass(frozen=True)
class ExampleFile:
    """One argument of --decontaminate."""

    name: str  # as it was typed
    source: Source
    items: int  # the number of benchmark examples
    too_short: int  # of those, which match nothing
    with_common_text: int  # likewise, which have text that many share

    def __str__(self) -> str:
        return f"{self.name}, {plural(self.items, 'item')}.{not_looked_for(self.too_short, self.with_common_text)}"


def not_looked_for(num_too_short: int, num_with_common_text: int) -> str:
    """Sentences that follow a count of examples."""
    text = ""
    if num_with_common_text:
        text += f" Text that many share is not looked for; {num_with_common_text:,} of them have some."
    if num_too_short:
        text += f" Too short to be looked for: {plural(num_too_short, 'item')}."
    return text


@dataclass(frozen=True)
class MapRecord:
    """Which function of --map made the shards. It holds no code."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Recipe:
    """What a folder was built from. The manifest has the rest: the tokenizer, the format and the shard size."""

    source: Source
    reading: Reading
    prefix: str
    val_tokens: int
    delimiter: str | None = None  # as it was given; the manifest has its id
    guessed_column: tuple[str, ...] = ()  # what no --column comes to in this folder, if an earlier sharder began it
    decontaminate: tuple[ExampleFile, ...] = ()
    map: MapRecord | None = None

    @property
    def transform_names(self) -> list[str]:
        """The keywords of the transforms that are in use."""
        reading = self.reading
        values = {
            "where": reading.where,
            "map": self.map,
            "decontaminate": self.decontaminate,
            "shuffle": reading.shuffle,
            "dedup": reading.dedup != "none",
        }
        return [*(name for name, value in values.items() if value), *reading.transform_values]

    def digest_of_inputs(self) -> str:
        """Hash the two parts of a recipe that can change during a folder's life: the source files and the function."""
        inputs = json.dumps([self.source.contents, self.map and self.map.fingerprint])
        return hashlib.sha256(inputs.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class TokenizerRecord:
    """Which tokenizer made a folder's shards, and where the folder keeps its copy."""

    name: str
    sha256: str  # of the file kept in the folder
    pattern: str | None = None  # a tiktoken encoding's split pattern; None for a tokenizer.json

    @property
    def file(self) -> str:
        return RANKS_FILE if self.pattern else JSON_FILE


class StreamPlace(NamedTuple):
    """How far a shuffled source has been read in a file, or a row group, that can only be read from its start."""

    file: int
    row: int = 0
    byte_offset: int = 0  # in a text file, where that row begins


@dataclass(frozen=True)
class Round:
    """A round of a shuffled source, named by how much had been read before it."""

    slices_taken: int = 0
    streams: tuple[int, ...] = ()  # the StreamPlace of each that was open, one after another, for a short manifest

    @classmethod
    def of(cls, slices_taken: int, places: Iterable[StreamPlace]) -> Self:
        return cls(slices_taken, tuple(number for place in places for number in place))

    def places(self) -> list[StreamPlace]:
        width = len(StreamPlace._fields)
        return [StreamPlace(*self.streams[at : at + width]) for at in range(0, len(self.streams), width)]


@dataclass(frozen=True)
class Cursor:
    """The place `token` tokens into the document at `row` of source file number `file`.

    In a text file, reading can start at `byte_offset`, where row `byte_row` begins. A document that is read in
    parts has `byte_offset` inside it, and then `token` counts from there. In a shuffled source, reading
    starts at the `round` that has the document.
    """

    file: int = 0
    row: int = 0
    token: int = 0
    byte_offset: int = 0
    byte_row: int = 0
    round: Round | None = None

    OMITTED_AT_DEFAULT: ClassVar[tuple[str, ...]] = ("round",)


class SourceMap:
    """How far into the source a place in one of its files is."""

    def __init__(self, source: Source) -> None:
        self._starts = list(accumulate((file.size for file in source.files), initial=0))

    def offset(self, file: int, stored_offset: int) -> int:
        return self._starts[file] + stored_offset

    def share(self, file: int, stored_offset: int) -> float | None:
        """None if the source's size is unknown."""
        if not self._starts[-1]:
            return None
        return min(1, self.offset(file, stored_offset) / self._starts[-1])
