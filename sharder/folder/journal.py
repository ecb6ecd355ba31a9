"""The records of the shards that were made since the manifest was last saved, a line of JSON each."""

import json
from dataclasses import dataclass
from pathlib import Path

from sharder.errors import DamagedError
from sharder.folder import files, records
from sharder.folder.manifest import Manifest, Shard

NAME = f"{files.PRIVATE}/journal"


@dataclass(frozen=True)
class Entry:
    """One line of the journal."""

    generation: int  # of the saved manifest that it adds to
    number: int
    shard: Shard


def append(folder: Path, entry: Entry) -> None:
    with (folder / NAME).open("ab") as file:
        file.write(records.dumps(entry).encode() + b"\n")
        files.sync(file)


def remove(folder: Path) -> None:
    files.retry_while_in_use(lambda: (folder / NAME).unlink(missing_ok=True))


def read(folder: Path) -> bytes:
    try:
        return files.retry_while_in_use((folder / NAME).read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def apply(folder: Path, data: bytes, manifest: Manifest) -> None:
    """Add the journal's records to a manifest that was read after it. The other way round, a save could hide some."""
    # A crash can tear only the line that was being written, and that one has no line end yet.
    *whole_lines, _torn = data.split(b"\n")
    num_saved = len(manifest.shards)
    for line_number, line in enumerate(whole_lines, 1):
        try:
            entry = records.load(Entry, json.loads(line))
            if entry.generation != manifest.generation:
                continue  # the manifest was saved in between
            if entry.number > len(manifest.shards):
                raise ValueError(f"the record of shard {len(manifest.shards)} should come before it")
        except (ValueError, RecursionError) as error:
            raise DamagedError(
                f"{folder / NAME}, line {line_number} is damaged: {error}. It was left as it is. Restore it from a "
                f"copy. Or move it away, with the shards from number {num_saved} on, and run the build command again."
            ) from error
        manifest.put(entry.number, entry.shard)
