"""Push a finished folder, or push the shards of a running build as they are recorded, and show the progress.

mirror.py decides what the remote lacks, and sends it.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sharder import terminal, units
from sharder.building.mirror import Mirror
from sharder.concurrency import threads
from sharder.errors import SharderError, UsageError
from sharder.folder import budget
from sharder.folder.state import FolderState
from sharder.format.manifest import Manifest, Shard
from sharder.paths import is_address, quoted
from sharder.storage.addresses import hub_parts, open_writable
from sharder.terminal import get_logger

log = get_logger(__name__)

_FREE_PRIVATE_BYTES = 100 * 10**9  # for all private repositories of a free account on the Hub

_TICK_SECONDS = 0.5
_LINE_SECONDS = 20
_STALLED_SECONDS = 120  # more than one part of a file may take on a slow link


@dataclass(frozen=True)
class Pushed:
    """The fields are keys of `push --json`."""

    url: str
    num_shards: int  # of the folder's, that the remote now holds
    sent: int  # of those
    bytes_sent: int
    finished: bool  # whether those are all the shards that the folder is meant to have


@contextmanager
def _open_mirror(folder_state: FolderState, url: str, is_public: bool) -> Iterator[Mirror]:
    if not is_address(url) and Path(url).resolve().is_relative_to(folder_state.folder.resolve()):
        raise UsageError(f"{url} is within {folder_state.folder}. Push to a path outside it.")
    folder_state.refuse_if_distrusted()
    with closing(open_writable(url)) as remote:
        mirror = Mirror(remote, folder_state)
        mirror.look(folder_state.manifest, is_public)
        yield mirror


def push_folder(folder: Path, url: str, is_public: bool = False) -> Pushed:
    """It takes no lock, so a running build's folder is pushed as far as it has come."""
    folder_state = FolderState.load(folder)
    manifest = folder_state.manifest
    if not manifest.shards:
        raise SharderError(f"{folder} has no shard yet. Build it first.")
    with _open_mirror(folder_state, url, is_public) as mirror:
        if mirror.num_listed < len(manifest.shards):
            warn_of_storage_limit(url, is_public, bytes_of(manifest, manifest.shards))
        meter, end = PushProgress(mirror), mirror.num_ready(manifest)
        with meter.showing(manifest):
            while end:
                mirror.remote.wait_for_turn(lambda: False)
                meter.push_next(manifest)
                if mirror.num_listed >= mirror.num_ready(manifest):
                    break
        if mirror.num_listed < len(manifest.shards):
            raise _absent_error(folder_state, mirror)
        return outcome_of(mirror)


def warn_of_storage_limit(url: str, is_public: bool, num_bytes: int) -> None:
    """Warn if a folder of that size would go to a private Hub repository, and is too large for a free account."""
    if num_bytes <= _FREE_PRIVATE_BYTES or not (parts := hub_parts(url)):
        return
    from sharder.storage.hub import is_private

    try:
        will_be_private = is_private(parts[0])
    except SharderError:  # in a dry run, the repository may not exist yet
        will_be_private = not is_public
    if will_be_private:
        log.warning(
            "This push puts about %s in the private repository %s, and a free account on the Hub has %s of private "
            "storage. Unless your plan has more, push to a bucket, push to a new repository with --public, or make "
            "this repository public in its settings.",
            units.size(num_bytes),
            parts[0],
            units.size(_FREE_PRIVATE_BYTES),
        )


def _absent_error(folder_state: FolderState, mirror: Mirror) -> SharderError:
    manifest, url = folder_state.manifest, mirror.remote.url
    advice = folder_state.remedy
    if manifest.can_be_made_again:
        advice = f"To make and push the rest, run: sharder resume {quoted(folder_state.folder)} --push {quoted(url)}"
    elif folder_state.max_disk:
        advice = "Pull the folder again without --max-disk first."
    return SharderError(
        f"{url} has the first {units.plural(mirror.num_listed, 'shard')}, and "
        f"{manifest.shards[mirror.num_listed].file} is not in {folder_state.folder}. {advice}"
    )


def outcome_of(mirror: Mirror) -> Pushed:
    return Pushed(mirror.remote.url, mirror.num_listed, mirror.num_sent, mirror.bytes_sent, mirror.is_finished)


