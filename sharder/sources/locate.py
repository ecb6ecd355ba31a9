"""Telling a Hub id from a path from documents."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sharder.errors import UsageError
from sharder.folder.recipe import Selection, Source
from sharder.options import SourceOptions
from sharder.sources import kinds, local
from sharder.sources.feed import Feed, FileFeed, connected
from sharder.sources.python import RecordFeed, as_names
from sharder.sources.readers.text import between_words

log = logging.getLogger(__name__)


def _is_hub_id(name: str) -> bool:
    """owner/name, unless it could be a mistyped path."""
    looks_right = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not kinds.kind(name)
    return bool(looks_right) and not Path(name).exists()


def _modernised(repo: str, selection: Selection) -> Selection:
    """Old versions of `datasets` made up a config called owner--name, and much code still passes it for C4."""
    if selection.config != repo.replace("/", "--"):
        return selection
    config = "en" if repo == "allenai/c4" and not selection.data_files else None
    instead = "the files given" if selection.data_files else f"the config {config or 'that is the default'}"
    log.warning("The config name %s is no longer in use; reading %s.", selection.config, instead)
    return replace(selection, config=config)


def locate(source: Any, options: SourceOptions, out: Path | None) -> tuple[Source, RecordFeed | None]:
    """Needs no network: a Hub source comes back without its files."""
    reading, selection = options.reading(), options.selection()
    names = as_names(source)
    if names and len(names) == 1 and not isinstance(source, Path):
        name = names[0].removeprefix("hf://datasets/")
        if _is_hub_id(name) and (name != names[0] or selection != Selection() or not Path(name).parent.exists()):
            return Source("hub", name, None, _modernised(name, selection)), None
    if selection != Selection():
        raise UsageError("--revision, --config, --source-split and --data-files are for one Hub data set (owner/name).")
    if names is None:
        records = RecordFeed(source, reading)
        return records.source, records
    return local.find(names, out), None


@contextmanager
def opened(source: Any, options: SourceOptions, out: Path | None) -> Iterator[Feed]:
    """A source for those who want its text and build no shards. A long text file comes in parts of whole words."""
    found, records = locate(source, options, out)
    if found.kind == "hub":
        from sharder.sources import hub

        found = hub.resolve(found)
    with connected(found) as client:
        yield records or FileFeed(found, options.reading(), between_words, client)
