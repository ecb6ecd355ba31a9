"""The FineWeb data sets, under the names that build-nanogpt and llm.c give their shards."""

import re
from dataclasses import dataclass

from sharder.errors import UsageError

SIZES = {"10B": "sample/10BT", "100B": "sample/100BT", "350B": "sample/350BT", "full": "data"}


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
    for name in SIZES:
        if str(size).lower().removeprefix("sample-").removesuffix("t") == name.lower():
            return name
    amount = size if re.fullmatch(r"[\d.]+[kmbt]", str(size), re.IGNORECASE) else "1B"
    raise UsageError(
        f"--size must be one of {', '.join(SIZES)}; got {size!r}. It names a published sample. For another amount, "
        f"add --max-tokens {amount} to a size that has as much."
    )
