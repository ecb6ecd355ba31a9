"""Taking back the shards that rest on a source file which has turned out to be damaged.

A compressed file's checksum, and a download's SHA-256, can be checked only at the file's end. Its start is in recorded
shards by then, and a run that went on from their cursor would complete the folder with them.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sharder import units
from sharder.cache.hashed import listed_files
from sharder.errors import SharderError
from sharder.folder import files, index, layout
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest
from sharder.remote.file_errors import DamagedFileError, SourceFileError


def note_failure(ledger: Ledger, error: SourceFileError) -> SharderError:
    """For a run that was adding shards. Returns the error to raise."""
    source = ledger.manifest.own_recipe.source
    failed = [file.path for file in source.files if Path(source.root, file.path) == Path(error.name)]
    ledger.last_run = replace(ledger.last_run, failed_file=failed[0] if failed else None)
    ledger.save()
    first = first_shard_of_failed_file(ledger)
    if first is None or not isinstance(error, DamagedFileError):
        return error
    return withdraw(ledger, first, str(error))


def first_shard_of_failed_file(ledger: Ledger) -> int | None:
    """The first that may hold any of it."""
    folder, manifest = ledger.folder, ledger.manifest
    paths = [file.path for file in manifest.own_recipe.source.files]
    if ledger.last_run.failed_file not in paths:
        return None
    file = paths.index(ledger.last_run.failed_file)
    return next((number for number in range(len(manifest.shards)) if _may_hold(folder, manifest, number, file)), None)


def withdraw(ledger: Ledger, first: int, cause: str) -> SharderError:
    """That shard and all after it. Returns the error to raise."""
    folder, manifest = ledger.folder, ledger.manifest
    withdrawn = manifest.shards[first:]
    # The files go first. The other way round, a kill would leave them in the way of the right ones.
    for number, shard in enumerate(withdrawn, first):
        for name, sha256, _ in reversed(listed_files(shard, number)):
            if files.has_hash(folder / name, sha256):
                files.retry_while_in_use((folder / name).unlink)
    if first < layout.num_val_shards(manifest):
        manifest.val_end = None
    del manifest.shards[first:]
    ledger.save()
    return SharderError(
        f"{cause} Its damage may be in {units.plural(len(withdrawn), 'shard')} from {withdrawn[0].file} on, which "
        "sharder has withdrawn."
    )


def _may_hold(folder: Path, manifest: Manifest, number: int, file: int) -> bool:
    if not manifest.is_shuffled:
        return manifest.cursor_before(number + 1).file >= file
    path = folder / index.name(number)
    return not files.has_hash(path, manifest.shards[number].index_sha256) or file in np.load(path)["file"]
