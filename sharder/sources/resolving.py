"""From a Hub id and the flags that select a part of it to a pinned list of files."""

from contextlib import closing

from sharder.doubts import Doubt
from sharder.folder.recipe import Reading, Source
from sharder.remote.hub.downloads import Downloads
from sharder.remote.hub.repository import HubRepository
from sharder.sources import name_doubts
from sharder.sources.remote_names import to_read


def resolve(wanted: Source, reading: Reading, is_preset: bool = False) -> tuple[Source, list[Doubt]]:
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
    paths, doubts = to_read(paths, selection.exclude, reading, f"{wanted.root} at {repository.commit[:10]}")
    source = Source("hub", wanted.root, repository.commit, selection, tuple(repository.files[path] for path in paths))
    whole_files = name_doubts.whole_files(sorted(set(by_lines).intersection(paths)))
    return source, [*doubts, *whole_files]
