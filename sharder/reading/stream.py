"""A split's shards as one token stream, over a bounded number of memory maps. Reads return copies."""

import hashlib
import logging
import mmap
import sys
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharder.errors import DamagedError, SharderError
from sharder.folder import layout, manifests
from sharder.folder.manifest import Manifest

log = logging.getLogger(__name__)


class EvictedError(SharderError):
    """A shard that was deleted to stay within a disk budget."""


def open_file_limit() -> int:
    """Each map holds a file descriptor, and macOS allows a process only 256."""
    if sys.platform == "win32":
        return 256
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if soft < 0 else min(1024, soft // 4)


class Stream:
    """Shards are numbered from 0 within the split here. With no split, it is all of them."""

    def __init__(self, folder: Path, manifest: Manifest, split: str | None, num_shards: int | None = None) -> None:
        self.folder, self.manifest, self.split = folder, manifest, split or "whole"
        everything = list(range(len(manifest.shards)))
        self.numbers = (manifest.numbers(split) if split else everything)[:num_shards]  # in the manifest
        self.shards = [manifest.shards[number] for number in self.numbers]
        self.starts = list(accumulate((shard.tokens for shard in self.shards), initial=0))
        self.dtype = layout.token_dtype(manifest)
        self.max_maps, self.random_access = open_file_limit(), False
        self._maps: dict[int, tuple[mmap.mmap, int]] = {}  # with the offset of the first token

    @property
    def num_tokens(self) -> int:
        return self.starts[-1]

    def digest(self, num_shards: int) -> str:
        return hashlib.sha256("".join(shard.sha256 for shard in self.shards[:num_shards]).encode()).hexdigest()[:16]

    def check(self) -> None:
        """Check every shard's size and header now, and not days into a run."""
        if self.manifest.is_distrusted:
            log.warning("%s may hold wrong token ids. When it was built, %s", self.folder, self.manifest.error)
        for at, shard in enumerate(self.shards):
            try:
                if not shard.evicted:
                    self._open(at, mapped=False)
            except EvictedError:  # a moment ago
                pass
            except DamagedError:  # unless it was evicted and made again since the manifest was read
                self._open(at, mapped=False)

    def _open(self, at: int, mapped: bool = True) -> Any:
        shard = self.shards[at]
        path = self.folder / shard.file
        try:
            with path.open("rb", buffering=0) as file:
                offset = layout.first_token_offset(file, self.manifest, shard)
                if not mapped:
                    return None
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise self.absence(at, path) from None
        except ValueError as error:
            raise DamagedError(f"{path} {error}. {self.manifest.remedy(self.folder)}") from None
        except OSError as error:
            raise SharderError(f"Cannot read {path}: {error.strerror}.") from error
        if self.random_access and hasattr(mmap, "MADV_RANDOM"):  # else each window read from disk drags megabytes along
            memory.madvise(mmap.MADV_RANDOM)
        for oldest in list(self._maps)[:1] if len(self._maps) >= self.max_maps else ():
            self._maps.pop(oldest, None)
        self._maps[at] = memory, offset
        return memory, offset

    def absence(self, at: int, path: Path) -> SharderError:
        """The error for a shard or index that is not there."""
        now = manifests.load(self.folder)
        if any(shard.evicted for shard in now.shards[self.numbers[at] :][:1]):
            return EvictedError(
                f"{self.folder / self.shards[at].file} is not lost: it was evicted to stay within --max-disk. A Loader "
                "makes it again when it needs it. To have every shard, run the build command without --max-disk."
            )
        size = layout.shard_bytes(self.manifest, self.shards[at].tokens)
        expected = f": expected {size:,} bytes, found no file" * (path.name == Path(self.shards[at].file).name)
        return DamagedError(f"{path} is missing{expected}. {self.manifest.remedy(self.folder)}")

    def close(self) -> None:
        self._maps.clear()  # which unmaps them, since nothing else refers to them

    def shard_at(self, token: int) -> int:
        return bisect_right(self.starts, token) - 1

    def _bytes(self, start: int, stop: int) -> bytes:
        parts, width = [], self.dtype.itemsize
        while start < stop:
            at = self.shard_at(start)
            memory, offset = self._maps.get(at) or self._open(at)
            end = min(stop, self.starts[at + 1])
            offset += (start - self.starts[at]) * width
            parts.append(memory[offset : offset + (end - start) * width])
            start = end
        return b"".join(parts)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.frombuffer(self._bytes(start, stop), self.dtype).copy()

    def read_each(self, starts: list[int], length: int) -> list[bytes]:
        """`length` tokens from each start. This is the loader's inner loop."""
        pieces, firsts, maps, width = [], self.starts, self._maps, self.dtype.itemsize
        num_bytes = length * width
        for start in starts:
            at = bisect_right(firsts, start) - 1
            memory, offset = maps.get(at) or self._open(at)
            offset += (start - firsts[at]) * width
            piece = memory[offset : offset + num_bytes]
            pieces.append(piece if len(piece) == num_bytes else self._bytes(start, start + length))
        return pieces
