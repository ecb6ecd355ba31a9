"""The one rule that chooses the files of a source, whether they are on this disk, on the Hub or in a bucket.

`select_files` knows the place only through a `Listing`. It takes these steps:

1. Each argument leads to files. A folder gives all that is below it and not hidden, except that the folder of a data
   set gives the files of the chosen config and split.
2. What sharder has written, such as shards or a tokenizer, is dropped.
3. Files without a reader, a README that nothing names, and the files that --exclude matches are set aside.
4. So are dead files: the logs of tables, the files that a table has removed, and Spark's unfinished attempts.
"""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from sharder.errors import SharderError, UsageError
from sharder.folder.state import MANIFEST
from sharder.format.manifest import PRIVATE_FOLDER
from sharder.format.recipe import Reading, Selection, Source, SourceFile
from sharder.options import InputProblem
from sharder.sources import file_names
from sharder.sources.data_sets import (
    DataSet,
    data_sets_among,
    files_by_patterns,
    is_saved,
    is_saved_repository,
    saved_files,
)
from sharder.sources.listing import Listing, glob_matches, is_excluded
from sharder.terminal import get_logger
from sharder.units import plural, some

log = get_logger(__name__)

# What sharder's commands write, and what transformers saves with a tokenizer: a name, and what must be beside it.
_OUTPUT_FILES = {
    re.compile(r"manifest\.json"): ("index", PRIVATE_FOLDER),
    re.compile(r"tokenizer\.json|ranks\.tiktoken"): ("tokenizer_config.json", "../manifest.json"),
    re.compile(r"(tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|merges\.txt"): ("tokenizer.json",),
    re.compile(r"part-\d+-\d+\.csv\.gz"): ("part-0-00000.npy",),
    re.compile(r".*\.(npy|bin)"): ("manifest.json", "../manifest.json"),
}
_OUTPUT_NAME = re.compile("|".join(pattern.pattern for pattern in _OUTPUT_FILES))
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# Spark's unfinished attempts, and the logs of tables. No file in these folders is data.
_BOOKKEEPING_FOLDERS = frozenset({"_temporary", "_delta_log", "_change_data", "_spark_metadata"})
# A folder that has one of these is a table.
LOG_FOLDERS = ("_delta_log", "_spark_metadata", ".hoodie")
_DELTA_COMMIT = re.compile(r"[0-9]{20}\.json")


class Argument(NamedTuple):
    """One file, folder or glob of a source."""

    name: str  # for messages
    base: str  # the start of the path that exists in the listing
    glob: tuple[str, ...] = ()  # the parts after it
    is_repository: bool = False  # a repository on the Hub is a data set even if it has no card


class PinnedSource(NamedTuple):
    """A source with its list of files, and the input checks that the list fails."""

    source: Source
    problems: tuple[InputProblem, ...]
    problems_if_new: tuple[InputProblem, ...]  # these do not stop a folder that has been begun


