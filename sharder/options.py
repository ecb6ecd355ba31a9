"""Declare each option once. The command line's flags and the Python keywords both come from here.

Each options class lists keywords with the types that a caller may pass. `check_options` fills in the defaults, and
converts each value to the form that its flag would give. The code that uses a value decides what it means, such as
"100M" for a count.

The words of --allow are here too. Input that is probably not what the user meant is an `InputProblem`. It is refused,
unless --allow names that kind of problem.
"""

import difflib
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import (
    Annotated,
    Any,
    Literal,
    SupportsFloat,
    SupportsIndex,
    TypedDict,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

from sharder.errors import SharderError, UsageError
from sharder.units import some

# docs/reference/sources.md says what each stands for.
AllowWord = Literal[
    "addresses",
    "binary",
    "changed-files",
    "copies",
    "dead-files",
    "held-out",
    "large-pages",
    "lost-text",
    "not-tokens",
    "open-quote",
    "passed-over",
    "quoted-rows",
    "several-columns",
    "several-folders",
    "short-column",
    "special-text",
    "stray-column",
    "touched-source",
    "unused-exclude",
    "unused-flag",
    "whole-files",
    "zeros",
]

Options = TypeVar("Options", bound=Mapping[str, object])
Choice = TypeVar("Choice", bound=str)

Number = int | float | str  # such as 100_000_000, 1e8 or "100M"
PathName = str | os.PathLike[str]
Strings = str | Iterable[str]  # one, or several
Globs = PathName | Iterable[PathName]
TokenizerObject = object  # a tiktoken.Encoding, a tokenizers.Tokenizer, or a tokenizer from transformers

# In their order in --help.
GROUPS = ("Common options", "Which text", "Which files", "The shards", "How it runs", "Token files", "Options")

ALLOW_WORDS: tuple[AllowWord, ...] = get_args(AllowWord)


@dataclass(frozen=True)
class InputProblem:
    word: AllowWord
    message: str  # the cause, and what to do if it is not meant

    def __str__(self) -> str:
        return f"{self.message} If it is meant, add --allow {self.word}."


def refuse_unless_allowed(problems: Iterable[InputProblem], allowed: Collection[str]) -> None:
    """All that are not allowed go into one error, so that one more run can settle them."""
    if left := [problem for problem in problems if problem.word not in allowed]:
        raise SharderError("\n".join(map(str, left)))


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line."""

    metavar: str | None  # None for a switch, which takes no value
    help: str
    default: str | bool | None = None
    repeatable: bool = False
    spelling: str | None = None  # if it is not the keyword's. A switch that begins with --no- turns its keyword off
    group: str = "Options"  # in --help


Common, OfText, OfFiles, OfShards, OfRun, OfTokenFiles = (partial(Flag, group=group) for group in GROUPS[:-1])


class AllowOptions(TypedDict, total=False):
    allow: Annotated[
        Strings | None,
        OfRun("WHAT", "Go on with input that was refused as doubtful. The error has the word.", repeatable=True),
    ]


class MapOptions(TypedDict, total=False):
    map: Annotated[
        str | Callable[[dict[str, Any]], str | None] | None,
        OfText("FILE.py:FUNCTION", "Your function from a row, as a dict, to its text, or to None to drop it."),
    ]


class RowOptions(AllowOptions, MapOptions, total=False):
    """Which rows of a source count."""

    revision: Annotated[
        str | None, OfFiles("REV", "Hub branch, tag or commit. Default: main, pinned at the first run.")
    ]
    where: Annotated[
        Strings | None,
        OfText("EXPR", 'Keep only rows that pass a test, such as "int_score>=4". Repeatable.', repeatable=True),
    ]


class SourceOptions(RowOptions, total=False):
    """How any source is found and read."""

    config: Annotated[str | None, OfFiles("NAME", "Config of a data set: on the Hub, on disk or in a bucket.")]
    source_split: Annotated[
        str | None, OfFiles("NAME", "Split of a data set that has some. Default: train, or the only one.")
    ]
    data_files: Annotated[
        Globs | Mapping[str, Globs] | None,
        OfFiles("GLOB", "Files of a data set, in place of a config. Repeatable.", repeatable=True),
    ]
    exclude: Annotated[Globs | None, OfFiles("GLOB", "Leave out these files or folders. Repeatable.", repeatable=True)]
    file_type: Annotated[
        str | None,
        OfText(
            "text|jsonl|csv|tsv|parquet|arrow", "Read the files as this type, whatever their ending.", spelling="--as"
        ),
    ]
    column: Annotated[
        str | Iterable[str | int] | None,
        OfText(
            "NAME",
            "The text's column, or a path such as data.text. Repeat it if files differ, or for each that --map needs.",
            repeatable=True,
        ),
    ]
    lines: Annotated[bool, OfText(None, "In text files, each line is a document.", False)]
    separator: Annotated[str | None, OfText("TEXT", r"Split text files into documents at this text; \n is a line end.")]
    quotes: Annotated[bool, OfText(None, "In CSV and TSV, a quote is just text.", True, spelling="--no-quotes")]
    encoding: Annotated[str | None, OfText("NAME", "Encoding of text formats. Default: UTF-8, or what a BOM says.")]
    on_error: Annotated[str, OfText("fail|skip", "Stop at a bad record, or count it and go on.", "fail")]


class LimitOptions(AllowOptions, total=False):
    """How far one build or pull goes. None of it changes the data."""

    max_shards: Annotated[
        Number | None, Common("N", "Stop after this many shards, counting validation. Raise it later to continue.")
    ]
    max_tokens: Annotated[
        Number | None, Common("TOKENS", "Stop once training has at least this many, in whole shards.")
    ]
    max_disk: Annotated[
        Number | None, Common("SIZE", "Keep the folder within this size; a Loader then gets shards as it needs them.")
    ]
    dry_run: Annotated[bool, Common(None, "Say what would be downloaded and written, then stop.", False)]
    quiet: Annotated[bool, OfRun(None, "Show no progress.", True)]


class PublicOptions(TypedDict, total=False):
    public: Annotated[
        bool, OfRun(None, "When pushing, make a new Hub repository public. One that exists stays as it is.", False)
    ]


class PerRunOptions(LimitOptions, PublicOptions, total=False):
    """And how a build runs."""

    push: Annotated[PathName | None, OfRun("URL", "Send the shards to a bucket, the Hub or a path as they are made.")]
    workers: Annotated[
        Number | None, OfRun("N", "Worker processes. Default: as many as the CPUs and the memory allow.")
    ]
    ray: Annotated[str | None, OfRun("ADDRESS", "Build on a Ray cluster: local, auto or its address.")]


class ResumeOptions(PerRunOptions, MapOptions, total=False):
    """The keywords of `sharder.resume`."""

    on_error: Annotated[str, OfText("fail|skip", "Stop at a bad record, or count it and go on. Skip stays on.", "fail")]


class ShardOptions(PerRunOptions, RowOptions, total=False):
    """What is written, and how."""

    out: Annotated[PathName | None, Common("DIR", "Output folder.")]
    shuffle: Annotated[
        bool, Common(None, "Mix the documents, so that any start is a fair sample of the source.", False)
    ]
    seed: Annotated[Number | None, OfShards("N", "Seed of --shuffle. Default: 0.")]
    dedup: Annotated[
        str | None,
        OfText(
            "all|val|none",
            "Leave out all copies of documents, or training's copies of validation. Default: val, but none for FineWeb "
            "without --shuffle.",
        ),
    ]
    decontaminate: Annotated[
        Globs | None,
        OfText("FILE", "Leave out documents that hold text of this benchmark's items. Repeatable.", repeatable=True),
    ]
    shard_size: Annotated[Number, OfShards("TOKENS", "Tokens in a shard.", "100M")]
    val_tokens: Annotated[
        Number | None, OfShards("TOKENS", "Validation tokens. Default: a shard of FineWeb, 1% of other sources.")
    ]
    tokenizer: Annotated[
        PathName | TokenizerObject,
        OfShards("NAME", "A tiktoken encoding, a Hub model id, or a tokenizer.json or its folder.", "gpt2"),
    ]
    delimiter: Annotated[
        str | int | None, OfShards("TOKEN", "Token or id before each document. Default: BOS, else EOS.")
    ]
    format: Annotated[str, OfShards("npy|llmc", "For build-nanogpt, or for llm.c and modded-nanogpt.", "npy")]


class BuildOptions(ShardOptions, SourceOptions, total=False):
    """The keywords of `sharder.build`."""

    prefix: Annotated[str, OfShards("NAME", "How the shards' names begin.", "data")]


class TokenFileOptions(AllowOptions, total=False):
    """What the user says of token files that have no manifest."""

    dtype: Annotated[str | None, OfTokenFiles("uint16|uint32", "The type of the ids, for files without a header.")]
    exclude: Annotated[
        Strings | None, OfTokenFiles("GLOB", "Leave out these files or folders. Repeatable.", repeatable=True)
    ]
    tokenizer: Annotated[
        PathName | None,
        OfTokenFiles("NAME", "Gives the delimiter and vocabulary, and lets `show` decode. GPT-2 is recognised."),
    ]
    delimiter: Annotated[
        str | int | None, OfTokenFiles("TOKEN", "The id between documents, if not the tokenizer's own.")
    ]
    vocab_size: Annotated[
        Number | None, OfTokenFiles("N", "Ids must be below this, if not below the tokenizer's size.")
    ]


class PullOptions(LimitOptions, TokenFileOptions, total=False):
    """The keywords of `sharder.pull`."""

    out: Annotated[PathName | None, Common("DIR", "Output folder. Default: the address's last part.")]


class PushOptions(PublicOptions, total=False):
    """The keywords of `sharder.push`."""

    quiet: Annotated[bool, OfRun(None, "Show no progress.", True)]


@cache
def flags_of(kind: type) -> dict[str, Flag]:
    """The options of one of these classes, by keyword."""
    return {name: get_args(hint)[1] for name, hint in get_type_hints(kind, include_extras=True).items()}


def check_options(kind: type[Options], given: Mapping[str, object]) -> Options:
    """Every option of the class, as given or by default. A wrong keyword or type is a UsageError."""
    flags = flags_of(kind)
    checked: dict[str, object] = {name: flag.default for name, flag in flags.items()}
    for name, value in given.items():
        if name not in flags:
            raise _unknown_keyword(name, list(flags))
        flag = flags[name]
        # False is as from `where=strict and "score>3"`. For a count it might have meant 0, and for dedup "none".
        is_left_out = value is None or (value is False and flag.metavar not in ("N", "TOKENS") and name != "dedup")
        if flag.default is not None or not is_left_out:
            checked[name] = _as_flag_value(name, flag, value)
    return cast(Options, checked)


def _as_flag_value(name: str, flag: Flag, value: object) -> object:
    """A switch is true or false. Any other value is text, or if the flag is repeatable a list of texts."""
    if flag.metavar is None:
        if isinstance(value, Iterable) or value not in (True, False, None):
            raise UsageError(f"{name} must be True or False; got {value!r:.60}.")
        return flag.default if value is None else bool(value)
    if name == "data_files" and isinstance(value, Mapping):  # by split
        return {split: _as_flag_value(name, flag, files) for split, files in value.items()}
    if name == "tokenizer" and not isinstance(value, str | os.PathLike):  # which is checked when it is loaded
        return value
    if name == "map" and callable(value):
        return value
    if flag.repeatable and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [_as_text(name, item) for item in value]
    return _as_text(name, value)


def _as_text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | SupportsFloat):
        raise UsageError(f"{name} must be a string, a path or a number; got {value!r:.60}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _unknown_keyword(name: str, known: list[str]) -> UsageError:
    if similar := difflib.get_close_matches(name, known, n=1):
        return UsageError(f"There is no keyword {name!r}. Did you mean {similar[0]!r}?")
    return UsageError(f"There is no keyword {name!r}. The keywords are: {', '.join(known)}.")


def as_strings(value: PathName | Iterable[PathName | int] | None) -> tuple[str, ...]:
    """A repeatable option's values."""
    if isinstance(value, str | os.PathLike):
        return (os.fspath(value),)
    return tuple(map(str, value or ()))


def allowed_words(value: Strings | None) -> tuple[AllowWord, ...]:
    return tuple(sorted({choice(word, "--allow", ALLOW_WORDS) for word in as_strings(value)}))


def whole_number(value: object, name: str, least: int) -> int:
    """An int, or one of numpy's or torch's."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
        raise UsageError(f"{name} must be an integer of at least {least}; got {value!r}.")
    if operator.index(value) >= 2**63:
        raise UsageError(f"{name} must be an integer below 2**63; got {value!r}. Use a smaller one.")
    return operator.index(value)


def choice(value: object, name: str, choices: Sequence[Choice]) -> Choice:
    for each in choices:
        if str(value).lower() == each:
            return each
    raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def changed_flags(**before_and_now: tuple[object, object]) -> Iterator[str]:
    """A clause for each flag whose two values differ."""
    for name, (before, now) in before_and_now.items():
        if before != now:
            yield f"{flag_of(name)} was {_flag_value(before)} and is now {_flag_value(now)}"


def _flag_value(value: object) -> str:
    if value is None or value is False or value == ():
        return "not given"
    if value is True:
        return "given"
    if isinstance(value, tuple):
        return some(value)
    return repr(value).strip("'")  # so that a line end shows as \n
