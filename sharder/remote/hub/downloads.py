"""Byte ranges of the Hub's files: exactly the bytes asked for, or an error.

huggingface_hub's own reads accept a cut body or an ignored Range, and resolve the file again for each range.
"""

import mmap
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import quote

import numpy as np
import requests

from sharder import threads
from sharder.errors import SharderError
from sharder.folder.recipe import Source, SourceFile
from sharder.remote.checksum import SHA256, Checksum, is_sha256
from sharder.remote.hub.connection import NETWORK_ERRORS, Connection, HubEnvironment, host_of
from sharder.remote.link import Link
from sharder.remote.patience import ExpiredError, TransientError
from sharder.remote.storage import RANGE_BYTES, Fetching, File
from sharder.safe_text import get_logger
from sharder.units import divide_up

log = get_logger(__name__)

_FIRST_BLOCK_BYTES = 1 << 14  # so that a slow link shows progress soon
_BLOCK_BYTES = 1 << 18
_IGNORED_RANGES_BEFORE_GIVING_IN = 3
_USUAL_LENGTHS = range(RANGE_BYTES * 2 // 3, RANGE_BYTES * 4 // 3)
_MOST_SPARE_BUFFERS = 3


@dataclass(frozen=True)
class HubFile(File):
    """A file on the Hub."""

    downloads: "Downloads"
    is_remote = True

    def ranges_ahead(self, range_bytes: int = RANGE_BYTES) -> int:
        return self.downloads.ranges_ahead(range_bytes)

    def read(self, start: int, end: int) -> bytes:
        return self.view(start, end).tobytes() if start < end else b""

    def view(self, start: int, end: int) -> memoryview:
        return self.downloads.read(self, range(start, end))


@dataclass
class _Body:
    """An open response, and how far into its file it has been read."""

    file: HubFile
    response: requests.Response
    position: int


class _Addresses:
    """The signed address of each file. Resolving counts against the Hub's quota, so each is resolved once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[str, str] = {}
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def of(self, file: HubFile) -> str:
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

    def forget(self, file: HubFile, address: str) -> None:
        """Unless another thread has got a new one since."""
        with self._locks[file.url]:
            if self._known.get(file.url) == address:
                del self._known[file.url]


class _Buffers:
    """Memory for ranges. That of a usual one is used again, because fresh pages take longer than receiving does.

    It is mapped, because the allocator would keep large blocks in each fetching thread's own arena.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_MOST_SPARE_BUFFERS)

    def take(self, num_bytes: int) -> memoryview:
        if num_bytes not in _USUAL_LENGTHS:
            return memoryview(mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY))
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = mmap.mmap(-1, _USUAL_LENGTHS.stop, access=mmap.ACCESS_COPY)
        owner = np.frombuffer(memory, np.uint8, num_bytes)  # which lives as long as any view of it
        weakref.finalize(owner, self._spare.append, memory)
        return owner.data


class Downloads:
    """Reads ranges of Hub files, from any thread. Sent to another process, it opens connections of its own."""

    def __init__(self, settings: HubEnvironment, fetching: Fetching = Fetching()) -> None:  # noqa: B008
        self.connection = Connection(settings, fetching.patient, fetching.pause_file)
        self._fetching = fetching
        self._addresses = _Addresses(self.connection)
        self._link = Link(fetching.most_connections)
        self._buffers = _Buffers()
        self._ranges_ignored = 0  # in a row
        self._in_sequence = threading.Lock()
        self._left_open: _Body | None = None

    def __reduce__(self) -> tuple[type, tuple[HubEnvironment, Fetching]]:
        """A copy is patient: it is made once the network is known to work."""
        return Downloads, (self.connection.settings, replace(self._fetching, patient=True))

    def close(self) -> None:
        self.connection.close()

    def open_file(self, source: Source, file: SourceFile) -> HubFile:
        url = f"{self.connection.settings.endpoint}/datasets/{source.root}/resolve/{source.revision}/{quote(file.path)}"
        name = f"{source.root}/{file.path}"
        checksum = Checksum(name, file.size, file.digest.removeprefix(SHA256)) if file.digest else None
        return HubFile(name, url, file.size, self, checksum=checksum)

    def bytes_received(self) -> int:
        return self._link.bytes_received

    def ranges_ahead(self, range_bytes: int) -> int:
        """More than there are connections, so that none waits for the oldest range to be read."""
        if self._sends_whole_files:
            return 1
        usual = self._link.connections * 9 // 8 + 2
        return max(2, usual * RANGE_BYTES // max(range_bytes, RANGE_BYTES * 3 // 4))

    @property
    def _sends_whole_files(self) -> bool:
        return self._ranges_ignored >= _IGNORED_RANGES_BEFORE_GIVING_IN

    def read(self, file: HubFile, wanted: range) -> memoryview:
        """A long range comes in parts, each on a connection of its own."""
        data = self._buffers.take(len(wanted))
        num_parts = 1 if self._sends_whole_files else max(1, round(len(wanted) / RANGE_BYTES))
        step = divide_up(len(wanted), num_parts)
        parts = [slice(start, start + step) for start in range(0, len(wanted), step)]
        for fetching in [self._link.start(partial(self._fill, data[part], file, wanted[part])) for part in parts]:
            threads.result(fetching)
        return data

    def _fill(self, data: memoryview, file: HubFile, wanted: range) -> None:
        num_filled = 0

        def read_the_rest() -> None:
            nonlocal num_filled
            rest = wanted[num_filled:]
            with self._body(file, rest) as body:
                while body.position < rest.start:
                    self._next_block(body, rest.start)
                while body.position < rest.stop:
                    block = self._next_block(body, rest.stop)
                    data[num_filled : num_filled + len(block)] = block
                    num_filled += len(block)

        self.connection.patience.retrying(read_the_rest, progress=lambda: num_filled)

    def _next_block(self, body: _Body, end: int) -> bytes:
        self.connection.patience.raise_if_cancelled()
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
    def _body(self, file: HubFile, wanted: range) -> Iterator[_Body]:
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

    def _open(self, file: HubFile, wanted: range) -> _Body:
        address = self._addresses.of(file)
        headers = {"Range": f"bytes={wanted.start}-{wanted[-1]}", "Accept-Encoding": "identity"}
        try:
            response = self.connection.get(address, file.name, headers)
        except ExpiredError:
            self._addresses.forget(file, address)
            raise
        if response.status_code == 206:
            if response.headers.get("Content-Range") == f"bytes {wanted.start}-{wanted[-1]}/{file.size}":
                self._ranges_ignored = 0
                self.connection.patience.note_answer(host_of(response.url))
                return _Body(file, response, wanted.start)
        elif response.status_code == 200 and response.headers.get("Content-Length") in (None, str(file.size)):
            self.connection.patience.note_answer(host_of(response.url))
            if len(wanted) < file.size:
                self._note_ignored_range(host_of(address))
            return _Body(file, response, 0)
        response.close()
        raise TransientError(host_of(response.url), "the server sent other bytes than were asked for")

    def _note_ignored_range(self, host: str) -> None:
        self._ranges_ignored += 1
        if self._ranges_ignored == _IGNORED_RANGES_BEFORE_GIVING_IN:
            log.warning("%s ignores byte ranges. Reading whole files in sequence, which is slower.", host)
