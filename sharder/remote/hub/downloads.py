"""Byte ranges of the Hub's files: exactly the bytes asked for, or an error.

huggingface_hub's own reads accept a cut body or an ignored Range, and resolve the file again for each range.
"""

import threading
from collections import defaultdict
from urllib.parse import quote

import requests

from sharder.errors import SharderError
from sharder.folder.recipe import Source, SourceFile
from sharder.remote.checksum import SHA256, Checksum, is_sha256
from sharder.remote.http import HttpRanges
from sharder.remote.hub.connection import Connection, HubEnvironment, host_of
from sharder.remote.ranges import RemoteFile
from sharder.remote.retry import ExpiredError
from sharder.remote.storage import Fetching


class _Addresses:
    """The signed address of each file. Resolving counts against the Hub's quota, so each is resolved once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[str, str] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def of(self, file: RemoteFile) -> str:
        with self._locks[file.url]:
            if file.url not in self._known:
                address, sha256 = self._connection.locate(file.url, file.name)
                if file.checksum and is_sha256(sha256) and sha256 != file.checksum.expected:
                    raise SharderError(
                        f"{host_of(file.url)} offers {file.name} with another SHA-256 than it has listed for that "
                        "commit. If HF_ENDPOINT is a mirror, it is out of date: use another."
                    )
                self._known[file.url] = address
            return self._known[file.url]

    def forget(self, file: RemoteFile, address: str) -> None:
        """Unless another thread has got a new one since."""
        with self._locks[file.url]:
            if self._known.get(file.url) == address:
                del self._known[file.url]


class Downloads(HttpRanges):
    """Reads ranges of Hub files. Sent to another process, it opens connections of its own."""

    def __init__(self, settings: HubEnvironment | None = None, fetching: Fetching = Fetching()) -> None:  # noqa: B008
        super().__init__(Connection(settings or HubEnvironment.read(), fetching.patient, fetching.pause_file), fetching)
        self._addresses = _Addresses(self.connection)

    def __reduce__(self) -> tuple[type, tuple[HubEnvironment, Fetching]]:
        return Downloads, (self.connection.settings, self.fetching_of_copy)

    def open_file(self, source: Source, file: SourceFile) -> RemoteFile:
        url = f"{self.connection.settings.endpoint}/datasets/{source.root}/resolve/{source.revision}/{quote(file.path)}"
        name = f"{source.root}/{file.path}"
        checksum = Checksum(name, file.size, file.digest.removeprefix(SHA256)) if file.digest else None
        return RemoteFile(name, url, file.size, self, checksum=checksum)

    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response:
        address = self._addresses.of(file)
        try:
            return self.connection.get(address, file.name, headers)
        except ExpiredError:
            self._addresses.forget(file, address)
            raise
