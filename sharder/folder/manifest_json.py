"""The text of manifest.json. It can hold anything at all, so every part of it is checked."""

import re

from sharder.folder import records
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Recipe, Round

VERSION = 3


def dumps(manifest: Manifest) -> str:
    """With a line for each key and for each shard, so that people can read it."""
    head = {
        "version": VERSION,
        "status": manifest.status,
        "finished": manifest.is_finished,
        "total_tokens": manifest.total_tokens,
        "total_documents": manifest.total_documents,
        "skipped": manifest.skipped,
    }
    head |= {key: value for key, value in vars(manifest).items() if key != "shards"}
    keys = "".join(f' "{key}": {records.dumps(value)},\n' for key, value in head.items())
    shards = ",".join(f"\n  {records.dumps(shard)}" for shard in manifest.shards)
    return f'{{\n{keys} "shards": [{shards}\n ]\n}}\n'


def parse(content: dict[str, object]) -> Manifest:
    """A ValueError says what is wrong with it."""
    manifest = records.load(Manifest, content)
    if "requested_shards" not in content:  # release 0.1.0 did not record it, and its manifests count as finished
        manifest.requested_shards = len(manifest.shards) or None
    if content.get("earlier_rules"):  # release 0.1.0 wrote this in place of needs_trial
        manifest.needs_trial = True
    if content.get("total_tokens") != manifest.total_tokens:
        raise ValueError("total_tokens is not the sum of the shards")
    check(manifest)
    return manifest


def check(manifest: Manifest) -> None:
    for shard in manifest.shards:
        if not is_inside(shard.file):
            raise ValueError(f"the file name {shard.file!r} reaches outside the folder")
        if not 0 < shard.tokens <= manifest.shard_size or shard.documents > shard.tokens:
            raise ValueError(f"{shard.file} cannot hold {shard.tokens} tokens and {shard.documents} documents")
    if len({shard.file for shard in manifest.shards}) < len(manifest.shards):
        raise ValueError("a shard is listed twice")
    if manifest.recipe:
        _check_recipe(manifest, manifest.recipe)


def _check_recipe(manifest: Manifest, recipe: Recipe) -> None:
    for shard in manifest.shards:
        for cursor in (shard.cursor, shard.end):
            if cursor is None or cursor.file >= len(recipe.source.files):
                raise ValueError(f"{shard.file} has no cursor into the source")
        if recipe.reading.shuffle and not (shard.end and _is_a_round_of(recipe, shard.end.round)):
            raise ValueError(f"{shard.file} does not end in a round of the shuffled source")
    if not is_inside(recipe.prefix) or "/" in recipe.prefix:
        raise ValueError(f"the prefix {recipe.prefix!r} reaches outside the folder")
    if not (manifest.shard_size and manifest.tokenizer and manifest.vocab_size and recipe.source.files):
        raise ValueError("the recipe is incomplete")
    if recipe.reading.whole_rows != (recipe.map is not None):
        raise ValueError("the recipe reads whole rows and has no function for them, or the reverse")
    if manifest.delimiter is None or manifest.format == "raw":
        raise ValueError("the recipe has no delimiter, or a format that sharder does not build")


def _is_a_round_of(recipe: Recipe, found: Round | None) -> bool:
    return found is not None and all(place.file < len(recipe.source.files) for place in found.places())


def is_inside(name: str) -> bool:
    """Whether a name stays within its folder on every system."""
    if re.search(r"[\\:\x00-\x1f\ud800-\udfff]", name):
        return False
    return all(part.strip(". ") for part in name.split("/"))  # which rules out "..", and a leading slash