@dataclass
class SelectedFiles:
    """The files to read, and those that are left out, by the reason. Paths that are kept in sets are resolved."""

    listing: Listing
    reading: Reading
    files: list[str] = field(default_factory=list)  # resolved, and in the order of reading
    declared: set[str] = field(default_factory=set)  # a data set has said that these are the chosen split
    by_lines: set[str] = field(default_factory=set)  # `datasets` would read these line by line, and sharder would not
    excluded: set[str] = field(default_factory=set)
    other_types: list[str] = field(default_factory=list)  # a data set has only one type of file
    unread: list[str] = field(default_factory=list)
    beside_output: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)
    problems: list[InputProblem] = field(default_factory=list)
    problems_if_new: list[InputProblem] = field(default_factory=list)

    def check_and_warn(self, arguments: Sequence[Argument], place: str) -> None:
        """Raise if there is nothing to read or a file is not really there, and warn of what is left out."""
        if self.other_types:
            others = some(map(self.listing.describe, self.other_types))
            log.warning("A data set has only one type of file, so these are passed over: %s.", others)
        if not self.files:
            raise self._nothing_to_read(arguments, place)
        self._check_files_are_there()
        file_names.warn_of_unread([posixpath.basename(path) for path in self.unread])
        if self.beside_output:
            log.warning("%s", self._about_files_beside_output())
        if self.dead:
            log.warning("%s", self._about_dead_files())

    def _check_files_are_there(self) -> None:
        listing = self.listing
        sizes = {path: listing.size(path) for path in self.files}
        if missing := [path for path, size in sizes.items() if size is None]:
            raise SharderError(
                f"The source file {listing.describe(missing[0])} is missing or is no regular file. Put it back, then "
                "run this again."
            )
        small = [path for path, size in sizes.items() if size in listing.pointer_sizes]
        contents = zip(small, listing.map(listing.read, small), strict=True)
        if pointers := [listing.describe(path) for path, content in contents if content.startswith(_LFS_POINTER)]:
            raise SharderError(
                f"Git LFS has left pointers in place of the data: {some(pointers, 3)}. "
                "Run `git lfs pull` there, or leave them out with --exclude."
            )

    def _nothing_to_read(self, arguments: Sequence[Argument], place: str) -> SharderError:
        for argument in arguments:
            if not argument.glob and self.listing.size(posixpath.join(argument.base, MANIFEST)) is not None:
                return SharderError(
                    f"{argument.name} holds shards already, which a Loader reads as they are, after `sharder pull` if "
                    "they are remote. Files of tokens need no building: `sharder adopt` takes in those that were made "
                    "elsewhere."
                )
        if self.excluded:
            reason = f"--exclude leaves out all {plural(len(self.excluded), 'file')}."
        elif self.dead:
            reason = self._about_dead_files()
        elif self.beside_output:
            reason = self._about_files_beside_output()
        elif names := [posixpath.basename(path) for path in self.unread]:
            reason = f"Passed over: {some(names)}. {file_names.advice_for_unread(names)}"
        else:
            reason = "It holds no data files that are not hidden."
        return SharderError(f"Nothing to read in {place}. {reason}")

    def _about_dead_files(self) -> str:
        return (
            f"Passed over {plural(len(self.dead), 'file')} of a table's log, of its earlier versions or of an "
            f"unfinished Spark job: {some(map(self.listing.describe, self.dead), 3)}."
        )

    def _about_files_beside_output(self) -> str:
        return (
            f"Passed over {plural(len(self.beside_output), 'file')} in a folder of sharder's own output: "
            f"{some(map(self.listing.describe, self.beside_output))}. To read them, name them or move them out."
        )

    def pin(self, source: Source, root: str, hide_folders: bool = False) -> PinnedSource:
        """Check the names of a source that has these files below `root`, and record which files are not read.

        A manifest may be published, so it only gets paths below the root. With `hide_folders`, it gets bare names.
        """

        def records(paths: Iterable[str]) -> list[SourceFile]:
            return [SourceFile(name_of(path), self.listing.size(path) or 0) for path in paths]

        def name_of(path: str) -> str:
            return path[len(root) :] if path.startswith(root) and not hide_folders else posixpath.basename(path)

        unread = {_resolve_file(self.listing, path) for path in self.unread}
        not_data = {_resolve_file(self.listing, path) for path in (*self.beside_output, *self.dead)}
        record = file_names.summarize_passed_over(source.files, records(unread), records(not_data))
        problems = (
            *self.problems,
            *file_names.check_duplicates(source.files, self.reading),
            *file_names.check_held_out(
                [path[len(root) :] for path in self.files if path not in self.declared], self.reading
            ),
            *file_names.check_whole_files([path[len(root) :] for path in self.files if path in self.by_lines]),
        )
        return PinnedSource(replace(source, passed_over=record), problems, tuple(self.problems_if_new))


def select_files(
    listing: Listing,
    arguments: Sequence[Argument],
    selection: Selection,
    reading: Reading,
    out: str | None = None,
    all_splits: bool = False,
) -> SelectedFiles:
    """Choose the files to read, in the order of the arguments, and sorted within each argument.

    `out` is the resolved output folder, if the listing has it. With `all_splits`, a data set is an ordinary folder.
    """
    search = _Search(listing, selection, reading, out, all_splits)
    selected = search.run(arguments, as_data_sets=bool(selection.data_files))
    if (selection.config or selection.split) and not search.has_met_data_set:
        # The flags say that a folder is a data set, as it would be on the Hub.
        return _Search(listing, selection, reading, out, all_splits).run(arguments, as_data_sets=True)
    return selected


class _Candidate(NamedTuple):
    """A file that an argument leads to, before it is known whether it is read."""

    order: tuple[list[str], int]  # the key of its path, or the key of its data set and its place in that
    path: str
    is_named: bool = False  # by an argument, a glob or a data set, as opposed to just being in a folder
    is_declared: bool = False
    is_spelled_out: bool = False  # its whole name was typed


