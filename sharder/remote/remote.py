"""The storage interface: list files, find one, read a range of it, and put files.

A storage is a folder on this disk, at an https address, on the Hub or in a bucket. Source files, push and pull all go
through this interface.
"""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder.recipe import SourceFile
from sharder.remote.checksum import SHA256
from sharder.remote.read_ahead import Reader
from sharder.remote.storage import RANGE_BYTES, File

# One version of a file in a storage. Its digest, or on a path its time, changes whenever its bytes do.
Entry = SourceFile


class Remote(ABC):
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


class WritableRemote(Remote):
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
    def publish(self, news: Publication, on_sent: Callable[[int], None]) -> None:
        """Put the files and then the manifest. `on_sent` is given the number of new bytes as the files are sent.

        Raises OvertakenError if another push has replaced the manifest.
        """
