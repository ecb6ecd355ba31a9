"""Ranges over HTTP, from servers that may cut a body short, send other bytes, or ignore the range."""

import threading
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import requests

from sharder.remote.hub.connection import NETWORK_ERRORS, Connection, host_of
from sharder.remote.ranges import Ranges, RemoteFile
from sharder.remote.retry import TransientError
from sharder.remote.storage import Fetching
from sharder.safe_text import get_logger

log = get_logger(__name__)

_FIRST_BLOCK_BYTES = 1 << 14  # so that a slow link shows progress soon
_BLOCK_BYTES = 1 << 18
_IGNORED_RANGES_BEFORE_GIVING_IN = 3


@dataclass
class _Body:
    """An open response, and how far into its file it has been read."""

    file: RemoteFile
    response: requests.Response
    position: int


class HttpRanges(Ranges):
    """Reads ranges over HTTP, or whole files in sequence from a server that ignores ranges."""

    def __init__(self, connection: Connection, fetching: Fetching) -> None:
        super().__init__(connection.patience, fetching)
        self.connection = connection
        self._ranges_ignored = 0  # in a row
        self._in_sequence = threading.Lock()
        self._left_open: _Body | None = None

    @abstractmethod
    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response: ...

    def close(self) -> None:
        self.connection.close()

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
        self.patience.raise_if_cancelled()
        block_bytes = min(_FIRST_BLOCK_BYTES + self._link.bytes_received // 64, _BLOCK_BYTES)
        try:
            block: bytes = body.response.raw.read(min(end - body.position, block_bytes))
        except NETWORK_ERRORS as error:
            raise TransientError(host_of(body.response.url), type(error).__name__) from None
        if not block:
            raise TransientError(host_of(body.response.url), "the answer was cut short")
        body.position += len(block)
        self._link.bytes_received += len(block)
        return block

    @contextmanager
    def _body(self, file: RemoteFile, wanted: range) -> Iterator[_Body]:
        """An open response from which reading on leads to those bytes."""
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
                self.patience.note_answer(host_of(response.url))
                return _Body(file, response, wanted.start)
        elif response.status_code == 200 and response.headers.get("Content-Length") in (None, str(file.size)):
            self.patience.note_answer(host_of(response.url))
            if len(wanted) < file.size:
                self._note_ignored_range(host_of(response.url))
            return _Body(file, response, 0)
        response.close()
        raise TransientError(host_of(response.url), "the server sent other bytes than were asked for")

    def _note_ignored_range(self, host: str) -> None:
        self._ranges_ignored += 1
        if self._ranges_ignored == _IGNORED_RANGES_BEFORE_GIVING_IN:
            log.warning("%s ignores byte ranges. Reading whole files in sequence, which is slower.", host)
