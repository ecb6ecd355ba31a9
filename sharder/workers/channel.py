"""Objects between two processes. Large arrays travel beside the pickle, so that only the kernel copies them."""

import pickle
import socket
import struct
from typing import BinaryIO, Protocol

_LARGE_BYTES = 1 << 16
_HEADER = struct.Struct("<QQ")  # the pickle's size, and how many large buffers follow it
_SIZE = struct.Struct("<Q")


class Wire(Protocol):
    """Bytes in both directions. Each transfer is one system call, so a thread takes the GIL once for all of it."""

    def write(self, data: bytes | memoryview) -> None: ...

    def read(self, num_bytes: int) -> bytes:
        """Up to that many bytes, and none once the other end is gone."""

    def close(self) -> None: ...


class SocketWire:
    """One end of a socket pair. A pipe would hand over 64 kB at a time."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        self._socket = end

    def write(self, data: bytes | memoryview) -> None:
        self._socket.sendall(data)

    def read(self, num_bytes: int) -> bytes:
        return self._socket.recv(num_bytes, socket.MSG_WAITALL)

    def close(self) -> None:
        self._socket.close()


class PipeWire:
    """Two pipes, for Windows, where a socket cannot be a process's standard input."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def write(self, data: bytes | memoryview) -> None:
        self._outgoing.write(data)
        self._outgoing.flush()

    def read(self, num_bytes: int) -> bytes:
        return self._incoming.read(num_bytes)

    def close(self) -> None:
        self._incoming.close()
        self._outgoing.close()


class PeerGoneError(Exception):
    """The process at the other end has ended."""


class Channel:
    """Sends and receives whole objects. One thread may send while another receives."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def send(self, message: object) -> None:
        large: list[memoryview] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LARGE_BYTES:
                return True
            large.append(buffer.raw())
            return False

        pickled = pickle.dumps(message, protocol=5, buffer_callback=keep_in_pickle)
        header = _HEADER.pack(len(pickled), len(large)) + b"".join(_SIZE.pack(len(buffer)) for buffer in large)
        try:
            self._wire.write(header)
            self._wire.write(pickled)
            for buffer in large:
                self._wire.write(buffer)
        except OSError as error:
            raise PeerGoneError from error

    def receive(self) -> object:
        pickled_size, num_large = _HEADER.unpack(self._read(_HEADER.size))
        sizes = [size for (size,) in _SIZE.iter_unpack(self._read(num_large * _SIZE.size))]
        pickled = self._read(pickled_size)
        return pickle.loads(pickled, buffers=[self._read(size) for size in sizes])

    def _read(self, num_bytes: int) -> bytes:
        parts = []
        while num_bytes:
            try:
                part = self._wire.read(num_bytes)
            except OSError as error:
                raise PeerGoneError from error
            if not part:
                raise PeerGoneError
            parts.append(part)
            num_bytes -= len(part)
        return b"".join(parts)  # which copies nothing if there is one part

    def close(self) -> None:
        self._wire.close()
