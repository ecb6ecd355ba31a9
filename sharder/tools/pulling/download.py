"""Downloading one file of a pull into the folder's private directory, where a later run can go on with it."""

import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sharder.errors import DamagedError
from sharder.folder import files
from sharder.remote.failures import ChangedError
from sharder.remote.read_ahead import Prefetcher, Reader
from sharder.remote.remote import Entry, Remote
from sharder.remote.storage import RANGE_BYTES

_PARTS = f"{files.PRIVATE}/parts"
_MOST_REPLACEMENTS = 5  # of one file during its download


class Download:
    """One file's download. It begins in `finish`, or earlier if it is chained to another by `opened_in_line`."""

    def __init__(self, remote: Remote, folder: Path, entry: Entry, sha256: str | None) -> None:
        """A partial file of an earlier run is used only if there is a hash to check the result against."""
        self.entry = entry
        self.sha256 = sha256
        self._remote = remote
        self._num_replacements = 0
        self.path = folder / _PARTS / (sha256 or "unchecked")
        stamp = files.stamp(self.path)
        self._start_at(stamp.size if sha256 and stamp and stamp.size <= entry.size else 0)

    @property
    def ahead(self) -> Prefetcher[range] | None:
        return self._reader.ahead

    def _start_at(self, start: int) -> None:
        self._start = start
        file = replace(self._remote.open(self.entry), sha256=None)  # it is hashed here, so the prefetcher need not
        self._reader = Reader(file, [range(start, file.size)], is_all_wanted=True)

    def finish(self, on_written: Callable[[int], object]) -> Path:
        """Download the rest of the file, sync it, check it against its hash if it has one, and return its path."""
        if self._start and not self.path.exists():  # another file of the same bytes has taken it
            self._start_at(0)
        found = self._fill(on_written)
        if self.sha256 not in (None, found):  # a power cut may have damaged the partial file, or the network a range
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

    def _block_from(self, position: int) -> bytes | memoryview:
        """Read the next block. A file that has been copied over is still used, because its hash decides in the end."""
        while True:
            try:
                self._reader.seek(position)
                return self._reader.read_block(RANGE_BYTES)
            except ChangedError:
                now = self._remote.find(self.entry.path) if self.sha256 else None
                if now is None or now.size != self.entry.size or self._num_replacements == _MOST_REPLACEMENTS:
                    raise
            self.entry = now
            self._num_replacements += 1
            self._start_at(position)


def clear_parts(folder: Path, but: Collection[str | None] = ()) -> None:
    """Delete the partial files, except for those of files with these hashes."""
    with suppress(OSError):
        for path in list((folder / _PARTS).iterdir()):
            if path.name not in but:
                path.unlink()
