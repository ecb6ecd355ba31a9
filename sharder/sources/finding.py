"""Which local files a source's paths, folders and globs stand for. They come in the same order on every system."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from sharder.doubts import Doubt
from sharder.errors import SharderError, UsageError, cannot_read
from sharder.folder.files import PRIVATE
from sharder.folder.ledger import has_manifest
from sharder.folder.recipe import PassedOver, Reading, Selection, Source, SourceFile
from sharder.safe_text import get_logger
from sharder.sources import dead_files, declared, kinds, local, name_doubts, passed_over, patterns
from sharder.units import plural, some

log = get_logger(__name__)

# What sharder's commands write, and transformers beside a tokenizer: a name, and what must lie beside such a file.
_OUTPUT_FILES = {
    r"manifest\.json": ("index", PRIVATE),
    r"tokenizer\.json|ranks\.tiktoken": ("tokenizer_config.json", "../manifest.json"),
    r"(tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|merges\.txt": ("tokenizer.json",),
    r"part-\d+-\d+\.csv\.gz": ("part-0-00000.npy",),
    r".*\.(npy|bin)": ("manifest.json", "../manifest.json"),
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MOST_POINTER_BYTES = 1024


@dataclass(frozen=True)
class FoundFiles:
    """The local files to read, and those that would be read but for --exclude."""

    source: Source
    excluded: frozenset[str]  # by --exclude, named as the source's files are
    doubts: tuple[Doubt, ...]


def find(names: Sequence[str], selection: Selection, reading: Reading, out: Path | None) -> FoundFiles:
    """The files in the order of the names, and sorted within each. Whatever is left out is warned of."""
    search = _Search(selection, reading, out.resolve() if out else None)
    try:
        for name in names:
            search.add(name)
        search.drop_dead_files()
        search.check(names)
        search.warn()
        return search.result(names)
    except OSError as error:
        raise cannot_read(error.filename, error) from error


def added_since(source: Source, reading: Reading, out: Path) -> list[Path]:
    """The files that a recorded local source's arguments would take in now, besides its own.

    Where they were typed is not recorded. It is taken to be the nearest folder from which they lead to its first file.
    """
    known = [Path(source.root, file.path) for file in source.files]
    if not known[0].is_file():
        return []
    for start in known[0].parents:
        search = _Search(source.selection, reading, out.resolve())
        with suppress(SharderError, OSError):
            for name in source.names:
                search.add(str(start / Path(name).expanduser()))
            search.drop_dead_files()
        if known[0] in search.chosen:
            return sorted(search.chosen.keys() - set(known))
    return []


@dataclass(frozen=True)
class _Candidate:
    """A file that an argument leads to, before it is known whether it is read."""

    path: Path
    order: tuple[list[str], int]  # the path's parts, or a declaring folder's parts and the place in its list
    is_named: bool = False  # by an argument or a glob, as opposed to lying in a folder
    is_declared: bool = False


def _parts(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]  # macOS may store names decomposed


@dataclass
class _Search:
    """Sorts the files that it meets into those to read and those that are left out, by the reason."""

    selection: Selection
    reading: Reading
    out: Path | None
    chosen: dict[Path, _Candidate] = field(default_factory=dict)
    excluded: set[Path] = field(default_factory=set)
    unread: list[Path] = field(default_factory=list)
    beside_output: list[Path] = field(default_factory=list)
    dead: list[Path] = field(default_factory=list)
    by_lines: set[Path] = field(default_factory=set)  # in `datasets`, and not here
    doubts: list[Doubt] = field(default_factory=list)
    has_declaring_folder: bool = False
    used_excludes: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # These are asked of each file's folders.
        self._is_output = cache(patterns.is_output)
        self._resolve = cache(Path.resolve)

    def add(self, name: str) -> None:
        """Take in one argument."""
        found = patterns.matches(name)
        if not found:
            raise SharderError(f"No file or folder matches {name}. Check the path; a Hub id is owner/name.")
        base, glob_parts = patterns.split(name)
        if not glob_parts and base.resolve() == self.out:
            raise SharderError(f"{name} is also the output folder. Choose another one with --out.")
        is_one_file = not glob_parts and not base.is_dir()
        for candidate in self._candidates(found):
            if is_one_file:
                self._classify(candidate, base.parent)
            elif _is_written_by_sharder(candidate.path):
                continue
            elif self._lies_in_output(candidate, base, "**" in glob_parts):
                if kinds.file_type(candidate.path.name):
                    self.beside_output.append(candidate.path)
            else:
                self._classify(candidate, base)

    def _candidates(self, found: list[Path]) -> list[_Candidate]:
        """In order. Of `a/**/*`, the match a/b/c.txt is left to its folder a/b, which is a match too."""
        folders = {path for path in found if path.is_dir()}
        candidates: list[_Candidate] = []
        for path in found:
            if path.parent in folders and path.parent != path:
                continue
            if path in folders:
                candidates += self._files_in(path, frozenset())
            else:
                candidates.append(_Candidate(path, (_parts(path), 0), is_named=True))
        return sorted(candidates, key=lambda each: each.order)

    def _files_in(self, folder: Path, above: frozenset[Path]) -> Iterable[_Candidate]:
        if folder.resolve() in above:  # a link that leads in a circle
            return
        if declared.declares_files(folder):
            self.has_declaring_folder = True
            paths, by_lines = declared.declared_files(folder, self.selection, self.reading)
            self.by_lines.update(map(_resolved, by_lines))
            for number, path in enumerate(paths):
                yield _Candidate(path, (_parts(folder), number), is_named=True, is_declared=True)
            return
        for path in patterns.entries(folder):
            if path.is_dir():
                yield from self._files_in(path, above | {folder.resolve()})
            else:
                yield _Candidate(path, (_parts(path), 0))

    def _lies_in_output(self, candidate: _Candidate, base: Path, is_searching: bool) -> bool:
        """Whether a folder of sharder's own output keeps the file from being read.

        `data/` and `data/**/*.txt` pass over all of data/shards/. But `data/shards/` and `data/*/a.txt` ask for that
        folder, and then only what sharder wrote is left out.
        """
        path = candidate.path
        folders = [folder for folder in path.parents if folder.is_relative_to(base)]
        for folder in folders:
            is_asked_for = folder == base or (candidate.is_named and not is_searching)
            if self._resolve(folder) == self.out or (self._is_output(folder) and not is_asked_for):
                return True
        return False

    def _classify(self, candidate: _Candidate, base: Path) -> None:
        path = candidate.path
        within = base if path.is_relative_to(base) else path.parent
        excluding = {each for each in self.selection.exclude if patterns.is_excluded(path, within, [each])}
        self.used_excludes |= excluding
        if not self._is_data(candidate):
            if not excluding:
                self.unread.append(path)
        elif excluding:
            self.excluded.add(_resolved(path))
        elif not {*path.relative_to(within).parts}.isdisjoint(dead_files.BOOKKEEPING_FOLDERS):
            self.dead.append(path)
        else:
            self.chosen[_resolved(path)] = candidate

    def drop_dead_files(self) -> None:
        dead, self.doubts = dead_files.sort_out(self.chosen)
        for path in dead:
            del self.chosen[path]
        self.dead += dead

    def _is_data(self, candidate: _Candidate) -> bool:
        name = candidate.path.name
        if kinds.is_about_the_data(name) and not candidate.is_named:
            return False
        return kinds.file_type(name, self.reading.file_type) is not None

    def check(self, names: Sequence[str]) -> None:
        if (self.selection.config or self.selection.split) and not self.has_declaring_folder:
            raise UsageError(
                "--config and --source-split are for a Hub data set (owner/name), or a folder that declares its "
                f"contents as `datasets` does, and {some(names)} does not. Name the files instead."
            )
        if not self.chosen and (built := [name for name in names if has_manifest(Path(name))]):
            raise SharderError(
                f"{built[0]} holds shards already, which a Loader reads as they are. Files of tokens need no "
                "building: `sharder adopt` takes in those that were made elsewhere."
            )
        if not self.chosen:
            raise SharderError(f"Nothing to read in {some(names)}. {self._why_nothing()}")
        if pointers := [path for path in self.chosen if _is_lfs_pointer(path)]:
            raise SharderError(
                f"Git LFS has left pointers in place of the data: {some(pointers, 3)}. "
                "Run `git lfs pull` there, or leave them out with --exclude."
            )

    def _why_nothing(self) -> str:
        if self.excluded:
            return f"--exclude leaves out all {plural(len(self.excluded), 'file')}."
        if self.dead:
            return self._about_dead_files()
        if self.beside_output:
            return self._about_files_beside_output()
        names = [path.name for path in self.unread]
        if not names:
            return "It holds no files that are not hidden."
        return f"Passed over: {some(names)}. {kinds.advice_for_unread(names)}"

    def _about_dead_files(self) -> str:
        return (
            f"Passed over {plural(len(self.dead), 'file')} of a table's log, of its earlier versions or of an "
            f"unfinished Spark job: {some(self.dead, 3)}."
        )

    def _about_files_beside_output(self) -> str:
        return (
            f"Passed over {plural(len(self.beside_output), 'file')} in a folder of sharder's own output: "
            f"{some(self.beside_output)}. To read them, name them or move them out."
        )

    def warn(self) -> None:
        kinds.warn_of_unread([path.name for path in dict.fromkeys(self.unread) if _resolved(path) not in self.chosen])
        self.beside_output = [path for path in dict.fromkeys(self.beside_output) if _resolved(path) not in self.chosen]
        if self.beside_output:
            log.warning("%s", self._about_files_beside_output())
        if self.dead:
            log.warning("%s", self._about_dead_files())

    def result(self, names: Sequence[str]) -> FoundFiles:
        """The excluded files count towards the root and the kind of hash, so that --exclude can be added later."""
        every = [*self.chosen, *(path for path in self.excluded if path.is_file())]
        try:
            root = Path(os.path.commonpath([path.parent for path in every]))
        except ValueError:  # several Windows drives
            root = Path()

        def name_of(path: Path) -> str:
            return (path.relative_to(root) if root.parts else path).as_posix()

        whole = sum(path.stat().st_size for path in every) <= local.HASH_WHOLE_BYTES
        files = tuple(local.fingerprint(path, name_of(path), whole) for path in self.chosen)
        source = Source(
            "local",
            root.as_posix(),
            selection=self.selection,
            files=files,
            names=tuple(names),
            passed_over=self._passed_over(files, root),
        )
        undeclared = [name_of(path) for path, candidate in self.chosen.items() if not candidate.is_declared]
        doubts = (
            *name_doubts.unused_excludes(each for each in self.selection.exclude if each not in self.used_excludes),
            *name_doubts.held_out(undeclared, self.reading),
            *name_doubts.copies(files, self.reading),
            *name_doubts.whole_files([name_of(path) for path in self.chosen if path in self.by_lines]),
            *self.doubts,
        )
        return FoundFiles(source, frozenset(name_of(path) for path in every if path not in self.chosen), doubts)

    def _passed_over(self, read: Sequence[SourceFile], root: Path) -> PassedOver | None:
        """Record only paths below the source's root, or else bare names, because a manifest may be published."""
        may_name_a_user = len(root.parts) <= 2  # as the folders in / or in /home do
        with suppress(RuntimeError):  # a container's user may have no home
            may_name_a_user |= Path.home().is_relative_to(root)

        def described(paths: list[Path]) -> list[SourceFile]:
            files = []
            for path in {*map(_resolved, paths)} - self.chosen.keys():
                name = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
                files.append(SourceFile(path.name if may_name_a_user else name, _size_of(path)))
            return files

        return passed_over.record(read, described(self.unread), described([*self.beside_output, *self.dead]))


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # such as a broken link, which must not stop a build that does not read it
        return 0


def _resolved(path: Path) -> Path:
    """A link to a file keeps its own name, which tells its type."""
    return path.parent.resolve() / path.name


def _is_written_by_sharder(path: Path) -> bool:
    """Only a folder of shards is marked as sharder's, and a copy of one may have lost the mark."""
    for name, neighbours in _OUTPUT_FILES.items():
        if re.fullmatch(name, path.name) and any((path.parent / each).exists() for each in neighbours):
            return True
    return False


def _is_lfs_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < _MOST_POINTER_BYTES and path.read_bytes().startswith(_LFS_POINTER)
