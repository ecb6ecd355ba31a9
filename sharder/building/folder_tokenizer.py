"""Getting a folder's own tokenizer when the copy that it keeps is gone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder.manifest import Manifest
from sharder.tokenizing import loading
from sharder.tokenizing.tokenizer import Tokenizer


def load_again(folder: Path, manifest: Manifest, load: Callable[[], Tokenizer] | None = None) -> Tokenizer:
    """By `load`, or else from where the manifest says that it came. It must be the very same."""
    record = manifest.tokenizer
    assert record
    load = load or partial(loading.load, record.name, str(manifest.delimiter))
    bring = f"Copy {record.file} from where the folder was built to {folder / record.file}."
    try:
        tokenizer = load()
    except SharderError as error:
        raise SharderError(f"{folder} lacks its tokenizer, {record.name}, which cannot be had here. {bring}") from error
    if (tokenizer.record().sha256, tokenizer.pattern) != (record.sha256, record.pattern):
        raise SharderError(f"The tokenizer {tokenizer.name} has changed since {folder} was built. {bring}")
    assert manifest.vocab_size and manifest.delimiter is not None
    return Tokenizer(record.name, tokenizer.data, record.pattern, manifest.vocab_size, manifest.delimiter)
