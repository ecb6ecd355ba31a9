"""Origins: what a build needs from its source, whether that is on this disk, on the Hub, at an address, or in Python.

An origin pins the source to a list of files, and later checks that those files have not changed. A local file is known
by its size, its time and a hash, which the last part of this module computes.

The readers are imported only when a source is opened, because Arrow is slow to load, and a build starts its workers
first.
"""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from sharder.errors import SharderError, cannot_read
from sharder.format.recipe import Reading, Source, SourceFile
from sharder.options import InputProblem, changed_flags, refuse_unless_allowed
from sharder.sources import file_names
from sharder.sources.chunks import Feed
from sharder.sources.listing import DiskListing, is_excluded, split_on_disk
from sharder.sources.remote_listing import addresses_if_quick, list_addresses, list_hub_files
from sharder.sources.selection import Argument, PinnedSource, find_dead_files, select_files
from sharder.storage.addresses import open_source_storage
from sharder.storage.files import DownloadOptions
from sharder.units import some

if TYPE_CHECKING:
    from sharder.sources.readers.text import FindCut

HASH_WHOLE_BYTES = 256_000_000  # in a larger source, only the ends of each file are hashed
_END_BYTES = 1 << 16


@dataclass(frozen=True)
class Origin(ABC):
    """A source that is not open yet. `locate` makes an origin from an argument, and `origin_of` from a recipe."""

    source: Source  # what a recipe records. A remote source has no files until it is pinned
    problems: tuple[InputProblem, ...] = field(default=(), kw_only=True)  # found in its list of files
    problems_if_new: tuple[InputProblem, ...] = field(default=(), kw_only=True)  # these do not stop a begun folder
    is_remote = False  # whether reading it is a download

    @property
    def num_bytes(self) -> int | None:
        """The size of its files, or None if it has no files."""
        return self.source.size if self.source.can_be_read_again else None

    def open(
        self, reading: Reading, cutter: "FindCut", download_options: DownloadOptions
    ) -> AbstractContextManager[Feed]:
        return _open_files(self.source, reading, cutter, download_options)

    def open_for_text(self, reading: Reading) -> AbstractContextManager[Feed]:
        """Open the source without a tokenizer. A long text file comes in parts of whole words."""
        from sharder.sources.readers.text import between_words

        return self.open(reading, between_words, DownloadOptions())

    def pin(self, recorded: Source | None, reading: Reading) -> "Origin":
        """Settle which files are read. `recorded` is the source of a begun folder, and has no `differences`."""
        return self

    def confirm(self, file_numbers: Iterable[int], trust_ends: bool = False) -> "Origin":
        """Raise unless those files of a recorded source are still what they were.

        With `trust_ends`, a large local file may have a new time. That is for making recorded shards again, whose
        hashes are the final check, and for --allow touched-source.
        """
        return self

    def run_input_checks(self, reading: Reading) -> None:
        """Raise if a pinned source fails an input check that is not allowed. Call this before a new folder is begun."""
        of_recorded_source = (
            *file_names.check_unused_flags(self.source, reading),
            *file_names.check_passed_over(self.source),
        )
        refuse_unless_allowed([*self.problems, *self.problems_if_new, *of_recorded_source], reading.allow)

    def recorded_problems(self, reading: Reading) -> list[InputProblem]:
        """Check a recorded list of files again. The folder may have been begun before these checks existed."""
        source, selection = self.source, self.source.selection
        is_one_split = not selection.data_files and (source.kind == "hub" or selection.config or selection.split)
        paths = [] if is_one_split else [file.path for file in source.files]
        return [*file_names.check_duplicates(source.files, reading), *file_names.check_held_out(paths, reading)]

    @abstractmethod
    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        """Yield a clause of a message for each difference from a folder's source. This needs no network."""

    def only_adds_to(self, recorded: Source) -> bool:
        """Check whether this source has all the files of a folder's source, and more."""
        return False

    def files_added_since(self, reading: Reading, out: Path) -> list[str]:
        """Return the new files that the arguments of a recorded source would choose now."""
        return []

    def excludes(self, file: SourceFile) -> bool:
        """Check whether this source's --exclude leaves out a file of a recorded source."""
        return False

    def is_on_this_disk(self) -> bool:
        return False


def origin_of(source: Source) -> Origin:
    """Return the origin of a recorded source that can be read again."""
    assert source.can_be_read_again
    classes: dict[str, type[Origin]] = {"hub": HubOrigin, "local": LocalOrigin, "remote": RemoteOrigin}
    return classes[source.kind](source)


