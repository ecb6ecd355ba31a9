"""Memory through which a parent and its child lend each other large buffers.

Through a socket, a build's tokens are copied twice, and in steps of 200 kB that each interrupt a worker. This takes one
copy. It needs Linux's memfd, which has no name to leave behind and is not bound by a container's small /dev/shm.
"""

import ctypes
import mmap
import os
import sys
import weakref
from dataclasses import dataclass

_SLOTS_PER_SIDE = 16
_SLOT_BYTES = 8 << 20  # only the pages that are used take memory
_FLAGS_BYTES = mmap.PAGESIZE
_TOTAL_BYTES = _FLAGS_BYTES + 2 * _SLOTS_PER_SIDE * _SLOT_BYTES
_FREE = b"\0"
_LENT = b"\1"


@dataclass(frozen=True)
class Loan:
    """Where a lent buffer lies."""

    slot: int
    num_bytes: int


def create() -> int | None:
    """The descriptor of new memory for both processes, or None where this system has or allows none."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return None
    try:
        with os.fdopen(os.memfd_create("sharder"), "wb") as file:
            file.truncate(_TOTAL_BYTES)
            return os.dup(file.fileno())
    except OSError:
        return None


class SharedMemory:
    """One process's view of the memory: a byte for each slot that says whether it is lent, and then the slots.

    Each process lends from its own half of them. Only the lender sets such a byte and only the borrower clears it, so
    there is no lock for a killed process to hold.
    """

    def __init__(self, descriptor: int, is_parent: bool) -> None:
        self._file = os.fdopen(descriptor, "wb", buffering=0)
        self._memory = mmap.mmap(descriptor, _TOTAL_BYTES)
        self._first_slot = 0 if is_parent else _SLOTS_PER_SIDE

    def lend(self, data: memoryview) -> Loan | None:
        """Copy the data into the first free slot. None if there is none, or it is too large."""
        slot = self._memory.find(_FREE, self._first_slot, self._first_slot + _SLOTS_PER_SIDE)
        if slot < 0 or len(data) > _SLOT_BYTES:
            return None
        # Unlike a copy into the mapping, this frees the GIL. It must not seek, as both processes share one offset.
        if os.pwrite(self._file.fileno(), data, _offset_of(slot)) != len(data):
            return None
        self._set_flag(slot, _LENT)
        return Loan(slot, len(data))

    def borrow(self, loan: Loan) -> memoryview:
        """The slot is free again once nothing refers to this view's memory, or to any part of it."""
        owner = (ctypes.c_char * _SLOT_BYTES).from_buffer(self._memory, _offset_of(loan.slot))
        weakref.finalize(owner, self._give_back, loan.slot, os.getpid())
        return memoryview(owner).cast("B")[: loan.num_bytes]

    def _give_back(self, slot: int, borrower_pid: int) -> None:
        if os.getpid() == borrower_pid:  # and not a forked child, which has dropped only its own copy of the view
            self._set_flag(slot, _FREE)

    def _set_flag(self, slot: int, flag: bytes) -> None:
        self._memory[slot : slot + 1] = flag

    def close(self) -> None:
        """What is borrowed stays valid, even after the other process has died."""
        self._file.close()


def _offset_of(slot: int) -> int:
    return _FLAGS_BYTES + slot * _SLOT_BYTES