class _Search:
    """Follows the arguments, and sorts the files that it meets into a `SelectedFiles`."""

    def __init__(
        self, listing: Listing, selection: Selection, reading: Reading, out: str | None, all_splits: bool
    ) -> None:
        self.has_met_data_set = False
        self._listing, self._selection, self._reading = listing, selection, reading
        self._out, self._all_splits = out, all_splits
        self._result = SelectedFiles(listing, reading)
        self._chosen: dict[str, bool] = {}  # whether each is declared
        self._used_excludes: set[str] = set()
        self._is_output_folder = cache(self._check_output_folder)

    def run(self, arguments: Sequence[Argument], as_data_sets: bool) -> SelectedFiles:
        for argument in arguments:
            for candidate in self._candidates(argument, as_data_sets or argument.is_repository):
                self._classify(candidate, argument)
        result, chosen = self._result, self._chosen
        tables = find_dead_files(self._listing, chosen)
        for path in tables.removed:
            chosen.pop(path, None)
        result.files = list(chosen)
        result.declared = {path for path, is_declared in chosen.items() if is_declared}
        result.dead += tables.removed
        # One argument may pass over a file that another argument names.
        for paths in (result.unread, result.beside_output, result.dead):
            paths[:] = [path for path in dict.fromkeys(paths) if _resolve_file(self._listing, path) not in chosen]
        unused_excludes = [each for each in self._selection.exclude if each not in self._used_excludes]
        result.problems += [*file_names.check_unused_excludes(unused_excludes), *tables.problems]
        result.problems_if_new += tables.problems_without_parquet
        return result

    def _candidates(self, argument: Argument, is_data_set: bool) -> list[_Candidate]:
        listing, base = self._listing, argument.base
        is_folder = not argument.glob and listing.is_folder(base)
        if not argument.glob and listing.resolve(base) == self._out:
            raise SharderError(f"{argument.name} is also the output folder. Choose another one with --out.")
        found = glob_matches(listing, base, argument.glob) if argument.glob else [base]
        if not found:
            raise SharderError(f"No file or folder matches {argument.name}. Check the path; a Hub id is owner/name.")
        if is_data_set and not is_folder:
            raise UsageError(
                "--config, --source-split and --data-files are for a Hub data set (owner/name) or the folder of a data "
                f"set, and {argument.name} is neither. Give that folder, or name the files without these flags."
            )
        if is_data_set:
            return self._files_of_data_set(base, argument)
        if not is_folder and not argument.glob:
            return [_Candidate(([], 0), base, is_named=True, is_spelled_out=True)]
        # Of the matches of `a/**/*`, a/b/c.txt is left to its folder a/b, which is a match too.
        folders = {path for path in found if listing.is_folder(path)}
        tops = [path for path in found if (parent := posixpath.dirname(path)) == path or parent not in folders]
        files = [_Candidate((listing.sort_key(path), 0), path, is_named=True) for path in tops if path not in folders]
        files += self._files_below([path for path in tops if path in folders], argument, frozenset())
        return sorted(files, key=lambda candidate: candidate.order)

    def _files_below(self, folders: list[str], argument: Argument, above: frozenset[str]) -> Iterator[_Candidate]:
        listing = self._listing
        folders = [folder for folder in folders if listing.resolve(folder) not in above]  # links may go in a circle
        data_sets = set() if self._all_splits else data_sets_among(listing, folders)
        for folder in folders:
            if folder in data_sets:
                yield from self._files_of_data_set(folder, argument)
                continue
            subfolders = []
            for name, is_folder in listing.children(folder).items():
                if name.startswith("."):
                    continue
                path = posixpath.join(folder, name)
                if is_folder:
                    subfolders.append(path)
                else:
                    yield _Candidate((listing.sort_key(path), 0), path)
            yield from self._files_below(subfolders, argument, above | {listing.resolve(folder)})

    def _files_of_data_set(self, folder: str, argument: Argument) -> list[_Candidate]:
        self.has_met_data_set = True
        listing, data_files = self._listing, self._selection.data_files
        if not data_files and self._is_saved(folder, argument):
            paths = saved_files(listing, folder, self._selection)
        else:
            paths = self._files_by_card(folder, argument)
        key, typed = listing.sort_key(posixpath.join(folder, "")), {posixpath.join(folder, name) for name in data_files}
        return [
            _Candidate((key, number), path, is_named=True, is_declared=not data_files, is_spelled_out=path in typed)
            for number, path in enumerate(paths)
        ]

    def _is_saved(self, folder: str, argument: Argument) -> bool:
        def is_data(path: str) -> bool:
            return not (path.endswith(".md") or file_names.is_about_the_data(path) or self._is_output(path))

        if argument.is_repository:
            return is_saved_repository(self._listing, is_data)
        return is_saved(self._listing, folder)

    def _files_by_card(self, folder: str, argument: Argument) -> list[str]:
        listing, reading = self._listing, self._reading
        names, is_by_lines = files_by_patterns(DataSet(listing, folder), self._selection, reading)
        paths = [posixpath.join(folder, name) for name in names]
        if not self._selection.data_files and not reading.file_type:
            paths = self._of_one_type(paths, argument.base)
        if is_by_lines and not (reading.lines or reading.separator or reading.file_type):
            text_files = [path for path in paths if file_names.unpacked_name(path).lower().endswith(".txt")]
            self._result.by_lines |= {_resolve_file(listing, path) for path in text_files}
        return paths

    def _of_one_type(self, paths: list[str], base: str) -> list[str]:
        """Keep the commonest type among the files of a data set, as `datasets` does.

        That library also counts the files of a tokenizer or of a table's log. If no data has their type, they are not
        counted here. Otherwise, if they decide the type, it is unclear which files are meant.
        """
        data = {path for path in paths if not self._is_output(path) and not _is_bookkeeping(path, base)}
        left_out, left_out_by_data = (
            file_names.not_of_the_main_type(paths) & data,
            file_names.not_of_the_main_type(data),
        )
        if not any(map(file_names.file_type, data - left_out)):
            left_out = left_out_by_data
        elif left_out != left_out_by_data:
            message = (
                "Files that are not data, such as a tokenizer's, decide which type of file is the commonest, and these "
                f"would not be read: {some(map(self._listing.describe, sorted(left_out)), 3)}. Name the data with "
                "--data-files."
            )
            self._result.problems_if_new.append(InputProblem("passed-over", message))
        self._result.other_types += sorted(left_out)
        return [path for path in paths if path not in left_out]

    def _classify(self, candidate: _Candidate, argument: Argument) -> None:
        path, result = candidate.path, self._result
        folder, name = posixpath.split(path)
        if not candidate.is_spelled_out:
            if self._is_output(path):
                return
            if self._is_output_folder(folder, argument.base, candidate.is_named and "**" not in argument.glob):
                if file_names.file_type(name):
                    result.beside_output.append(path)
                return
        is_excluded = self._is_excluded(path, argument.base)
        if not file_names.file_type(name, self._reading.file_type) or (
            not candidate.is_named and file_names.is_about_the_data(name)
        ):
            if not is_excluded:
                result.unread.append(path)
        elif is_excluded:
            result.excluded.add(_resolve_file(self._listing, path))
        elif not candidate.is_spelled_out and _is_bookkeeping(path, argument.base):
            result.dead.append(path)
        else:
            self._chosen[_resolve_file(self._listing, path)] = candidate.is_declared

    def _is_excluded(self, path: str, base: str) -> bool:
        if not self._selection.exclude:
            return False
        if (root := self._listing.exclude_root) is not None:
            path, base = _relative(path, root), ""
        matching = [each for each in self._selection.exclude if is_excluded(each, path, _relative(path, base))]
        self._used_excludes.update(matching)
        return bool(matching)

    def _is_output(self, path: str) -> bool:
        """Recognise a file that sharder wrote by its neighbours. A copy of a folder may have lost its hidden mark."""
        if not _OUTPUT_NAME.fullmatch(name := path.rpartition("/")[2]):
            return False
        listing, folder = self._listing, posixpath.dirname(path)
        neighbours = [
            posixpath.normpath(posixpath.join(listing.resolve(folder), neighbour))
            for pattern, names in _OUTPUT_FILES.items()
            if pattern.fullmatch(name)
            for neighbour in names
        ]
        return any(listing.size(each) is not None or listing.is_folder(each) for each in neighbours)

    def _check_output_folder(self, folder: str, base: str, is_asked_for: bool) -> bool:
        """Check whether a folder is in sharder's own output, so that none of its files are read.

        `data/` and `data/**/*.txt` pass over all of data/shards/. But `data/shards/` and `data/*/a.txt` ask for that
        folder, and then only what sharder wrote is left out.
        """
        for each in folder_and_above(folder):
            if self._listing.resolve(each) == self._out:
                return True
            if each == base:
                break
            if not is_asked_for and self._listing.is_folder(posixpath.join(each, PRIVATE_FOLDER)):
                return True
        return False


