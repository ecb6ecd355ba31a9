"""The .bin files of llm.c and modded-nanogpt: 256 int32 (magic, version, token count, zeros), then the tokens."""

import struct
from typing import BinaryIO

from sharder.units import some

SUFFIX = ".bin"
HEADER_BYTES = 1024
MAX_TOKENS = 10**9  # its C loader cannot seek past 2 GiB
_USUAL_BATCH_TOKENS = 8 * 64 * 1024  # GPUs, rows and context
VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # GPT-2's and Llama 3's


def header(dtype: str, num_tokens: int) -> bytes:
    return struct.pack("<3i", *VARIANTS[dtype], num_tokens).ljust(HEADER_BYTES, b"\0")


def read_header(file: BinaryIO) -> tuple[str, int]:
    """The dtype and token count. Leaves the file at the first token."""
    data = file.read(HEADER_BYTES)
    for dtype, variant in VARIANTS.items():
        if data.startswith(struct.pack("<2i", *variant)):
            if len(data) < HEADER_BYTES:
                raise ValueError("its llm.c header is cut short")
            return dtype, int.from_bytes(data[8:12], "little")
    raise ValueError("it has no llm.c header")


def warnings(num_tokens: dict[str, int], dtype: str) -> list[str]:
    """What could keep these trainers from starting on shards of those sizes."""
    found = []
    if short := [name for name, count in num_tokens.items() if count <= _USUAL_BATCH_TOKENS]:
        least = min(num_tokens.values())
        found.append(
            f"llm.c will not start unless every shard has more tokens than GPUs x batch x context "
            f"({_USUAL_BATCH_TOKENS:,} with 8 x 64 x 1,024), and the shortest here has {least:,}. "
            f"Use a smaller batch, or leave out of its pattern: {some(short, 3)}."
        )
    if sum("_train_" in name for name in num_tokens) < 2:
        found.append("modded-nanogpt needs at least two training shards.")
    if dtype != "uint16":
        found.append("These ids need Llama 3's header, which only llm.c's train_llama3.py reads.")
    return found
