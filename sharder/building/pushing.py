"""Pushing a folder that is there, and pushing beside a build."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sharder import threads, units
from sharder.building.mirror import Mirror
from sharder.building.push_meter import PushMeter, bytes_of
from sharder.errors import SharderError, UsageError
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest
from sharder.paths import is_address, quoted
from sharder.remote.locations import hub_parts, open_writable
from sharder.safe_text import get_logger

log = get_logger(__name__)

_FREE_PRIVATE_BYTES = 100 * 10**9  # for all private repositories of a free account on the Hub


@dataclass(frozen=True)
class Pushed:
    """The fields are keys of `push --json`."""

    url: str
    num_shards: int  # of the folder's, that the remote now holds
    sent: int  # of those
    bytes_sent: int
    finished: bool  # whether those are all the shards that the folder is meant to have


@contextmanager
def _open_mirror(ledger: Ledger, url: str, is_public: bool) -> Iterator[Mirror]:
    if not is_address(url) and Path(url).resolve().is_relative_to(ledger.folder.resolve()):
        raise UsageError(f"{url} is within {ledger.folder}. Push to a path outside it.")
    ledger.refuse_if_distrusted()
    with closing(open_writable(url)) as remote:
        mirror = Mirror(remote, ledger)
        mirror.look(ledger.manifest, is_public)
        yield mirror


def push_folder(folder: Path, url: str, is_public: bool = False) -> Pushed:
    """It takes no lock, so a running build's folder is pushed as far as it has come."""
    ledger = Ledger.load(folder)
    manifest = ledger.manifest
    if not manifest.shards:
        raise SharderError(f"{folder} has no shard yet. Build it first.")
    with _open_mirror(ledger, url, is_public) as mirror:
        if mirror.num_listed < len(manifest.shards):
            warn_of_storage_limit(url, is_public, bytes_of(manifest, manifest.shards))
        meter, end = PushMeter(mirror), mirror.num_ready(manifest)
        with meter.showing(manifest):
            while end:
                mirror.remote.wait_for_turn(lambda: False)
                meter.push_next(manifest)
                if mirror.num_listed >= mirror.num_ready(manifest):
                    break
        if mirror.num_listed < len(manifest.shards):
            raise _absent_error(ledger, mirror)
        return outcome_of(mirror)


def warn_of_storage_limit(url: str, is_public: bool, num_bytes: int) -> None:
    """Warn if a folder of that size would go to a private Hub repository, and is too large for a free account."""
    if num_bytes <= _FREE_PRIVATE_BYTES or not (parts := hub_parts(url)):
        return
    from sharder.remote.hub.repository import is_private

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


def _absent_error(ledger: Ledger, mirror: Mirror) -> SharderError:
    manifest, url = ledger.manifest, mirror.remote.url
    advice = ledger.remedy
    if manifest.can_be_made_again:
        advice = f"To make and push the rest, run: sharder resume {quoted(ledger.folder)} --push {quoted(url)}"
    elif ledger.max_disk:
        advice = "Pull the folder again without --max-disk first."
    return SharderError(
        f"{url} has the first {units.plural(mirror.num_listed, 'shard')}, and "
        f"{manifest.shards[mirror.num_listed].file} is not in {ledger.folder}. {advice}"
    )


def outcome_of(mirror: Mirror) -> Pushed:
    return Pushed(mirror.remote.url, mirror.num_listed, mirror.num_sent, mirror.bytes_sent, mirror.is_finished)


class Pusher:
    """Pushes a build's shards in a thread of its own, as they are recorded. Its failure ends the build."""

    def __init__(self, mirror: Mirror, manifest: Manifest) -> None:
        self.mirror = mirror
        self._meter = PushMeter(mirror)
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
def pushing_beside(ledger: Ledger, url: str, is_public: bool) -> Iterator[Pusher]:
    """Push the shards that are recorded within the block. The caller holds the folder's lock."""
    with _open_mirror(ledger, url, is_public) as mirror, closing(Pusher(mirror, ledger.manifest)) as pusher:
        try:
            yield pusher
        except SharderError as error:
            try:
                pusher.retract_if_needed()
            except SharderError as failure:
                raise SharderError(f"{error} {url} may still offer those shards, so delete it: {failure}") from error
            raise
