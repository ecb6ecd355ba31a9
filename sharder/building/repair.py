"""Making damaged shards again from their cursors."""

from dataclasses import replace
from pathlib import Path

from sharder.building.keeper import Keeper
from sharder.building.pipeline import Pipeline, runs, source_again
from sharder.building.runner import working
from sharder.building.tokens import Tokenize
from sharder.errors import DamagedError, SharderError
from sharder.folder import files, manifests, tokenizer_copy
from sharder.folder.lock import locked
from sharder.folder.manifest import Manifest
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer, load_folder_tokenizer


def _restored_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    assert manifest.tokenizer
    try:
        return load_folder_tokenizer(folder, manifest)
    except DamagedError:
        tokenizer = loading.load(manifest.tokenizer.name, str(manifest.delimiter))
    if tokenizer.record() != manifest.tokenizer:
        raise SharderError(f"The tokenizer {tokenizer.name} has changed since {folder} was built. Restore it.")
    tokenizer_copy.restore(folder, manifest.tokenizer, tokenizer.data)
    return tokenizer


def repair(folder: Path, numbers: list[int]) -> None:
    """Make those shards and their indexes again, and the copy of the tokenizer if it needs it."""
    with files.explaining_disk_errors(folder), locked(folder):
        manifest = manifests.load(folder)
        source = source_again(folder, manifest, numbers) if numbers else None
        tokenizer = _restored_tokenizer(folder, manifest)
        if source and manifest.recipe:
            # Whatever bad records a finished shard's rows hold were skipped when it was made.
            with working(source, Tokenize(tokenizer, replace(manifest.recipe.reading, on_error="skip"))) as (_, runner):
                pipeline = Pipeline(folder, manifest, runner)
                on_write = Keeper(pipeline).reserve if manifest.max_disk else None
                for run in runs(numbers):
                    list(pipeline.make(run.start, run.stop, replacing=True, on_write=on_write))
