"""Push a finished folder, or push the shards of a running build as they are recorded.

`Mirror` finds out what the remote lacks and sends it: the shards first and the manifest last, so that a reader always
sees a whole folder. `Pusher` runs a mirror in a thread beside a build.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sharder import terminal, units
from sharder.concurrency import threads
from sharder.errors import DamagedError, SharderError, UsageError
from sharder.folder import budget, files
from sharder.folder.hashed import listed_files
from sharder.folder.state import FolderState
from sharder.format import layout, publishing
from sharder.format.manifest import Manifest, Shard, dump_manifest
from sharder.paths import is_address, quoted
from sharder.storage.addresses import hub_parts, open_writable
from sharder.storage.interface import Entry, OvertakenError, Publication, Upload, WritableStorage
from sharder.storage.manifests import is_shard_name, read_manifest
from sharder.terminal import get_logger

log = get_logger(__name__)

_FREE_PRIVATE_BYTES = 100 * 10**9  # for all private repositories of a free account on the Hub

_TICK_SECONDS = 0.5
_LINE_SECONDS = 20
_STALLED_SECONDS = 120  # more than one part of a file may take on a slow link

# Readers see a shard only once a manifest lists it. So a manifest follows about every two minutes, even on a slow link.
_SECONDS_BETWEEN_MANIFESTS = 120
_FIRST_BYTES_AT_ONCE = 100_000_000  # before the link's rate is known
_MOST_AT_ONCE = 48  # shards. With their indexes and three other files, that is within the Hub's 100 for a commit
_CHECKED_AT_ONCE = 8
_ATTEMPTS = 8  # when other pushes keep changing the remote


@dataclass(frozen=True)
class Pushed:
    """The fields are keys of `push --json`."""

    url: str
    num_shards: int  # of the folder's, that the remote now holds
    sent: int  # of those
    bytes_sent: int
    finished: bool  # whether those are all the shards that the folder is meant to have


class Mirror:
    """A remote that holds the start of one folder's data, or nothing yet. One thread at a time may push."""

    def __init__(self, remote: WritableStorage, folder_state: FolderState) -> None:
        self.remote = remote
        self.num_listed = 0  # of the folder's first shards, that the remote is seen to list and to hold
        self._found_there: set[int] = set()  # at the first look, also beyond a shard that the remote has lost
        self.num_sent = self.bytes_sent = 0
        self._bytes_at_once = _FIRST_BYTES_AT_ONCE
        self._folder_state = folder_state
        self._folder = folder_state.folder

    @property
    def is_finished(self) -> bool:
        """Whether the remote has all the shards that the folder is meant to have."""
        return self._folder_state.is_finished and self.num_listed == len(self._folder_state.manifest.shards)

    def look(self, manifest: Manifest, is_public: bool = False) -> None:
        """Find out which shards the remote has, and raise if this folder cannot be pushed there."""
        self._refuse_unfit(manifest)
        self.remote.prepare(is_public)
        theirs, their_entry = self._remotes_manifest(manifest)
        if theirs and their_entry:
            listed = range(min(len(manifest.shards), len(theirs.shards)))
            verdicts = threads.mapped(partial(self._has_shard, manifest, their_entry), listed, lambda: _CHECKED_AT_ONCE)
            self._found_there = {number for number, is_there in zip(listed, verdicts, strict=True) if is_there}
            self.num_listed = min(set(range(len(listed) + 1)) - self._found_there)

    def _has_shard(self, manifest: Manifest, their_manifest: Entry, number: int) -> bool:
        """On a path, where that would mean reading it, a shard of its size that is older than the manifest passes."""
        shard = manifest.shards[number]
        for upload in self._uploads_of(manifest, range(number, number + 1)):
            if upload.name == shard.file and their_manifest.mtime_ns and (entry := self.remote.find(shard.file)):
                has_its_size = entry.size == layout.shard_bytes(manifest, shard.tokens)
                if has_its_size and entry.mtime_ns < their_manifest.mtime_ns:
                    continue
            if self._is_missing(upload):
                return False
        return True

    def _refuse_unfit(self, manifest: Manifest) -> None:
        if self.remote.most_shards and len(manifest.shards) > self.remote.most_shards:
            raise SharderError(
                f"A folder at {self.remote.url} takes at most {self.remote.most_shards:,} shards. Push to a bucket, or "
                "build with a larger --shard-size."
            )
        if unfit := [shard.file for shard in manifest.shards if not is_shard_name(shard.file)]:
            raise SharderError(f"`sharder pull` would refuse the name {unfit[0]!r}. Rename it, and adopt the folder.")

    def _remotes_manifest(self, ours: Manifest) -> tuple[Manifest | None, Entry | None]:
        if (found := read_manifest(self.remote)) is None:
            return None, None
        theirs = found[0]
        difference = theirs.distrust and "its ids are marked as wrong"
        difference = difference or publishing.first_difference(ours, theirs)
        if difference := difference or publishing.difference_in_inputs(ours, theirs):
            raise SharderError(
                f"{self.remote.url} holds other data than {self._folder}: {difference}. Nothing there was replaced. "
                "Push to another address."
            )
        return found

    def num_ready(self, manifest: Manifest) -> int:
        """Up to which shard the remote can be brought with what is on this disk."""
        for number in range(self.num_listed, len(manifest.shards)):
            if number not in self._found_there and not (self._folder / manifest.shards[number].file).exists():
                return number
        return len(manifest.shards)

    def push_next(self, manifest: Manifest, on_sent: Callable[[int], None]) -> None:
        """Some of the shards that are ready. With none, the manifest alone may have news, such as that it is whole."""
        self._refuse_unfit(manifest)
        num_at_once = min(1 + self._bytes_at_once // layout.shard_bytes(manifest, manifest.shard_size), _MOST_AT_ONCE)
        numbers = range(self.num_listed, self.num_ready(manifest))[:num_at_once]
        uploads = list(self._uploads_of(manifest, numbers))
        # With the shards' places too, since two data sets need share no name.
        claims = {upload.name: upload.sha256 for upload in uploads}
        claims |= {f"shard {number}": manifest.shards[number].sha256 for number in numbers}
        for _ in range(_ATTEMPTS):
            try:
                with self.remote.claiming(claims):
                    self._publish(manifest, numbers.stop, uploads, on_sent)
            except OvertakenError:
                continue
            self.num_listed = numbers.stop
            return
        raise SharderError(f"Other pushes keep changing {self.remote.url}. Push again once they have ended.")

    def _publish(
        self, manifest: Manifest, num_shards: int, uploads: list[Upload], on_sent: Callable[[int], None]
    ) -> None:
        theirs, before = self._remotes_manifest(manifest)
        public = publishing.for_publishing(publishing.start_of(manifest, num_shards))
        missing = [upload for upload in uploads if self._is_missing(upload)]
        if theirs and not self._replaces(public, theirs):
            public = publishing.for_publishing(theirs)  # release 0.1.0 published the start of the first document
            if not missing and public == theirs:
                return
        self._check_hashes(missing)
        text, card = dump_manifest(public).encode(), publishing.card(public, self.remote.url)
        started = time.monotonic()
        self.remote.publish(Publication(missing, text, before, card), on_sent)
        num_bytes, seconds = sum(upload.path.stat().st_size for upload in missing), time.monotonic() - started
        self._bytes_at_once = max(_FIRST_BYTES_AT_ONCE, int(num_bytes * _SECONDS_BETWEEN_MANIFESTS / max(seconds, 1)))
        self.num_sent += len({upload.name for upload in missing} & {shard.file for shard in manifest.shards})
        self.bytes_sent += num_bytes

    def _replaces(self, ours: Manifest, theirs: Manifest) -> bool:
        """Return whether our manifest is newer than the remote's manifest of the same data."""
        if len(ours.shards) != len(theirs.shards):
            return len(ours.shards) > len(theirs.shards)
        # With equal shards, this folder says whether more are to come, unless it is only a downloaded copy.
        if ours.is_complete or theirs.is_complete:
            return not theirs.is_complete
        recipe = self._folder_state.manifest.recipe
        is_the_original = recipe is not None and not recipe.source.is_detached
        return is_the_original and ours.is_finished != theirs.is_finished

    def _uploads_of(self, manifest: Manifest, numbers: range) -> Iterator[Upload]:
        hashes = {manifest.tokenizer.file: manifest.tokenizer.sha256} if manifest.tokenizer and 0 in numbers else {}
        for number in numbers:
            hashes |= {each.name: each.sha256 for each in listed_files(manifest.shards[number], number)}
        return (Upload(name, self._folder / name, sha256) for name, sha256 in hashes.items())

    def _is_missing(self, upload: Upload) -> bool:
        is_held = self.remote.holds(upload.name, upload.sha256)
        if is_held is False:
            raise SharderError(
                f"{self.remote.url_of(upload.name)} is in the way and is not this folder's, so it was left alone. "
                "If it is damaged or not needed, delete it; or else push to another address."
            )
        return is_held is None

    def _check_hashes(self, uploads: list[Upload]) -> None:
        """Each is read for that, whatever is known of it: a remote's file is never replaced."""
        for upload in uploads:
            if not files.has_hash(upload.path, upload.sha256):
                raise DamagedError(
                    f"{upload.path} is missing or altered, so it was not sent. {self._folder_state.remedy}"
                )

    def confirm(self, manifest: Manifest, numbers: list[int]) -> None:
        """Before those are evicted."""
        for number in numbers:
            for upload in self._uploads_of(manifest, range(number, number + 1)):
                self.remote.refuse_if_same_file(upload.name, upload.path)
                if not self.remote.holds(upload.name, upload.sha256):
                    raise SharderError(f"{self.remote.url_of(upload.name)} is gone or altered.")

    def retract(self, manifest: Manifest) -> None:
        """Once shards have been withdrawn or distrusted here, the remote must not offer them either."""
        with self.remote.claiming({}):
            if (found := read_manifest(self.remote)) and not publishing.first_difference(manifest, found[0]):
                theirs, before = found
                if manifest.distrust or len(theirs.shards) > len(manifest.shards):
                    public = publishing.for_publishing(publishing.start_of(manifest, len(theirs.shards)))
                    self.remote.publish(Publication([], dump_manifest(public).encode(), before, ""), lambda _: None)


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
