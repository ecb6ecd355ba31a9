"""The .bin files of llm.c and modded-nanogpt: 256 int32 (magic, version, token count, zeros), then the tokens."""

import struct
from typing import BinaryIO

SUFFIX = ".bin"
HEADER_BYTES = 1024
MAX_TOKENS = 2**31 - 1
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
