"""Opening the shards that are on this disk, and only those that are what the manifest says."""

import mmap
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from sharder.cache import hashed, presence
from sharder.cache.hashed import Listed
from sharder.cache.in_use import InUse, open_file_allowance
from sharder.cache.presence import EvictedError
from sharder.errors import DamagedError, SharderError, cannot_read
from sharder.folder import files, index, layout
from sharder.folder.files import Stamp
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.manifest import Shard

_MOST_MAPS = 1024

# The maps of all readers in this process, the oldest first. Each map holds a file descriptor.
_open_maps: "OrderedDict[tuple[weakref.ref[ShardFiles], int], None]" = OrderedDict()


class ShardFiles:
    """The files of one split, or with no split of all shards. `at` is a shard's place among them, counted from 0.

    No file is opened for a caller before it has matched its hash. Without `verify`, each file is accepted as it was
    first found, and is hashed only if it has been written since.
    """

    def __init__(self, ledger: Ledger, split: str | None, verify: bool = True) -> None:
        self.ledger = ledger
        self.verify = verify
        self.split = split or "whole"
        self.shards: list[Shard] = []
        self.numbers: list[int] = []  # of the same shards, in the manifest
        self.starts = [0]  # each one's first token, and then their total
        self.maps: dict[int, tuple[mmap.mmap, int, Stamp]] = {}  # with the first token's offset and the file's stamp
        self.random_access = False
        self._paths: list[str] = []
        self._first_found: dict[Listed, Stamp] = {}  # the stamp that each file had when it was first seen
        self._in_use = InUse(ledger) if split == "train" and not ledger.max_disk else None
        self.take_new_records(None)
        absent = presence.absent(ledger)
        self.absent = {at for at, number in enumerate(self.numbers) if number in absent}  # when it was opened

    @property
    def is_under_budget(self) -> bool:
        """Whether these shards can be evicted. Validation shards never are."""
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
        """Check the size and the header of every shard that has not matched its hash."""
        listed = list(map(self._shard, range(len(self.shards))))
        known = hashed.known(self.ledger.folder, self._first_stamps(listed))
        for at, each in enumerate(listed):
            if each not in known and not (may_lack_shards and at in self.absent):
                with suppress(EvictedError), self._opened_as_it_is(at):
                    pass

    def check_hashes(self, among: Iterable[int] | None = None, with_indexes: bool = False) -> None:
        """Check these shards, or all that are on disk, so that damage shows now and not days into a run."""
        places = range(len(self.shards)) if among is None else sorted(among)
        listed = [self._shard(at) for at in places]
        if with_indexes:
            listed += [self._index(at) for at in places if self.shards[at].index_sha256]
        stamps = self._first_stamps(listed)
        if self.verify:
            hashed.require(self.ledger, stamps)

    def check_unchanged(self, at: int) -> None:
        """Check a mapped shard again if its file has been replaced or written, which the map itself does not show."""
        if (mapped := self.maps.get(at)) is None:
            return
        stamp = files.stamp(self._paths[at])
        if stamp is None and not self.is_under_budget:  # the map still has the right tokens
            if has_manifest(self.ledger.folder):
                self.ledger.refresh()
        elif stamp != mapped[2]:
            self.maps.pop(at, None)
            self.map(at)

    def map(self, at: int) -> tuple[mmap.mmap, int, Stamp]:
        """Map a shard. If the process then has too many maps, close the oldest, whichever reader they belong to."""
        with self._opened_as_it_is(at) as (file, offset):
            stamp = self._check_hash(self._shard(at), file)
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self.random_access and hasattr(mmap, "MADV_RANDOM"):  # else each window read from disk drags megabytes along
            memory.madvise(mmap.MADV_RANDOM)
        self.maps[at] = memory, offset, stamp
        key = weakref.ref(self), at
        _open_maps.pop(key, None)
        _open_maps[key] = None
        while len(_open_maps) > min(_MOST_MAPS, open_file_allowance()):
            (reference, oldest), _ = _open_maps.popitem(last=False)
            if owner := reference():
                owner.maps.pop(oldest, None)  # a thread that is reading from the map keeps it open until it is done
        return memory, offset, stamp

    @contextmanager
    def opened(self, at: int) -> Iterator[tuple[BufferedReader, int]]:
        """Provide a shard's file, and the offset of its first token."""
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
        """Open a file, and report a ValueError within the block as damage to that file."""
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

    def _check_hash(self, listed: Listed, file: BufferedReader) -> Stamp:
        """Return the stamp with which this open file is accepted."""
        stamp = files.stamp(file.fileno())
        assert stamp
        if not self.verify and self._first_found.setdefault(listed, stamp) == stamp:
            return stamp
        if hashed.has_matched(self.ledger.folder, listed, stamp):
            return stamp
        matched = hashed.require(self.ledger, {listed: stamp}).get(listed)
        if matched is None:
            raise FileNotFoundError(listed.name)
        if matched != stamp and matched != files.stamp(file.fileno()):
            raise ValueError("was changed while it was being checked")
        return matched

    def _shard(self, at: int) -> Listed:
        return hashed.listed_shard(self.shards[at], self.numbers[at])

    def _index(self, at: int) -> Listed:
        return hashed.listed_index(self.shards[at], self.numbers[at])

    def _first_stamps(self, listed: list[Listed]) -> dict[Listed, Stamp]:
        """Return the stamp with which each file was first found. A file that has never been on disk is left out."""
        for each in listed:
            if each not in self._first_found and (stamp := files.stamp(f"{self.ledger.folder}/{each.name}")):
                self._first_found[each] = stamp
        return {each: stamp for each in listed if (stamp := self._first_found.get(each))}

    def absence(self, at: int, path: Path) -> SharderError:
        return presence.absence(self.ledger, self.numbers[at], path)
