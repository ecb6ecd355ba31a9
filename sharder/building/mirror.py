"""Bringing a remote up to a folder: the shards first and the manifest last, so that a reader sees a whole one."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from sharder.concurrency import threads
from sharder.errors import DamagedError, SharderError
from sharder.folder import files
from sharder.folder.hashed import listed_files
from sharder.folder.state import FolderState
from sharder.format import layout, publishing
from sharder.format.manifest import Manifest, dump_manifest
from sharder.storage.interface import Entry, OvertakenError, Publication, Upload, WritableStorage
from sharder.storage.manifests import is_shard_name, read_manifest

# Readers see a shard only once a manifest lists it. So a manifest follows about every two minutes, even on a slow link.
_SECONDS_BETWEEN_MANIFESTS = 120
_FIRST_BYTES_AT_ONCE = 100_000_000  # before the link's rate is known
_MOST_AT_ONCE = 48  # shards. With their indexes and three other files, that is within the Hub's 100 for a commit
_CHECKED_AT_ONCE = 8
_ATTEMPTS = 8  # when other pushes keep changing the remote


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
