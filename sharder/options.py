"""The options of a build, each declared once: the command line's flags and the Python keywords both come from here.

Each class lists keywords with the types that a caller may pass. `check_options` holds a call to them and fills in the
defaults. What a value means, such as "100M" for a count, is for the code that uses it.
"""

import difflib
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import (
    Annotated,
    Protocol,
    SupportsFloat,
    SupportsIndex,
    TypedDict,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    runtime_checkable,
)

from sharder.errors import UsageError
from sharder.units import some

Options = TypeVar("Options", bound=Mapping[str, object])
Choice = TypeVar("Choice", bound=str)

Number = int | float | str  # such as 100_000_000, 1e8 or "100M"
PathName = str | os.PathLike[str]
Strings = str | Iterable[str]  # one, or several
Globs = PathName | Iterable[PathName]


@runtime_checkable
class _Decodes(Protocol):
    """A tiktoken.Encoding, or a tokenizer from transformers."""

    @property
    def decode(self) -> Callable[..., object]: ...


@runtime_checkable
class _SavesAsJson(Protocol):
    """A tokenizers.Tokenizer, which in 1.x does not decode."""

    @property
    def to_str(self) -> Callable[..., str]: ...


TokenizerObject = _Decodes | _SavesAsJson


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line."""

    metavar: str | None  # None for a switch, which takes no value
    help: str
    default: str | bool | None = None
    repeatable: bool = False
    spelling: str | None = None  # if it is not the keyword's. A switch that begins with --no- turns its keyword off


class RowOptions(TypedDict, total=False):
    """Which rows of a source count."""

    revision: Annotated[str | None, Flag("REV", "Hub branch, tag or commit. Default: main, pinned at the first run.")]
    where: Annotated[
        Strings | None,
        Flag("EXPR", 'Keep only rows that pass a test, such as "int_score>=4". Repeatable.', repeatable=True),
    ]


class SourceOptions(RowOptions, total=False):
    """How any source is found and read."""

    config: Annotated[str | None, Flag("NAME", "Config of a Hub data set, or of a folder with a card.")]
    source_split: Annotated[
        str | None, Flag("NAME", "Split of a data set that has some. Default: train, or the only one.")
    ]
    data_files: Annotated[
        Globs | Mapping[str, Globs] | None,
        Flag("GLOB", "Files of a Hub data set, in place of a config. Repeatable.", repeatable=True),
    ]
    exclude: Annotated[Globs | None, Flag("GLOB", "Leave out these files or folders. Repeatable.", repeatable=True)]
    file_type: Annotated[
        str | None,
        Flag(
            "text|jsonl|csv|tsv|parquet|arrow", "Read the files as this type, whatever their ending.", spelling="--as"
        ),
    ]
    column: Annotated[
        str | Iterable[str | int] | None,
        Flag("NAME", "The text's column, or a path such as data.text. Repeat it if files differ.", repeatable=True),
    ]
    lines: Annotated[bool, Flag(None, "In text files, each line is a document.", False)]
    separator: Annotated[str | None, Flag("TEXT", r"Split text files into documents at this text; \n is a line end.")]
    quotes: Annotated[bool, Flag(None, "In CSV and TSV, a quote is just text.", True, spelling="--no-quotes")]
    encoding: Annotated[str | None, Flag("NAME", "Encoding of text formats. Default: UTF-8, or what a BOM says.")]
    on_error: Annotated[str, Flag("fail|skip", "Stop at a bad record, or count it and go on.", "fail")]


class PerRunOptions(TypedDict, total=False):
    """How far one run goes, and how. None of it changes the data."""

    max_shards: Annotated[
        Number | None, Flag("N", "Stop after this many shards, counting validation. Raise it later to continue.")
    ]
    max_tokens: Annotated[Number | None, Flag("TOKENS", "Stop once training has at least this many, in whole shards.")]
    max_disk: Annotated[
        Number | None, Flag("SIZE", "Keep the folder within this size; a Loader then makes shards as it needs them.")
    ]
    workers: Annotated[Number | None, Flag("N", "Worker processes. Default: as many as the CPUs and the memory allow.")]
    ray: Annotated[str | None, Flag("ADDRESS", "Build on a Ray cluster: local, auto or its address.")]
    dry_run: Annotated[bool, Flag(None, "Say what would be downloaded and written, then stop.", False)]
    quiet: Annotated[bool, Flag(None, "Show no progress.", True)]


class ResumeOptions(PerRunOptions, total=False):
    """The keywords of `sharder.resume`."""

    on_error: Annotated[str, Flag("fail|skip", "Stop at a bad record, or count it and go on. Skip stays on.", "fail")]


class ShardOptions(PerRunOptions, RowOptions, total=False):
    """What is written, and how."""

    out: Annotated[PathName | None, Flag("DIR", "Output folder.")]
    shuffle: Annotated[bool, Flag(None, "Mix the documents, so that any start is a fair sample of the source.", False)]
    seed: Annotated[Number | None, Flag("N", "Seed of --shuffle. Default: 0.")]
    shard_size: Annotated[Number, Flag("TOKENS", "Tokens in a shard.", "100M")]
    val_tokens: Annotated[
        Number | None, Flag("TOKENS", "Validation tokens. Default: a shard of FineWeb, 1% of other sources.")
    ]
    tokenizer: Annotated[
        PathName | TokenizerObject,
        Flag("NAME", "A tiktoken encoding, a Hub model id, or a tokenizer.json or its folder.", "gpt2"),
    ]
    delimiter: Annotated[str | int | None, Flag("TOKEN", "Token or id before each document. Default: BOS, else EOS.")]
    format: Annotated[str, Flag("npy|llmc", "For build-nanogpt, or for llm.c and modded-nanogpt.", "npy")]


class BuildOptions(ShardOptions, SourceOptions, total=False):
    """The keywords of `sharder.build`."""

    prefix: Annotated[str, Flag("NAME", "How the shards' names begin.", "data")]


@dataclass(frozen=True)
class Declaration:
    """One option: the type hint that its keyword accepts, and its flag."""

    hint: object
    flag: Flag


@cache
def declarations(kind: type) -> dict[str, Declaration]:
    """The options of one of these classes, by keyword."""
    return {name: Declaration(*get_args(hint)) for name, hint in get_type_hints(kind, include_extras=True).items()}


def check_options(kind: type[Options], given: Mapping[str, object]) -> Options:
    """Every option of the class, as given or by default. A wrong keyword or type is a UsageError."""
    declared = declarations(kind)
    checked: dict[str, object] = {name: declaration.flag.default for name, declaration in declared.items()}
    for name, value in given.items():
        if name not in declared:
            raise _unknown_keyword(name, list(declared))
        if isinstance(value, Iterator):  # checking its items would use them up
            value = list(value)
        if value is False and declared[name].flag.default is None and not _fits(0, declared[name].hint):
            continue  # as from `where=strict and "score>3"`; for a number it might have meant 0
        if not _fits(value, declared[name].hint):
            raise UsageError(f"{name} must be {_described(declared[name].hint)}; got {value!r:.60}.")
        checked[name] = value
    return cast(Options, checked)


def _unknown_keyword(name: str, known: list[str]) -> UsageError:
    if similar := difflib.get_close_matches(name, known, n=1):
        return UsageError(f"There is no keyword {name!r}. Did you mean {similar[0]!r}?")
    return UsageError(f"There is no keyword {name!r}. The keywords are: {', '.join(known)}.")


def _fits(value: object, hint: object) -> bool:
    """numpy's numbers count as numbers, and 0, 1 and None as truth values."""
    container, parts = get_origin(hint), get_args(hint)
    if container in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if container is Mapping:
        return isinstance(value, Mapping) and all(_fits(item, parts[1]) for item in value.values())
    if container is Iterable:
        if isinstance(value, Mapping) or not isinstance(value, Iterable):
            return False
        return all(_fits(item, parts[0]) for item in value)
    if hint is bool:
        return not isinstance(value, Iterable) and value in (True, False, None)
    if hint in (int, float):
        return isinstance(value, numbers.Integral if hint is int else SupportsFloat) and not isinstance(value, bool)
    return isinstance(value, cast(type, container or hint))


