"""What a user can give to name a source: a FineWeb preset, the flags that choose and read files, or a Dataset.

The presets have the names that build-nanogpt and llm.c give their shards. The flags are checked and put into the form
that a recipe records. A Dataset is recognised without importing `datasets`.

The command line imports this module before it parses its arguments, so it must stay quick to import.
"""

import codecs
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import get_args

from sharder.errors import UsageError
from sharder.format.recipe import FileType, OnError, Reading, Selection
from sharder.options import SourceOptions, allowed_words, as_strings, choice

PRESET_SIZES = {"10B": "sample/10BT", "100B": "sample/100BT", "350B": "sample/350BT", "full": "data"}

_ON_ERROR: tuple[OnError, ...] = ("fail", "skip")

_ROWS_TO_RECOGNISE = 100


@dataclass(frozen=True)
class Preset:
    """A Hub data set that has a command of its own."""

    repo: str
    folder: str  # how the default output folder's name begins
    prefixes: dict[str, str]  # of the shards' names, by format
    tokens_per_byte: float  # GPT-2 tokens over Parquet bytes, in the 10BT sample
    documents_per_byte: float


FINEWEB = Preset(
    "HuggingFaceFW/fineweb",
    "fineweb",
    {"npy": "fineweb", "llmc": "fineweb"},
    10_355_324_043 / 30_639_384_917,
    14_868_862 / 30_639_384_917,
)
FINEWEB_EDU = Preset(
    "HuggingFaceFW/fineweb-edu",
    "edu_fineweb",
    {"npy": "edufineweb", "llmc": "edu_fineweb"},
    9_953_989_344 / 28_518_193_415,
    9_672_101 / 28_518_193_415,
)


def parse_preset_size(size: str) -> str:
    for name in PRESET_SIZES:
        if str(size).lower().removeprefix("sample-").removesuffix("t") == name.lower():
            return name
    amount = size if re.fullmatch(r"[\d.]+[kmbt]", str(size), re.IGNORECASE) else "1B"
    raise UsageError(
        f"--size must be one of {', '.join(PRESET_SIZES)}; got {size!r}. It names a published sample. "
        "For another amount, "
        f"add --max-tokens {amount} to a size that has as much."
    )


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


def has_transform(records: object) -> bool:
    """Check for `with_transform`, which a Dataset stores as one of its formats."""
    format = getattr(records, "format", None)
    return isinstance(format, dict) and format.get("type") == "custom"


def dataset_fingerprint(records: Iterable[object]) -> str | None:
    """Return a text by which a Dataset is recognised again, or None for any other object.

    A Dataset's own fingerprint knows an imported transform only by its name, so the first rows are hashed too.
    """
    own: str | None = getattr(records, "_fingerprint", None) if hasattr(records, "select") else None
    if own is None or not has_transform(records):
        return own
    first_rows = ascii(list(islice(records, _ROWS_TO_RECOGNISE)))
    return f"{own}-{hashlib.sha256(first_rows.encode()).hexdigest()[:16]}"
