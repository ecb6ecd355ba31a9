"""Token files made elsewhere: which they are, and whether they are whole."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from sharder import units
from sharder.errors import SharderError, UsageError
from sharder.folder import layout, npy
from sharder.folder.manifest import Dtype, Format, Manifest, Split
from sharder.folder.manifests import is_inside

_BLOCK_TOKENS = 1 << 22
_ZERO_TAIL_TOKENS = 128  # no tokenizer makes that many of id 0 in a row from real text
_HOLE_TOKENS = 1 << 14


def find(folder: Path, listing: Path | None) -> list[str]:
    """The token files: in a list's order, or else sorted as trainers sort them."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in (".npy", ".bin")]
    names = sorted(
        path.as_posix()
        for path in paths
        if path.parts[0] != "index" and not re.search(r"(^|/)(\.|global_indices)", path.as_posix())
    )
    if listing:
        names = list(_listed(listing, names, folder))
    if not names:
        raise SharderError(f"There are no .npy or .bin files in {folder}. Give the folder that holds the shards.")
    if unusable := [name for name in names if not is_inside(name)]:
        raise SharderError(f"The name {unusable[0]!r} would not work on every system. Rename the file.")
    return sorted(names, key=lambda name: split_of(name) == "train")


def _listed(listing: Path, names: list[str], folder: Path) -> Iterator[str]:
    """A line may be a URL from a trainer's config: the file that shares the most of its ending is meant."""
    try:
        data = listing.read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the list {listing}: {error}. Give --files a UTF-8 file, one name a line."
        ) from None
    by_ending: dict[str, list[str]] = {}
    for name in names:
        for at in range(name.count("/") + 1):
            by_ending.setdefault(name.split("/", at)[-1], []).append(name)
    seen = set()
    for number, line in enumerate(lines, 1):
        entry = re.sub(r"^\s*-\s+|(^|\s)#.*", "", line).strip(" \t'\",").replace("\\", "/")
        if not entry:
            continue
        endings = (entry.split("/", at)[-1] for at in range(entry.count("/") + 1))
        found = next(([end] if end in by_ending[end] else by_ending[end] for end in endings if end in by_ending), [])
        if len(found) != 1 or found[0] in seen:
            problem = "is missing from" if not found else "is ambiguous or listed twice in"
            raise SharderError(
                f"{listing}, line {number}: {entry} {problem} {folder}. Download it, or correct the list."
            )
        seen.add(found[0])
        yield found[0]


def split_of(name: str) -> Split:
    return "val" if re.search(r"(?<![a-z])(val|valid|validation)(?![a-z])", name.lower()) else "train"


def detect(folder: Path, names: list[str]) -> tuple[Format, Dtype | None]:
    """The format and dtype that most headers give. Headerless files say nothing of their dtype."""
    found: Counter[tuple[Format, Dtype]] = Counter()
    for name in names:
        for format, read_header in layout.HEADER_READERS.items():
            with (folder / name).open("rb") as file, suppress(ValueError):
                found[cast(Format, format), cast(Dtype, read_header(file)[0])] += 1
    return found.most_common(1)[0][0] if found else ("raw", None)


@dataclass(frozen=True)
class Scan:
    num_tokens: int
    sha256: str
    last: int


def scan(path: Path, manifest: Manifest, on_block: Callable[[int, NDArray[np.unsignedinteger]], None]) -> Scan:
    """Read a file once. The ValueError for a damaged one completes a sentence that starts with its name."""
    dtype, size = layout.token_dtype(manifest), path.stat().st_size
    with path.open("rb") as file:
        if manifest.format == "raw":
            if file.read(len(npy.MAGIC)) == npy.MAGIC:
                raise ValueError("has an NPY header that is cut short or is not that of a row of unsigned integers")
            file.seek(0)
        else:
            try:
                found, promised = layout.HEADER_READERS[manifest.format](file)
            except ValueError as error:
                raise ValueError(f"is unlike the others: {error}") from None
            if found != manifest.dtype:
                raise ValueError(f"holds {found}, and the others {manifest.dtype}")
            if size != (expected := file.tell() + promised * dtype.itemsize):
                how = "shorter" if size < expected else "longer"
                raise ValueError(f"is {how} than its header says: expected {expected:,} bytes, found {size:,}")
        header_bytes = file.tell()
        num_tokens, extra = divmod(size - header_bytes, dtype.itemsize)
        if extra or not num_tokens:
            raise ValueError(f"has an odd length for {manifest.dtype}: {size:,} bytes" if extra else "has no tokens")
        file.seek(0)
        digest = hashlib.sha256(file.read(header_bytes))
        tail: NDArray[np.unsignedinteger] = np.empty(0, dtype)
        hole = None
        for start in range(0, num_tokens, _BLOCK_TOKENS):
            ids: NDArray[np.unsignedinteger] = np.frombuffer(file.read(_BLOCK_TOKENS * dtype.itemsize), dtype)
            digest.update(ids.data)
            if manifest.vocab_size and ids.max() >= manifest.vocab_size:
                at = int(np.argmax(ids >= manifest.vocab_size))
                raise ValueError(
                    f"has the id {ids[at]} at token {start + at:,}, beyond the vocabulary of {manifest.vocab_size:,}"
                )
            filled = ids[: len(ids) - len(ids) % _HOLE_TOKENS].reshape(-1, _HOLE_TOKENS).max(axis=1, initial=0)
            if hole is None and not filled.all():
                hole = start + int(filled.argmin()) * _HOLE_TOKENS
            tail = np.append(tail, ids[-_ZERO_TAIL_TOKENS:])[-_ZERO_TAIL_TOKENS:]
            on_block(start, ids)
    if len(tail) == _ZERO_TAIL_TOKENS and not tail.any():
        raise ValueError("has a zero-filled tail, as a file does whose writer was stopped")
    if hole is not None:
        raise ValueError(
            f"has a zero-filled stretch of {units.plural(_HOLE_TOKENS, 'token')} or more at token {hole:,}"
        )
    return Scan(num_tokens, digest.hexdigest(), int(tail[-1]))
