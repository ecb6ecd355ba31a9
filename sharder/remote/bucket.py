"""A remote in a bucket of S3 or a store like it, of GCS, or of Azure."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sharder.folder.ledger import MANIFEST
from sharder.remote.bucket_client import AbsentError, BucketClient, PreconditionError, UnsupportedError
from sharder.remote.bucket_upload import BucketUploader
from sharder.remote.ranges import ChangedError, Ranges, RemoteFile
from sharder.remote.remote import Entry, OvertakenError, SentBytes, Upload
from sharder.remote.retry import TransientError
from sharder.remote.storage import Fetching, File
from sharder.remote.store import Store

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

_ETAG = "etag:"
_HASH_ATTRIBUTE = "sha256"
_BLOCK_BYTES = 1 << 18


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
            with self.client.explaining():
                answer = self.client.store.get(key, options={"range": (wanted.start, wanted.stop)})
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


def _condition(meta: "ObjectMeta | None", is_bare: bool) -> "PutMode":
    """Return the condition that the object is still that one, or is still absent."""
    if meta is None:
        return "create"
    etag = (meta["e_tag"] or "").strip('"') if is_bare else meta["e_tag"]
    # GCS goes by the version, and the others by the ETag.
    return {"e_tag": etag, "version": meta["version"]} if meta["version"] else {"e_tag": etag}


class BucketRemote(Store):
    """A prefix in S3 or a store like it, GCS or Azure."""

    def __init__(self, url: str, fetching: Fetching) -> None:
        super().__init__(url)
        self._ranges = _BucketRanges(url, fetching)
        self._client = self._ranges.client
        self._uploader = BucketUploader(self._client)
        self._needs_bare_etag = False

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

    def _put(self, upload: Upload, sent: SentBytes) -> None:
        self._uploader.put(self._key(upload.name), upload.path, {_HASH_ATTRIBUTE: upload.sha256}, sent)

    def _put_claim(self, name: str, data: bytes) -> None:
        self._client.call(lambda store: store.put(self._key(name), data))

    def _put_manifest(self, data: bytes, before: Entry | None) -> None:
        """Replace the manifest, on the condition that no other push has replaced it.

        Stores that run Ceph refuse an ETag in quotes, even the right ETag. So if the condition is refused although the
        manifest has not changed, it is tried in the other form.
        """
        for is_bare in (self._needs_bare_etag, not self._needs_bare_etag):
            with suppress(PreconditionError):
                self._put_manifest_if(data, _condition(self._unchanged_manifest(before), is_bare))
                self._needs_bare_etag = is_bare and before is not None
                return
        raise OvertakenError(self.url)

    def _unchanged_manifest(self, before: Entry | None) -> "ObjectMeta | None":
        try:
            now = self._client.call(lambda store: store.head(self._key(MANIFEST)))
        except AbsentError:
            now = None
        if (now and _version_of(now)) != (before and before.digest):
            raise OvertakenError(self.url)
        return now

    def _put_manifest_if(self, data: bytes, condition: "PutMode") -> None:
        key = self._key(MANIFEST)
        try:
            self._client.call(lambda store: store.put(key, data, mode=condition), len(data))
        except UnsupportedError:  # on such a store, two pushes of the same data may leave the shorter manifest
            self._client.call(lambda store: store.put(key, data, use_multipart=False), len(data))

    def _delete_claim(self, name: str) -> None:
        """Keys that may not delete leave it, where it does no harm."""
        with suppress(Exception):
            self._client.call(lambda store: store.delete(self._key(name)))
