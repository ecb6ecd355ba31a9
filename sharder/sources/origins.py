"""The one seam between a build and where its source lies: on this disk, on the Hub, at an address, or in Python.

The rest of a build treats the kinds alike. The readers are imported when a source is opened, because Arrow is
slow to load, and a build starts its workers first.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from sharder.doubts import Doubt, refuse
from sharder.folder.recipe import Reading, Source, SourceFile
from sharder.options import changed_flags
from sharder.remote.storage import Fetching
from sharder.sources import dead_files, finding, local, name_doubts, passed_over, patterns
from sharder.sources.feed import Feed
from sharder.units import some

if TYPE_CHECKING:
    from sharder.remote.hub.downloads import Downloads
    from sharder.sources.file_feed import FileFeed
    from sharder.sources.readers.text import FindCut
    from sharder.sources.remote_files import AddressedFiles


@dataclass(frozen=True)
class Origin(ABC):
    """A source that is not yet open. locate.py makes one from an argument, and `origin_of` from a recipe's source."""

    source: Source  # what a recipe records of it. Until it is pinned, that may lack the files
    doubts: tuple[Doubt, ...] = field(default=(), kw_only=True)  # that finding its files has raised
    is_remote = False  # whether reading it is a download

    @property
    def num_bytes(self) -> int | None:
        """The size of its files, or None if it has no files."""
        return self.source.size if self.source.can_be_read_again else None

    def is_on_this_disk(self) -> bool:
        return False

    def pin(self, recorded: Source | None, reading: Reading) -> "Origin":
        """Settle which files are read. `recorded` is the folder's source, if it has one, and has no differences."""
        return self

    def confirm(self, file_numbers: Iterable[int], trust_ends: bool = False) -> "Origin":
        """Of a recorded source: raise unless those files are still what they were.

        With `trust_ends`, a large local file may have a new time. That is for making recorded shards again, whose
        hashes are the final check, and for --allow touched-source.
        """
        return self

    def refuse_doubts(self, reading: Reading) -> None:
        """Once it is pinned, and before anything is read."""
        unused_flags = name_doubts.unused_flags(self.source, reading)
        refuse([*self.doubts, *unused_flags, *passed_over.doubts_about(self.source)], reading.allow)

    def recorded_doubts(self, reading: Reading) -> list[Doubt]:
        """Those that its list of files shows, for a folder that was begun without their being raised."""
        return []

    def excludes(self, file: SourceFile) -> bool:
        """Whether its --exclude leaves out that file of a recorded source."""
        return False

    @abstractmethod
    def open(self, reading: Reading, cutter: "FindCut", fetching: Fetching) -> AbstractContextManager[Feed]: ...

    def only_adds_to(self, recorded: Source) -> bool:
        """Whether it has all the files of a folder's source, and more."""
        return False

    def files_added_since(self, reading: Reading, out: Path) -> list[str]:
        """Of a recorded source: those that its arguments would take in now too. A Hub commit never gains any."""
        return []

    def open_for_text(self, reading: Reading) -> AbstractContextManager[Feed]:
        """For those who have no tokenizer. A long text file comes in parts of whole words."""
        from sharder.sources.readers.text import between_words

        return self.open(reading, between_words, Fetching())

    @abstractmethod
    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        """How it differs from a folder's source, each as a clause of a message. This reads and fetches nothing."""


def origin_of(source: Source) -> Origin:
    """The origin of a recorded source that can be read again."""
    assert source.can_be_read_again
    classes: dict[str, type[Origin]] = {"hub": HubOrigin, "local": LocalOrigin, "remote": RemoteOrigin}
    return classes[source.kind](source)


def describe(source: Source) -> str:
    """For a message."""
    if source.kind == "python":
        return f"a Python {source.root}"
    if source.kind == "hub":
        part = source.selection.config or ", ".join(source.selection.data_files)
        name = f"{source.root} ({part})" if part else source.root
        return f"{name} at {(source.revision or '')[:10]}"
    if len(source.files) == 1:
        return f"{source.root.rstrip('/')}/{source.files[0].path}"
    return source.root


def _feed_class(reading: Reading) -> "type[FileFeed]":
    from sharder.sources.file_feed import FileFeed
    from sharder.sources.shuffle.rounds import ShuffledFeed

    return ShuffledFeed if reading.shuffle else FileFeed


def _another_source(recorded: Source, source: Source) -> str:
    return f"the source was {recorded.root} and is now {source.root}"


def _full_paths(source: Source) -> set[str]:
    if source.kind == "local":
        return {os.path.normpath(Path(source.root, file.path)) for file in source.files}
    return {f"{source.root}/{file.path}" for file in source.files}


