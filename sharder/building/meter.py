"""A build's progress: a bar for the shard and one overall, or without a terminal a line for each shard."""

import logging
import time
from typing import Any

from sharder import progress, units
from sharder.building.plan import SourceMap
from sharder.building.tokens import Summary
from sharder.folder import layout
from sharder.folder.layout import Slot
from sharder.folder.manifest import Manifest, Shard

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, manifest: Manifest, source: SourceMap) -> None:
        self._manifest, self._source = manifest, source
        self._overall: Any = None
        self._bar: Any = None

    def begin(self, first: int, end: int | None) -> None:
        """A run of shards starts. Positions count tokens from the start of the whole stream."""
        self._first = self._written = self._tokenized = layout.tokens_before(self._manifest, first)
        self._limit = layout.tokens_before(self._manifest, end) if end is not None else None
        self._end = (
            self._manifest.total_tokens if self._manifest.status == "complete" else self._manifest.estimated_tokens
        )
        self._started = time.monotonic()
        self.close()
        self._overall = progress.bar(
            "overall".ljust(len(layout.slot(self._manifest, 10**5).file)), None, " tokens", position=1, smoothing=0.02
        )

    def chunk(self, summary: Summary) -> None:
        self._tokenized += summary.num_tokens
        share = self._source.share(summary.file, summary.stored_offset)
        if share and self._tokenized > 10**6 and self._manifest.status != "complete":
            self._end = int(self._tokenized / share)

    def _total(self) -> int | None:
        ends = [end for end in (self._limit, self._end and max(self._end, self._tokenized)) if end]
        return max(min(ends), self._written) - self._first if ends else None

    def write(self, slot: Slot, num_tokens: int) -> None:
        before = layout.tokens_before(self._manifest, slot.number)
        self._written, total = before + num_tokens, self._total()
        if self._bar is None:
            self._bar = progress.bar(slot.file, slot.capacity, " tokens", position=0)
        self._bar.total = max(1, min(slot.capacity, self._first + total - before if total else slot.capacity))
        self._bar.update(num_tokens - self._bar.n)
        self._overall.total = total
        self._overall.update(self._written - self._first - self._overall.n)

    def shard(self, slot: Slot, shard: Shard, last: bool) -> None:
        self.write(slot, shard.tokens)
        if not self._overall.disable:
            self._overall.clear()
        progress.finish(self._bar, shard.tokens)
        self._bar = None
        done = self._written - self._first
        total = done if last else self._total()
        if total == done:
            self._overall.pos = 0
            progress.finish(self._overall, done)
        if not progress.has_bars():
            rate = done / max(time.monotonic() - self._started, 1e-6)
            left = f", {done / total:.0%} done, {units.duration((total - done) / rate)} left" if total else ""
            log.info("%s: %s, %s tokens/s%s", shard.file, units.plural(shard.tokens, "token"), units.count(rate), left)

    def close(self) -> None:
        """Bars that did not finish are taken off the screen."""
        for bar in (self._overall, self._bar):
            if bar is not None:
                bar.leave = False
                bar.close()
        self._overall = self._bar = None
