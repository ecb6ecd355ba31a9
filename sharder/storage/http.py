"""Read files over HTTP: make single requests, read byte ranges, and provide the storage for an https URL.

A server may truncate a response, send bytes that were not requested, or ignore the byte range. huggingface_hub and
obstore accept some of these responses as valid, so sharder makes these requests itself.

The storage for an https URL is read-only and cannot be listed. sharder sends no token or password to it.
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
DEFAULT_READ_SECONDS = 20  # This is the longest wait for the next byte of a response.
_CONNECT_SECONDS = 5
# The first response from a host has this timeout at most, so that a silent host is reported within a minute.
_FIRST_READ_SECONDS = 35
_MOST_REDIRECTS = 8
_FIRST_BLOCK_BYTES = 1 << 14  # The first blocks are small, so that a slow connection shows progress early.
_BLOCK_BYTES = 1 << 18
_IGNORED_RANGES_BEFORE_GIVING_IN = 3


def host_of(url: str) -> str:
    """Return the host and port of a URL, without any user name or password."""
    return urlsplit(url).netloc.rpartition("@")[2].lower()


class _SystemTrust(HTTPAdapter):
    """Verify servers against the system's certificates and against the certificate bundle of requests.

    The system's certificates include SSL_CERT_FILE and SSL_CERT_DIR. The bundle is REQUESTS_CA_BUNDLE, or certifi by
    default. This class loads all of them once. By default, requests loads its bundle into the shared SSL context for
    each new connection. That is slow, and can crash the handshakes of other connections.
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
        """Do nothing, because the SSL context verifies the certificates."""


def _trusting_context() -> ssl.SSLContext:
    if sys.platform == "darwin" and not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        import truststore  # Python itself does not read the macOS keychain.

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return ssl.create_default_context()


class HttpClient(ABC):
    """Make single HTTP requests, from any thread.

    The client follows redirects itself, so that it knows which host each response or failure comes from.
    """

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
        """Return the exception to raise for a failed response that is not a transient failure."""

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Add credentials to a request. The default adds none, and also stops requests from using a .netrc file."""
        return request

    def close(self) -> None:
        self.retry.cancel()
        self._session.close()

    def get(self, url: str, subject: str, headers: dict[str, str] | None = None) -> requests.Response:
        """Send a GET request, and return the successful response with its body still unread.

        `subject` names the file in error messages. The response may be a page from a proxy that blocks the request, so
        the caller must validate the response and then call `retry.note_answer`.
        """
        response, _ = self._follow("GET", url, subject, headers or {}, lambda _: True)
        return response

    def raise_for(self, error: Exception, url: str) -> NoReturn:
        """Raise a sharder error in place of one of REQUEST_ERRORS, whose message would reveal the URL."""
        failure, host = classify(error), host_of(url)
        self.retry.raise_if_transient(failure, host)
        raise StorageError(f"Cannot make a request to {host} ({failure.reason}). Check your proxy settings.") from None

    def _follow(
        self, method: str, url: str, subject: str, headers: dict[str, str], goes_on_to: Callable[[str], bool]
    ) -> tuple[requests.Response, str]:
        """Send a request, and follow each redirect whose target `goes_on_to` accepts.

        Return the last response and its URL. If the last response is a redirect, the URL is the redirect's target.
        """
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
                response.raw.drain_conn()  # Draining keeps the connection open for the next request.
            if not response.is_redirect:
                return response, url
            url = urljoin(url, response.headers["Location"])
            if not goes_on_to(url):
                return response, url
        raise StorageError(f"{subject} cannot be read: {host_of(url)} redirects too many times. Check the URL.")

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
        """Pause all requests for the time that the response's Retry-After header gives."""
        with suppress(urllib3.exceptions.InvalidHeader):
            seconds = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", ""))
            self.retry.pause(math.ceil(seconds), f"{host_of(response.url)} is busy", "")


@dataclass
class _Body:
    """Hold an open response, and the offset in the file of the next byte to read."""

    file: RemoteFile
    response: requests.Response
    position: int


