"""A storage in a bucket: S3 or a store like it, GCS, or Azure."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sharder.folder.ledger import MANIFEST
from sharder.remote.bucket_client import BucketClient
from sharder.remote.bucket_upload import BucketUploader
from sharder.remote.failures import ChangedError, ConflictError, MissingError, TransientError, UnsupportedError
from sharder.remote.ranges import NetworkStorage, RemoteFile
from sharder.remote.remote import Entry, OvertakenError, SentBytes, Upload
from sharder.remote.storage import Fetching, File
from sharder.remote.store import Store

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

_ETAG = "etag:"
_HASH_ATTRIBUTE = "sha256"
_BLOCK_BYTES = 1 << 18


def _version_of(meta: Mapping[str, Any]) -> str:
    return _ETAG + (meta["e_tag"] or "").strip('"')


def _condition(meta: "ObjectMeta | None", is_bare: bool) -> "PutMode":
    """Return the condition that the object is still that one, or is still absent."""
    if meta is None:
        return "create"
    etag = (meta["e_tag"] or "").strip('"') if is_bare else meta["e_tag"]
    # GCS goes by the version, and the others by the ETag.
    return {"e_tag": etag, "version": meta["version"]} if meta["version"] else {"e_tag": etag}


class BucketRemote(NetworkStorage, Store):
    """A prefix in a bucket. Each object is pinned by its ETag. A copy on another machine uses that machine's keys."""

    def __init__(self, url: str, fetching: Fetching) -> None:
        self._client = BucketClient(url, fetching.waits_for_network)
        super().__init__(url, fetching, self._client.retry)
        self._uploader = BucketUploader(self._client)
        self._needs_bare_etag = False

    def _key(self, name: str) -> str:
        return self.url_of(name).removeprefix(self._client.name).removeprefix("/")

    def find(self, name: str) -> Entry | None:
        key = self._key(name)
        try:
            answer = self._client.call(key, lambda store: store.get(key, options={"head": True}))
        except MissingError:
            return None
        entry = Entry(name, answer.meta["size"], _version_of(answer.meta))
        if sha256 := answer.attributes.get(_HASH_ATTRIBUTE):  # a push sets this, and any other put drops it
            self.note_hash(entry, sha256)
        return entry

    def listing(self, folder: str = "", recursive: bool = True) -> list[Entry]:
        key, start = self._key(folder), f"{self._key('')}/".removeprefix("/")
        if recursive:
            found = self._client.call(key, lambda store: store.list(key or None, chunk_size=1000).collect())
        else:
            found = self._client.call(key, lambda store: store.list_with_delimiter(key or None)["objects"])
        entries = [Entry(meta["path"].removeprefix(start), meta["size"], _version_of(meta)) for meta in found]
        return sorted((entry for entry in entries if entry.size), key=lambda entry: entry.path)  # a folder has no bytes

    def open(self, entry: Entry) -> File:
        return RemoteFile(self.url_of(entry.path), self.url_of(entry.path), entry.size, self, entry.digest)

    def _blocks(self, file: RemoteFile, wanted: range) -> Iterator[bytes]:
        key, num_left = file.url.removeprefix(f"{self._client.name}/"), len(wanted)
        try:
            with self._client.explaining(key):
                answer = self._client.store.get(key, options={"range": (wanted.start, wanted.stop)})
                if (_version_of(answer.meta), answer.meta["size"]) != (file.version, file.size):
                    raise ChangedError(file.name)
                for block in map(bytes, answer.stream(_BLOCK_BYTES)):
                    num_left -= len(block)
                    self._link.bytes_received += len(block)
                    yield block
        except MissingError:
            raise ChangedError(file.name) from None
        except Exception:
            self._raise_if_resized(key, file)
            raise
        if num_left:
            raise TransientError(self._client.name, "the answer was cut short")

    def _raise_if_resized(self, key: str, file: RemoteFile) -> None:
        """Check the object's size. A range beyond its end is refused, and that answer shows no ETag."""
        size = file.size
        with suppress(Exception):
            size = self._client.store.head(key)["size"]
        if size != file.size:
            raise ChangedError(file.name) from None

    def _put(self, upload: Upload, sent: SentBytes) -> None:
        self._uploader.put(self._key(upload.name), upload.path, {_HASH_ATTRIBUTE: upload.sha256}, sent)

    def _put_claim(self, name: str, data: bytes) -> None:
        self._client.call(self._key(name), lambda store: store.put(self._key(name), data))

    def _put_manifest(self, data: bytes, before: Entry | None) -> None:
        """Replace the manifest, on the condition that no other push has replaced it.

        Stores that run Ceph refuse an ETag in quotes, even the right ETag. So if the condition is refused although the
        manifest has not changed, it is tried in the other form.
        """
        for is_bare in (self._needs_bare_etag, not self._needs_bare_etag):
            with suppress(ConflictError):
                self._put_manifest_if(data, _condition(self._unchanged_manifest(before), is_bare))
                self._needs_bare_etag = is_bare and before is not None
                return
        raise OvertakenError(self.url)

    def _unchanged_manifest(self, before: Entry | None) -> "ObjectMeta | None":
        try:
            now = self._client.call(self._key(MANIFEST), lambda store: store.head(self._key(MANIFEST)))
        except MissingError:
            now = None
        if (now and _version_of(now)) != (before and before.digest):
            raise OvertakenError(self.url)
        return now

    def _put_manifest_if(self, data: bytes, condition: "PutMode") -> None:
        key = self._key(MANIFEST)
        try:
            self._client.call(key, lambda store: store.put(key, data, mode=condition), len(data))
        except UnsupportedError:  # on such a store, two pushes of the same data may leave the shorter manifest
            self._client.call(key, lambda store: store.put(key, data, use_multipart=False), len(data))

    def _delete_claim(self, name: str) -> None:
        """Try to delete a claim. If the keys may not delete, it stays and does no harm."""
        with suppress(Exception):
            self._client.call(self._key(name), lambda store: store.delete(self._key(name)))
