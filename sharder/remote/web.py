"""A storage at an https address. It can only be read, has no listing, and is sent no token or password."""

import re
from urllib.parse import quote

import requests

from sharder.remote.failures import ChangedError, Failure, Kind, MissingError, StorageError
from sharder.remote.http import HttpClient, HttpStorage, host_of
from sharder.remote.ranges import RemoteFile
from sharder.remote.remote import Entry
from sharder.remote.retry import Service
from sharder.remote.storage import Fetching, File


class _BeyondEndError(Exception):
    """The file has no byte in the range that was requested."""


class _PublicClient(HttpClient):
    def _explain(self, failure: Failure, response: requests.Response, subject: str) -> Exception:
        if failure.status == 416:
            return _BeyondEndError()
        if failure.kind is Kind.MISSING:
            return MissingError(f"{subject} was not found. Check the address.")
        return StorageError(
            f"{subject} cannot be read: {host_of(response.url)} answered {failure.status}. Sharder reads only public "
            "https addresses; for files that need a key, give their bucket's or the Hub's address."
        )


def _version_of(response: requests.Response) -> str:
    if etag := response.headers.get("ETag"):
        return f"etag:{etag}"
    return f"time:{response.headers.get('Last-Modified', '')}"


def _size_of(response: requests.Response) -> int | None:
    """Return the size of the whole file, if the response gives it."""
    found = re.search(
        r"\d+$", response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
    )
    return int(found[0]) if found else None


class HttpsStorage(HttpStorage):
    """The files below an https address. Each is pinned by its ETag, or else by its time."""

    def __init__(self, url: str, fetching: Fetching) -> None:
        service = Service("the server", host_of(url), "the address, the network and any proxy")
        super().__init__(url, fetching, _PublicClient(service, fetching))

    def listing(self, folder: str = "", recursive: bool = True) -> list[Entry]:
        raise StorageError(
            f"{self.url_of(folder)} has no manifest.json, and an https address cannot be listed. Give the folder that "
            "has one, or the address of its bucket, or on the Hub hf://datasets/owner/name."
        )

    def find(self, name: str) -> Entry | None:
        """Request the file's first byte, because not every server answers HEAD."""
        headers = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}

        def ask() -> Entry:
            with self._http.get(self.url_of(quote(name)), self.url_of(name), headers) as response:
                self.retry.note_answer(host_of(response.url))
                if (size := _size_of(response)) is None:
                    raise StorageError(
                        f"{self.url_of(name)} cannot be read: the server does not give its size (Content-Length), so "
                        "a cut download could pass for the whole file. Download the file, and give its path instead."
                    )
                if response.status_code == 206:
                    response.raw.drain_conn()  # this leaves the connection open
                return Entry(name, size, _version_of(response))

        try:
            return self.retry.run(ask)
        except MissingError:
            return None
        except _BeyondEndError:
            return Entry(name, 0)

    def open(self, entry: Entry) -> File:
        return RemoteFile(self.url_of(entry.path), self.url_of(quote(entry.path)), entry.size, self, entry.digest)

    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response:
        try:
            response = self._http.get(file.url, file.name, headers)
        except (MissingError, _BeyondEndError):
            raise ChangedError(file.name) from None
        if _version_of(response) != file.version or _size_of(response) not in (None, file.size):
            response.close()
            raise ChangedError(file.name)
        return response
