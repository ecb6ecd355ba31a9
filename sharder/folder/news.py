"""What has last happened to a manifest under a budget, in a few kB, so that its loaders need not parse it again.

It is only a cache. It names the manifest that it describes, and whoever finds that it does not fit reads the manifest.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from sharder.folder import files, records
from sharder.folder.files import Stamp
from sharder.folder.manifest import Manifest, Shard, Status

_NAME = f"{files.PRIVATE}/news"
_NUM_RECENT_SHARDS = 16


@dataclass(frozen=True)
class _News:
    manifest_stamp: tuple[int, ...]
    status: Status
    max_shards: int | None
    max_disk: int | None
    num_shards: int
    digest: str  # of all their hashes
    recent: list[Shard]


def _hashes_of(shards: list[Shard]) -> bytes:
    return "".join(shard.sha256 for shard in shards).encode()


def write(folder: Path, manifest: Manifest, manifest_stamp: Stamp) -> None:
    news = _News(
        manifest_stamp,
        manifest.status,
        manifest.max_shards,
        manifest.max_disk,
        num_shards=len(manifest.shards),
        digest=hashlib.sha256(_hashes_of(manifest.shards)).hexdigest(),
        recent=manifest.shards[-_NUM_RECENT_SHARDS:],
    )
    draft = files.draft_path(folder)
    draft.write_text(records.dumps(news))
    files.retry_while_in_use(lambda: draft.replace(folder / _NAME))


class NewsReader:
    """Keeps one loader's manifest up to date, but for which shards are evicted: a loader goes by the files for that."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._digest = hashlib.sha256()
        self._num_digested = 0

    def update(self, manifest: Manifest, manifest_stamp: Stamp | None) -> bool:
        """Returns False, and changes nothing, unless the news is of the file with that stamp and goes on from here."""
        try:
            news = records.load(_News, json.loads(self._path.read_bytes()))
        except (OSError, ValueError):
            return False
        if manifest_stamp != news.manifest_stamp:
            return False
        num_new = news.num_shards - len(manifest.shards)
        if not 0 <= num_new <= len(news.recent):
            return False
        new_shards = news.recent[len(news.recent) - num_new :]
        if self._digest_with(manifest, new_shards) != news.digest:
            return False
        manifest.shards += new_shards
        manifest.status = news.status
        manifest.max_shards = news.max_shards
        manifest.max_disk = news.max_disk
        return True

    def _digest_with(self, manifest: Manifest, new_shards: list[Shard]) -> str:
        self._digest.update(_hashes_of(manifest.shards[self._num_digested :]))
        self._num_digested = len(manifest.shards)
        digest = self._digest.copy()
        digest.update(_hashes_of(new_shards))
        return digest.hexdigest()
