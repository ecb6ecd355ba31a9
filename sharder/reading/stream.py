"""A split's shards as one token stream, over a bounded number of memory maps. Reads return copies."""

import hashlib
import logging
import mmap
import os
import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharder.cache.in_use import InUse
from sharder.errors import DamagedError, RangeError, SharderError
from sharder.folder import files, index, layout, ledger
from sharder.folder.files import Stamp
from sharder.folder.manifest import Manifest, Shard
from sharder.options import choice
from sharder.paths import parse_path

log = logging.getLogger(__name__)

TokenArray = NDArray[np.unsignedinteger]


class EvictedError(SharderError):
    """A shard that was deleted to stay within a disk budget."""


def open_file_limit() -> int:
    """Each map holds a file descriptor, and macOS allows a process only 256."""
    if sys.platform == "win32":
        return 256
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if soft < 0 else min(1024, soft // 4)


def parse_split(split: str) -> str:
    return choice(split, "split", ("train", "val"))


def open_stream(path: str | os.PathLike[str], split: str) -> "Stream":
    folder = parse_path(path, "the folder").absolute()
    manifest_stamp = ledger.stamp(folder)
    stream = Stream(folder, ledger.load(folder), parse_split(split), manifest_stamp)
    stream.check()
    return stream


class Stream:
    """The tokens of one split, or with no split of all shards. `at` is a shard's place in it, counted from 0.

    It reads the files that it found at first. One that has been written since is hashed, and refused if it differs.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, split: str | None, manifest_stamp: ledger.Stamps | None = None
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self.manifest_stamp = manifest_stamp  # from before it was read
        self.split = split or "whole"
        self.dtype = layout.token_dtype(manifest)
        self.shards: list[Shard] = []
        self.numbers: list[int] = []  # of the same shards, in the manifest
        self.starts = [0]  # each one's first token, and then their total
        self.max_maps = open_file_limit()
        self.random_access = False
        self._paths: list[str] = []
        self._maps: dict[int, tuple[mmap.mmap, int]] = {}  # with the offset of the first token
        self._trusted: dict[int, Stamp | None] = {}  # a file with any other stamp is hashed before it is read
        self._hashed: dict[int, Stamp] = {}
        self._digests: dict[int, str] = {}
        self._in_use = InUse(folder, manifest) if split == "train" and not manifest.max_disk else None
        self.take_new_records(None)

    @property
    def num_tokens(self) -> int:
        return self.starts[-1]

    @property
    def is_under_budget(self) -> bool:
        """Whether its shards come and go. Those of validation stay."""
        return self.split == "train" and bool(self.manifest.recipe and self.manifest.max_disk)

    @property
    def is_unfinished(self) -> bool:
        """Whether the build was asked for more training shards than it has made."""
        return self.split == "train" and self.manifest.recipe is not None and not self.manifest.is_finished

    def likely_tokens(self, limit: int | None) -> int:
        """For a split that is still being made, and that is to have at most `limit` shards."""
        manifest = self.manifest
        likely = manifest.val_tokens
        if self.split == "train":
            likely = (manifest.estimated_tokens or 0) - manifest.val_tokens
        if limit is not None:
            likely = min(likely, limit * manifest.shard_size)
        return max(likely, self.num_tokens)

    def path(self, at: int) -> Path:
        return Path(self._paths[at])

    def shard_at(self, token: int) -> int:
        return bisect_right(self.starts, token) - 1

    def digest(self, num_shards: int) -> str:
        """Of the first shards' hashes."""
        num_shards = min(num_shards, len(self.shards))
        if num_shards not in self._digests:
            hashes = "".join(shard.sha256 for shard in self.shards[:num_shards])
            self._digests[num_shards] = hashlib.sha256(hashes.encode()).hexdigest()[:16]
        return self._digests[num_shards]

    # Which shards it has

    def runs_on_disk(self) -> list[range]:
        """The runs of consecutive shards that are not evicted."""
        gaps = [-1, *(at for at, shard in enumerate(self.shards) if shard.evicted), len(self.shards)]
        return [range(before + 1, after) for before, after in pairwise(gaps) if before + 1 < after]

    def keep_to(self, limit: int | None) -> None:
        if limit is not None:
            del self.shards[limit:], self.numbers[limit:], self._paths[limit:], self.starts[limit + 1 :]

    def take_new_records(self, limit: int | None) -> None:
        """Add the shards that the manifest has gained, up to that many in all."""
        for number in range(self.numbers[-1] + 1 if self.numbers else 0, len(self.manifest.shards)):
            shard = self.manifest.shards[number]
            if len(self.shards) == limit:
                return
            if self.split in (shard.split, "whole"):
                self.shards.append(shard)
                self.numbers.append(number)
                self._paths.append(str(self.folder / shard.file))
                self.starts.append(self.starts[-1] + shard.tokens)

    def is_outdated(self) -> bool:
        return ledger.stamp(self.folder) != self.manifest_stamp

    def reload_manifest(self) -> None:
        """Raise unless the folder still has the data that it had."""
        manifest_stamp = ledger.stamp(self.folder)
        if not ledger.exists(self.folder):
            raise SharderError(f"{self.folder} was deleted or moved while it was being read. Put it back.")
        now = ledger.load(self.folder)
        hashes_before = [shard.sha256 for shard in self.manifest.shards]
        if [shard.sha256 for shard in now.shards[: len(hashes_before)]] != hashes_before:
            raise SharderError(
                f"{self.folder} was built anew while it was being read, and does not hold the shards that it had. "
                "Build the earlier data again to go on, or open it afresh to start on the new."
            )
        self.manifest = now
        self.manifest_stamp = manifest_stamp

    # Checks

    def check(self) -> None:
        """Check every shard's size and header now, and not days into a run."""
        if self.manifest.is_distrusted:
            log.warning("%s may hold wrong token ids. When it was built, %s", self.folder, self.manifest.error)
        for at, shard in enumerate(self.shards):
            try:
                if not shard.evicted:
                    self._check_shard(at)
            except EvictedError:  # a moment ago
                pass
            except DamagedError:  # unless it was evicted and has been made again meanwhile
                self._check_shard(at)

    def _check_shard(self, at: int) -> None:
        with self._open_checked(at):
            pass

    def check_digest(self, num_shards: int, digest: str) -> None:
        if self.digest(num_shards) != digest:
            raise SharderError(f"{self.folder} holds other shards than when this was pickled. Open it afresh.")

    def check_long_enough(self, seq_len: int) -> None:
        if self.num_tokens <= seq_len:
            more = "a larger --val-tokens" if self.split == "val" else "more data or a smaller --val-tokens"
            raise SharderError(
                f"The {self.split} split of {self.folder} has {self.num_tokens:,} tokens, and one window needs "
                f"{seq_len + 1:,}. Use a smaller seq_len, or build with {more}."
            )

    def check_index(self, number: int, length: int, noun: str) -> int:
        """The place of a token, document or window, of which there are `length`. Negative ones count from the end."""
        if not -length <= number < length:
            valid = f"{noun}s 0 to {length - 1:,}" if length else f"no {noun}s"
            raise RangeError(f"There is no {noun} {number:,}: the {self.split} split of {self.folder} has {valid}.")
        return number % length

    def check_unchanged(self, at: int) -> None:
        """A map shows neither that its file has been replaced, nor that someone has written into it."""
        if at not in self._maps:
            return
        stamp = files.stamp(self._paths[at])
        if stamp is None and not self.is_under_budget:  # the map still has the right tokens
            if ledger.exists(self.folder) and self.is_outdated():
                self.reload_manifest()
        elif stamp != self._trusted[at]:
            self._maps.pop(at, None)
            self._map(at)

    def admit(self, at: int) -> None:
        """Take the file that is there now, which a builder may have made again, unless it was changed after that.

        A builder gives a shard and its index the same time, so only a shard with another time needs to be hashed.
        """
        self._maps.pop(at, None)
        stamp = files.stamp(self._paths[at])
        index_stamp = files.stamp(self.folder / index.name(self.numbers[at]))
        if stamp and index_stamp and stamp.mtime_ns == index_stamp.mtime_ns:
            self._trusted[at] = stamp
        else:
            self._trusted[at] = self._hashed.get(at)

    @contextmanager
    def _open_checked(self, at: int) -> Iterator[tuple[BufferedReader, int]]:
        """The file, and the offset of its first token."""
        path = self.path(at)
        try:
            with path.open("rb") as file:
                offset = layout.first_token_offset(file, self.manifest, self.shards[at])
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
            self.reload_manifest()
            raise DamagedError(f"{path} {flaw}. {self.manifest.remedy(self.folder)}") from None
        except OSError as error:
            raise SharderError(f"Cannot read {path}: {error.strerror}.") from error

    def absence(self, at: int, path: Path) -> SharderError:
        """The error for a shard or index that is not there."""
        self.reload_manifest()
        if self.manifest.shards[self.numbers[at]].evicted:
            return EvictedError(
                f"{self.path(at)} was evicted to stay within --max-disk, and a Loader makes it again when it needs "
                "it. To have every shard, run the build command without --max-disk."
            )
        expected = ""
        if path == self.path(at):
            expected = f": expected {layout.shard_bytes(self.manifest, self.shards[at].tokens):,} bytes, found no file"
        return DamagedError(f"{path} is missing{expected}. {self.manifest.remedy(self.folder)}")

    # Reading

    def _map(self, at: int) -> tuple[mmap.mmap, int]:
        with self._open_checked(at) as (file, offset):
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self.random_access and hasattr(mmap, "MADV_RANDOM"):  # else each window read from disk drags megabytes along
            memory.madvise(mmap.MADV_RANDOM)
        if len(self._maps) >= self.max_maps:
            self._maps.pop(list(self._maps)[0], None)  # noqa: RUF015 (a copy, as other threads may be reading too)
        self._maps[at] = memory, offset
        return memory, offset

    def close_maps(self) -> None:
        self._maps.clear()  # which unmaps them, since nothing else refers to them

    def _read_bytes(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            at = self.shard_at(start)
            memory, offset = self._maps.get(at) or self._map(at)
            end = min(stop, self.starts[at + 1])
            offset += (start - self.starts[at]) * self.dtype.itemsize
            parts.append(memory[offset : offset + (end - start) * self.dtype.itemsize])
            start = end
        return b"".join(parts)

    def read(self, start: int, stop: int) -> TokenArray:
        self.check_unchanged(self.shard_at(start))
        return np.frombuffer(self._read_bytes(start, stop), self.dtype).copy()

    def read_unmapped(self, tokens: range) -> TokenArray:
        """For a pass over everything, where the pages of a map would count as the process's memory."""
        ids = np.empty(len(tokens), self.dtype)
        start = tokens.start
        while start < tokens.stop:
            at = self.shard_at(start)
            part = ids[start - tokens.start : self.starts[at + 1] - tokens.start]
            with self._open_checked(at) as (file, offset):
                file.seek(offset + (start - self.starts[at]) * self.dtype.itemsize)
                if file.readinto(part.data) != part.nbytes:
                    raise ValueError("shrank while it was being read")
            start += len(part)
        return ids

    def read_each(self, pieces: Sequence[Sequence[int]]) -> list[bytes]:
        """Each piece's inputs and the one token after them. A piece is a first token and a number of inputs.

        This is the loader's inner loop, which is why it repeats `_read_bytes`.
        """
        self.check_unchanged(self.shard_at(pieces[0][0]))  # one a batch, since each takes a system call
        shard_starts, maps, token_bytes = self.starts, self._maps, self.dtype.itemsize
        found = []
        for start, num_inputs in pieces:
            at = bisect_right(shard_starts, start) - 1
            memory, offset = maps.get(at) or self._map(at)
            offset += (start - shard_starts[at]) * token_bytes
            num_bytes = (num_inputs + 1) * token_bytes
            tokens = memory[offset : offset + num_bytes]
            if len(tokens) < num_bytes:  # it goes on in the next shard
                tokens = self._read_bytes(start, start + num_inputs + 1)
            found.append(tokens)
        return found
