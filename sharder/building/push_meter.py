"""A push's progress: a bar, or without a terminal a line every 20 seconds."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sharder import progress, threads, units
from sharder.building.mirror import Mirror
from sharder.cache import sizes
from sharder.folder.manifest import Manifest, Shard
from sharder.safe_text import get_logger

log = get_logger(__name__)

_TICK_SECONDS = 0.5
_LINE_SECONDS = 20
_STALLED_SECONDS = 120  # more than one part of a file may take on a slow link


def bytes_of(manifest: Manifest, shards: Iterable[Shard]) -> int:
    """Return the size of those shards with their indexes."""
    return sum(sizes.shard_cost(manifest, shard.tokens, shard.documents) for shard in shards)


class PushMeter:
    """Counts the bytes that one thread pushes, and shows them to whoever waits for that thread."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._bytes_sent = 0
        self._bytes_before_step = 0  # a step sends some shards and then the manifest
        self._step_began_at = self._last_sent_at = time.monotonic()

    def push_next(self, manifest: Manifest) -> None:
        """Push the next shards that are ready, and count their bytes."""
        mirror, num_before = self._mirror, self._mirror.num_listed
        self._step_began_at = self._last_sent_at = time.monotonic()
        mirror.push_next(manifest, self._note_sent)
        self._bytes_before_step = self._bytes_sent
        if mirror.num_listed > num_before and not progress.has_bars():
            log.info("%s now has %s.", mirror.remote.url, units.plural(mirror.num_listed, "shard"))

    def _note_sent(self, num_bytes: int) -> None:
        self._last_sent_at = time.monotonic()
        self._bytes_sent += num_bytes

    @contextmanager
    def showing(self, manifest: Manifest) -> Iterator[None]:
        """Show how much has been sent of the shards that are ready now, for as long as the block lasts."""
        start = self._bytes_before_step
        ready = manifest.shards[self._mirror.num_listed : self._mirror.num_ready(manifest)]
        total = bytes_of(manifest, ready)

        def num_done() -> int:
            return min(self._bytes_sent - start, total)  # the total leaves out the tokenizer

        if not progress.has_bars():
            with threads.every(_LINE_SECONDS, lambda: log.info("%s", self._line(num_done(), total))):
                yield
            return
        # With miniters=0, the clock moves even while the count does not. With the delay, a short wait shows no bar.
        options = {"initial": num_done(), "miniters": 0, "smoothing": 0, "delay": _TICK_SECONDS, "leave": False}
        with (
            progress.bar("pushing", total, "B", **options) as bar,
            threads.every(_TICK_SECONDS, lambda: bar.update(num_done() - bar.n)),
        ):
            yield

    def _line(self, done: int, total: int) -> str:
        line = f"Pushing to {self._mirror.remote.url}: {units.size(done)} of {units.size(total)}"
        if (silence := time.monotonic() - self._last_sent_at) > _STALLED_SECONDS:
            return f"{line}, with no sign of progress for {units.duration(silence)}."
        if step_bytes := self._bytes_sent - self._bytes_before_step:
            rate = step_bytes / max(self._last_sent_at - self._step_began_at, 1e-6)
            return f"{line}, {units.size(rate)}/s, {units.duration((total - done) / rate)} left."
        return f"{line}."
