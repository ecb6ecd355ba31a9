"""How a program that reads a folder without a budget keeps one from being added, which would delete its shards.

It holds the tokenizer's copy open, because every folder that can have a budget has one, and that is never evicted.
On POSIX it also takes a shared lock on it. This writes nothing, so it works in a read-only folder.
"""

import os
import sys
import weakref
from contextlib import suppress

from sharder.folder.ledger import Ledger

if sys.platform != "win32":
    import fcntl


class InUse:
    """The mark lasts until this object is collected, or its process ends."""

    def __init__(self, ledger: Ledger) -> None:
        if ledger.manifest.tokenizer is None:
            return
        with suppress(OSError):  # without the mark, an evicted shard is still an error that says so
            descriptor = os.open(ledger.folder / ledger.manifest.tokenizer.file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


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
