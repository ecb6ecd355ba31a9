"""One file on its way from a remote. It lies in the folder's private corner, where a later run can go on with it."""

import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from sharder.errors import DamagedError
from sharder.folder import files
from sharder.remote.read_ahead import ReadAhead
from sharder.remote.remote import Entry, Remote
from sharder.remote.storage import RANGE_BYTES

_PARTS = f"{files.PRIVATE}/parts"


class Download:
    """Nothing is fetched until it is finished, or until the one before it in a line has room to spare."""

    def __init__(self, remote: Remote, folder: Path, entry: Entry, sha256: str | None) -> None:
        """Without a hash, nothing could show that an earlier run's part is sound, so it is not used."""
        self.entry = entry
        self.sha256 = sha256
        self._remote = remote
        self._file = remote.open(entry)
        self.path = folder / _PARTS / (sha256 or "unchecked")
        stamp = files.stamp(self.path)
        self._start_at(stamp.size if sha256 and stamp and stamp.size <= entry.size else 0)

    def _start_at(self, start: int) -> None:
        self._start = start
        self.ahead = ReadAhead(self._file, [range(start, self.entry.size)]) if self._file.is_remote else None

    def finish(self, on_written: Callable[[int], object]) -> Path:
        """The whole file, synced, with its hash if one is expected."""
        if self._start and not self.path.exists():  # another file of the same bytes has taken it
            self._start_at(0)
        found = self._fill(on_written)
        if self.sha256 not in (None, found):  # a power cut may have spoiled the part, or the way here a range
            self._start_at(0)
            found = self._fill(lambda _: None)
        if self.sha256 not in (None, found):
            self.path.unlink()
            raise DamagedError(
                f"{self._remote.url_of(self.entry.path)} does not have the SHA-256 that is recorded for it, so it was "
                "not used. It has been altered there: delete it, and push again."
            )
        self._remote.note_hash(self.entry, found)
        return self.path

    def _fill(self, on_written: Callable[[int], object]) -> str:
        digest, position = hashlib.sha256(), self._start
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("r+b" if position else "wb") as part:
            while position and (kept := part.read(RANGE_BYTES)):
                digest.update(kept)
            on_written(position)
            while position < self.entry.size:
                block = self._block_from(position)
                digest.update(block)
                part.write(block)
                part.flush()
                files.start_writeback(part, len(block), keep_cached=True)
                position += len(block)
                on_written(len(block))
            files.sync(part)
        return digest.hexdigest()

    def _block_from(self, position: int) -> memoryview:
        if self.ahead:
            return self.ahead.view_from(position)
        return self._file.view(position, min(position + RANGE_BYTES, self.entry.size))


def clear_parts(folder: Path, but: Collection[str | None] = ()) -> None:
    """Except for those of files with these hashes."""
    with suppress(OSError):
        for path in list((folder / _PARTS).iterdir()):
            if path.name not in but:
                path.unlink()
