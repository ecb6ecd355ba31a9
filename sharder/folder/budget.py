"""What the loaders of a --max-disk folder and its builder agree on: what fits, and who needs which shards.

Each loader keeps a lease, a small file beside a lock that the system frees when the loader dies. A loader writes its
lease and then reads the manifest; the builder marks a shard evicted and then reads the leases. So one of the two
always sees the other, and no shard is deleted under a loader.
"""

import json
import os
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from sharder.folder import files, index, layout, records
from sharder.folder.lock import is_held
from sharder.folder.manifest import Manifest

LOG = f"{files.PRIVATE}/builder.log"
MAX_LOG_BYTES = 4000
SLACK_BYTES = 100_000  # folders, leases, the log, and the manifest's growth during one shard
_LEASES = f"{files.PRIVATE}/leases"
_RECORD_BYTES = 560  # a shard's line in the manifest


def on_disk(num_bytes: int) -> int:
    return -(-num_bytes // 4096) * 4096


def shard_cost(manifest: Manifest, num_tokens: int, num_documents: int | None = None) -> int:
    """The disk that a shard and its index take."""
    if num_documents is None:
        num_documents = int(1.25 * num_tokens * (manifest.estimated_documents or 0) / (manifest.estimated_tokens or 1))
    return on_disk(layout.shard_bytes(manifest, num_tokens)) + on_disk(index.size(num_documents))


def smallest(manifest: Manifest, tokenizer_bytes: int, group_size: int = 1) -> int:
    """The budget that holds validation, the group being read and the next. Saving the manifest needs it twice."""
    num_shards = min(manifest.max_shards or 2**62, 2 + (manifest.estimated_tokens or 0) // manifest.shard_size)
    manifest_bytes = 2000 + len(records.dumps(manifest.recipe)) + _RECORD_BYTES * num_shards
    capacities = [layout.slot(manifest, number).capacity for number in range(layout.num_val_shards(manifest))]
    shards = sum(shard_cost(manifest, each) for each in capacities) + 2 * group_size * shard_cost(
        manifest, manifest.shard_size
    )
    return shards + on_disk(tokenizer_bytes) + 2 * on_disk(manifest_bytes) + SLACK_BYTES


@dataclass(frozen=True)
class Needs:
    """Shards by their number in the manifest."""

    held: tuple[int, ...] = ()  # being read
    awaited: tuple[int, ...] = ()
    ahead: tuple[int, ...] = ()  # in the order in which they will be needed
    since_ns: int = 0  # those who wait are served in turn


class Lease:
    def __init__(self, folder: Path) -> None:
        (folder / _LEASES).mkdir(parents=True, exist_ok=True)
        self._path = folder / _LEASES / f"{uuid.uuid4().hex}.json"
        lock = FileLock(self._path.with_suffix(".lock"), thread_local=False)
        lock.acquire()
        weakref.finalize(self, _end, self._path, lock, os.getpid())

    def write(self, needs: Needs) -> None:
        draft = self._path.with_suffix(".draft")
        draft.write_text(records.dumps(needs))
        files.patiently(lambda: draft.replace(self._path))


def _end(path: Path, lock: FileLock | None = None, owner: int | None = None) -> None:
    if owner in (None, os.getpid()):  # not in a forked child
        if lock:
            lock.release()
        for suffix in (".json", ".draft", ".lock"):
            with suppress(OSError):
                path.with_suffix(suffix).unlink()


def live_needs(folder: Path) -> list[Needs]:
    found = []
    for path in (folder / _LEASES).glob("*.json"):
        with suppress(FileNotFoundError):
            if is_held(path.with_suffix(".lock")):
                found.append(records.load(Needs, json.loads(files.patiently(path.read_bytes))))
            else:
                _end(path)
    return sorted(found, key=lambda needs: needs.since_ns)
