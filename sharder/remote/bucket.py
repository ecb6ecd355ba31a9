"""A remote in a bucket of S3 or a store like it, of GCS, or of Azure."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sharder.folder.ledger import MANIFEST
from sharder.remote.bucket_client import AbsentError, BucketClient, PreconditionError, UnsupportedError
from sharder.remote.patience import TransientError
from sharder.remote.ranges import ChangedError, Ranges, RemoteFile
from sharder.remote.remote import Entry, OvertakenError, Upload
from sharder.remote.storage import Fetching, File
from sharder.remote.store import Store

if TYPE_CHECKING:
    from obstore import PutMode

_ETAG = "etag:"
_HASH_ATTRIBUTE = "sha256"
_BLOCK_BYTES = 1 << 18
_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 8


class _BucketRanges(Ranges):
    """Reads ranges of a bucket's objects, each pinned by its ETag."""

    def __init__(self, url: str, fetching: Fetching) -> None:
        self.client = BucketClient(url, fetching.patient)
        super().__init__(self.client.patience, fetching)
        self._url = url

    def __reduce__(self) -> tuple[type, tuple[str, Fetching]]:
        """Sent to another machine, as it is with each file, it uses that machine's keys."""
        return _BucketRanges, (self._url, self.fetching_of_copy)

    def _blocks(self, file: RemoteFile, wanted: range) -> Iterator[bytes]:
        key, num_left = file.url.removeprefix(f"{self.client.name}/"), len(wanted)
        try:
            with self.client.explaining() as store:
                answer = store.get(key, options={"range": (wanted.start, wanted.stop)})
                if (_version_of(answer.meta), answer.meta["size"]) != (file.version, file.size):
                    raise ChangedError(file.name)
                for block in map(bytes, answer.stream(_BLOCK_BYTES)):
                    num_left -= len(block)
                    self._link.bytes_received += len(block)
                    yield block
        except AbsentError:
            raise ChangedError(file.name) from None
        except Exception:
            self._raise_if_shorter(key, file)
            raise
        if num_left:
            raise TransientError(self.client.name, "the answer was cut short")

    def _raise_if_shorter(self, key: str, file: RemoteFile) -> None:
        """A range beyond an object's end is refused before its version is seen."""
        size = file.size
        with suppress(Exception):
            size = self.client.store.head(key)["size"]
        if size != file.size:
            raise ChangedError(file.name) from None


def _version_of(meta: Mapping[str, Any]) -> str:
    return _ETAG + (meta["e_tag"] or "").strip('"')


class BucketRemote(Store):
    """A prefix in S3 or a store like it, GCS or Azure."""

    def __init__(self, url: str, fetching: Fetching) -> None:
        super().__init__(url)
        self._ranges = _BucketRanges(url, fetching)
        self._client = self._ranges.client

    def __reduce__(self) -> tuple[type, tuple[str, Fetching]]:
        return BucketRemote, (self.url, self._ranges.fetching_of_copy)

    def _key(self, name: str) -> str:
        return self.url_of(name).removeprefix(self._client.name).removeprefix("/")

    def find(self, name: str) -> Entry | None:
        try:
            answer = self._client.call(lambda store: store.get(self._key(name), options={"head": True}))
        except AbsentError:
            return None
        entry = Entry(name, answer.meta["size"], _version_of(answer.meta))
        if sha256 := answer.attributes.get(_HASH_ATTRIBUTE):  # which a push has left. Any other put drops it
            self.note_hash(entry, sha256)
        return entry

    def listing(self, folder: str = "") -> list[Entry]:
        start = f"{self._key('')}/".removeprefix("/")
        found = self._client.call(lambda store: store.list(self._key(folder) or None, chunk_size=1000).collect())
        entries = [Entry(meta["path"].removeprefix(start), meta["size"], _version_of(meta)) for meta in found]
        return sorted((entry for entry in entries if entry.size), key=lambda entry: entry.path)  # a folder has no bytes

    def open(self, entry: Entry) -> File:
        return RemoteFile(self.url_of(entry.path), self.url_of(entry.path), entry.size, self._ranges, entry.digest)

    def bytes_received(self) -> int:
        return self._ranges.bytes_received()

    def close(self) -> None:
        self._client.patience.cancel()

    def _put(self, upload: Upload) -> None:
        key, attributes = self._key(upload.name), {_HASH_ATTRIBUTE: upload.sha256}
        self._client.call(
            lambda store: store.put(
                key, upload.path, attributes=attributes, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )
        )

    def _put_claim(self, name: str, data: bytes) -> None:
        self._client.call(lambda store: store.put(self._key(name), data))

    def _put_manifest(self, data: bytes, before: Entry | None) -> None:
        """Where the store has no conditions, two pushes of the same data may leave the shorter one's manifest."""
        key = self._key(MANIFEST)
        try:
            now = self._client.call(lambda store: store.head(key))
        except AbsentError:
            now = None
        if (now and _version_of(now)) != (before and before.digest):
            raise OvertakenError(self.url)
        mode: PutMode = "create"
        if now:  # GCS goes by the version, and the others by the ETag
            mode = {"e_tag": now["e_tag"], "version": now["version"]} if now["version"] else {"e_tag": now["e_tag"]}
        try:
            self._client.call(lambda store: store.put(key, data, mode=mode))
        except PreconditionError:
            raise OvertakenError(self.url) from None
        except UnsupportedError:
            self._client.call(lambda store: store.put(key, data))

    def _delete_claim(self, name: str) -> None:
        """Keys that may not delete leave it, where it does no harm."""
        with suppress(Exception):
            self._client.call(lambda store: store.delete(self._key(name)))
