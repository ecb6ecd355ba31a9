"""Parse the values that describe a source: a FineWeb preset, the flags that choose and read files, or a Dataset.

The presets use the shard names of build-nanogpt and llm.c. The flags are validated and converted to the form that a
recipe records. A Dataset is recognised without importing `datasets`.

The command line imports this module before it parses its arguments, so the module must stay fast to import.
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
    """Describe a Hub data set that has its own command, such as `sharder fineweb`."""

    repo: str
    folder: str  # The name of the default output folder starts with this text.
    prefixes: dict[str, str]  # This maps each format to the prefix of the shard names.
    tokens_per_byte: float  # This is GPT-2 tokens per byte of Parquet, measured on the 10BT sample.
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
    """Return the key of PRESET_SIZES for a --size value. Spellings such as "10b" and "sample-10BT" are accepted."""
    for name in PRESET_SIZES:
        if str(size).lower().removeprefix("sample-").removesuffix("t") == name.lower():
            return name
    amount = size if re.fullmatch(r"[\d.]+[kmbt]", str(size), re.IGNORECASE) else "1B"
    raise UsageError(
        f"--size must be one of {', '.join(PRESET_SIZES)}; got {size!r}. These are the names of the published "
        f"samples. For a different number of tokens, choose a size that is large enough and add --max-tokens {amount}."
    )


def parse_selection(options: SourceOptions) -> Selection:
    """Return the options that choose the source's files."""
    files = options["data_files"]
    if isinstance(files, Mapping):  # As in `load_dataset`, a dict maps each split to its files.
        split = options["source_split"] or (next(iter(files)) if len(files) == 1 else "train")
        if split not in files:
            raise UsageError(f"data_files has no split {split!r}. Choose one of {list(files)} with source_split.")
        files = files[split]
    exclude = as_strings(options["exclude"])
    return Selection(options["revision"], options["config"], options["source_split"], as_strings(files), exclude)


def parse_reading(options: SourceOptions) -> Reading:
    """Validate and return the options that say how the source's files are read."""
    if options["lines"] and options["separator"] is not None:
        raise UsageError("Use --lines or --separator, not both.")
    if options["separator"] == "":
        raise UsageError("--separator cannot be empty. Omit it to read each file as one document.")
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
        "a".encode(name)  # This also rejects a codec that is not a text encoding, such as "hex".
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise UsageError(f"--encoding {name} is unknown. Use a Python codec name, such as latin-1.") from None


def has_transform(records: object) -> bool:
    """Return whether `records` is a Dataset on which `with_transform` was called. A Dataset stores that as a format."""
    format = getattr(records, "format", None)
    return isinstance(format, dict) and format.get("type") == "custom"


def dataset_fingerprint(records: Iterable[object]) -> str | None:
    """Return a string that identifies a Dataset in a later run, or None for any other object.

    The fingerprint from `datasets` covers only the name of an imported transform, not its code. For a Dataset with a
    transform, the first rows are therefore hashed too.
    """
    own: str | None = getattr(records, "_fingerprint", None) if hasattr(records, "select") else None
    if own is None or not has_transform(records):
        return own
    first_rows = ascii(list(islice(records, _ROWS_TO_RECOGNISE)))
    return f"{own}-{hashlib.sha256(first_rows.encode()).hexdigest()[:16]}"
