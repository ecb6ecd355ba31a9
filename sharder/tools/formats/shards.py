"""Shards with a header, and the delimiter before each document: build-nanogpt's .npy, and llm.c's .bin."""

from collections.abc import Container
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder import layout, llmc
from sharder.folder.manifest import Manifest
from sharder.paths import quoted
from sharder.tools.formats.convert import Create, ExportedStream, FileContent
from sharder.units import some

_USUAL_SHARD_SIZE = 100_000_000


def export_npy(tokens: ExportedStream, create: Create, out: Path) -> str:
    _refuse_other_shards(out, "*.npy", _write_shards(tokens, create, _prefix(tokens.manifest), "npy"))
    return f"data_root = {str(out)!r}"


def export_llmc(tokens: ExportedStream, create: Create, out: Path) -> str:
    dtype = tokens.narrowest_dtype()
    prefix = _prefix(tokens.manifest).replace("edufineweb", "edu_fineweb")  # as llm.c's scripts spell it
    sizes = _write_shards(tokens, create, prefix, "llmc")
    _refuse_other_shards(out, f"{prefix}_*.bin", sizes)
    tokens.notes += llmc.warnings(sizes, dtype)
    train = quoted(out / f"{prefix}_train_*.bin")
    val = quoted(out / f"{prefix}_val_*.bin")
    if dtype == "uint16":
        return f"-i {train} -j {val}"
    return f"--input_bin {train} --input_val_bin {val}"  # train_llama3.py's flags


def _write_shards(tokens: ExportedStream, create: Create, prefix: str, format: str) -> dict[str, int]:
    """Returns the tokens in each, by its name."""
    dtype = tokens.narrowest_dtype()
    shard_size = _shard_size(tokens.manifest)
    sizes: dict[str, int] = {}
    for split, whole in tokens.splits().items():
        moved = tokens.with_delimiter_first(whole)
        span = moved.span
        first = span.start - 1 if moved.prepend else span.start  # a delimiter put in front counts as a token
        for start in range(first, span.stop, shard_size):
            stop = min(start + shard_size, span.stop)
            name = layout.shard_name(prefix, split, len(sizes), format)
            sizes[name] = stop - start
            with create(name) as file:
                file.write(layout.HEADERS[format](dtype, sizes[name]))
                tokens.write(file, FileContent(range(max(start, span.start), stop), prepend=start < span.start), dtype)
    return sizes


def _refuse_other_shards(out: Path, pattern: str, own: Container[str]) -> None:
    if others := layout.strays((path.name for path in out.glob(pattern) if path.name not in own), None):
        raise SharderError(
            f"{out} holds other shards, which the trainer would read too: {some(others, 3)}. They were left alone. "
            "Choose another folder with --out."
        )


def _prefix(manifest: Manifest) -> str:
    return manifest.recipe.prefix if manifest.recipe else "data"


def _shard_size(manifest: Manifest) -> int:
    if manifest.format == "raw" or manifest.shard_size > llmc.MAX_TOKENS:
        return _USUAL_SHARD_SIZE
    return manifest.shard_size
