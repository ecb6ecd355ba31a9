"""NPY 1.0, written by hand so that the bytes never depend on numpy's version and the length can be set last."""

import re
from typing import BinaryIO

import numpy as np

SUFFIX = ".npy"
MAGIC = b"\x93NUMPY"
HEADER_BYTES = 128
_PREFIX_BYTES = 10  # the magic, the version, and the length of the rest


def array_header(description: object, length: int, num_bytes: int) -> bytes:
    text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': ({length},), }}"
    rest = text.ljust(num_bytes - _PREFIX_BYTES - 1).encode() + b"\n"
    return MAGIC + b"\x01\x00" + len(rest).to_bytes(2, "little") + rest


def header(dtype: str, num_tokens: int) -> bytes:
    return array_header(np.dtype(dtype).newbyteorder("<").str, num_tokens, HEADER_BYTES)


def read_header(file: BinaryIO) -> tuple[str, int]:
    """The dtype and token count. Leaves the file at the first token."""
    start = file.read(8)
    if len(start) < 8 or not start.startswith(MAGIC):
        raise ValueError("it has no NPY header")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    text = file.read(min(length, 1 << 16))
    width = re.search(rb"'descr': '[<|]u([1248])'", text)
    shape = re.search(rb"'shape': \((\d{1,19}),\)", text)
    if len(text) < length or not text.endswith(b"\n"):
        raise ValueError("its NPY header is cut short")
    if not (width and shape):
        raise ValueError("its NPY header is not that of a row of little-endian unsigned integers")
    return f"uint{8 * int(width[1])}", int(shape[1])
