"""From a Hub id, or the addresses of files in a bucket or on an https host, to a pinned list of files."""

import posixpath
import re
from collections.abc import Container
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from wcmatch import glob

from sharder import threads
from sharder.doubts import Doubt
from sharder.errors import SharderError, UsageError
from sharder.folder.recipe import Reading, Source, SourceFile
from sharder.remote.hub.downloads import Downloads
from sharder.remote.hub.repository import HubRepository
from sharder.remote.locations import open_remote
from sharder.remote.remote import Entry, Remote
from sharder.remote.storage import Fetching, File
from sharder.sources import kinds, name_doubts, passed_over
from sharder.sources.dead_files import BOOKKEEPING_FOLDERS, doubts_about_listing
from sharder.sources.patterns import without_excluded
from sharder.units import some

_FOUND_AT_ONCE = 8
_QUICK_SECONDS = 2
_GLOB_FLAGS = glob.CASE | glob.GLOBSTAR


class AddressedFiles:
    """Opens the files in a bucket or on the web. Sent to another process, it opens connections of its own."""

    def __init__(self, root: str, fetching: Fetching) -> None:
        self._remote = open_remote(root, fetching)

    def open_file(self, source: Source, file: SourceFile) -> File:
        return self._remote.open(file)

    def bytes_received(self) -> int:
        return self._remote.bytes_received()

    def close(self) -> None:
        self._remote.close()


def list_hub_files(wanted: Source, reading: Reading, is_preset: bool = False) -> tuple[Source, list[Doubt]]:
    """The source with its revision pinned and its files listed, and what is doubtful about those."""
    selection = wanted.selection
    by_lines: list[str] = []
    with closing(Downloads()) as downloads:
        repository = HubRepository.pin(downloads, wanted.root, selection.revision)
        if is_preset:  # its folder is known, which saves importing `datasets`
            listed = repository.files_in(selection.data_files[0].removesuffix("/**"), recursive=True)
            paths = sorted(path for path in listed if path.endswith(".parquet"))
        else:
            from sharder.sources import configs

            paths, by_lines = configs.selected_files(repository, selection, reading, "name its files with --data-files")
    source = Source("hub", wanted.root, repository.commit, selection, tuple(repository.files[path] for path in paths))
    source, doubts = _to_read(source, reading, f"{wanted.root} at {repository.commit[:10]}")
    whole_files = name_doubts.whole_files(sorted(set(by_lines).intersection(file.path for file in source.files)))
    return source, [*doubts, *whole_files]


def list_addresses(wanted: Source, reading: Reading) -> tuple[Source, list[Doubt]]:
    """The source with the folder that its addresses share as its root, and with its files."""
    with closing(open_remote(_host_of(wanted), Fetching())) as remote:
        return _list_on(remote, wanted, reading)


def list_addresses_if_quick(wanted: Source, reading: Reading) -> Source | None:
    """For a run that may need no source, and so must not wait for one, or fail."""
    with suppress(SharderError, TimeoutError), closing(open_remote(_host_of(wanted), Fetching())) as remote:
        return threads.start(_list_on, remote, wanted, reading).result(_QUICK_SECONDS)[0]
    return None


def _host_of(source: Source) -> str:
    hosts = {"/".join(address.split("/")[:3]) for address in source.names}
    if len(hosts) > 1:
        raise UsageError("The addresses must be in one bucket, or on one host. Build each into a folder of its own.")
    return hosts.pop()


def _list_on(remote: Remote, wanted: Source, reading: Reading) -> tuple[Source, list[Doubt]]:
    host = remote.url
    is_web = host.startswith("https:")
    names = [address.removeprefix(host).removeprefix("/") for address in wanted.names]
    entries: dict[str, Entry] = {}
    doubts: list[Doubt] = []
    find = partial(_on_the_web if is_web else _in_a_bucket, remote)
    for found, their_doubts in threads.mapped(find, names, lambda: _FOUND_AT_ONCE):
        entries |= {entry.path: entry for entry in found}
        doubts += their_doubts
    shared = PurePosixPath(posixpath.commonpath([posixpath.dirname(path) for path in entries])).parts
    by_path = {"/".join(path.split("/")[len(shared) :]): entry for path, entry in entries.items()}
    root = "/".join([host, *(map(quote, shared) if is_web else shared)])
    unnamed = {path for path, entry in by_path.items() if _is_passed_over(entry.path, names)}
    files = tuple(replace(entry, path=path) for path, entry in by_path.items())
    source, more_doubts = _to_read(replace(wanted, root=root, files=files), reading, root, unnamed)
    return source, [*doubts, *more_doubts]


def _on_the_web(remote: Remote, name: str) -> tuple[list[Entry], list[Doubt]]:
    if (entry := remote.find(unquote(name))) is None:
        raise SharderError(
            f"{remote.url_of(name)} was not found. Give the address of each file: a host has no listing."
        )
    return [entry], []


def _in_a_bucket(remote: Remote, name: str) -> tuple[list[Entry], list[Doubt]]:
    """One file, or all below a folder, or a glob's files with all below its folders."""
    if name and "*" not in name and (entry := remote.find(name)):
        return [entry], []
    for wildcard in (r"\*", r"[*\[]"):  # a folder that is there is taken as it is, whatever brackets it has
        start, *rest = re.split(wildcard, name, maxsplit=1)
        folder = start.rpartition("/")[0] if rest else name
        if listed := remote.listing(folder):
            break
    pattern = name.removeprefix(folder).removeprefix("/") or "*"
    found = [entry for entry in listed if _is_taken_in(PurePosixPath(entry.path).relative_to(folder), pattern)]
    if not found:
        raise SharderError(f"There are no files at {remote.url_of(name)}. Check the address.")
    return found, doubts_about_listing(remote.url_of(folder), [entry.path for entry in listed])


def _is_passed_over(path: str, names: list[str]) -> bool:
    """As on this disk, a README or the like is read only if an argument or a glob names it."""
    naming = [each for name in names if not name.endswith("**") for each in (name, glob.escape(unquote(name)))]
    return kinds.is_about_the_data(path) and not glob.globmatch(path, naming, flags=_GLOB_FLAGS)


def _is_taken_in(path: PurePosixPath, pattern: str) -> bool:
    is_hidden = any(part.startswith(".") or part in BOOKKEEPING_FOLDERS for part in path.parts)
    return not is_hidden and glob.globmatch(str(path), [pattern, f"{pattern}/**"], flags=_GLOB_FLAGS)


def _to_read(listed: Source, reading: Reading, place: str, unnamed: Container[str] = ()) -> tuple[Source, list[Doubt]]:
    """Keep the files that are not excluded, are not in `unnamed`, and have a reader. `place` is for a message."""
    files = {file.path: file for file in listed.files}
    kept, doubts = without_excluded([file.path for file in listed.files], PurePosixPath(), listed.selection.exclude)
    if files and not kept:
        raise SharderError("Nothing to read: --exclude leaves out every file.")
    unread = [path for path in kept if path in unnamed or not kinds.file_type(path, reading.file_type)]
    readable = tuple(files[path] for path in kept if path not in unnamed and kinds.file_type(path, reading.file_type))
    if not readable:
        why = f"Passed over: {some(unread)}. {kinds.advice_for_unread(unread)}" if unread else "It has no such files."
        raise SharderError(f"Nothing to read in {place}. {why}")
    kinds.warn_of_unread(unread)
    record = passed_over.record(readable, [files[path] for path in unread])
    return replace(listed, files=readable, passed_over=record), doubts
