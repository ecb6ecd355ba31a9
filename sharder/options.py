"""Every option of a build, declared once: the command line and the Python keywords both come from these classes."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sharder.errors import UsageError
from sharder.folder import llmc
from sharder.folder.recipe import Reading, Selection
from sharder.sources.where import parse_conditions
from sharder.units import parse_count, parse_size


def option(default: Any, metavar: str | None, help: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": help})


def _several(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(map(str, value or ()))


def choice(value: str, name: str, choices: Sequence[str]) -> Any:
    if str(value).lower() not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
    return value.lower()


@dataclass(kw_only=True)
class RowOptions:
    """Which rows of a source count."""

    revision: str | None = option(None, "REV", "Hub branch, tag or commit. Default: main, pinned at the first run.")
    where: Sequence[str] = option((), "EXPR", 'Keep only rows that pass a test, such as "int_score>=4". Repeatable.')

    def reading(self) -> Reading:
        return Reading(where=tuple(sorted(set(map(str, parse_conditions(_several(self.where)))))))


@dataclass(kw_only=True)
class SourceOptions(RowOptions):
    """How any source is found and read."""

    config: str | None = option(None, "NAME", "Config of a Hub data set.")
    source_split: str | None = option(None, "NAME", "Split of a Hub data set. Default: train, or the only one.")
    data_files: Sequence[str] = option((), "GLOB", "Files of a Hub data set, in place of a config. Repeatable.")
    column: Sequence[str] = option(
        (), "NAME", "Column that holds the text. Repeat it for files that name it otherwise."
    )
    lines: bool = option(False, None, "In text files, each line is a document.")
    separator: str | None = option(None, "TEXT", r"Split text files into documents at this text; \n is a line end.")
    encoding: str | None = option(None, "NAME", "Encoding of text formats. Default: UTF-8, or what a BOM says.")
    on_error: str = option("fail", "fail|skip", "Stop at a bad record, or count it and go on.")

    def selection(self) -> Selection:
        files: Any = self.data_files
        if isinstance(files, Mapping):  # by split, as load_dataset takes them
            split = self.source_split or (next(iter(files)) if len(files) == 1 else "train")
            if split not in files:
                raise UsageError(f"data_files has no split {split!r}. Choose one of {list(files)} with source_split.")
            files = files[split]
        return Selection(self.revision, self.config, self.source_split, _several(files))

    def reading(self) -> Reading:
        if self.lines and self.separator is not None:
            raise UsageError("Give --lines or --separator, not both.")
        if self.separator == "":
            raise UsageError("--separator cannot be empty. Leave it out to keep each file whole.")
        try:
            b"".decode(self.encoding or "utf-8"), "a".encode(self.encoding or "utf-8")
            encoding = self.encoding and codecs.lookup(self.encoding).name.removesuffix("-sig")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Try cp1252, latin-1 or utf-16-le.") from None
        on_error = choice(self.on_error, "--on-error", ("fail", "skip"))
        return Reading(_several(self.column), super().reading().where, self.lines, self.separator, encoding, on_error)


@dataclass(kw_only=True)
class ShardOptions(RowOptions):
    """What is written, and how. Counts and sizes may be numbers or text; after __post_init__ they are ints."""

    out: str | os.PathLike[str] | None = option(None, "DIR", "Output folder.")
    max_shards: Any = option(None, "N", "Stop after this many shards, counting validation. Raise it later to continue.")
    shard_size: Any = option("100M", "TOKENS", "Tokens in a shard.")
    val_tokens: Any = option(None, "TOKENS", "Validation tokens. Default: a shard of FineWeb, 1% of other sources.")
    tokenizer: str = option("gpt2", "NAME", "A tiktoken encoding, a Hub model id, or a tokenizer.json or its folder.")
    delimiter: str | None = option(None, "TOKEN", "Token or id before each document. Default: BOS, else EOS.")
    format: Literal["npy", "llmc"] = option(
        "npy", "npy|llmc", "npy for build-nanogpt; llmc for llm.c and modded-nanogpt."
    )
    max_disk: Any = option(
        None, "SIZE", "Keep the folder within this size; a Loader then makes shards as it needs them."
    )
    workers: Any = option(None, "N", "Worker processes. Default: as many as the CPUs and the memory allow.")
    ray: str | None = option(None, "ADDRESS", "Build on a Ray cluster: local, auto or its address.")
    dry_run: bool = option(False, None, "Say what would be downloaded and written, then stop.")
    quiet: bool = option(True, None, "Show no progress.")

    def __post_init__(self) -> None:
        self.shard_size = parse_count(self.shard_size, "--shard-size", 1)
        for name, least in (("max_shards", 1), ("val_tokens", 0), ("workers", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, parse_count(value, f"--{name.replace('_', '-')}", least))
        self.max_disk = None if self.max_disk is None else parse_size(self.max_disk, "--max-disk")
        if self.ray and self.max_disk:
            raise UsageError("Give --ray or --max-disk, not both: a small disk is filled by the trainer's own machine.")
        self.format = choice(self.format, "--format", ("npy", "llmc"))
        if self.format == "llmc" and self.shard_size > llmc.MAX_TOKENS:
            raise UsageError("llm.c cannot seek in a file over 2 GiB. Choose a --shard-size of at most 1B.")
        self.tokenizer = os.fspath(self.tokenizer)
        self.delimiter = None if self.delimiter is None else str(self.delimiter)


@dataclass(kw_only=True)
class BuildOptions(SourceOptions, ShardOptions):
    prefix: str = option("data", "NAME", "How the shards' names begin.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w.-]*", self.prefix) or re.search("train|val", self.prefix):
            raise UsageError(
                f"--prefix {self.prefix!r} will not do. Use letters, digits, '_', '-' and '.', without 'train' or "
                "'val': trainers pick shards by those words."
            )
