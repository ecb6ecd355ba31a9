"""Opening the shards that are on this disk, and only those that are what the manifest says."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from sharder.cache import first_check, hashed, presence
from sharder.cache.hashed import Listed
from sharder.cache.in_use import InUse
from sharder.cache.presence import EvictedError
from sharder.errors import DamagedError, SharderError, cannot_read
from sharder.folder import files, index, layout
from sharder.folder.files import Stamp
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.manifest import Shard


class ShardFiles:
    """The files of one split, or with no split of all shards. `at` is a shard's place among them, counted from 0.

    It gives out no file that has not matched its hash. Without `verify` it takes each as it first finds it, and hashes
    only one that has been written since.
    """

    def __init__(self, ledger: Ledger, split: str | None, verify: bool = True) -> None:
        self.ledger = ledger
        self.verify = verify
        self.split = split or "whole"
        self.shards: list[Shard] = []
        self.numbers: list[int] = []  # of the same shards, in the manifest
        self.starts = [0]  # each one's first token, and then their total
        self.maps: dict[int, tuple[mmap.mmap, int]] = {}  # with the offset of the first token
        self.max_maps = 64
        self.random_access = False
        self._paths: list[str] = []
        self._trusted: dict[str, Stamp] = {}  # by name. A file with any other stamp is hashed before it is read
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

    def check_sizes(self, may_lack_shards: bool = False) -> None:
        """And the headers, of every shard that has not matched its hash."""
        known = hashed.known(self.ledger.folder, self._stamps_of(map(self._shard, range(len(self.shards)))))
        self._trust(known)
        for at, shard in enumerate(self.shards):
            if shard.file not in self._trusted and not (may_lack_shards and at in self.absent):
                with suppress(EvictedError), self._opened_as_it_is(at):
                    pass

    def check_hashes(self, among: Iterable[int] | None = None, with_indexes: bool = False) -> None:
        """Of all shards on disk, or of those. Then damage shows now, and not when it is read, days into a run."""
        places = range(len(self.shards)) if among is None else sorted(among)
        listed = [self._shard(at) for at in places]
        if with_indexes:
            listed += [self._index(at) for at in places if self.shards[at].index_sha256]
        stamps = self._stamps_of(each for each in listed if each.name not in self._trusted)
        self._trust(first_check.match(self.ledger, stamps) if self.verify else stamps)

    def check_unchanged(self, at: int) -> None:
        """A map shows neither that its file has been replaced, nor that someone has written into it."""
        if at not in self.maps:
            return
        stamp = files.stamp(self._paths[at])
        if stamp is None and not self.is_under_budget:  # the map still has the right tokens
            if has_manifest(self.ledger.folder):
                self.ledger.refresh()
        elif stamp != self._trusted[self.shards[at].file]:
            self.maps.pop(at, None)
            self.map(at)

    @contextmanager
    def opened(self, at: int) -> Iterator[tuple[BufferedReader, int]]:
        """The file, and the offset of its first token."""
        with self._opened_as_it_is(at) as (file, offset):
            self._check_hash(self._shard(at), file)
            yield file, offset

    @contextmanager
    def opened_index(self, at: int) -> Iterator[BufferedReader]:
        listed = self._index(at)
        with self._reading(at, self.ledger.folder / listed.name) as file:
            layout.check_size(file, index.size(self.shards[at].documents))
            self._check_hash(listed, file)
            yield file

    @contextmanager
    def _opened_as_it_is(self, at: int) -> Iterator[tuple[BufferedReader, int]]:
        with self._reading(at, self.path(at)) as file:
            yield file, layout.first_token_offset(file, self.ledger.manifest, self.shards[at])

    @contextmanager
    def _reading(self, at: int, path: Path) -> Iterator[BufferedReader]:
        """A ValueError within is reported as damage to that file."""
        try:
            with path.open("rb") as file:
                yield file
        except FileNotFoundError:
            raise self.absence(at, path) from None
        except ValueError as flaw:
            self.ledger.refresh()
            raise DamagedError(f"{path} {flaw}. {self.ledger.remedy}") from None
        except OSError as error:
            raise cannot_read(path, error) from error

    def _check_hash(self, listed: Listed, file: BufferedReader) -> None:
        stamp = files.stamp(file.fileno())
        assert stamp
        if not self.verify:
            self._trusted.setdefault(listed.name, stamp)
        if self._trusted.get(listed.name) == stamp:
            return
        matched = first_check.match(self.ledger, {listed: stamp})
        if listed not in matched:
            raise FileNotFoundError(listed.name)
        if matched[listed] != files.stamp(file.fileno()):
            raise ValueError("was changed while it was being checked")
        self._trust(matched)

    def _shard(self, at: int) -> Listed:
        return hashed.listed_shard(self.shards[at], self.numbers[at])

    def _index(self, at: int) -> Listed:
        return hashed.listed_index(self.shards[at], self.numbers[at])

    def _stamps_of(self, listed: Iterable[Listed]) -> dict[Listed, Stamp]:
        """Of those that are on disk."""
        return {each: stamp for each in listed if (stamp := files.stamp(f"{self.ledger.folder}/{each.name}"))}

    def _trust(self, stamps: dict[Listed, Stamp]) -> None:
        self._trusted |= {listed.name: stamp for listed, stamp in stamps.items()}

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