def _described(hint: object) -> str:
    words: dict[object, str] = {
        bool: "True or False",
        int: "a number",
        str: "a string",
        os.PathLike: "a path",
        _Decodes: "a tokenizer",
        Iterable: "a list of those",
        Mapping: "a dict of those by split",
    }
    kinds = [get_origin(part) or part for part in get_args(hint) or [hint]]
    return " or ".join(words[kind] for kind in kinds if kind in words)


def as_strings(value: PathName | Iterable[PathName | int] | None) -> tuple[str, ...]:
    """A repeatable option's values."""
    if value is None:
        return ()
    if isinstance(value, str | os.PathLike):
        return (os.fspath(value),)
    return tuple(str(item) for item in value)


def whole_number(value: object, name: str, least: int) -> int:
    """An int, or one of numpy's or torch's."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or not least <= operator.index(value) < 2**63:
        raise UsageError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return operator.index(value)


def choice(value: object, name: str, choices: Sequence[Choice]) -> Choice:
    for each in choices:
        if str(value).lower() == each:
            return each
    raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def changed_flags(**before_and_now: tuple[object, object]) -> Iterator[str]:
    """A clause for each flag whose two values differ."""
    for name, (before, now) in before_and_now.items():
        if before != now:
            yield f"--{name.replace('_', '-')} was {_flag_value(before)} and is now {_flag_value(now)}"


def _flag_value(value: object) -> str:
    if value is None or value is False or value == ():
        return "not given"
    if value is True:
        return "given"
    if isinstance(value, tuple):
        return some(value)
    return repr(value).strip("'")  # so that a line end shows as \n
