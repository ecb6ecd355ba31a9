"""The storage interface: list files, find one, read a range of it, and put files.

A storage is a folder on this disk, at an https address, on the Hub or in a bucket. Source files, push and pull all go
through this interface. addresses.py opens a storage.

A bucket or a path changes one file at a time, and not every store can refuse a put whose name is taken. So a push
first leaves a *claim*, a small file of the names and hashes that it will write, and then reads all other claims. Of
two pushes, at least the later one sees the other's claim. A claim is deleted once the manifest lists its files, so a
push that sees no claim sees those files.
"""

import hashlib
import json
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sharder.errors import SharderError
from sharder.format.manifest import PRIVATE_FOLDER
from sharder.format.recipe import SourceFile
from sharder.storage.errors import ChangedError
from sharder.storage.files import RANGE_BYTES, SHA256, File, Reader

# One version of a file in a storage. Its digest, or on a path its time, changes whenever its bytes do.
Entry = SourceFile

CLAIMS = f"{PRIVATE_FOLDER}/claims"
_MOST_CLAIM_BYTES = 1_000_000


class Storage(ABC):
    """A folder of files. Names are relative to that folder, with forward slashes.

    Any thread may use a storage. It can be pickled, as can its open files, and then connects again where it arrives.
    """

    url: str  # never holds a secret
    is_remote = False  # whether reading is a download

    @abstractmethod
    def listing(self, folder: str = "", recursive: bool = True) -> list[Entry]:
        """List the files in that folder, sorted by name. A folder that does not exist has no files."""

    @abstractmethod
    def find(self, name: str) -> Entry | None:
        """Return the entry of one file, or None if there is no such file."""

    @abstractmethod
    def open(self, entry: Entry) -> File:
        """Open a file without making a request. Reading raises ChangedError if the file is no longer that entry."""

    @property
    def commit(self) -> str | None:
        """The commit that is shown, for a storage that has commits."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Show the newest files from now on. Only the Hub needs this, because it otherwise stays at one commit."""

    def close(self) -> None:  # noqa: B027
        """Close the connections, and cancel the downloads that are running."""

    def bytes_received(self) -> int:
        """Return how many bytes of files this process has downloaded from the storage."""
        return 0

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def refuse_if_same_file(self, name: str, path: Path) -> None:  # noqa: B027
        """Raise if the file `name` is `path` itself, so that deleting `path` would leave no copy."""

    def holds(self, name: str, sha256: str) -> bool | None:
        """Return whether that file has that hash, or None if there is no such file."""
        entry = self.find(name)
        return None if entry is None else self.has_hash(entry, sha256)

    def has_hash(self, entry: Entry, sha256: str) -> bool:
        """Return whether a file has that hash. The file is read if its hash is not known yet."""
        if self.known_hash(entry) is None:
            digest, reader = hashlib.sha256(), Reader(self.open(entry))
            while block := reader.read(RANGE_BYTES):
                digest.update(block)
            self.note_hash(entry, digest.hexdigest())
        return self.known_hash(entry) == sha256

    def known_hash(self, entry: Entry) -> str | None:
        """Return a file's SHA-256 if the listing gives it, or if it has been noted."""
        if entry.digest.startswith(SHA256):
            return entry.digest.removeprefix(SHA256)
        return self._hashes.get(entry)

    def note_hash(self, entry: Entry, sha256: str) -> None:
        self._hashes[entry] = sha256

    @cached_property
    def _hashes(self) -> dict[Entry, str]:
        return {}


@dataclass(frozen=True)
class Upload:
    name: str
    path: Path
    sha256: str


class SentBytes:
    """Reports how far an upload has come. Bytes that are sent again after a failure are not reported twice."""

    def __init__(self, uploads: Sequence[Upload], on_sent: Callable[[int], None]) -> None:
        self.total = sum(upload.path.stat().st_size for upload in uploads)
        self.count = 0
        self._on_sent = on_sent
        self._lock = threading.Lock()

    def reach(self, count: int) -> None:
        with self._lock:
            if (num_new := min(count, self.total) - self.count) > 0:
                self.count += num_new
                self._on_sent(num_new)

    def finish(self) -> None:
        self.reach(self.total)