def _relative(path: str, base: str) -> str:
    """Return the part of a path below `base`, or just the file's name if it is not below `base`."""
    start = posixpath.join(base, "")
    return path[len(start) :] if path.startswith(start) else posixpath.basename(path)


def _is_bookkeeping(path: str, base: str) -> bool:
    return not _BOOKKEEPING_FOLDERS.isdisjoint(path.removeprefix(base).split("/"))


def _resolve_file(listing: Listing, path: str) -> str:
    """Resolve the folder of a file. A link to a file keeps its own name, which tells its type."""
    folder, name = posixpath.split(path)
    return posixpath.join(listing.resolve(folder), name)


@dataclass
class DeadFiles:
    """What the logs of tables say about some files."""

    removed: list[str] = field(default_factory=list)
    problems: list[InputProblem] = field(default_factory=list)  # for the Parquet tables whose dead files cannot be told
    problems_without_parquet: list[InputProblem] = field(default_factory=list)  # for such tables of other files


def find_dead_files(listing: Listing, paths: Iterable[str]) -> DeadFiles:
    """Look for a table in every folder above the files, whose paths must be resolved."""
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        parquet_files = by_folder.setdefault(posixpath.dirname(path), [])
        if path.endswith(".parquet"):
            parquet_files.append(path)
    parquet_below: dict[str, list[str]] = {}
    for folder, parquet_files in by_folder.items():
        for each in folder_and_above(folder):
            parquet_below.setdefault(each, []).extend(parquet_files)

    dead = DeadFiles()
    for folder, parquet_files in sorted(parquet_below.items()):
        tables = list(_tables_with_unread_logs(listing, folder, has_parquet=bool(parquet_files)))
        if listing.is_folder(posixpath.join(folder, "_delta_log")):
            if (live := _live_in_delta_table(listing, folder)) is None:
                tables.append("a Delta table")
            else:
                dead.removed += [path for path in parquet_files if path not in live]
        problems = dead.problems if parquet_files else dead.problems_without_parquet
        problems += [_table_problem(listing.describe(folder), table) for table in tables]
    return dead


