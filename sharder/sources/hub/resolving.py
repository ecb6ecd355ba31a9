"""From a Hub id and the flags that select a part of it to a pinned list of files."""

import logging
from contextlib import closing
from pathlib import PurePosixPath

from sharder.errors import SharderError
from sharder.folder.recipe import Reading, Source, SourceFile
from sharder.sources import kinds, patterns
from sharder.sources.hub.connection import HubEnvironment
from sharder.sources.hub.downloads import Downloads
from sharder.sources.hub.repository import HubRepository
from sharder.units import some

log = logging.getLogger(__name__)


def resolve(wanted: Source, reading: Reading, is_preset: bool = False) -> Source:
    """The source with its revision pinned and its files listed."""
    selection = wanted.selection
    with closing(Downloads(HubEnvironment.read())) as downloads:
        repository = HubRepository.pin(downloads, wanted.root, selection.revision)
        if is_preset:  # its folder is known, which saves importing `datasets`
            listed = repository.files_in(selection.data_files[0].removesuffix("/**"), recursive=True)
            paths = sorted(path for path in listed if path.endswith(".parquet"))
        else:
            from sharder.sources import configs

            paths = configs.selected_files(repository, selection, reading, "name its files with --data-files")
    kept = _without_excluded(paths, selection.exclude)
    unread = [path for path in kept if not kinds.file_type(path, reading.file_type)]
    files = tuple(SourceFile(path, repository.sizes[path]) for path in kept if kinds.file_type(path, reading.file_type))
    if not files:
        why = f"Passed over: {some(unread)}. {kinds.advice_for_unread(unread)}" if unread else "It has no such files."
        raise SharderError(f"Nothing to read in {wanted.root} at {repository.commit[:10]}. {why}")
    if unread:
        log.warning(
            "Passed over files that sharder does not read: %s. %s", some(unread), kinds.advice_for_unread(unread)
        )
    return Source("hub", wanted.root, repository.commit, selection, files)


def _without_excluded(paths: list[str], exclude: tuple[str, ...]) -> list[str]:
    excluded: set[str] = set()
    for pattern in exclude:
        matching = [path for path in paths if patterns.is_excluded(PurePosixPath(path), PurePosixPath(), [pattern])]
        if not matching:
            log.warning("--exclude %s leaves out no file.", pattern)
        excluded.update(matching)
    if paths and len(excluded) == len(paths):
        raise SharderError("Nothing to read: --exclude leaves out every file.")
    return [path for path in paths if path not in excluded]
