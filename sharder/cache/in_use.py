"""How a program that reads a folder without a budget keeps one from being added, which would delete its shards.

It holds the tokenizer's copy open, because every folder that can have a budget has one, and that is never evicted.
On POSIX it also takes a shared lock on it. This writes nothing, so it works in a read-only folder.
"""

import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from sharder.folder.manifest import Manifest

if sys.platform != "win32":
    import fcntl


class InUse:
    """The mark lasts until this object is collected, or its process ends."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if manifest.recipe is None or manifest.tokenizer is None:
            return
        with suppress(OSError):  # without the mark, an evicted shard is still an error that says so
            descriptor = os.open(folder / manifest.tokenizer.file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_in_use(folder: Path, manifest: Manifest) -> bool:
    assert manifest.tokenizer
    path = folder / manifest.tokenizer.file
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
