"""Load and save everything that a folder records.

The manifest says what the data is, and is copied with the data. The rest, such as the budget and the last run, applies
only to this disk.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from sharder import units
from sharder.errors import DamagedError, SharderError, cannot_read
from sharder.folder import files
from sharder.format import migration, records
from sharder.format.manifest import (
    PRIVATE_FOLDER,
    VERSION,
    LastRun,
    LocalState,
    Manifest,
    Pulled,
    RunOptions,
    dump_manifest,
    parse_manifest,
)
from sharder.paths import quoted

MANIFEST = "manifest.json"
LOCAL = f"{PRIVATE_FOLDER}/local.json"
_MOST_BYTES = 1_000_000_000  # a million shards take half of that, and a million source files a fifth
_MOST_RECORDS = 10_000_000
_Stamps = tuple[files.Stamp | None, ...]


def has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


@dataclass
class FolderState:
    """A folder's manifest, its last run and its budget. Only the holder of the folder's lock changes or saves them."""

    folder: Path
    manifest: Manifest
    last_run: LastRun
    max_disk: int | None = None
    pulled: Pulled | None = None
    stamps: _Stamps = ()  # of the two files, from before they were read

    def __post_init__(self) -> None:
        self.manifest.requested_shards = self.max_shards

    @classmethod
    def load(cls, folder: Path) -> Self:
        stamps = _stamps_in(folder)
        if not folder.is_dir():
            raise SharderError(f"There is no folder {folder}. Give the folder that holds the shards.")
        if not has_manifest(folder):
            raise SharderError(
                f"{folder} has no {MANIFEST}. For shards made elsewhere, run: sharder adopt {quoted(folder)}"
            )
        advice = (
            "Restore it from a copy, build into another folder, or move it and index/ away and run `sharder adopt` on "
            "the shards."
        )
        with _json_in(folder / MANIFEST, advice) as content:
            if _version_of(folder / MANIFEST, content) < VERSION:
                manifest, local = migration.migrate(folder, content)
            else:
                manifest = parse_manifest(content)
                local = _load_local(folder, manifest)  # afterwards, since a writer saves it first
        return cls(folder, manifest, local.last_run, local.max_disk, local.pulled, stamps)

    @classmethod
    def load_if_present(cls, folder: Path) -> Self | None:
        return cls.load(folder) if has_manifest(folder) else None

    def save(self) -> None:
        """A file that would not change is not written, so that readers parse the manifest only when it has grown."""
        local = records.dumps(LocalState(self.max_disk, self.last_run, self.pulled))
        for name, text in ((LOCAL, local), (MANIFEST, dump_manifest(self.manifest))):
            path = self.folder / name
            if not path.exists() or path.read_bytes() != text.encode():
                files.write_whole(self.folder, name, text.encode())

    @property
    def is_outdated(self) -> bool:
        return self.stamps != _stamps_in(self.folder)

    def refresh(self) -> None:
        """For a reader: learn what has been recorded since. Raises unless the folder still has the data that it had."""
        if not self.is_outdated:
            return
        if not has_manifest(self.folder):
            raise SharderError(f"{self.folder} was deleted or moved while it was being read. Put it back.")
        now = self.load(self.folder)
        hashes_before = [shard.sha256 for shard in self.manifest.shards]
        if [shard.sha256 for shard in now.manifest.shards[: len(hashes_before)]] != hashes_before:
            raise SharderError(
                f"{self.folder} was built anew while it was being read, or shards of a damaged source were withdrawn. "
                "Build the earlier data again to go on, or open it afresh to start on the new."
            )
        vars(self).update(vars(now))

    @property
    def status(self) -> str:
        """As `info` gives it."""
        return "building" if self.last_run.is_running and not self.manifest.is_complete else self.manifest.status

    @property
    def max_shards(self) -> int | None:
        return self.last_run.options.max_shards

    @property
    def is_finished(self) -> bool:
        """Whether no further shard is to come, unless a later run asks for more."""
        return self.manifest.is_finished_at(self.max_shards)

    def options_after(self, run: RunOptions) -> RunOptions:
        """What that run leaves for `resume` and for a budget's builder. It undoes nothing that is recorded."""
        before = self.last_run.options
        return RunOptions(
            max_shards=None if run.max_shards is None else max(run.max_shards, len(self.manifest.shards)),
            on_error="skip" if run.on_error == "skip" else before.on_error,
            workers=run.workers or before.workers,
            allow=tuple(sorted({*run.allow, *before.allow})),
        )

    def note_run(self, run: RunOptions) -> None:
        self.last_run = replace(self.last_run, options=self.options_after(run), is_assumed=False)
        self.manifest.requested_shards = self.max_shards

    def refuse_if_distrusted(self) -> None:
        if distrust := self.manifest.distrust:
            raise DamagedError(f"{self.folder} may hold wrong token ids. When it was built, {distrust}")

    @property
    def command(self) -> str:
        """That fills the folder, for a message."""
        return "pull" if self.pulled else "build"

    @property
    def can_be_restored(self) -> bool:
        """Whether a shard that is gone can be had again, from the source or from a remote."""
        return self.pulled is not None or self.manifest.can_be_made_again

    @property
    def has_background_builder(self) -> bool:
        """Whether loaders start a process that brings missing shards: under a budget, or to finish a pull."""
        return self.max_disk is not None or (self.pulled is not None and not self.is_finished)

    @property
    def how_to_finish(self) -> str:
        """The lines that follow the statement that this folder is unfinished."""
        recipe = self.manifest.recipe
        if self.can_be_restored:
            lines = [f"To finish it, run: sharder resume {quoted(self.folder)}"]
        elif recipe and not recipe.source.is_detached:
            lines = ["To finish it, repeat the call of sharder.build."]
        else:
            lines = [f"To finish it, run: sharder pull URL --out {quoted(self.folder)}"]
        if self.manifest.shards and (recipe or self.pulled):
            lines.append(self.how_to_end_here)
        return "\n".join(lines)

    @property
    def how_to_end_here(self) -> str:
        """The advice for making an unfinished folder count as finished with the shards that it has."""
        resume = f"sharder resume {quoted(self.folder)} --max-shards {len(self.manifest.shards)}"
        return f"To keep only the shards that it has, run: {resume}"

    @property
    def remedy(self) -> str:
        """The sentence that follows a report of damage."""
        if not self.can_be_restored:
            return "Sharder cannot read this folder's source again, so restore the file from where it came."
        return f"Run: sharder verify {quoted(self.folder)} --repair"


