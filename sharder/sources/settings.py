"""Checking the options that find and read a source, and putting them into the form that a recipe records."""

import codecs
from collections.abc import Mapping
from typing import get_args

from sharder.errors import UsageError
from sharder.folder.recipe import FileType, OnError, Reading, Selection
from sharder.options import SourceOptions, allowed_words, as_strings, choice

_ON_ERROR: tuple[OnError, ...] = ("fail", "skip")


def parse_selection(options: SourceOptions) -> Selection:
    files = options["data_files"]
    if isinstance(files, Mapping):  # by split, as load_dataset takes them
        split = options["source_split"] or (next(iter(files)) if len(files) == 1 else "train")
        if split not in files:
            raise UsageError(f"data_files has no split {split!r}. Choose one of {list(files)} with source_split.")
        files = files[split]
    exclude = as_strings(options["exclude"])
    return Selection(options["revision"], options["config"], options["source_split"], as_strings(files), exclude)


def parse_reading(options: SourceOptions) -> Reading:
    if options["lines"] and options["separator"] is not None:
        raise UsageError("Give --lines or --separator, not both.")
    if options["separator"] == "":
        raise UsageError("--separator cannot be empty. Leave it out to keep each file whole.")
    return Reading(
        column=as_strings(options["column"]),
        lines=bool(options["lines"]),
        separator=options["separator"],
        encoding=_canonical_encoding(options["encoding"]) if options["encoding"] else None,
        on_error=choice(options["on_error"], "--on-error", _ON_ERROR),
        file_type=choice(options["file_type"], "--as", get_args(FileType)) if options["file_type"] else None,
        quotes=options["quotes"] is None or bool(options["quotes"]),
        allow=allowed_words(options["allow"]),
    )


def _canonical_encoding(name: str) -> str:
    try:
        "a".encode(name)  # which also refuses a codec that is not for text, such as "hex"
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise UsageError(f"--encoding {name} is unknown. Use a name from Python's list of codecs.") from None