class Pusher:
    """Pushes a build's shards in a thread of its own, as they are recorded. Its failure ends the build."""

    def __init__(self, mirror: Mirror, manifest: Manifest) -> None:
        self.mirror = mirror
        self._meter = PushProgress(mirror)
        self._manifest = manifest
        self._changed = threading.Condition()
        self._offered: Manifest | None = None  # until the remote has all of it that is on disk
        self._most_offered = len(manifest.shards)
        self._is_closed = False
        self._thread = threads.start(self._keep_pushing)

    @property
    def num_pushed(self) -> int:
        return self.mirror.num_listed

    def offer(self) -> None:
        """Have the manifest's shards pushed. Call this in the recorder's thread, when the manifest has been saved."""
        self._raise_if_failed()
        self._most_offered = max(self._most_offered, len(self._manifest.shards))
        if self._manifest.shards:
            with self._changed:
                self._offered = replace(self._manifest, shards=list(self._manifest.shards))
                self._changed.notify_all()

    def _keep_pushing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._offered or self._is_closed)
            self.mirror.remote.wait_for_turn(lambda: self._is_closed)
            if self._is_closed or (offered := self._offered) is None:
                return
            if self.mirror.num_ready(offered):
                self._meter.push_next(offered)
            with self._changed:
                if self._offered is offered and self.mirror.num_listed >= self.mirror.num_ready(offered):
                    self._offered = None
                self._changed.notify_all()

    def _raise_if_failed(self) -> None:
        if self._thread.done():
            self._thread.result()

    def wait_beyond(self, num_listed: int) -> bool:
        """Until the remote has more shards than that. False if it has all that it can get."""
        self._wait_while(lambda: self.mirror.num_listed <= num_listed)
        return self.mirror.num_listed > num_listed

    def _wait_while(self, is_behind: Callable[[], bool]) -> None:
        """Show the progress while the condition holds and the remote lacks some of what was offered."""
        if offered := self._offered:
            with self._meter.showing(offered), self._changed:
                while self._offered and is_behind():
                    self._raise_if_failed()
                    self._changed.wait(0.1)

    def confirm(self, numbers: Sequence[int]) -> None:
        """Before those shards are evicted. One that is not pushed yet lies beyond a gap, and will be made again."""
        try:
            self.mirror.confirm(self._manifest, [number for number in numbers if number < self.mirror.num_listed])
        except SharderError as error:
            raise SharderError(f"No more shards are evicted: {error} Run the same command again.") from error

    def catch_up(self) -> None:
        self.offer()
        self._wait_while(lambda: True)

    def finish(self) -> Pushed:
        self.catch_up()
        return outcome_of(self.mirror)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def retract_if_needed(self) -> None:
        """After a failure, which may have withdrawn or distrusted shards."""
        if self._manifest.distrust or len(self._manifest.shards) < self._most_offered:
            self.close()
            with suppress(SharderError, OSError):
                threads.result(self._thread)
            self.mirror.retract(self._manifest)


@contextmanager
def pushing_beside(folder_state: FolderState, url: str, is_public: bool) -> Iterator[Pusher]:
    """Push the shards that are recorded within the block. The caller holds the folder's lock."""
    with _open_mirror(folder_state, url, is_public) as mirror, closing(Pusher(mirror, folder_state.manifest)) as pusher:
        try:
            yield pusher
        except SharderError as error:
            try:
                pusher.retract_if_needed()
            except SharderError as failure:
                raise SharderError(f"{error} {url} may still offer those shards, so delete it: {failure}") from error
            raise


def bytes_of(manifest: Manifest, shards: Iterable[Shard]) -> int:
    """Return the size of those shards with their indexes."""
    return sum(budget.shard_cost(manifest, shard.tokens, shard.documents) for shard in shards)


class PushProgress:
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
        if mirror.num_listed > num_before and not terminal.has_bars():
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

        if not terminal.has_bars():
            with threads.every(_LINE_SECONDS, lambda: log.info("%s", self._line(num_done(), total))):
                yield
            return
        # With miniters=0, the clock moves even while the count does not. With the delay, a short wait shows no bar.
        options = {"initial": num_done(), "miniters": 0, "smoothing": 0, "delay": _TICK_SECONDS, "leave": False}
        with (
            terminal.progress_bar("pushing", total, "B", **options) as bar,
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