def describe(source: Source) -> str:
    """Name a source for a message."""
    if source.kind == "python":
        return f"a Python {source.root}"
    if source.kind == "hub":
        part = source.selection.config or ", ".join(source.selection.data_files)
        name = f"{source.root} ({part})" if part else source.root
        return f"{name} at {(source.revision or '')[:10]}"
    if len(source.files) == 1:
        return f"{source.root.rstrip('/')}/{source.files[0].path}"
    return source.root


@contextmanager
def _open_files(
    source: Source, reading: Reading, cutter: "FindCut", download_options: DownloadOptions
) -> Iterator[Feed]:
    from sharder.sources.file_feed import FileFeed
    from sharder.sources.shuffle_rounds import ShuffledFeed

    with closing(open_source_storage(source, download_options)) as storage:
        yield (ShuffledFeed if reading.shuffle else FileFeed)(source, reading, cutter, storage)


def _another_source(recorded: Source, source: Source) -> str:
    return f"the source was {recorded.root} and is now {source.root}"


def _full_paths(source: Source) -> set[str]:
    if source.kind == "local":
        return {os.path.normpath(Path(source.root, file.path)) for file in source.files}
    return {f"{source.root}/{file.path}" for file in source.files}


@dataclass(frozen=True)
class LocalOrigin(Origin):
    """Files on this machine. They are known by their content, so they may be moved together."""

    excluded: frozenset[str] = frozenset()  # by --exclude, named as the source's files are

    def confirm(self, file_numbers: Iterable[int], trust_ends: bool = False) -> Origin:
        return LocalOrigin(confirm_local_files(self.source, file_numbers, trust_ends))

    def recorded_problems(self, reading: Reading) -> list[InputProblem]:
        paths = [Path(self.source.root, file.path).as_posix() for file in self.source.files]
        dead = find_dead_files(DiskListing(), paths)
        problems = [*super().recorded_problems(reading), *dead.problems]
        if dead.removed:
            message = f"Their table has removed {some(dead.removed, 3)}. Build into a new folder."
            problems.append(InputProblem("dead-files", message))
        return problems

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if recorded.kind != "local":
            yield _another_source(recorded, self.source)
        elif [file.path for file in recorded.files] != [file.path for file in self.source.files]:
            yield from self._differences_in_names(recorded)
        else:
            for before, now in zip(recorded.files, self.source.files, strict=True):
                if how := local_change(before, now, trust_ends):
                    yield f"{Path(self.source.root, now.path)} has changed since ({how})"

    def _differences_in_names(self, recorded: Source) -> Iterator[str]:
        before, now = _full_paths(recorded), _full_paths(self.source)
        if before - now:
            yield f"the source no longer has {some(sorted(before - now), 3)}"
        if now - before:
            yield f"the source now also has {some(sorted(now - before), 3)}"
        if before == now:
            yield "the source files are in another order"

    def only_adds_to(self, recorded: Source) -> bool:
        return _full_paths(recorded) < _full_paths(self.source)

    def files_added_since(self, reading: Reading, out: Path) -> list[str]:
        # A recipe does not record where its arguments were typed. Take the nearest folder from which they lead to the
        # first file.
        source, disk = self.source, DiskListing()
        first = Path(source.root, source.files[0].path)
        for start in first.parents if first.is_file() else ():
            paths = [str(start / Path(name).expanduser()) for name in source.names]
            with suppress(SharderError, OSError):
                arguments = [Argument(path, *split_on_disk(path)) for path in paths]
                files = select_files(disk, arguments, source.selection, reading, out.resolve().as_posix()).files
                if first.as_posix() in files:
                    return sorted(set(map(os.path.normpath, files)) - _full_paths(source))
        return []

    def excludes(self, file: SourceFile) -> bool:
        return file.path in self.excluded

    def is_on_this_disk(self) -> bool:
        return Path(self.source.root, self.source.files[0].path).exists()


@dataclass(frozen=True)
class _DownloadedOrigin(Origin):
    """Remote files. The first run pins their list, so a recorded source is compared without the network."""

    is_remote = True

    @abstractmethod
    def _list_files(self, reading: Reading) -> PinnedSource: ...

    def pin(self, recorded: Source | None, reading: Reading) -> Origin:
        if recorded or self.source.files:
            return origin_of(recorded or self.source)
        pinned = self._list_files(reading)
        return replace(self, source=pinned.source, problems=pinned.problems, problems_if_new=pinned.problems_if_new)

    def _changed_selection(self, recorded: Source) -> Iterator[str]:
        before, now = recorded.selection, self.source.selection
        yield from changed_flags(
            config=(before.config, now.config),
            source_split=(before.split, now.split),
            data_files=(before.data_files, now.data_files),
            exclude=(before.exclude, now.exclude),
        )

    def excludes(self, file: SourceFile) -> bool:
        return any(is_excluded(each, file.path, file.path) for each in self.source.selection.exclude)


