"""Files that the writer of a table or a job has left behind, and no longer counts as its data."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from sharder.doubts import Doubt
from sharder.sources.listing import Listing

# Spark's unfinished attempts, and the logs of tables. No file in these folders is data.
BOOKKEEPING_FOLDERS = frozenset({"_temporary", "_delta_log", "_change_data", "_spark_metadata"})
# A folder that has one of these is a table.
LOG_FOLDERS = ("_delta_log", "_spark_metadata", ".hoodie")
_DELTA_COMMIT = re.compile(r"[0-9]{20}\.json")


@dataclass
class DeadFiles:
    """What the logs of tables say about some files."""

    removed: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)  # for the Parquet tables whose dead files cannot be told
    doubts_without_parquet: list[Doubt] = field(default_factory=list)  # for such tables of other files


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
        doubts = dead.doubts if parquet_files else dead.doubts_without_parquet
        doubts += [_doubt_about_table(listing.describe(folder), table) for table in tables]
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


def _doubt_about_table(place: str, table: str) -> Doubt:
    return Doubt(
        "dead-files",
        f"{place} is {table}, whose files can hold earlier versions and deleted rows. Export its current rows to plain "
        "Parquet files, and build from those.",
    )
