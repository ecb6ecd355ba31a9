"""A split's shards as one token stream. Reads return copies."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sharder.cache.presence import is_being_built
from sharder.cache.shard_files import ShardFiles
from sharder.errors import RangeError, SharderError
from sharder.folder import layout
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest, Shard
from sharder.options import choice
from sharder.paths import parse_path
from sharder.units import plural

TokenArray = NDArray[np.unsignedinteger]


def parse_split(split: str) -> str:
    return choice(split, "split", ("train", "val"))


def open_stream(
    path: str | os.PathLike[str], split: str | None, follows_build: bool = False, verify: bool = True
) -> "Stream":
    """Open a split, and check its sizes. With `follows_build`, shards may be missing while a build remakes them."""
    ledger = Ledger.load(parse_path(path, "the folder").absolute())
    ledger.refuse_if_distrusted()
    stream = Stream(ledger, split and parse_split(split), verify)
    stream.files.check_sizes(may_lack_shards=follows_build and bool(stream.files.absent) and is_being_built(ledger))
    return stream


class Stream:
    """The tokens of one split, or with no split of all shards. `at` is a shard's place in it, counted from 0."""

    def __init__(self, ledger: Ledger, split: str | None, verify: bool = True) -> None:
        self.ledger = ledger
        self.folder = ledger.folder
        self.files = files = ShardFiles(ledger, split, verify)
        self.split = files.split
        self.shards, self.numbers, self.starts = files.shards, files.numbers, files.starts  # which grow with a build
        self.dtype = layout.token_dtype(ledger.manifest)
        self._digests: dict[int, str] = {}

    @property
    def manifest(self) -> Manifest:
        return self.ledger.manifest

    @property
    def num_tokens(self) -> int:
        return self.starts[-1]

    @property
    def is_unfinished(self) -> bool:
        """Whether the build was asked for more shards of this split than it has made."""
        if self.ledger.is_finished:
            return False
        if self.split == "val":
            return len(self.shards) < layout.num_val_shards(self.manifest)
        return True

    def unfinished_error(self) -> SharderError:
        """Return the error for a reader that would mistake the shards made so far for the whole split."""
        ledger = self.ledger
        num_shards = len(self.manifest.shards)
        so_far = f"it has only the first {plural(num_shards, 'shard')}"
        if self.split != "val" and ledger.max_disk:
            keep = f"\n{ledger.how_to_end_here}" if num_shards else ""
            return SharderError(
                f"{self.folder} is kept within --max-disk, and {so_far}. To have all, run the "
                f"{ledger.command} command without --max-disk.{keep}"
            )
        if is_being_built(ledger):
            return SharderError(
                f"{self.folder} is still being built, and {so_far}. Wait for the build to end; or follow it with a "
                "Loader that has shuffle_group."
            )
        follow = ""
        if ledger.pulled and self.split == "train":
            follow = " A Loader that has shuffle_group downloads the rest as it trains."
        return SharderError(
            f"The {ledger.command} of {self.folder} ended early, and {so_far}.{follow}\n{ledger.how_to_finish}"
        )

    def known_delimiter(self) -> int:
        if self.manifest.delimiter is None:
            raise SharderError(
                f"The delimiter of {self.folder} is unknown. Run `sharder adopt` on it with --delimiter."
            )
        return self.manifest.delimiter

    def likely_tokens(self, limit: int | None) -> int:
        """Estimate the final length of a split that is still being made, and will have at most `limit` shards."""
        manifest = self.manifest
        likely = manifest.val_tokens
        if self.split == "train":
            likely = (manifest.estimated_tokens or 0) - manifest.val_tokens
        if limit is not None:
            likely = min(likely, limit * manifest.shard_size)
        return max(likely, self.num_tokens)

    def shard_at(self, token: int) -> int:
        return bisect_right(self.starts, token) - 1

    def shards_under(self, tokens: range) -> range:
        return range(self.shard_at(tokens.start), self.shard_at(tokens.stop - 1) + 1)

    def by_shard(self, tokens: range) -> Iterator[tuple[int, range]]:
        """Yield each shard that holds some of these tokens, with its part of them."""
        for at in self.shards_under(tokens):
            if part := range(max(tokens.start, self.starts[at]), min(tokens.stop, self.starts[at + 1])):
                yield at, part

    def digest(self, num_shards: int) -> str:
        """Return a digest of the first shards' hashes."""
        num_shards = min(num_shards, len(self.shards))
        if num_shards not in self._digests:
            hashes = "".join(shard.sha256 for shard in self.shards[:num_shards])
            self._digests[num_shards] = hashlib.sha256(hashes.encode()).hexdigest()[:16]
        return self._digests[num_shards]

    @property
    def shards_on_disk(self) -> list[Shard]:
        return [shard for at, shard in enumerate(self.shards) if at not in self.files.absent]

    def runs_on_disk(self) -> list[range]:
        """Return the runs of consecutive shards that are not evicted."""
        gaps = [-1, *sorted(self.files.absent), len(self.shards)]
        return [range(before + 1, after) for before, after in pairwise(gaps) if before + 1 < after]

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
        """Check the number of a token, document or window, and return it. Negative ones count from the end."""
        if not -length <= number < length:
            valid = f"{noun}s 0 to {length - 1:,}" if length else f"no {noun}s"
            raise RangeError(f"There is no {noun} {number:,}: the {self.split} split of {self.folder} has {valid}.")
        return number % length

    def _read_bytes(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            at = self.shard_at(start)
            self.files.check_unchanged(at)
            memory, offset, _ = self.files.maps.get(at) or self.files.map(at)
            end = min(stop, self.starts[at + 1])
            offset += (start - self.starts[at]) * self.dtype.itemsize
            parts.append(memory[offset : offset + (end - start) * self.dtype.itemsize])
            start = end
        return b"".join(parts)

    def read(self, start: int, stop: int) -> TokenArray:
        return np.frombuffer(self._read_bytes(start, stop), self.dtype).copy()

    def read_unmapped(self, tokens: range) -> TokenArray:
        """Read without a map. In a pass over everything, mapped pages would count as the process's memory."""
        ids = np.empty(len(tokens), self.dtype)
        for at, part in self.by_shard(tokens):
            target = ids[part.start - tokens.start : part.stop - tokens.start]
            with self.files.opened(at) as (file, offset):
                file.seek(offset + (part.start - self.starts[at]) * self.dtype.itemsize)
                if file.readinto(target.data) != target.nbytes:
                    raise ValueError("shrank while it was being read")
        return ids

    def read_each(self, pieces: Sequence[Sequence[int]]) -> list[bytes]:
        """Read each piece's inputs and the one token after them. A piece is a first token and a number of inputs.

        This is the loader's inner loop, which is why it repeats `_read_bytes`.
        """
        shard_starts, maps, token_bytes = self.starts, self.files.maps, self.dtype.itemsize
        places = [bisect_right(shard_starts, start) - 1 for start, _ in pieces]
        for at in set(places):
            self.files.check_unchanged(at)
        found = []
        for at, (start, num_inputs) in zip(places, pieces, strict=True):
            memory, offset, _ = maps.get(at) or self.files.map(at)
            offset += (start - shard_starts[at]) * token_bytes
            num_bytes = (num_inputs + 1) * token_bytes
            tokens = memory[offset : offset + num_bytes]
            if len(tokens) < num_bytes:  # it goes on in the next shard
                tokens = self._read_bytes(start, start + num_inputs + 1)
            found.append(tokens)
        return found
