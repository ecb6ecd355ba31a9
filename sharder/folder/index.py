"""index/NNNNNN.npy: for each document that starts in a shard, its token offset and its source file and row."""

import numpy as np

from sharder.folder import npy

DTYPE = np.dtype([("offset", "<u8"), ("file", "<u4"), ("row", "<u8")])
HEADER_BYTES = 192
BYTE_ROW = 1 << 62  # a row from here up is the byte offset of a line plus this, as --shuffle gives for a sliced file


def name(number: int) -> str:
    return f"index/{number:06d}.npy"


def header(num_documents: int) -> bytes:
    return npy.array_header(DTYPE.descr, num_documents, HEADER_BYTES)


def size(num_documents: int) -> int:
    return HEADER_BYTES + num_documents * DTYPE.itemsize