def _stamps_in(folder: Path) -> _Stamps:
    return files.stamp(folder / MANIFEST), files.stamp(folder / LOCAL)


def _json_in(path: Path, advice: str) -> AbstractContextManager[dict[str, object]]:
    def read() -> bytes:
        check_limits(path, path.stat().st_size)
        return files.retry_while_in_use(path.read_bytes)

    return json_of(path, read, advice)


@contextmanager
def json_of(path: Path | str, read: Callable[[], bytes], advice: str) -> Iterator[dict[str, object]]:
    """A ValueError within is reported as damage to that file."""
    try:
        data = read()
        check_limits(path, len(data), data.count(b"{") + data.count(b"["))
        content = json.loads(data)
        if not isinstance(content, dict):
            raise ValueError("it is no JSON object")
        yield content
    except OSError as error:
        raise cannot_read(error.filename or path, error) from error
    except MemoryError:
        raise SharderError(f"There is too little memory to read {path}. Check that it is sharder's.") from None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged or is not sharder's: {error}. It was left as it is. {advice}") from error


def check_limits(path: Path | str, num_bytes: int, num_records: int = 0) -> None:
    if num_bytes > _MOST_BYTES or num_records > _MOST_RECORDS:
        raise SharderError(
            f"{path} is over the limit of {units.size(_MOST_BYTES)} or of {_MOST_RECORDS:,} objects and lists, so it "
            "is hardly sharder's. It was left as it is. Use another folder."
        )


def manifest_of(place: str, content: dict[str, object]) -> Manifest:
    """Of any version, and without the rest of its folder."""
    if _version_of(place, content) < VERSION:
        return migration.migrate(None, content)[0]
    return parse_manifest(content)


def _version_of(place: Path | str, content: dict[str, object]) -> int:
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid version")
    if version > VERSION:
        raise SharderError(
            f"{place} has format version {version}, and this sharder reads up to {VERSION}. Upgrade sharder."
        )
    return version


def _load_local(folder: Path, manifest: Manifest) -> LocalState:
    if not (folder / LOCAL).exists():
        return LocalState(None, LastRun(RunOptions(max_shards=manifest.requested_shards), is_assumed=True))
    with _json_in(folder / LOCAL, "Delete it, and run the build command again.") as content:
        local = records.load(LocalState, content)
    return local if local.pulled or manifest.can_be_made_again else replace(local, max_disk=None)
