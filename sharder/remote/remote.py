"""The seam between sharder and a folder that lies elsewhere: list it, read a range, put. locations.py opens one."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder.recipe import SourceFile
from sharder.remote.checksum import SHA256
from sharder.remote.read_ahead import Reader
from sharder.remote.storage import RANGE_BYTES, File

# A remote's file as it was seen. Its digest, or on a path its time, changes whenever its bytes do.
Entry = SourceFile


class Remote(ABC):
    """Names are relative to its folder, with forward slashes. Any thread may use it."""

    commit: str | None = None  # on the Hub, the one that it shows

    def __init__(self, url: str) -> None:
        self.url = url  # which holds no secret
        self._hashes: dict[Entry, str] = {}

    @abstractmethod
    def find(self, name: str) -> Entry | None: ...

    @abstractmethod
    def listing(self, folder: str = "") -> list[Entry]:
        """All files below that folder, sorted by name."""

    @abstractmethod
    def open(self, entry: Entry) -> File:
        """Reading it fails if it is no longer that entry."""

    def close(self) -> None:  # noqa: B027
        pass

    def refresh(self) -> None:  # noqa: B027
        """From now on, show the newest files. Only the Hub needs this, because it otherwise stays at one commit."""

    def bytes_received(self) -> int:
        return 0

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def refuse_if_same_file(self, name: str, path: Path) -> None:  # noqa: B027
        """Before that path is deleted, for the reason that this has a copy."""

    def note_hash(self, entry: Entry, sha256: str) -> None:
        self._hashes[entry] = sha256

    def known_hash(self, entry: Entry) -> str | None:
        if entry.digest.startswith(SHA256):
            return entry.digest.removeprefix(SHA256)
        return self._hashes.get(entry)

    def holds(self, name: str, sha256: str) -> bool | None:
        """None if it has no such file."""
        entry = self.find(name)
        return None if entry is None else self.has_hash(entry, sha256)

    def has_hash(self, entry: Entry, sha256: str) -> bool:
        """One whose hash is not known is read for that."""
        if self.known_hash(entry) is None:
            digest, reader = hashlib.sha256(), Reader(self.open(entry))
            while block := reader.read(RANGE_BYTES):
                digest.update(block)
            self.note_hash(entry, digest.hexdigest())
        return self.known_hash(entry) == sha256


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
    card: str  # for a service that shows one


class OvertakenError(SharderError):
    """Another push has changed the remote since it was looked at. Nothing was replaced."""


class WritableRemote(Remote):
    """One that `push` can write."""

    most_shards: int | None = None

    def prepare(self, is_public: bool) -> None:
        """Make it if it is not there."""
        if is_public:
            raise SharderError(f"--public is for a new repository on the Hub. Leave it out for {self.url}.")

    def wait_for_turn(self, is_cancelled: Callable[[], bool]) -> None:
        """For as long as the service wants no further `publish`."""

    @abstractmethod
    @contextmanager
    def claiming(self, hashes: Mapping[str, str]) -> Iterator[None]:
        """Raises if another push is about to give one of those names another hash. Within it, look afresh."""

    @abstractmethod
    def publish(self, news: Publication, on_sent: Callable[[int], None]) -> None:
        """Send the files and then the manifest. `on_sent` is given the number of new bytes as the files are sent.

        Raises OvertakenError if another push has replaced the manifest.
        """
