"""The one operation of a pull: download a run of shards, and record them."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from sharder import progress, units
from sharder.building.maintenance import load_tokenizer_again
from sharder.cache import hashed
from sharder.cache.hashed import Listed
from sharder.cache.leases import live_needs
from sharder.cache.restorer import Restorer
from sharder.doubts import refuse
from sharder.errors import DamagedError, SharderError
from sharder.folder import files, index, layout, publishing
from sharder.folder.ledger import Ledger
from sharder.folder.local import RunOptions
from sharder.folder.lock import Hold
from sharder.folder.manifest import Shard
from sharder.remote.failures import ChangedError
from sharder.remote.read_ahead import opened_in_line
from sharder.remote.remote import Entry, Remote
from sharder.safe_text import get_logger
from sharder.tokenizing.for_transformers import keep_copy
from sharder.tokenizing.tokenizer import as_in_folder
from sharder.tools import adopt
from sharder.tools.formats import foreign_doubts
from sharder.tools.pulling.download import Download, clear_parts
from sharder.tools.pulling.offer import Offer, with_newest_shards

log = get_logger(__name__)

_FILES_OPENED_EARLY = 8
_MOST_HEADER_BYTES = 1 << 16  # more than the usual one, in a shard that was adopted
_MOST_TOKENIZER_BYTES = 200_000_000
_WAIT_FOR_PUSH_SECONDS = 60 * 60  # a shard of 200 MB takes 53 minutes at 0.5 Mbit/s
_MOST_SECONDS_BETWEEN_LOOKS = 30
_PAUSE_SECONDS = 0.2
_TO_MEND = "Delete what is there under that name, and push or copy it again."


class Puller(Restorer):
    """Downloads and records the shards of one folder."""

    def __init__(self, hold: Hold, ledger: Ledger, remote: Remote, offer: Offer) -> None:
        super().__init__(hold, ledger)
        self._remote = remote
        self._offer = offer
        self._allowed = ledger.last_run.options.allow
        self._next_look = 0.0  # at a remote that is still being pushed
        self._seconds_between_looks = 1.0
        self._seconds_waited = 0.0  # by a loader, since the remote last grew

    def confirm(self, numbers: Sequence[int]) -> None:
        """A byte of each shows that it can still be read with today's keys."""
        try:
            for number in numbers:
                for name, sha256 in self._hashes_of(number).items():
                    self._remote.refuse_if_same_file(name, self._folder / name)
                    entry = self._entry(number, name)
                    self._remote.open(entry).read(0, 1)
                    if not self._remote.has_hash(entry, sha256):
                        raise ChangedError(self._remote.url_of(name))
        except SharderError as error:
            raise SharderError(f"No more shards are evicted, because they could not be had again: {error}") from error

    def bring(self, first: int, go_on: Callable[[int], bool]) -> None:
        """If the remote does not have that shard yet, this returns without it, so that other shards can be brought."""
        if first < self._num_offered:
            self.download(range(first, self._num_offered), go_on=go_on)
        elif time.monotonic() >= self._next_look:
            self._look_for_new_shards()
        else:
            time.sleep(_PAUSE_SECONDS)

    def download_the_rest(self) -> None:
        """Finish a folder that has no budget, waiting for shards that have not been pushed yet."""
        self.keep_tokenizer()
        self.take_up_what_is_here()
        while not self._ledger.is_finished:
            self._saver.save()
            self.bring(len(self._manifest.shards), go_on=lambda _: True)
        self._saver.save()

    @property
    def _num_offered(self) -> int:
        """How many shards the remote has, within the folder's limit."""
        return len(self._offer.manifest.shards[: self._ledger.max_shards])

    def _look_for_new_shards(self) -> None:
        """Read the remote's manifest again. The longer it has not grown, the less often this is done."""
        ledger, num_before = self._ledger, self._num_offered
        self._offer = with_newest_shards(self._remote, ledger)
        ledger.pulled = self._offer.pulled
        ledger.note_run(RunOptions(max_shards=self._offer.num_shards_for(ledger.max_shards, None)))
        recorded = self._manifest.shards
        if self.room and len(recorded) >= layout.num_val_shards(self._manifest):  # so that a loader can begin anywhere
            recorded += self._offer.manifest.shards[len(recorded) : self._num_offered]
        offered = publishing.start_of(self._offer.manifest, len(recorded))
        self._manifest.status, self._manifest.val_end = offered.status, offered.val_end
        self._saver.save()

        if self._num_offered > num_before or ledger.is_finished:
            self._seconds_between_looks, self._seconds_waited = 1, 0
        if self._seconds_waited > _WAIT_FOR_PUSH_SECONDS:
            raise SharderError(
                f"{self._remote.url} is unfinished, and has got no new shard for {_WAIT_FOR_PUSH_SECONDS // 60} "
                "minutes. Run its build or push again where it stopped."
            )
        # Seconds are counted, so that no time passes while this machine sleeps, or while the loaders still have data.
        is_awaited = any(needs.awaited for needs in live_needs(self._folder))
        self._seconds_waited = self._seconds_waited + self._seconds_between_looks if is_awaited else 0
        self._next_look = time.monotonic() + self._seconds_between_looks
        self._seconds_between_looks = min(1.1 * self._seconds_between_looks, _MOST_SECONDS_BETWEEN_LOOKS)

    def _bring_over_damage(self, numbers: list[int]) -> None:
        self.download(numbers, over_damage=True)

    def download(
        self, numbers: Sequence[int], *, over_damage: bool = False, go_on: Callable[[int], bool] = lambda _: True
    ) -> None:
        """In that order. `go_on` is asked before each but the first."""
        downloads = opened_in_line(self._openers(numbers), lambda: _FILES_OPENED_EARLY)
        total = sum(layout.shard_bytes(self._manifest, self._offered(number).tokens) for number in numbers)
        started, done = time.monotonic(), 0
        with progress.bar("pulling", total, "B", smoothing=0.02, leave=False) as bar:
            for number in numbers:
                if number != numbers[0] and not go_on(number):
                    return
                self._download_shard(
                    number, {name: next(downloads) for name in self._hashes_of(number)}, over_damage, bar
                )
                done += layout.shard_bytes(self._manifest, self._offered(number).tokens)
                _log_progress(self._offered(number).file, done, total, time.monotonic() - started)

    def _offered(self, number: int) -> Shard:
        """Its record, as far as that is known."""
        return (self._manifest if number < len(self._manifest.shards) else self._offer.manifest).shards[number]

    def _hashes_of(self, number: int) -> dict[str, str]:
        """Of the files that are downloaded. A token file has no index there, and no hash until it is recorded."""
        listed = self._listed(number)
        return {each.name: each.sha256 for each in (listed if self._offer.has_own_manifest else listed[-1:])}

    def _entry(self, number: int, name: str) -> Entry:
        if not self._offer.has_own_manifest:
            pinned = self._offer.pulled.token_files[number]
            if number < len(self._manifest.shards):  # its hash pins it now, so it may have another time or ETag
                return self._find(name, range(pinned.size, pinned.size + 1))
            return pinned
        shard = self._offered(number)
        if name == shard.file:
            size = layout.shard_bytes(self._manifest, shard.tokens)
            return self._find(name, range(size - layout.shard_bytes(self._manifest, 0), size + _MOST_HEADER_BYTES))
        return self._find(name, range(index.size(shard.documents), index.size(shard.documents) + 1))

    def _find(self, name: str, sizes: range) -> Entry:
        entry = self._remote.find(name)
        if entry is None or entry.size not in sizes:
            how = "is missing" if entry is None else f"cannot have {entry.size:,} bytes"
            raise DamagedError(f"{self._remote.url_of(name)} {how}, going by the manifest. {_TO_MEND}")
        return entry

    def _openers(self, numbers: Sequence[int]) -> Iterator[Callable[[], Download]]:
        def open_download(number: int, name: str, sha256: str) -> Download:
            entry = self._entry(number, name)
            return Download(self._remote, self._folder, entry, sha256 or self._remote.known_hash(entry))

        for number in numbers:
            for name, sha256 in self._hashes_of(number).items():
                yield partial(open_download, number, name, sha256)

    def _download_shard(
        self, number: int, downloads: dict[str, Download], over_damage: bool, bar: "progress.Bar"
    ) -> None:
        self._hold.check()
        clear_parts(self._folder, but=[download.sha256 for download in downloads.values()])
        if self.room:
            self.room.make_room(self.room.cost(number))
        name = self._offered(number).file
        paths = {
            each: download.finish(bar.update if each == name else lambda _: None)
            for each, download in downloads.items()
        }
        if self._offer.has_own_manifest:
            self._publish(number, paths, over_damage)
            self._record(number, self._offered(number))
        else:
            self._adopt(number, paths[name], over_damage)
        self.brought.append(number)

    def _adopt(self, number: int, path: Path, over_damage: bool) -> None:
        """Its record comes before its name, since only that could tell a later run whose file it is."""
        name, draft = self._offered(number).file, files.draft_path(self._folder)
        try:
            shard, _ = adopt.scan_file(path, name, self._manifest, draft, lambda _: None, "zeros" in self._allowed)
        except ValueError as flaw:
            raise DamagedError(
                f"{self._remote.url_of(name)} {flaw}. Leave it out with --exclude if it holds no tokens, or check "
                "--dtype and --tokenizer."
            ) from None
        samples = {name: path} | {first.file: self._folder / first.file for first in self._manifest.shards[:1]}
        first_ids = [(each, adopt.first_ids_of(at, self._manifest)) for each, at in samples.items() if at.exists()]
        refuse(foreign_doubts.about_ids(first_ids, self._manifest), self._allowed)
        if not over_damage:
            files.check_replaceable(self._folder / name, shard.sha256)
        self._record(number, shard)
        self._saver.save()
        if self.room:  # for its index, whose size was a guess
            self.room.make_room(self.room.cost(number))
        self._publish(number, ({index.name(number): draft} if shard.index_sha256 else {}) | {name: path}, over_damage)
        draft.unlink(missing_ok=True)

    def _listed(self, number: int) -> list[Listed]:
        return hashed.listed_files(self._offered(number), number)

    def _publish(self, number: int, paths: dict[str, Path], over_damage: bool) -> None:
        self._hold.check()
        hashed.publish(self._folder, {listed: paths[listed.name] for listed in self._listed(number)}, over_damage)

    def _record(self, number: int, shard: Shard) -> None:
        if number == len(self._manifest.shards):
            self._manifest.shards.append(shard)
            if len(self._manifest.shards) == len(self._offer.manifest.shards):
                self._manifest.status = self._offer.manifest.status
            self._saver.save_when_due()

    def take_up_what_is_here(self) -> None:
        """Record the next shards that have their hashes already, as after a kill or in a copy made by other means."""
        while self._offer.has_own_manifest and (number := len(self._manifest.shards)) < self._num_offered:
            is_here = all((self._folder / each.name).is_file() for each in self._listed(number))
            if not (is_here and all(hashed.check(self._folder, each) for each in self._listed(number))):
                return
            self._record(number, self._offered(number))

    def keep_tokenizer(self, over_damage: bool = False) -> None:
        record = self._manifest.tokenizer
        if record is None or files.has_hash(self._folder / record.file, record.sha256):
            return
        if not self._offer.has_own_manifest:  # so it is one that the user has named, or GPT-2's
            keep_copy(self._folder, self._offer.tokenizer or load_tokenizer_again(self._ledger), over_damage)
            return
        entry = self._find(record.file, range(1, _MOST_TOKENIZER_BYTES))
        path = Download(self._remote, self._folder, entry, record.sha256).finish(lambda _: None)
        try:
            keep_copy(self._folder, as_in_folder(self._manifest, path.read_bytes()), over_damage)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise DamagedError(f"{self._remote.url_of(record.file)} is no tokenizer. Check the address.") from None
        path.unlink()


def _log_progress(name: str, done: int, total: int, seconds: float) -> None:
    if not progress.has_bars():
        rate = done / max(seconds, 1e-6)
        left = units.duration((total - done) / rate)
        log.info("%s: %s/s, %.0f%% done, %s left", name, units.size(rate), 100 * done / total, left)
