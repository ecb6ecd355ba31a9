"""Origins: what a build needs from its source, whether that is on this disk, on the Hub, at an address, or in Python.

The second half has the listings of the Hub, of buckets and of https addresses, through which a remote source is pinned
to its files.

The readers are imported only when a source is opened, because Arrow is slow to load, and a build starts its workers
first.
"""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote

from sharder.concurrency import threads
from sharder.errors import SharderError, UsageError
from sharder.format.recipe import Reading, Source, SourceFile
from sharder.options import InputProblem, changed_flags, refuse_unless_allowed
from sharder.sources import file_names, local
from sharder.sources.chunks import Feed
from sharder.sources.listing import DiskListing, is_excluded, split_on_disk
from sharder.sources.selection import (
    LOG_FOLDERS,
    Argument,
    PinnedSource,
    find_dead_files,
    folder_and_above,
    select_files,
)
from sharder.storage.addresses import open_source_storage, open_storage
from sharder.storage.files import DownloadOptions, File
from sharder.units import some

if TYPE_CHECKING:
    from sharder.sources.readers.text import FindCut
    from sharder.storage.interface import Storage

T = TypeVar("T")

_REQUESTS_AT_ONCE = 8
_QUICK_SECONDS = 2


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
        return LocalOrigin(local.confirm(self.source, file_numbers, trust_ends))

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
                if how := local.change(before, now, trust_ends):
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
        return _list_addresses(self.source, reading, self.all_splits)

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if (recorded.kind, recorded.names) != ("remote", self.source.names):
            yield f"the source was {some(recorded.names or [recorded.root])} and is now {some(self.source.names)}"
        else:
            yield from self._changed_selection(recorded)

    def files_added_since(self, reading: Reading, out: Path) -> list[str]:
        return sorted(set(_addresses_if_quick(self.source, reading)) - _full_paths(self.source))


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


class RemoteListing:
    """The remote files that have been listed. Only `read` makes a request."""

    pointer_sizes = range(126, 140)  # the sizes that git writes, so that few other files are downloaded

    def __init__(self, url: str, open_file: Callable[[SourceFile], File]) -> None:
        self.exclude_root: str | None = ""
        self.files: dict[str, SourceFile] = {}
        self._url, self._open_file = url, open_file
        self._children: dict[str, dict[str, bool]] = {"": {}}
        self._contents: dict[str, bytes] = {}

    def add(self, files: Iterable[SourceFile]) -> None:
        for file in files:
            self.files[file.path] = file
            path, is_new = file.path, True
            while path and is_new:
                folder, _, name = path.rpartition("/")
                is_new = folder not in self._children
                self._children.setdefault(folder, {})[name] = path in self._children
                path = folder
                if path in self.files and file_names.file_type(path):  # a bucket allows this
                    raise SharderError(f"{self.describe(path)} is both a file and a folder. Name the files to read.")

    def children(self, folder: str) -> Mapping[str, bool]:
        return self._children.get(folder, {})

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        paths = []
        for name, is_folder in self.children(folder).items():
            if not is_folder:
                paths.append(posixpath.join(folder, name))
            elif recursive:
                paths += self.files_in(posixpath.join(folder, name), recursive)
        return paths

    def is_folder(self, path: str) -> bool:
        return path in self._children

    def size(self, path: str) -> int | None:
        return self.files[path].size if path in self.files else None

    def read(self, path: str) -> bytes:
        if path not in self._contents:
            self._contents[path] = self._open_file(self.files[path]).read(0, self.files[path].size)
        return self._contents[path]

    def map(self, function: Callable[[str], T], paths: Iterable[str]) -> Iterable[T]:
        return threads.mapped(function, paths, lambda: _REQUESTS_AT_ONCE)

    def resolve(self, folder: str) -> str:
        return folder

    def sort_key(self, path: str) -> list[str]:
        """Sort by the whole path, as a bucket does."""
        return [path]

    def describe(self, path: str) -> str:
        return f"{self._url}/{path}" if path else self._url


class _HubListing(RemoteListing):
    """A repository on the Hub. Requests are limited there, so only the folders that a pattern needs are listed."""

    pointer_sizes = range(0)  # the Hub serves the data that a pointer stands for

    def __init__(self, name: str, storage: "Storage") -> None:
        super().__init__(name, storage.open)
        self._storage = storage

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        files = self._storage.listing(folder, recursive)
        self.add(file for file in files if file.path not in self.files)
        return [file.path for file in files]


