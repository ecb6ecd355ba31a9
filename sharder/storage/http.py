"""Sharder's own HTTP reads: single requests, byte ranges on top of them, and the storage at an https address.

A server may cut a body short, send other bytes than were requested, or ignore the range. huggingface_hub and obstore
accept some of these answers as good, so they are not used for this. An https address can only be read, has no listing,
and is sent no token or password.
"""

import math
import os
import re
import ssl
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH

from sharder import __version__
from sharder.errors import UsageError
from sharder.storage.errors import (
    ChangedError,
    Failure,
    Kind,
    MissingError,
    StorageError,
    TransientError,
    classify,
    classify_answer,
)
from sharder.storage.files import DownloadOptions, File
from sharder.storage.interface import Entry
from sharder.storage.network import NetworkStorage, RemoteFile
from sharder.storage.retry import RetryPolicy, Service
from sharder.terminal import get_logger

log = get_logger(__name__)

REQUEST_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, OSError)
DEFAULT_READ_SECONDS = 20  # between two bytes
_CONNECT_SECONDS = 5
_FIRST_READ_SECONDS = 35  # at most, so that a host that never answers is named within a minute
_MOST_REDIRECTS = 8
_FIRST_BLOCK_BYTES = 1 << 14  # so that a slow link shows progress soon
_BLOCK_BYTES = 1 << 18
_IGNORED_RANGES_BEFORE_GIVING_IN = 3


def host_of(url: str) -> str:
    """Return the host of an address, with its port and without any password."""
    return urlsplit(url).netloc.rpartition("@")[2].lower()


class _SystemTrust(HTTPAdapter):
    """Trusts SSL_CERT_FILE, SSL_CERT_DIR and the system's store, and also certifi or REQUESTS_CA_BUNDLE.

    All are loaded here, once. requests would have each new connection load its bundle into the context that the
    others are using, which is slow, and can crash their handshakes.
    """

    def __init__(self) -> None:
        self._context = _trusting_context()
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
        try:
            if Path(bundle).is_dir():
                self._context.load_verify_locations(capath=bundle)
            else:
                self._context.load_verify_locations(cafile=bundle)
        except OSError as error:
            raise UsageError(f"Cannot load the certificates in {bundle} ({error}). Check REQUESTS_CA_BUNDLE.") from None
        super().__init__(pool_maxsize=64)

    def build_connection_pool_key_attributes(self, request, verify, cert=None):  # type: ignore[no-untyped-def]
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"ssl_context": self._context, "cert_reqs": "CERT_REQUIRED"}

    def cert_verify(self, conn, url, verify, cert):  # type: ignore[no-untyped-def]
        """Do nothing, because the context verifies certificates."""


def _trusting_context() -> ssl.SSLContext:
    if sys.platform == "darwin" and not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        import truststore  # Python itself does not read the keychain

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return ssl.create_default_context()


class HttpClient(ABC):
    """Makes single requests, from any thread. It follows redirects itself, so that it can tell the hosts apart."""

    def __init__(
        self, service: Service, download_options: DownloadOptions, read_seconds: float = DEFAULT_READ_SECONDS
    ) -> None:
        self.retry = RetryPolicy(service, download_options.waits_for_network)
        self._read_seconds = read_seconds
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"sharder/{__version__}"
        self._session.mount("http://", HTTPAdapter(pool_maxsize=64))
        self._session.mount("https://", _SystemTrust())

    @abstractmethod
    def _explain(self, failure: Failure, response: requests.Response, subject: str) -> Exception:
        """Return the error for an answer that is neither a success nor transient."""

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Add credentials to a request. By default there are none, not even those of a .netrc file."""
        return request

    def close(self) -> None:
        self.retry.cancel()
        self._session.close()

    def get(self, url: str, subject: str, headers: dict[str, str] | None = None) -> requests.Response:
        """Return a successful response, whose body is still to be read. `subject` names the file in messages.

        The response may be a proxy's block page, so the caller calls `retry.note_answer` once it has checked it.
        """
        response, _ = self._follow("GET", url, subject, headers or {}, lambda _: True)
        return response

    def raise_for(self, error: Exception, url: str) -> NoReturn:
        """Raise sharder's error for one of REQUEST_ERRORS, whose own message holds the address."""
        failure, host = classify(error), host_of(url)
        self.retry.raise_if_transient(failure, host)
        raise StorageError(f"Cannot make a request to {host} ({failure.reason}). Check any proxy's settings.") from None

    def _follow(
        self, method: str, url: str, subject: str, headers: dict[str, str], goes_on_to: Callable[[str], bool]
    ) -> tuple[requests.Response, str]:
        """Follow redirects. Return the last response, and the address that it came from or points to."""
        for _ in range(_MOST_REDIRECTS):
            response = self._send(method, url, headers)
            if response.status_code >= 300 and not response.is_redirect:
                with response:
                    failure = classify_answer(response.status_code, response.headers)
                    if response.status_code == 429:
                        self._pause_as_asked(response)
                    self.retry.raise_if_transient(failure, host_of(url))
                    raise self._explain(failure, response, subject)
            if method == "HEAD" or response.is_redirect:
                self.retry.note_answer(host_of(url))
                response.raw.drain_conn()  # this leaves the connection open for the next request
            if not response.is_redirect:
                return response, url
            url = urljoin(url, response.headers["Location"])
            if not goes_on_to(url):
                return response, url
        raise StorageError(f"{subject} cannot be read: {host_of(url)} redirects without end. Check the address.")

    def _send(self, method: str, url: str, headers: dict[str, str]) -> requests.Response:
        is_known = self.retry.waits_long_for(host_of(url))
        read_seconds = self._read_seconds if is_known else min(self._read_seconds, _FIRST_READ_SECONDS)
        try:
            return self._session.request(
                method,
                url,
                headers=headers,
                auth=self._authorize,
                stream=True,
                allow_redirects=False,
                timeout=(_CONNECT_SECONDS, read_seconds),
            )
        except REQUEST_ERRORS as error:
            self.raise_for(error, url)

    def _pause_as_asked(self, response: requests.Response) -> None:
        with suppress(urllib3.exceptions.InvalidHeader):
            seconds = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", ""))
            self.retry.pause(math.ceil(seconds), f"{host_of(response.url)} is busy", "")


