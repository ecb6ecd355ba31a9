"""Sending a file to a bucket in parts, at a pace that suits the link.

obstore reports no progress, and its timeout also runs while a request is being sent. Parts that are sent together
share the link, so each takes longer. A file is therefore sent in batches of parts. The time of one batch sets the size
of the next: one part on a slow link, and many parts on a fast link. The end of each batch is reported as progress.
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sharder.remote.bucket_client import BucketClient
from sharder.remote.remote import SentBytes
from sharder.units import divide_up

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_PART_BYTES = 5 << 20  # the smallest part that S3 accepts
_MOST_PARTS = 10_000  # in one object of S3
_MOST_BATCH_BYTES = 16 * _PART_BYTES  # a batch is held in memory
# A fifth of a part's timeout, so the link may slow down during a batch. With less, a distant bucket that is slow on
# each connection would never get a second part at once.
_BATCH_SECONDS = 20


class BucketUploader:
    """Sends one file at a time, and remembers the speed of the link from one file to the next."""

    def __init__(self, client: BucketClient) -> None:
        self._client = client
        self._bytes_per_second = 0.0

    def put(self, key: str, path: Path, attributes: dict[str, str], sent: SentBytes) -> None:
        part_bytes = max(_PART_BYTES, divide_up(sent.total, _MOST_PARTS))

        def attempt(store: "ObjectStore") -> None:
            put = partial(store.put, key, attributes=attributes, chunk_size=part_bytes, max_concurrency=1)
            try:
                put(path if sent.total <= part_bytes else self._batches(path, part_bytes, sent))
            except Exception:
                self._bytes_per_second = 0.0  # the link may have become too slow for a whole batch
                raise

        self._client.call(key, attempt, body_bytes=min(sent.total, part_bytes), progress=lambda: sent.count)

    def _batches(self, path: Path, part_bytes: int, sent: SentBytes) -> Iterator[bytes]:
        """Yield the file in batches, and measure how long each batch takes to arrive.

        obstore starts all parts of a batch at once. With `max_concurrency=1`, it takes the next item only when no part
        is on its way. So the empty item after a batch waits for that batch.
        """
        with path.open("rb") as file:
            while True:
                self._client.retry.raise_if_cancelled()
                num_parts = max(1, int(min(self._bytes_per_second * _BATCH_SECONDS, _MOST_BATCH_BYTES) // part_bytes))
                batch_bytes, started = num_parts * part_bytes, time.perf_counter()
                is_last = file.tell() + batch_bytes >= sent.total
                yield file.read(batch_bytes)
                if is_last:  # obstore starts a short last part only once the items have ended
                    return
                yield b""
                self._bytes_per_second = batch_bytes / (time.perf_counter() - started)
                sent.reach(file.tell())
