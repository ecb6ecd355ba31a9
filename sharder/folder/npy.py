"""NPY 1.0. Headers are written by hand, so that they never depend on numpy and the length can be set last."""

import os
import sys
import threading
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

SUFFIX = ".npy"
MAGIC = b"\x93NUMPY"
HEADER_BYTES = 128
_PREFIX_BYTES = 10  # the magic, the version, and the length of the rest
_parsing = threading.Lock()  # numpy uses Python's parser, which in 3.11 can fail when two threads are in it
if sys.platform != "win32":  # so that no forked child finds it held
    os.register_at_fork(before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release)


def array_header(description: object, length: int, num_bytes: int) -> bytes:
    text = f"{{'descr': {description!r}, 'fortran_order': False, 'shape': ({length},), }}"
    rest = text.ljust(num_bytes - _PREFIX_BYTES - 1).encode() + b"\n"
    return MAGIC + b"\x01\x00" + len(rest).to_bytes(2, "little") + rest


def header(dtype: str, num_tokens: int) -> bytes:
    return array_header(np.dtype(dtype).newbyteorder("<").str, num_tokens, HEADER_BYTES)


def read_header(file: BinaryIO) -> tuple[str, int]:
    """The dtype and token count. Leaves the file at the first token."""
    try:
        version = npy_format.read_magic(file)
    except ValueError:
        raise ValueError("it has no NPY header") from None
    read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    try:
        with _parsing:
            shape, _, dtype = read(file)
    except Exception:  # numpy lets the errors of Python's own parser through
        raise ValueError("its NPY header is cut short or damaged") from None
    if len(shape) != 1 or dtype.kind != "u" or dtype != dtype.newbyteorder("<"):
        raise ValueError("its NPY header is not that of a row of little-endian unsigned integers")
    return dtype.name, shape[0]
