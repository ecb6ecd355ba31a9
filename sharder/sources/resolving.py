"""From a Hub id and the flags that select a part of it to a pinned list of files."""

from contextlib import closing
from pathlib import PurePosixPath

from sharder.doubts import Doubt
from sharder.errors import SharderError
from sharder.folder.recipe import Reading, Source
from sharder.remote.hub.connection import HubEnvironment
from sharder.remote.hub.downloads import Downloads
from sharder.remote.hub.repository import HubRepository
from sharder.safe_text import get_logger
from sharder.sources import kinds, name_doubts, patterns
from sharder.units import some

log = get_logger(__name__)


def resolve(wanted: Source, reading: Reading, is_preset: bool = False) -> tuple[Source, list[Doubt]]:
    """The source with its revision pinned and its files listed, and what is doubtful about those."""
    selection = wanted.selection
    by_lines: list[str] = []
    with closing(Downloads(HubEnvironment.read())) as downloads:
        repository = HubRepository.pin(downloads, wanted.root, selection.revision)
        if is_preset:  # its folder is known, which saves importing `datasets`
            listed = repository.files_in(selection.data_files[0].removesuffix("/**"), recursive=True)
            paths = sorted(path for path in listed if path.endswith(".parquet"))
        else:
            from sharder.sources import configs

            paths, by_lines = configs.selected_files(repository, selection, reading, "name its files with --data-files")
    excluded = {pattern: _matching(pattern, paths) for pattern in selection.exclude}
    left_out = set().union(*excluded.values())
    kept = [path for path in paths if path not in left_out]
    if paths and not kept:
        raise SharderError("Nothing to read: --exclude leaves out every file.")
    unread = [path for path in kept if not kinds.file_type(path, reading.file_type)]
    files = tuple(repository.files[path] for path in kept if kinds.file_type(path, reading.file_type))
    if not files:
        why = f"Passed over: {some(unread)}. {kinds.advice_for_unread(unread)}" if unread else "It has no such files."
        raise SharderError(f"Nothing to read in {wanted.root} at {repository.commit[:10]}. {why}")
    if unread:
        log.warning(
            "Passed over files that sharder does not read: %s. %s", some(unread), kinds.advice_for_unread(unread)
        )
    source = Source("hub", wanted.root, repository.commit, selection, files)
    return source, [
        *name_doubts.unused_excludes(pattern for pattern, matching in excluded.items() if not matching),
        *name_doubts.of_hub_source(source, reading),
        *name_doubts.whole_files([path for path in by_lines if path not in left_out]),
    ]


def _matching(pattern: str, paths: list[str]) -> set[str]:
    return {path for path in paths if patterns.is_excluded(PurePosixPath(path), PurePosixPath(), [pattern])}
