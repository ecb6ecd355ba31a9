"""A remote that is a data set on the Hub, or a folder of one. A commit changes it at once, so it needs no claims."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from sharder.errors import SharderError
from sharder.folder import files
from sharder.folder.ledger import MANIFEST
from sharder.remote.hub.downloads import Downloads
from sharder.remote.hub.repository import XET, HubRepository
from sharder.remote.hub.uploads import Uploader
from sharder.remote.remote import Entry, Publication, Upload, WritableRemote
from sharder.remote.storage import Fetching, File

_CARD = "README.md"
_QUICK_COMMITS = 10
_SECONDS_BETWEEN_COMMITS = 90  # after those. The Hub is reported to allow 128 in an hour


class HubRemote(WritableRemote):
    """A folder in a data set's repository on the Hub."""

    most_shards = 9_990  # a folder there has at most 10,000 entries

    def __init__(
        self, url: str, repo: str, revision: str | None, folder: str, commit: str | None, fetching: Fetching
    ) -> None:
        """Without a `commit`, it is pinned when it is first looked at."""
        super().__init__(url)
        self._repo, self._revision, self._folder = repo, revision, folder
        self._prefix = f"{folder}/" if folder else ""
        self._downloads = Downloads(fetching=fetching)
        self._pinned = HubRepository(self._downloads, repo, commit) if commit else None
        self._commit_times: list[float] = []

    @property
    def _repository(self) -> HubRepository:
        if self._pinned is None:
            self._pinned = HubRepository.pin(self._downloads, self._repo, self._revision)
        return self._pinned

    @property
    def commit(self) -> str:  # type: ignore[override]
        return self._repository.commit

    def find(self, name: str) -> Entry | None:
        repository = self._repository
        if not repository.files:
            repository.files_in(self._folder, recursive=True)
        return self._entry(repository, self._prefix + name) if self._prefix + name in repository.files else None

    def listing(self, folder: str = "") -> list[Entry]:
        repository = self._repository
        paths = sorted(repository.files_in((self._prefix + folder).rstrip("/"), recursive=True))
        return [self._entry(repository, path) for path in paths]

    def _entry(self, repository: HubRepository, path: str) -> Entry:
        return Entry(path.removeprefix(self._prefix), repository.files[path].size, repository.versions[path])

    def open(self, entry: Entry) -> File:
        """The commit pins it, and whoever reads it holds it against its hash."""
        return self._repository.open(Entry(self._prefix + entry.path, entry.size))

    def bytes_received(self) -> int:
        return self._downloads.bytes_received()

    def close(self) -> None:
        self._downloads.close()

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self._downloads.connection, self._repo, self._revision)

    def prepare(self, is_public: bool) -> None:
        self._uploader.create(is_public)

    def wait_for_turn(self, is_cancelled: Callable[[], bool]) -> None:
        if len(self._commit_times) >= _QUICK_COMMITS:
            while time.monotonic() < self._commit_times[-1] + _SECONDS_BETWEEN_COMMITS and not is_cancelled():
                time.sleep(0.1)

    @contextmanager
    def claiming(self, hashes: Mapping[str, str]) -> Iterator[None]:
        self.refresh()
        yield

    def refresh(self) -> None:
        repository = HubRepository.pin(self._downloads, self._repo, self._revision)
        if self._pinned is None or repository.commit != self._pinned.commit:
            repository.files_in(self._folder, recursive=True)
            self._pinned = repository

    def publish(self, news: Publication, on_sent: Callable[[int], None]) -> None:
        texts = {MANIFEST: news.manifest}
        if news.before is None and self.find(_CARD) is None:
            texts[_CARD] = news.card.encode()
        self._commit_times.append(time.monotonic())  # so that a slow upload counts as part of the wait for the next
        commit = self._uploader.commit(self._prefix, news.uploads, texts, parent=self.commit, on_sent=on_sent)
        self.refresh()
        for upload in news.uploads:
            if self.commit == commit:
                self._note_own_file(upload)
            if not self.holds(upload.name, upload.sha256):
                raise SharderError(f"{self.url_of(upload.name)} is not what was just sent there. Check HF_ENDPOINT.")

    def _note_own_file(self, upload: Upload) -> None:
        """Note the SHA-256 of a file that was just sent by Xet, so that it is not downloaded to be checked.

        The Hub's client has made the Xet hash from the local file, so that file must still be unchanged.
        """
        entry = self.find(upload.name)
        if entry and entry.digest.startswith(XET) and files.has_hash(upload.path, upload.sha256):
            self.note_hash(entry, upload.sha256)
