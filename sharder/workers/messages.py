"""Objects through a pipe, without copying the arrays in them more than the kernel does."""

import mmap
import os
import pickle
import sys
from typing import Any

_LARGE_BYTES = 1 << 16


def send(connection: Any, message: object) -> None:
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if sys.platform == "win32" or buffer.raw().nbytes < _LARGE_BYTES:  # a Windows pipe has no descriptor
            return True
        large.append(buffer.raw())
        return False

    rest = pickle.dumps(message, 5, buffer_callback=in_band)
    small = rest if in_band(pickle.PickleBuffer(rest)) else None
    connection.send_bytes(pickle.dumps((small, [len(view) for view in large])))
    for view in large:
        while view:
            view = view[os.write(connection.fileno(), view) :]


def _buffer(size: int) -> Any:
    """A mapping goes back to the system when it is freed; the allocator would keep a block that large."""
    return bytearray(size) if size < 1 << 24 else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def receive(connection: Any) -> Any:
    """Raises EOFError or OSError if the other end is gone."""
    rest, sizes = pickle.loads(connection.recv_bytes())
    large = [_buffer(size) for size in sizes]
    for buffer in large:
        view = memoryview(buffer)
        while view:
            if not (received := os.readv(connection.fileno(), [view])):
                raise EOFError
            view = view[received:]
    return pickle.loads(rest or large.pop(), buffers=large)