@dataclass(frozen=True)
class HubOrigin(_DownloadedOrigin):
    """A data set on the Hub. Once it is pinned to a commit, it cannot change."""

    is_preset: bool = False  # FineWeb, whose config is the --size and whose folders are known

    def _list_files(self, reading: Reading) -> PinnedSource:
        return list_hub_files(self.source, reading, self.is_preset)

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if (recorded.kind, recorded.root) != ("hub", self.source.root):
            yield _another_source(recorded, self.source)
            return
        before, now = recorded.selection, self.source.selection
        if not self._names_the_commit_of(recorded):
            yield from changed_flags(revision=(recorded.revision, now.revision))
        if self.is_preset:
            yield from changed_flags(size=(before.config, now.config))
        else:
            yield from self._changed_selection(recorded)

    def _names_the_commit_of(self, recorded: Source) -> bool:
        """Check that --revision is absent, or is what it was then, or is the start of the commit's hash."""
        revision = self.source.selection.revision
        if revision is None or revision == (recorded.selection.revision or "main"):
            return True
        return (recorded.revision or "").startswith(revision)


@dataclass(frozen=True)
class RemoteOrigin(_DownloadedOrigin):
    """Files in a bucket or at https addresses. Each is pinned by its ETag, which every read must match."""

    all_splits: bool = False  # whether to take all the files of a data set, whatever its card says

    def _list_files(self, reading: Reading) -> PinnedSource:
        return list_addresses(self.source, reading, self.all_splits)

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if (recorded.kind, recorded.names) != ("remote", self.source.names):
            yield f"the source was {some(recorded.names or [recorded.root])} and is now {some(self.source.names)}"
        else:
            yield from self._changed_selection(recorded)

    def files_added_since(self, reading: Reading, out: Path) -> list[str]:
        return sorted(set(addresses_if_quick(self.source, reading)) - _full_paths(self.source))


@dataclass(frozen=True)
class PythonOrigin(Origin):
    """Documents that a program passes in. Only a Dataset can be recognised again, by its fingerprint."""

    records: Iterable[object]

    def open(
        self, reading: Reading, cutter: "FindCut", download_options: DownloadOptions
    ) -> AbstractContextManager[Feed]:
        from sharder.sources.python import RecordFeed

        return nullcontext(RecordFeed(self.source, self.records, reading))

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if (recorded.kind, recorded.root) != ("python", self.source.root):
            yield _another_source(recorded, self.source)
        elif self.source.revision is None:
            yield "it came from a Python iterable, which cannot be recognised or resumed"
        elif self.source.revision != recorded.revision:
            yield "the Dataset has another fingerprint"


def fingerprint_local_file(path: Path, name: str, whole: bool) -> SourceFile:
    """Return what a recipe records of a file. Without `whole`, only its first and last 64 KiB are hashed."""
    if not path.is_file():
        raise SharderError(
            f"The source file {path} is missing or is no regular file. Put it back, then run this again."
        )
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if whole or status.st_size <= 2 * _END_BYTES:
            digest = "whole:" + hashlib.file_digest(file, "sha256").hexdigest()[:32]
        else:
            head = file.read(_END_BYTES)
            file.seek(-_END_BYTES, os.SEEK_END)
            digest = "ends:" + hashlib.sha256(head + file.read()).hexdigest()[:32]
    return SourceFile(name, status.st_size, digest, status.st_mtime_ns)


def local_change(before: SourceFile, now: SourceFile, trust_ends: bool = False) -> str | None:
    """Describe how a file differs from its record. If only its ends were hashed, a new time counts too."""
    if now.size != before.size:
        return f"it had {before.size:,} bytes and now has {now.size:,}"
    if now.digest != before.digest:
        return "its content differs"
    if now.mtime_ns != before.mtime_ns and before.digest.startswith("ends:") and not trust_ends:
        was = datetime.fromtimestamp(before.mtime_ns / 1e9)
        return f"its modification time was {was}; if it was only touched or copied, add --allow touched-source"
    return None


def confirm_local_files(source: Source, numbers: Iterable[int], trust_ends: bool = False) -> Source:
    """Raise if one of those files has changed. Otherwise return the source with their present times."""
    files = list(source.files)
    for number in numbers:
        before = files[number]
        path = Path(source.root, before.path)
        try:
            files[number] = fingerprint_local_file(path, before.path, before.digest.startswith("whole:"))
        except OSError as error:
            raise cannot_read(path, error) from error
        if how := local_change(before, files[number], trust_ends):
            raise SharderError(
                f"{path} has changed since the build began: {how}. Restore it, or build into a new folder."
            )
    return replace(source, files=tuple(files))