@dataclass(frozen=True)
class Publication:
    """One step of a push: some files, and then the manifest that lists them."""

    uploads: Sequence[Upload]
    manifest: bytes
    before: Entry | None  # the manifest that it replaces
    card: str  # a README, for a service that shows one


class OvertakenError(SharderError):
    """Another push has changed the remote since it was looked at. Nothing was replaced."""


class WritableStorage(Storage):
    """A storage that `push` can write to."""

    most_shards: int | None = None

    def prepare(self, is_public: bool) -> None:
        """Create the folder or repository if it does not exist."""
        if is_public:
            raise SharderError(f"--public is for a new repository on the Hub. Leave it out for {self.url}.")

    def wait_for_turn(self, is_cancelled: Callable[[], bool]) -> None:
        """Wait until the service allows another `publish`."""

    @abstractmethod
    @contextmanager
    def claiming(self, hashes: Mapping[str, str]) -> Iterator[None]:
        """Reserve those names for those hashes while the block runs. Raises if another push is writing other data.

        What was seen of the storage before the block may be out of date, so the caller must look again inside it.
        """

    @abstractmethod
    def publish(self, publication: Publication, on_sent: Callable[[int], None]) -> None:
        """Put the files and then the manifest. `on_sent` is given the number of new bytes as the files are sent.

        Raises OvertakenError if another push has replaced the manifest.
        """


class FileByFileStorage(WritableStorage):
    """A storage that is written file by file, without commits: a bucket or a path."""

    _has_sent = False  # whether an upload has begun under the present claim

    @abstractmethod
    def _put(self, upload: Upload, sent: SentBytes) -> None:
        """Put one file. It must appear whole or not at all."""

    @abstractmethod
    def _put_claim(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def _put_manifest(self, data: bytes, before: Entry | None) -> None: ...

    @abstractmethod
    def _delete_claim(self, name: str) -> None: ...

    @contextmanager
    def claiming(self, hashes: Mapping[str, str]) -> Iterator[None]:
        own = f"{CLAIMS}/{uuid.uuid4().hex}.json"
        self._put_claim(own, json.dumps(dict(hashes)).encode())
        self._has_sent = False
        try:
            claims = dict(self._claims())
            for name, theirs in claims.items():
                if any(hashes.get(key, sha256) != sha256 for key, sha256 in theirs.items()):
                    raise SharderError(
                        f"Other data is being pushed to {self.url}, or was until that push was stopped. Push to "
                        f"another address. If no push runs and those files are not needed, delete them and {name}."
                    )
            yield
        except Exception:
            if not self._has_sent:  # or else a file may still be on its way
                with suppress(SharderError):
                    self._delete_claim(own)
            raise
        for name, theirs in (claims | {own: {}}).items():
            if theirs.keys() <= hashes.keys():  # its own, and those that stopped pushes of these files have left
                self._delete_claim(name)

    def _claims(self) -> Iterator[tuple[str, dict[str, str]]]:
        for entry in self.listing(CLAIMS):
            # A claim that is gone has been fulfilled. If one is only partly written, its push will still read ours.
            with suppress(ChangedError, ValueError):
                content = json.loads(self.open(entry).read(0, min(entry.size, _MOST_CLAIM_BYTES)))
                if isinstance(content, dict):
                    yield entry.path, content

    def publish(self, publication: Publication, on_sent: Callable[[int], None]) -> None:
        self._has_sent = True
        for upload in publication.uploads:
            self._put(upload, sent := SentBytes([upload], on_sent))
            if not self.holds(upload.name, upload.sha256):
                raise SharderError(f"{self.url_of(upload.name)} is not what was just sent there. Check the store.")
            sent.finish()
        self._put_manifest(publication.manifest, publication.before)
