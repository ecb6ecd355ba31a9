"""Taking back the shards that rest on a source file which has turned out to be damaged.

A compressed file's checksum, and a download's SHA-256, can be checked only at the file's end. Its start is in recorded
shards by then, and a run that went on from their cursor would complete the folder with them.
"""

from pathlib import Path

import numpy as np

from sharder import units
from sharder.errors import SharderError
from sharder.folder import files, index, layout
from sharder.folder.ledger import Ledger
from sharder.folder.manifest import Manifest
from sharder.sources.checksum import DamagedFileError


def withdraw(ledger: Ledger, error: DamagedFileError) -> SharderError:
    """The first shard that can hold any of that file goes, and all after it. Returns the error to raise."""
    folder, manifest = ledger.folder, ledger.manifest
    source = manifest.own_recipe.source
    file = [Path(source.root, each.path) for each in source.files].index(Path(error.name))
    numbers = range(len(manifest.shards))
    first = next((number for number in numbers if _may_hold(folder, manifest, number, file)), None)
    if first is None:
        return error
    withdrawn = manifest.shards[first:]
    # The files go first. The other way round, a kill would leave them in the way of the right ones.
    for number, shard in enumerate(withdrawn, first):
        for name, sha256 in ((shard.file, shard.sha256), (index.name(number), shard.index_sha256)):
            if files.has_hash(folder / name, sha256):
                files.retry_while_in_use((folder / name).unlink)
    if first < layout.num_val_shards(manifest):
        manifest.val_end = None
    del manifest.shards[first:]
    ledger.save()
    return SharderError(
        f"{error} Its damage may be in {units.plural(len(withdrawn), 'shard')} from {withdrawn[0].file} on, which "
        "sharder has withdrawn."
    )


def _may_hold(folder: Path, manifest: Manifest, number: int, file: int) -> bool:
    if not manifest.is_shuffled:
        return manifest.cursor_before(number + 1).file >= file
    path = folder / index.name(number)
    return not files.has_hash(path, manifest.shards[number].index_sha256) or file in np.load(path)["file"]