def folder_and_above(folder: str) -> Iterator[str]:
    yield folder
    if (parent := posixpath.dirname(folder)) != folder:
        yield from folder_and_above(parent)


def _tables_with_unread_logs(listing: Listing, folder: str, has_parquet: bool) -> Iterator[str]:
    if has_parquet and listing.is_folder(metadata := posixpath.join(folder, "metadata")):
        with suppress(PermissionError):
            if any(name.endswith(".metadata.json") for name in listing.children(metadata)):
                yield "an Iceberg table"
    if has_parquet and listing.is_folder(posixpath.join(folder, ".hoodie")):
        yield "a Hudi table"
    if listing.is_folder(posixpath.join(folder, "_spark_metadata")):
        yield "a table of Spark's streaming"


def _live_in_delta_table(listing: Listing, folder: str) -> set[str] | None:
    """Replay the table's log. Return None if its start has been cleaned up, or if rows are deleted within files."""
    log_folder = posixpath.join(folder, "_delta_log")
    commits = sorted(filter(_DELTA_COMMIT.fullmatch, listing.children(log_folder)))
    if not commits or int(commits[-1].removesuffix(".json")) != len(commits) - 1:
        return None
    contents = listing.map(listing.read, [posixpath.join(log_folder, name) for name in commits])
    live = set()
    try:
        for action in (json.loads(line) for content in contents for line in content.splitlines()):
            if added := action.get("add"):
                if added.get("deletionVector"):
                    return None
                live.add(posixpath.normpath(posixpath.join(folder, unquote(added["path"]))))
            elif removed := action.get("remove"):
                live.discard(posixpath.normpath(posixpath.join(folder, unquote(removed["path"]))))
    except (ValueError, LookupError, AttributeError):
        return None
    return live


def _table_problem(place: str, table: str) -> InputProblem:
    return InputProblem(
        "dead-files",
        f"{place} is {table}, whose files can hold earlier versions and deleted rows. Export its current rows to plain "
        "Parquet files, and build from those.",
    )