def list_hub_files(wanted: Source, reading: Reading, is_preset: bool = False) -> PinnedSource:
    """Pin a Hub data set to a commit, and choose its files."""
    from sharder.storage.hub import as_source_file

    selection = wanted.selection
    with closing(open_source_storage(wanted, DownloadOptions())) as storage:
        listing, commit = _HubListing(wanted.root, storage), str(storage.commit)
        arguments = [Argument(wanted.root, "", is_repository=True)]
        if is_preset:  # its files are known, which saves importing `datasets`
            listed = listing.files_in(selection.data_files[0].removesuffix("/**"), recursive=True)
            arguments = [Argument(path, path) for path in sorted(listed) if path.endswith(".parquet")]
            selection = replace(selection, config=None, data_files=())
        selected = select_files(listing, arguments, selection, reading)
        selected.check_and_warn(arguments, f"{wanted.root} at {commit[:10]}")
    files = tuple(as_source_file(listing.files[path]) for path in selected.files)
    return selected.pin(replace(wanted, revision=commit, files=files), root="")


def _list_addresses(wanted: Source, reading: Reading, all_splits: bool) -> PinnedSource:
    """Choose the files at some addresses in one bucket or on one web server. The folder that they share is the root."""
    host = _host_of(wanted)
    with closing(open_storage(host, DownloadOptions())) as storage:
        listing, arguments = _list_on(storage, wanted.names)
        selected = select_files(listing, arguments, wanted.selection, reading, all_splits=all_splits)
        selected.check_and_warn(arguments, some(wanted.names))
    folder = posixpath.join(listing.exclude_root or "", "")
    files = tuple(replace(listing.files[path], path=path[len(folder) :]) for path in selected.files)
    root = f"{host}/{quote(folder) if _is_web(host) else folder}".removesuffix("/")
    return selected.pin(replace(wanted, root=root, files=files), folder)


def _addresses_if_quick(source: Source, reading: Reading) -> list[str]:
    """Return the addresses of the files that a source would have now, or none if its bucket is slow or fails.

    This is for a run that may not need its source at all.
    """
    if _is_web(source.root):  # each file there was named
        return []
    with suppress(SharderError, TimeoutError), closing(open_storage(_host_of(source), DownloadOptions())) as storage:
        listing, arguments = threads.start(_list_on, storage, source.names).result(_QUICK_SECONDS)
        return list(map(listing.describe, select_files(listing, arguments, source.selection, reading).files))
    return []


def _is_web(address: str) -> bool:
    return address.startswith("https:")


def _host_of(source: Source) -> str:
    hosts = {"/".join(address.split("/")[:3]) for address in source.names}
    if len(hosts) > 1:
        raise UsageError("The addresses must be in one bucket, or on one host. Build each into a folder of its own.")
    return hosts.pop()


def _list_on(storage: "Storage", addresses: Sequence[str]) -> tuple[RemoteListing, list[Argument]]:
    listing, arguments = RemoteListing(storage.url, storage.open), []
    for argument, files in listing.map(partial(_look_up, storage), addresses):
        arguments.append(argument)
        listing.add(files)
    listed = {argument.base for argument in arguments if listing.is_folder(argument.base)}
    folders = [each.base if each.base in listed else posixpath.dirname(each.base) for each in arguments]
    listing.exclude_root = shared = posixpath.commonpath(folders)
    if not _is_web(storage.url):
        # An address may lead into a table, such as to one partition. Then the table's log is in a folder above.
        above = {each for folder in (shared, *listed) for each in folder_and_above(folder)} - listed
        logs = [posixpath.join(folder, name) for folder in sorted(above) for name in LOG_FOLDERS]
        for files in listing.map(partial(_list_if_allowed, storage), logs):
            listing.add(files)
    return listing, arguments


def _look_up(storage: "Storage", address: str) -> tuple[Argument, list[SourceFile]]:
    """Find the one file at an address, or else list the folder before its first wildcard."""
    path = address.removeprefix(storage.url).removeprefix("/")
    if _is_web(address):
        if file := storage.find(unquote(path)):
            return Argument(address, file.path), [file]
        raise SharderError(f"{address} was not found. Give the address of each file: a host has no listing.")
    if path and "*" not in path and (file := storage.find(path)):
        return Argument(address, path), [file]
    for wildcard in (r"\*", r"[*\[]"):  # a folder that exists is taken as it is, whatever brackets it has
        start, *rest = re.split(wildcard, path, maxsplit=1)
        folder = start.rpartition("/")[0] if rest else path
        if files := storage.listing(folder):
            return Argument(address, folder, tuple(filter(None, path[len(folder) :].split("/")))), files
    raise SharderError(f"There are no files at {address}. Check the address.")


def _list_if_allowed(storage: "Storage", folder: str) -> list[SourceFile]:
    with suppress(SharderError):  # the keys may only be good for the source's own prefix
        return storage.listing(folder)
    return []
