"""Opening the shards that are on this disk, and only those that are what the manifest says."""

import hashlib
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from sharder.cache import presence
from sharder.cache.in_use import InUse
from sharder.cache.presence import EvictedError
from sharder.errors import DamagedError, SharderError
from sharder.folder import files, index, layout
from sharder.folder.files import Stamp
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.manifest import Shard


class ShardFiles:
    """The files of one split, or with no split of all shards. `at` is a shard's place among them, counted from 0.

    It opens the files that it found at first. One that has been written since is hashed, and refused if it differs.
    """

    def __init__(self, ledger: Ledger, split: str | None) -> None:
        self.ledger = ledger
        self.split = split or "whole"
        self.shards: list[Shard] = []
        self.numbers: list[int] = []  # of the same shards, in the manifest
        self.starts = [0]  # each one's first token, and then their total
        self.maps: dict[int, tuple[mmap.mmap, int]] = {}  # with the offset of the first token
        self.max_maps = 64
        self.random_access = False
        self._paths: list[str] = []
        self._trusted: dict[int, Stamp | None] = {}  # a file with any other stamp is hashed before it is read
        self._hashed: dict[int, Stamp] = {}
        self._in_use = InUse(ledger) if split == "train" and not ledger.max_disk else None
        self.take_new_records(None)
        absent = presence.absent(ledger)
        self.absent = {at for at, number in enumerate(self.numbers) if number in absent}  # when it was opened

    @property
    def is_under_budget(self) -> bool:
        """Whether its shards come and go. Those of validation stay."""
        return self.split == "train" and self.ledger.max_disk is not None

    def path(self, at: int) -> Path:
        return Path(self._paths[at])

    def keep_to(self, limit: int | None) -> None:
        if limit is not None:
            del self.shards[limit:], self.numbers[limit:], self._paths[limit:], self.starts[limit + 1 :]

    def take_new_records(self, limit: int | None) -> None:
        """Add the shards that the manifest has gained, up to that many in all."""
        recorded = self.ledger.manifest.shards
        for number in range(self.numbers[-1] + 1 if self.numbers else 0, len(recorded)):
            shard = recorded[number]
            if len(self.shards) == limit:
                return
            if self.split in (shard.split, "whole"):
                self.shards.append(shard)
                self.numbers.append(number)
                self._paths.append(str(self.ledger.folder / shard.file))
                self.starts.append(self.starts[-1] + shard.tokens)

    def check(self, may_lack_shards: bool = False) -> None:
        """Check every shard's size and header now, and not days into a run."""
        for at in range(len(self.shards)):
            if not (may_lack_shards and at in self.absent):
                with suppress(EvictedError), self.opened(at):
                    pass

    def check_unchanged(self, at: int) -> None:
        """A map shows neither that its file has been replaced, nor that someone has written into it."""
        if at not in self.maps:
            return
        stamp = files.stamp(self._paths[at])
        if stamp is None and not self.is_under_budget:  # the map still has the right tokens
            if has_manifest(self.ledger.folder):
                self.ledger.refresh()
        elif stamp != self._trusted[at]:
            self.maps.pop(at, None)
            self.map(at)

    def admit(self, at: int) -> None:
        """Take the file that is there now, which a builder may have made again, unless it was changed after that.

        A builder gives a shard and its index the same time, so only a shard with another time needs to be hashed.
        """
        self.maps.pop(at, None)
        stamp = files.stamp(self._paths[at])
        index_stamp = files.stamp(self.ledger.folder / index.name(self.numbers[at]))
        if stamp and index_stamp and stamp.mtime_ns == index_stamp.mtime_ns:
            self._trusted[at] = stamp
        else:
            self._trusted[at] = self._hashed.get(at)

    @contextmanager
    def opened(self, at: int) -> Iterator[tuple[BufferedReader, int]]:
        """The file, and the offset of its first token."""
        path = self.path(at)
        try:
            with path.open("rb") as file:
                offset = layout.first_token_offset(file, self.ledger.manifest, self.shards[at])
                stamp = files.stamp(file.fileno())
                assert stamp
                if self._trusted.setdefault(at, stamp) != stamp:
                    file.seek(0)
                    if hashlib.file_digest(file, "sha256").hexdigest() != self.shards[at].sha256:
                        raise ValueError("is altered: its SHA-256 is not the recorded one")
                    self._trusted[at] = self._hashed[at] = stamp
                yield file, offset
        except FileNotFoundError:
            raise self.absence(at, path) from None
        except ValueError as flaw:
            self.ledger.refresh()
            raise DamagedError(f"{path} {flaw}. {self.ledger.remedy}") from None
        except OSError as error:
            raise SharderError(f"Cannot read {path}: {error.strerror}.") from error

    def absence(self, at: int, path: Path) -> SharderError:
        return presence.absence(self.ledger, self.numbers[at], path)

    def map(self, at: int) -> tuple[mmap.mmap, int]:
        with self.opened(at) as (file, offset):
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self.random_access and hasattr(mmap, "MADV_RANDOM"):  # else each window read from disk drags megabytes along
            memory.madvise(mmap.MADV_RANDOM)
        if len(self.maps) >= self.max_maps:
            self.maps.pop(list(self.maps)[0], None)  # noqa: RUF015 (a copy, as other threads may be reading too)
        self.maps[at] = memory, offset
        return memory, offset
