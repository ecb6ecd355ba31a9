"""Requests to the Hub that ride out a flaky link and never take a failure for the end of the data.

huggingface_hub's own retries end after about 23 s, and accept a cut body or an ignored Range, so this asks for itself.
"""

import logging
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from sharder import __version__
from sharder.errors import SharderError

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE_SECONDS = 15 * 60
TIMEOUT_SECONDS = (5, 20)  # to connect; between bytes
_BLOCK_BYTES = 1 << 18
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"


class _TransientError(Exception):
    """The server answered, and asking again may go better."""


@dataclass
class _Body:
    """An open response and how far into its file it has been read."""

    url: str
    response: requests.Response
    position: int


class Client:
    def __init__(
        self, endpoint: str, token: str | None, depth: int = 4, patient: bool = False, pause_file: Path | None = None
    ) -> None:
        self.endpoint, self._token, self._depth = endpoint.rstrip("/"), token, depth
        self.patient = patient  # otherwise, until the first answer, having no network fails quickly
        self.pause_file = pause_file  # through which machines on one quota back off together
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
        self._closed = threading.Event()
        self._signed: dict[str, str] = {}  # going straight to a signed address spares the request quota
        self._paused_until = self._next_notice = 0.0
        self._ranges_ignored = 0
        self._in_sequence = threading.Lock()
        self._left_open: _Body | None = None

    @classmethod
    def from_environment(cls, depth: int = 4, patient: bool = False, pause_file: Path | None = None) -> "Client":
        from huggingface_hub import get_token

        return cls(os.environ.get("HF_ENDPOINT") or "https://huggingface.co", get_token(), depth, patient, pause_file)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.endpoint, self._token, self._depth, self.patient, self.pause_file)

    def close(self) -> None:
        self._closed.set()
        self._session.close()

    def depth(self) -> int:
        return 1 if self._ranges_ignored >= 3 else self._depth

    def pages(self, url: str, subject: str) -> Iterator[Any]:
        """The JSON of each page of an API answer."""

        def page() -> tuple[Any, str]:
            with self._get(url, subject, {})[0] as response:
                try:
                    return response.json(), response.links.get("next", {}).get("url", "")
                except ValueError:
                    raise _TransientError("the answer was not JSON") from None

        while url:
            content, following = self._retrying(page)
            url = following and urljoin(url, following)
            yield content

    def read(self, url: str, subject: str, start: int, end: int, size: int) -> mmap.mmap:
        # Mapped, because the allocator would keep large blocks in each fetching thread's own arena.
        data = mmap.mmap(-1, end - start, access=mmap.ACCESS_COPY)

        def attempt() -> None:
            position = start + data.tell()
            with self._body(url, subject, position, end, size) as body:
                while body.position < end:
                    self._wait(0)
                    wanted = (position if body.position < position else end) - body.position
                    block = body.response.raw.read(min(wanted, _BLOCK_BYTES))
                    if not block:
                        raise _TransientError("the answer was cut short")
                    if body.position >= position:
                        data.write(block)
                    body.position += len(block)

        self._retrying(attempt, data.tell)
        return data

    @contextmanager
    def _body(self, url: str, subject: str, start: int, end: int, size: int) -> Iterator[_Body]:
        if self._ranges_ignored < 3:
            body = self._open(url, subject, start, end, size)
            with body.response:
                if body.position < start:
                    raise _TransientError("the server ignored the byte range")
                yield body
            return
        with self._in_sequence:  # this server only sends whole files: go on in the one that is open
            kept, self._left_open = self._left_open, None
            usable = kept and kept.url == url and kept.position <= start and kept.response.status_code == 200
            body = kept if kept and usable else self._open(url, subject, start, end, size)
            yield body
            self._left_open = body

    def _open(self, url: str, subject: str, start: int, end: int, size: int) -> _Body:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        response, address = self._get(url, subject, headers)
        found = response.headers.get("Content-Range", "")
        if response.status_code == 206 and found == f"bytes {start}-{end - 1}/{size}":
            self._ranges_ignored, position = 0, start
        elif response.status_code == 200 and response.headers.get("Content-Length", str(size)) == str(size):
            self._ranges_ignored, position = self._ranges_ignored + (end - start < size), 0
            if self._ranges_ignored == 3:
                log.warning("%s ignores byte ranges. Reading whole files in sequence, which is slower.", self.endpoint)
        else:
            response.close()
            raise _TransientError("the server sent other bytes than were asked for")
        self._signed[url] = address
        return _Body(url, response, position)

    def _get(self, url: str, subject: str, headers: dict[str, str]) -> tuple[requests.Response, str]:
        """Follow redirects by hand, so that the token goes to the endpoint alone."""
        address = signed = self._signed.get(url, url)
        headers = headers | {"User-Agent": f"sharder/{__version__}"}
        for _ in range(8):
            self._wait(self._pause_end() - time.time())
            response = self._session.get(
                address, headers=headers, auth=self._sign, stream=True, allow_redirects=False, timeout=TIMEOUT_SECONDS
            )
            self.patient = True
            if response.status_code < 300:
                return response, address
            response.close()
            if response.is_redirect:
                address = urljoin(address, response.headers["Location"])
                continue
            self._signed.pop(url, None)
            if response.status_code != 403 or address != signed or signed == url:
                raise self._failure(response, subject, redirected=address != url)
            address = signed = url  # it has expired, or was signed for one range only
        raise _TransientError("too many redirects")

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token and urlsplit(request.url or "")[:2] == urlsplit(self.endpoint.lower())[:2]:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _failure(self, response: requests.Response, subject: str, redirected: bool) -> Exception:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        if status == 429:
            self._pause(response)
            return _TransientError("too many requests")
        if status >= 500 or status == 408 or (redirected and not code and status != 401):
            return _TransientError(f"status {status}")
        if code == "GatedRepo":
            return SharderError(f"{subject} is gated. Accept its terms on its page at {self.endpoint}. {_LOG_IN}.")
        if code == "RevisionNotFound":
            return SharderError(f"{subject} has no such revision. Check --revision against its branches and commits.")
        if status in (401, 403) and self._token and code != "RepoNotFound":
            return SharderError(f"The Hub refused your token for {subject}. {_LOG_IN} to a valid one, or unset it.")
        if status in (401, 403, 404):
            return SharderError(
                f"{subject} was not found at {self.endpoint}, or is private. Check the name. "
                f"If it is private: {_LOG_IN} to a token that can read it."
            )
        return SharderError(f"{self.endpoint} answered {status} for {subject}. Check HF_ENDPOINT, and try again.")

    def _pause(self, response: requests.Response) -> None:
        told = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", "")) or re.fullmatch(
            r"(\d+)", response.headers.get("Retry-After", "")
        )
        seconds = min(int(told[1]), 3600) if told else 10
        if time.time() >= self._paused_until:
            advice = "" if self._token else f" {_LOG_IN}, for a higher one."
            log.warning("The Hub's request limit is reached; waiting %d s as it asks.%s", seconds, advice)
        self._paused_until = max(self._paused_until, time.time() + seconds)
        self._next_notice = time.monotonic() + seconds
        if self.pause_file:
            with suppress(OSError):
                self.pause_file.write_text(str(self._pause_end()))

    def _pause_end(self) -> float:
        with suppress(OSError, ValueError):
            if self.pause_file:
                return max(self._paused_until, float(self.pause_file.read_text()))
        return self._paused_until

    def _wait(self, seconds: float) -> None:
        if self._closed.wait(max(0, seconds)):
            raise SharderError("The download was cancelled.")

    def _retrying(self, attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
        failures, since = 0, time.monotonic()
        while True:
            before = progress()
            try:
                return attempt()
            except (_TransientError, requests.RequestException, urllib3.exceptions.HTTPError, OSError) as error:
                # A library's message would hold the signed address.
                reason = str(error) if isinstance(error, _TransientError) else type(error).__name__
            if progress() > before:
                failures, since = 0, time.monotonic()
            failures += 1
            waited = time.monotonic() - since
            if not self.patient and (failures >= 4 or waited > 8):
                raise SharderError(
                    f"Cannot reach {self.endpoint} ({reason}). Check the network, any proxy and HF_ENDPOINT, "
                    "then run the same command again."
                )
            if waited > PATIENCE_SECONDS:
                raise SharderError(
                    f"Gave up on {self.endpoint} after {waited / 60:.0f} minutes ({reason}). "
                    "The finished shards are kept: run the same command again to continue."
                )
            if self.patient and (failures > 2 or waited > 5) and time.monotonic() >= self._next_notice:
                self._next_notice = time.monotonic() + 30
                minutes = (PATIENCE_SECONDS - waited) / 60
                log.warning("Waiting for the Hub (%s); will keep trying for %.0f more minutes.", reason, minutes)
            self._wait(min(0.1 * 2 ** min(failures, 7), 10))
