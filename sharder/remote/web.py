"""A remote at an https address. It can only be read, has no listing, and is sent no token or password."""

import re
from urllib.parse import quote, urlsplit

import requests

from sharder.errors import SharderError
from sharder.remote.http import HttpRanges
from sharder.remote.hub.connection import Connection, HubEnvironment, host_of
from sharder.remote.hub.refusals import MissingError
from sharder.remote.ranges import ChangedError, RemoteFile
from sharder.remote.remote import Entry, Remote
from sharder.remote.retry import Service, TransientError
from sharder.remote.storage import Fetching, File


class _EmptyError(Exception):
    """The file has no byte in the range that was asked for."""


class _WebConnection(Connection):
    service = Service("the server", "the address, the network and any proxy")

    def _refusal(self, response: requests.Response, url: str, subject: str) -> Exception:
        status = response.status_code
        if status in (408, 429) or status >= 500:
            return super()._refusal(response, url, subject)
        if status == 416:
            return _EmptyError()
        if status in (404, 410):
            return MissingError(f"{subject} was not found. Check the address.")
        return SharderError(
            f"{subject} cannot be read: {host_of(url)} answered {status}. Sharder reads only public https addresses; "
            "for files that need a key, give their bucket's or the Hub's address."
        )


class _WebRanges(HttpRanges):
    def __init__(self, host: str, fetching: Fetching) -> None:
        super().__init__(_WebConnection(HubEnvironment(host), fetching.patient), fetching)
        self._host = host

    def __reduce__(self) -> tuple[type, tuple[str, Fetching]]:
        """Sent to another process, as it is with each file, it opens connections of its own."""
        return _WebRanges, (self._host, self.fetching_of_copy)

    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response:
        try:
            response = self.connection.get(file.url, file.name, headers)
        except (MissingError, _EmptyError):
            raise ChangedError(file.name) from None
        if _version_of(response) != file.version or _size_of(response) not in (None, file.size):
            response.close()
            raise ChangedError(file.name)
        return response


def _version_of(response: requests.Response) -> str:
    if etag := response.headers.get("ETag"):
        return f"etag:{etag}"
    return f"time:{response.headers.get('Last-Modified', '')}"


def _size_of(response: requests.Response) -> int | None:
    """Of the whole file."""
    found = re.search(
        r"\d+$", response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
    )
    return int(found[0]) if found else None


class WebRemote(Remote):
    """Files below an https address, which can be read but not listed or written."""

    def __init__(self, url: str, fetching: Fetching) -> None:
        super().__init__(url)
        self._ranges = _WebRanges(urlsplit(url)._replace(path="").geturl(), fetching)

    def find(self, name: str) -> Entry | None:
        """By its first byte, since not every server answers HEAD."""
        connection, headers = self._ranges.connection, {"Range": "bytes=0-0", "Accept-Encoding": "identity"}

        def ask() -> Entry:
            with connection.get(self.url_of(quote(name)), self.url_of(name), headers) as response:
                connection.patience.note_answer(host_of(response.url))
                if (size := _size_of(response)) is None:
                    raise TransientError(host_of(response.url), "the answer gave no size")
                if response.status_code == 206:
                    response.raw.drain_conn()  # which leaves the connection open
                return Entry(name, size, _version_of(response))

        try:
            return connection.patience.retrying(ask)
        except MissingError:
            return None
        except _EmptyError:
            return Entry(name, 0)

    def listing(self, folder: str = "") -> list[Entry]:
        raise SharderError(
            f"{self.url_of(folder)} has no manifest.json, and an https address cannot be listed. Give the folder that "
            "has one, or the address of its bucket, or on the Hub hf://datasets/owner/name."
        )

    def open(self, entry: Entry) -> File:
        return RemoteFile(
            self.url_of(entry.path), self.url_of(quote(entry.path)), entry.size, self._ranges, entry.digest
        )

    def bytes_received(self) -> int:
        return self._ranges.bytes_received()

    def close(self) -> None:
        self._ranges.close()