@dataclass(frozen=True)
class LocalOrigin(Origin):
    """Files on this machine. They are known by their content, so they may move together."""

    excluded: frozenset[str] = frozenset()

    def is_on_this_disk(self) -> bool:
        return Path(self.source.root, self.source.files[0].path).exists()

    def recorded_doubts(self, reading: Reading) -> list[Doubt]:
        dead, doubts = dead_files.sort_out(Path(self.source.root, file.path) for file in self.source.files)
        if dead:
            doubts.append(Doubt("dead-files", f"Their table has removed {some(dead, 3)}. Build into a new folder."))
        return [*name_doubts.about_files(self.source.files, reading), *doubts]

    def excludes(self, file: SourceFile) -> bool:
        return file.path in self.excluded

    def open(self, reading: Reading, cutter: "FindCut", fetching: Fetching) -> AbstractContextManager[Feed]:
        return nullcontext(_feed_class(reading)(self.source, reading, cutter, local.open_file))

    def confirm(self, file_numbers: Iterable[int], trust_ends: bool = False) -> Origin:
        return LocalOrigin(local.confirm(self.source, file_numbers, trust_ends))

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
        return list(map(str, finding.added_since(self.source, reading, out)))


@dataclass(frozen=True)
class _DownloadedOrigin(Origin):
    """Files that lie elsewhere. The first run pins their list, so a recorded source needs no network."""

    is_remote = True

    @abstractmethod
    def _list_files(self, reading: Reading) -> tuple[Source, list[Doubt]]: ...

    @abstractmethod
    def _connect(self, fetching: Fetching) -> "Downloads | AddressedFiles": ...

    def excludes(self, file: SourceFile) -> bool:
        return patterns.is_excluded(PurePosixPath(file.path), PurePosixPath(), self.source.selection.exclude)

    def pin(self, recorded: Source | None, reading: Reading) -> Origin:
        if recorded or self.source.files:
            return origin_of(recorded or self.source)
        source, doubts = self._list_files(reading)
        return replace(self, source=source, doubts=(*doubts, *origin_of(source).recorded_doubts(reading)))

    @contextmanager
    def open(self, reading: Reading, cutter: "FindCut", fetching: Fetching) -> Iterator[Feed]:
        with closing(self._connect(fetching)) as client:
            yield _feed_class(reading)(self.source, reading, cutter, client.open_file, client.bytes_received)


@dataclass(frozen=True)
class HubOrigin(_DownloadedOrigin):
    """A Hub data set. Once pinned to a commit, it cannot change."""

    is_preset: bool = False  # FineWeb, whose config is the --size and whose folders are known

    def _list_files(self, reading: Reading) -> tuple[Source, list[Doubt]]:
        from sharder.sources.remote_files import list_hub_files

        return list_hub_files(self.source, reading, self.is_preset)

    def _connect(self, fetching: Fetching) -> "Downloads":
        from sharder.remote.hub.downloads import Downloads

        return Downloads(fetching=fetching)

    def recorded_doubts(self, reading: Reading) -> list[Doubt]:
        if self.source.selection.data_files:
            return name_doubts.about_files(self.source.files, reading)
        return list(name_doubts.copies(self.source.files, reading))  # its card has said which are the split's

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
            yield from changed_flags(
                config=(before.config, now.config),
                source_split=(before.split, now.split),
                data_files=(before.data_files, now.data_files),
                exclude=(before.exclude, now.exclude),
            )

    def _names_the_commit_of(self, recorded: Source) -> bool:
        """By no revision at all, by the one that was given then, or by the start of the commit's hash."""
        revision = self.source.selection.revision
        if revision is None or revision == (recorded.selection.revision or "main"):
            return True
        return (recorded.revision or "").startswith(revision)


@dataclass(frozen=True)
class RemoteOrigin(_DownloadedOrigin):
    """Files in a bucket or at https addresses. Each is pinned by its ETag, which every read of it must show."""

    def _list_files(self, reading: Reading) -> tuple[Source, list[Doubt]]:
        from sharder.sources.remote_files import list_addresses

        return list_addresses(self.source, reading)

    def _connect(self, fetching: Fetching) -> "AddressedFiles":
        from sharder.sources.remote_files import AddressedFiles

        return AddressedFiles(self.source.root, fetching)

    def recorded_doubts(self, reading: Reading) -> list[Doubt]:
        return name_doubts.about_files(self.source.files, reading)

    def files_added_since(self, reading: Reading, out: Path) -> list[str]:
        from sharder.sources.remote_files import list_addresses_if_quick

        if self.source.root.startswith("https:"):  # where each file is named
            return []
        now = list_addresses_if_quick(self.source, reading) or self.source
        return sorted(_full_paths(now) - _full_paths(self.source))

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if (recorded.kind, recorded.names) != ("remote", self.source.names):
            yield f"the source was {some(recorded.names or [recorded.root])} and is now {some(self.source.names)}"
        else:
            yield from changed_flags(exclude=(recorded.selection.exclude, self.source.selection.exclude))


@dataclass(frozen=True)
class PythonOrigin(Origin):
    """Documents that a program hands over. Only a Dataset can be recognised again, by its fingerprint."""

    records: Iterable[object]

    def open(self, reading: Reading, cutter: "FindCut", fetching: Fetching) -> AbstractContextManager[Feed]:
        from sharder.sources.python import RecordFeed

        return nullcontext(RecordFeed(self.source, self.records, reading))

    def differences(self, recorded: Source, trust_ends: bool) -> Iterator[str]:
        if (recorded.kind, recorded.root) != ("python", self.source.root):
            yield _another_source(recorded, self.source)
        elif self.source.revision is None:
            yield "it came from a Python iterable, which cannot be recognised or resumed"
        elif self.source.revision != recorded.revision:
            yield "the Dataset has another fingerprint"