class HttpRangeStorage(NetworkStorage):
    """Read byte ranges over HTTP. If the server ignores byte ranges, read whole files sequentially instead."""

    def __init__(self, url: str, download_options: DownloadOptions, client: HttpClient) -> None:
        super().__init__(url, download_options, client.retry)
        self._http = client
        self._ranges_ignored = 0  # This counts consecutive responses that ignored the byte range.
        self._in_sequence = threading.Lock()
        self._left_open: _Body | None = None

    @abstractmethod
    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response:
        """Request a file with the given headers."""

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
        """Read the next block of a response, without going past the file offset `end`."""
        self.retry.raise_if_cancelled()
        block_bytes = min(_FIRST_BLOCK_BYTES + self._request_queue.bytes_received // 64, _BLOCK_BYTES)
        try:
            block: bytes = body.response.raw.read(min(end - body.position, block_bytes))
        except REQUEST_ERRORS as error:
            self._http.raise_for(error, body.response.url)
        if not block:
            raise TransientError(host_of(body.response.url), "the response was incomplete")
        body.position += len(block)
        self._request_queue.bytes_received += len(block)
        return block

    @contextmanager
    def _body(self, file: RemoteFile, wanted: range) -> Iterator[_Body]:
        """Provide an open response whose position is at or before the start of `wanted`."""
        if not self._sends_whole_files:
            body = self._open(file, wanted)
            with body.response:
                if body.position < wanted.start:
                    raise TransientError(host_of(body.response.url), "the server ignored the byte range")
                yield body
            return
        with self._in_sequence:  # Reuse the open response if it has not passed the wanted bytes yet.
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
        raise TransientError(host_of(response.url), "the server did not send the requested bytes")

    def _note_ignored_range(self, host: str) -> None:
        self._ranges_ignored += 1
        if self._ranges_ignored == _IGNORED_RANGES_BEFORE_GIVING_IN:
            log.warning("%s ignores byte ranges, so sharder reads whole files sequentially, which is slower.", host)


class _BeyondEndError(Exception):
    """Raised when the requested byte range starts past the end of the file."""


class _PublicClient(HttpClient):
    """Make requests to a public https server, without credentials."""

    def _explain(self, failure: Failure, response: requests.Response, subject: str) -> Exception:
        if failure.status == 416:
            return _BeyondEndError()
        if failure.kind is Kind.MISSING:
            return MissingError(f"{subject} was not found. Check the URL.")
        return StorageError(
            f"Cannot read {subject}: {host_of(response.url)} returned status {failure.status}. sharder reads only "
            "public https URLs. If the files need credentials, use the URL of their bucket or Hub repository."
        )


def _version_of(response: requests.Response) -> str:
    """Return a string that identifies the file's version: its ETag, or else its modification time."""
    if etag := response.headers.get("ETag"):
        return f"etag:{etag}"
    return f"time:{response.headers.get('Last-Modified', '')}"


def _size_of(response: requests.Response) -> int | None:
    """Return the size of the whole file, or None if the response does not give it."""
    found = re.search(
        r"\d+$", response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
    )
    return int(found[0]) if found else None


class HttpsStorage(HttpRangeStorage):
    """Read the files under an https URL. A change to a file is detected by its ETag or its modification time."""

    def __init__(self, url: str, download_options: DownloadOptions) -> None:
        service = Service("the server", host_of(url), "the URL, your network and your proxy settings")
        super().__init__(url, download_options, _PublicClient(service, download_options))

    def listing(self, folder: str = "", recursive: bool = True) -> list[Entry]:
        raise StorageError(
            f"{self.url_of(folder)} has no manifest.json, and sharder cannot list the files at an https URL. Use the "
            "URL of the folder that contains manifest.json, the URL of its bucket, or hf://datasets/owner/name for "
            "the Hub."
        )

    def find(self, name: str) -> Entry | None:
        """Return a file's entry, or None if the file does not exist.

        This method requests the file's first byte, because some servers do not support HEAD requests.
        """
        headers = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}

        def ask() -> Entry:
            with self._http.get(self.url_of(quote(name)), self.url_of(name), headers) as response:
                self.retry.note_answer(host_of(response.url))
                if (size := _size_of(response)) is None:
                    raise StorageError(
                        f"Cannot read {self.url_of(name)}: the server does not give its size (Content-Length), so "
                        "sharder could not detect an incomplete download. Download the file yourself, and use its "
                        "path instead."
                    )
                if response.status_code == 206:
                    response.raw.drain_conn()  # Draining keeps the connection open for the next request.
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
