"""Comparison with the shards that others have made from FineWeb-Edu 10BT."""

from dataclasses import dataclass
from importlib.resources import files

from sharder.folder.manifest import Manifest
from sharder.units import some

_SOURCE = (14, 28_518_193_415)  # files and bytes
GPT2_SHA256 = "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930"  # tiktoken's r50k_base ranks
GPT2_DELIMITER = 50256
_SHARD_SIZE = 100_000_000


@dataclass(frozen=True)
class Comparison:
    """How many of a folder's shards have the published hash, and the names of those that do not."""

    identical: int
    different: list[str]

    def __str__(self) -> str:
        text = f"{self.identical} of {self.identical + len(self.different)} shards are identical to the published ones"
        return f"{text}; these differ: {some(self.different)}." if self.different else f"{text}."


def hashes() -> dict[str, str]:
    """By file name, in order."""
    lines = files(__package__).joinpath("edufineweb.sha256").read_text().splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    return {name: sha256 for sha256, _, name in rows}


def _has_their_recipe(manifest: Manifest) -> bool:
    recipe, tokenizer = manifest.recipe, manifest.tokenizer
    if recipe is None or tokenizer is None:
        return False
    return (
        (len(recipe.source.files), recipe.source.size) == _SOURCE
        and (tokenizer.sha256, manifest.delimiter, manifest.format) == (GPT2_SHA256, GPT2_DELIMITER, "npy")
        and manifest.shard_size == recipe.val_tokens == _SHARD_SIZE
        and not recipe.transform_names
        and recipe.reading.column in ((), ("text",))
    )


def compare(manifest: Manifest, damaged: frozenset[str] = frozenset()) -> Comparison | None:
    """None where the published hashes say nothing about this folder."""
    if _has_their_recipe(manifest):
        pairs = list(zip(manifest.shards, hashes().values(), strict=False))
    elif manifest.recipe is None and manifest.shard_size == _SHARD_SIZE:  # adopted: only the names can tell
        known = hashes()
        pairs = [(shard, known[shard.file]) for shard in manifest.shards if shard.file in known]
    else:
        return None
    different = [shard.file for shard, sha256 in pairs if shard.sha256 != sha256 or shard.file in damaged]
    return Comparison(len(pairs) - len(different), different) if pairs else None
