"""llm.c and modded-nanogpt: shards with a header of 1,024 bytes, and the delimiter before each document."""

from pathlib import Path

from sharder.folder import layout, llmc
from sharder.folder.manifest import Manifest
from sharder.paths import quoted
from sharder.tools.formats.convert import Create, ExportedStream, Part

_USUAL_SHARD_SIZE = 100_000_000


def export(tokens: ExportedStream, create: Create, out: Path) -> str:
    dtype = tokens.narrowest_dtype()
    prefix = _prefix(tokens.manifest)
    shard_size = _shard_size(tokens.manifest)
    sizes: dict[str, int] = {}  # by name
    for split, whole in tokens.splits().items():
        moved = tokens.with_delimiter_first(whole)
        span = moved.span
        first = span.start - 1 if moved.prepend else span.start  # a delimiter put in front counts as a token
        for start in range(first, span.stop, shard_size):
            stop = min(start + shard_size, span.stop)
            name = layout.shard_name(prefix, split, len(sizes), "llmc")
            sizes[name] = stop - start
            with create(name) as file:
                file.write(llmc.header(dtype, sizes[name]))
                tokens.write(file, Part(range(max(start, span.start), stop), prepend=start < span.start), dtype)
    tokens.notes += llmc.warnings(sizes, dtype)
    train = quoted(out / f"{prefix}_train_*.bin")
    val = quoted(out / f"{prefix}_val_*.bin")
    if dtype == "uint16":
        return f"-i {train} -j {val}"
    return f"--input_bin {train} --input_val_bin {val}"  # train_llama3.py's flags


def _prefix(manifest: Manifest) -> str:
    if manifest.recipe is None:
        return "data"
    return manifest.recipe.prefix.replace("edufineweb", "edu_fineweb")  # as llm.c's scripts spell it


def _shard_size(manifest: Manifest) -> int:
    if manifest.format == "raw" or manifest.shard_size > llmc.MAX_TOKENS:
        return _USUAL_SHARD_SIZE
    return manifest.shard_size
