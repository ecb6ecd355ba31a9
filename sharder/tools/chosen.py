"""What decides a folder's data, for `info`, where the manifest has not recorded it."""

from contextlib import suppress
from pathlib import Path

from sharder import units
from sharder.errors import SharderError
from sharder.folder.manifest import Chosen, Manifest
from sharder.reading.stream import Stream
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.tokenizer import load_folder_tokenizer

_OPENING_TOKENS = 400


def chosen_for(folder: Path, manifest: Manifest) -> Chosen:
    """As recorded, or else as far as the tokenizer and the first shard show it."""
    if manifest.chosen:
        return manifest.chosen
    column = units.some(manifest.recipe.reading.column) if manifest.recipe else None
    delimiter = opening = None
    if manifest.tokenizer and manifest.delimiter is not None:
        with suppress(SharderError):  # `info` also describes a folder that has lost files
            decode = load_reference(load_folder_tokenizer(folder, manifest)).decode
            delimiter = decode([manifest.delimiter])
            if manifest.shards:
                opening = units.opening_words(decode(_first_ids(folder, manifest)))
    return Chosen(column or None, delimiter, opening)


def _first_ids(folder: Path, manifest: Manifest) -> list[int]:
    """Of the first document that is not empty."""
    stream = Stream(folder, manifest, None)
    ids: list[int] = []
    for each in stream.read(0, min(_OPENING_TOKENS, manifest.shards[0].tokens)).tolist():
        if each != manifest.delimiter:
            ids.append(each)
        elif ids:
            break
    return ids
