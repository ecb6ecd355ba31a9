"""A child process and the channel to it, from both sides.

`multiprocessing` would run the caller's script again in the child, and trainers have no `__main__` guard.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import BinaryIO, cast

from sharder import launch
from sharder.workers import shared_memory
from sharder.workers.channel import Channel, PipeWire, SocketWire
from sharder.workers.shared_memory import SharedMemory


class Child:
    """A process that runs a module, which calls `connect_to_parent`. The channel closes when either of them dies."""

    def __init__(self, module: str, *arguments: str) -> None:
        if sys.platform == "win32":
            pipe = subprocess.PIPE
            self._process = launch.start_module(module, *arguments, stdin=pipe, stdout=pipe, stderr=None)
            pipes = cast(tuple[BinaryIO, BinaryIO], (self._process.stdout, self._process.stdin))
            self.channel = Channel(PipeWire(*pipes))
        else:
            ours, theirs = socket.socketpair()
            memory = _share_memory_through(ours)
            with theirs:
                self._process = launch.start_module(
                    module, *arguments, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=None
                )
            self.channel = Channel(SocketWire(ours), memory)

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        """Any thread may call this. One that is using the channel then gets PeerGoneError."""
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()

    def close(self) -> None:
        """End the process and free the channel, which no other thread may be using."""
        self.kill()
        self.wait()
        with suppress(OSError):  # a pipe cannot flush what it still holds
            self.channel.close()

    def cause_of_death(self) -> str:
        """For a message, once the channel has closed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode or 0
        if status < 0:
            return f"killed by signal {-status}, perhaps for lack of memory"
        return f"it ended with status {status}"


def _share_memory_through(ours: socket.socket) -> SharedMemory | None:
    """The first byte that the child reads brings the memory's descriptor along, if there is one."""
    descriptor = shared_memory.create()
    if descriptor is None:
        ours.sendall(b"-")
        return None
    socket.send_fds(ours, [b"+"], [descriptor])
    return SharedMemory(descriptor, is_parent=True)


def connect_to_parent() -> Channel:
    """In the child. The channel moves off the standard streams, where a library could read or print into it."""
    if sys.platform == "win32":
        channel = Channel(PipeWire(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")))
    else:
        end = socket.socket(fileno=os.dup(0))
        wire = SocketWire(end)
        _, descriptors, _, _ = socket.recv_fds(end, bufsize=1, maxfds=1)
        channel = Channel(wire, SharedMemory(descriptors[0], is_parent=False) if descriptors else None)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    return channel
