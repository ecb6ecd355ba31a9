"""Objects between two processes. Large arrays travel beside the pickle, through shared memory if there is any."""

import pickle
import socket
import struct
from typing import BinaryIO, Protocol

from sharder.workers.shared_memory import Loan, SharedMemory

_LARGE_BYTES = 1 << 16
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

    def __init__(self, wire: Wire, memory: SharedMemory | None = None) -> None:
        self._wire = wire
        self._memory = memory

    def send(self, message: object) -> None:
        places: list[Loan | int] = []  # of each large buffer: its loan, or its size if it follows on the wire
        on_wire: list[memoryview] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) < _LARGE_BYTES:
                return True
            if self._memory and (loan := self._memory.lend(data)):
                places.append(loan)
            else:
                places.append(len(data))
                on_wire.append(data)
            return False

        pickled = pickle.dumps(message, protocol=5, buffer_callback=keep_in_pickle)
        envelope = pickle.dumps((len(pickled), places))
        self._write(_SIZE.pack(len(envelope)) + envelope)
        self._write(pickled)
        for data in on_wire:
            self._write(data)

    def receive(self) -> object:
        (envelope_size,) = _SIZE.unpack(self._read(_SIZE.size))
        pickled_size, places = pickle.loads(self._read(envelope_size))
        pickled = self._read(pickled_size)
        return pickle.loads(pickled, buffers=[self._take_buffer(place) for place in places])

    def _take_buffer(self, place: Loan | int) -> bytes | memoryview:
        if isinstance(place, int):
            return self._read(place)
        assert self._memory
        return self._memory.borrow(place)

    def _write(self, data: bytes | memoryview) -> None:
        try:
            self._wire.write(data)
        except OSError as error:
            raise PeerGoneError from error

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
        if self._memory:
            self._memory.close()
        self._wire.close()