@dataclass
class _Body:
    """An open response, and how far into its file it has been read."""

    file: RemoteFile
    response: requests.Response
    position: int


class HttpRangeStorage(NetworkStorage):
    """Reads ranges over HTTP, or whole files in sequence from a server that ignores ranges."""

    def __init__(self, url: str, download_options: DownloadOptions, client: HttpClient) -> None:
        super().__init__(url, download_options, client.retry)
        self._http = client
        self._ranges_ignored = 0  # in a row
        self._in_sequence = threading.Lock()
        self._left_open: _Body | None = None

    @abstractmethod
    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response:
        """Request a file with those headers."""

    def close(self) -> None:
        self._http.close()

    @property
    def _sends_whole_files(self) -> bool:
        return self._ranges_ignored >= _IGNORED_RANGES_BEFORE_GIVING_IN

    def _blocks(self, file: RemoteFile, wanted: range) -> Iterator[bytes]:
        with self._body(file, wanted) as body:
            while body.position < wanted.start:
                self._next_block(body, wanted.start)
            while body.position < wanted.stop:
                yield self._next_block(body, wanted.stop)

    def _next_block(self, body: _Body, end: int) -> bytes:
        self.retry.raise_if_cancelled()
        block_bytes = min(_FIRST_BLOCK_BYTES + self._request_queue.bytes_received // 64, _BLOCK_BYTES)
        try:
            block: bytes = body.response.raw.read(min(end - body.position, block_bytes))
        except REQUEST_ERRORS as error:
            self._http.raise_for(error, body.response.url)
        if not block:
            raise TransientError(host_of(body.response.url), "the answer was cut short")
        body.position += len(block)
        self._request_queue.bytes_received += len(block)
        return block

    @contextmanager
    def _body(self, file: RemoteFile, wanted: range) -> Iterator[_Body]:
        """Provide an open response that is at the start of those bytes, or before it."""
        if not self._sends_whole_files:
            body = self._open(file, wanted)
            with body.response:
                if body.position < wanted.start:
                    raise TransientError(host_of(body.response.url), "the server ignored the byte range")
                yield body
            return
        with self._in_sequence:  # go on in the response that is open, if it leads there
            kept, self._left_open = self._left_open, None
            if kept and kept.file == file and kept.position <= wanted.start and kept.response.status_code == 200:
                body = kept
            else:
                body = self._open(file, wanted)
            yield body
            self._left_open = body

    def _open(self, file: RemoteFile, wanted: range) -> _Body:
        response = self._get(file, {"Range": f"bytes={wanted.start}-{wanted[-1]}", "Accept-Encoding": "identity"})
        if response.status_code == 206:
            if response.headers.get("Content-Range") == f"bytes {wanted.start}-{wanted[-1]}/{file.size}":
                self._ranges_ignored = 0
                self.retry.note_answer(host_of(response.url))
                return _Body(file, response, wanted.start)
        elif response.status_code == 200 and response.headers.get("Content-Length") in (None, str(file.size)):
            self.retry.note_answer(host_of(response.url))
            if len(wanted) < file.size:
                self._note_ignored_range(host_of(response.url))
            return _Body(file, response, 0)
        response.close()
        raise TransientError(host_of(response.url), "the server sent other bytes than were asked for")

    def _note_ignored_range(self, host: str) -> None:
        self._ranges_ignored += 1
        if self._ranges_ignored == _IGNORED_RANGES_BEFORE_GIVING_IN:
            log.warning("%s ignores byte ranges. Reading whole files in sequence, which is slower.", host)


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


class HttpsStorage(HttpRangeStorage):
    """The files below an https address. Each is pinned by its ETag, or else by its time."""

    def __init__(self, url: str, download_options: DownloadOptions) -> None:
        service = Service("the server", host_of(url), "the address, the network and any proxy")
        super().__init__(url, download_options, _PublicClient(service, download_options))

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
