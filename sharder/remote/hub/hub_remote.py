"""Pushing to a data set on the Hub. A commit changes all of its files at once, so a push needs no claims."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from sharder.folder import files
from sharder.folder.ledger import MANIFEST
from sharder.remote.failures import StorageError
from sharder.remote.hub.repository import XET, HubStorage
from sharder.remote.hub.uploads import Uploader
from sharder.remote.remote import Publication, Upload, WritableRemote

_CARD = "README.md"
_QUICK_COMMITS = 10
_SECONDS_BETWEEN_COMMITS = 90  # after those. The Hub is reported to allow 128 in an hour


class HubRemote(HubStorage, WritableRemote):
    """A folder on the Hub that can be pushed to."""

    most_shards = 9_990  # a folder there has at most 10,000 entries
    _num_commits = 0
    _last_commit_at = 0.0

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self.client, self.repo, self._revision)

    def prepare(self, is_public: bool) -> None:
        self._uploader.create(is_public)

    def wait_for_turn(self, is_cancelled: Callable[[], bool]) -> None:
        if self._num_commits >= _QUICK_COMMITS:
            while time.monotonic() < self._last_commit_at + _SECONDS_BETWEEN_COMMITS and not is_cancelled():
                time.sleep(0.1)

    @contextmanager
    def claiming(self, hashes: Mapping[str, str]) -> Iterator[None]:
        self.refresh()
        yield

    def publish(self, news: Publication, on_sent: Callable[[int], None]) -> None:
        texts = {MANIFEST: news.manifest}
        if news.before is None and self.find(_CARD) is None:
            texts[_CARD] = news.card.encode()
        self._num_commits += 1
        self._last_commit_at = time.monotonic()  # a slow upload counts as part of the wait for the next
        commit = self._uploader.commit(self._prefix, news.uploads, texts, parent=self.commit, on_sent=on_sent)
        self.refresh()
        for upload in news.uploads:
            if self.commit == commit:
                self._note_own_file(upload)
            if not self.holds(upload.name, upload.sha256):
                raise StorageError(f"{self.url_of(upload.name)} is not what was just sent there. Check HF_ENDPOINT.")

    def _note_own_file(self, upload: Upload) -> None:
        """Note the SHA-256 of a file that was just sent by Xet, so that it is not downloaded to be checked.

        The Hub's client has made the Xet hash from the local file, so that file must still be unchanged.
        """
        entry = self.find(upload.name)
        if entry and entry.digest.startswith(XET) and files.has_hash(upload.path, upload.sha256):
            self.note_hash(entry, upload.sha256)
