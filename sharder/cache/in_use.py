"""The mark of a program that reads a folder without a budget. It prevents adding a budget, which would delete shards.

The reader holds the tokenizer's copy open, because every folder that can have a budget has that file, and it is never
evicted. On POSIX the reader also takes a shared lock on it. This writes nothing, so it works in a read-only folder.
"""

import os
import sys
import weakref
from contextlib import suppress

from sharder.folder.ledger import Ledger

if sys.platform != "win32":
    import fcntl
    import resource


def open_file_allowance() -> int:
    """Return a quarter of the process's limit on open files. Maps may use that many, and so may InUse marks."""
    if sys.platform == "win32":
        return 256
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft < 0 else max(2, soft // 4)


class InUse:
    """Marks a folder until this object is collected, or its process ends.

    A folder stays unmarked if the process has no open file to spare. If one of its shards is then evicted, reading
    that shard raises an error that says so.
    """

    def __init__(self, ledger: Ledger) -> None:
        if ledger.manifest.tokenizer is None or len(_marks) >= open_file_allowance():
            return
        with suppress(OSError):
            descriptor = os.open(ledger.folder / ledger.manifest.tokenizer.file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            _marks.add(self)
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


_marks: weakref.WeakSet[InUse] = weakref.WeakSet()


def is_in_use(ledger: Ledger) -> bool:
    assert ledger.manifest.tokenizer
    path = ledger.folder / ledger.manifest.tokenizer.file
    try:
        if sys.platform == "win32":
            path.rename(path)  # which Windows refuses while anyone has the file open
        else:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:  # there is no copy, or the file system has no such locks
        return False
    return False
