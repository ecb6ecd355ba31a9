"""Files that a table's or a job's writer has left behind, and no longer counts as its data."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from sharder.doubts import Doubt

# Spark's unfinished attempts, and the logs of tables.
BOOKKEEPING_FOLDERS = ("_temporary", "_delta_log", "_change_data", "_spark_metadata")
_OTHER_TABLES = {
    "metadata/*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a table of Spark's streaming",
}
_TABLE_IN_A_LISTING = re.compile(r"(^|/)(_delta_log/|_spark_metadata/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")


def sort_out(paths: Iterable[Path]) -> tuple[list[Path], list[Doubt]]:
    """Those that are known to be dead, and a doubt for each table whose dead files cannot be told."""
    parquet_files = [path for path in paths if path.suffix == ".parquet"]
    dead, doubts = [], []
    for folder in sorted({folder for path in parquet_files for folder in path.parents}):
        tables = [table for pattern, table in _OTHER_TABLES.items() if any(folder.glob(pattern))]
        if (folder / "_delta_log").is_dir():
            if (live := _live_in_delta_table(folder)) is None:
                tables.append("a Delta table")
            else:
                dead += [path for path in parquet_files if path.is_relative_to(folder) and path not in live]
        doubts += [_doubt_about_table(folder, table) for table in tables]
    return dead, doubts


def _live_in_delta_table(folder: Path) -> set[Path] | None:
    """None if the log's start has been cleaned up, or if rows are deleted within files."""
    commits = sorted((folder / "_delta_log").glob(f"{'[0-9]' * 20}.json"))
    if not commits or int(commits[-1].stem) != len(commits) - 1:
        return None
    live = set()
    try:
        for action in (json.loads(line) for commit in commits for line in commit.read_bytes().splitlines()):
            if added := action.get("add"):
                if added.get("deletionVector"):
                    return None
                live.add(folder / unquote(added["path"]))
            elif removed := action.get("remove"):
                live.discard(folder / unquote(removed["path"]))
    except (ValueError, LookupError, AttributeError):
        return None
    return live


def doubts_about_listing(place: str, paths: Iterable[str]) -> list[Doubt]:
    """Of a bucket, where no table's log is read."""
    return [_doubt_about_table(place, "a table")] if any(map(_TABLE_IN_A_LISTING.search, paths)) else []


def _doubt_about_table(place: object, table: str) -> Doubt:
    return Doubt(
        "dead-files",
        f"{place} is {table}, whose files can hold earlier versions and deleted rows. Export its current rows to plain "
        "Parquet files, and build from those.",
    )
