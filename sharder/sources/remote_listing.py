"""List a source that is on the Hub, in a bucket or at https addresses, so that `select_files` can pin it to its
files.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote

from sharder.concurrency import threads
from sharder.errors import SharderError, UsageError
from sharder.format.recipe import Reading, Source, SourceFile
from sharder.sources import file_names
from sharder.sources.selection import LOG_FOLDERS, Argument, PinnedSource, folder_and_above, select_files
from sharder.storage.addresses import open_source_storage, open_storage
from sharder.storage.files import DownloadOptions, File
from sharder.units import some

if TYPE_CHECKING:
    from sharder.storage.interface import Storage

T = TypeVar("T")

_REQUESTS_AT_ONCE = 8
_QUICK_SECONDS = 2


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


def list_addresses(wanted: Source, reading: Reading, all_splits: bool) -> PinnedSource:
    """Choose the files at some addresses in one bucket or on one web server. The folder that they share is the root."""
    host = _host_of(wanted)
    with closing(open_storage(host, DownloadOptions())) as storage:
        listing, arguments = _list_on(storage, wanted.names)
        selected = select_files(listing, arguments, wanted.selection, reading, all_splits=all_splits)
        selected.check_and_warn(arguments, some(wanted.names))
    folder = posixpath.join(listing.exclude_root or "", "")
    # An empty text file in a bucket's folder gets no number, because the numbers decide the released shuffled order.
    named = {argument.base for argument in arguments}
    paths = [path for path in selected.files if path in named or not _is_empty_text(listing.files[path], reading)]
    files = tuple(replace(listing.files[path], path=path[len(folder) :]) for path in paths or selected.files)
    root = f"{host}/{quote(folder) if is_web(host) else folder}".removesuffix("/")
    return selected.pin(replace(wanted, root=root, files=files), folder)


def _is_empty_text(file: SourceFile, reading: Reading) -> bool:
    """Return whether a file is empty and valid. An empty Parquet file or compressed file is a damaged one."""
    is_text = file_names.file_type(file.path, reading.file_type) in file_names.TEXT_FORMATS
    return file.size == 0 and is_text and not file_names.compression(file.path)


def addresses_if_quick(source: Source, reading: Reading) -> list[str]:
    """Return the addresses of the files that a source would have now, or none if its bucket is slow or fails.

    This is for a run that may not need its source at all.
    """
    if is_web(source.root):  # each file there was named
        return []
    with suppress(SharderError, TimeoutError), closing(open_storage(_host_of(source), DownloadOptions())) as storage:
        listing, arguments = threads.start(_list_on, storage, source.names).result(_QUICK_SECONDS)
        paths = select_files(listing, arguments, source.selection, reading).files
        return [listing.describe(path) for path in paths if not _is_empty_text(listing.files[path], reading)]
    return []


def is_web(address: str) -> bool:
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
    if not is_web(storage.url):
        # An address may lead into a table, such as to one partition. Then the table's log is in a folder above.
        above = {each for folder in (shared, *listed) for each in folder_and_above(folder)} - listed
        logs = [posixpath.join(folder, name) for folder in sorted(above) for name in LOG_FOLDERS]
        for files in listing.map(partial(_list_if_allowed, storage), logs):
            listing.add(files)
    return listing, arguments


def _look_up(storage: "Storage", address: str) -> tuple[Argument, list[SourceFile]]:
    """Find the one file at an address, or else list the folder before its first wildcard."""
    path = address.removeprefix(storage.url).removeprefix("/")
    if is_web(address):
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
