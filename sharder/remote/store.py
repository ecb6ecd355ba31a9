"""Pushing to a storage that changes one file at a time: a bucket or a path.

Not every store can refuse a put whose name is taken. So a push first leaves a *claim*, a small file of the names and
hashes that it will write, and then reads all other claims. Of two pushes, at least the later one sees the other's. A
claim is deleted once the manifest lists its files, so a push that sees no claim sees those.
"""

import json
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from sharder.errors import SharderError
from sharder.folder.files import PRIVATE
from sharder.remote.failures import ChangedError
from sharder.remote.remote import Entry, Publication, SentBytes, Upload, WritableRemote

CLAIMS = f"{PRIVATE}/claims"
_MOST_CLAIM_BYTES = 1_000_000


class Store(WritableRemote):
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

    def publish(self, news: Publication, on_sent: Callable[[int], None]) -> None:
        self._has_sent = True
        for upload in news.uploads:
            self._put(upload, sent := SentBytes([upload], on_sent))
            if not self.holds(upload.name, upload.sha256):
                raise SharderError(f"{self.url_of(upload.name)} is not what was just sent there. Check the store.")
            sent.finish()
        self._put_manifest(news.manifest, news.before)
