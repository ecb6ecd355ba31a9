"""Token files made elsewhere: which they are, and whether they are whole."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import BinaryIO, cast

import numpy as np

from sharder.doubts import refuse
from sharder.errors import SharderError, UsageError
from sharder.folder import layout, npy
from sharder.folder.manifest import Dtype, Format, Manifest, Split
from sharder.folder.manifest_json import is_inside
from sharder.reading.stream import TokenArray
from sharder.sources.patterns import without_excluded
from sharder.tools.formats import foreign_doubts
from sharder.units import divide_up

_BLOCK_TOKENS = 1 << 22
_ZERO_TAIL_TOKENS = 128  # no tokenizer makes that many of id 0 in a row from real text
_HOLE = bytes(4096)  # a block of a disk
_IF_PADDING = "If that is padding, add --allow zeros"
_DASH_OR_COMMENT = re.compile(r"^\s*-\s+|(^|\s)#.*")


def find(folder: Path, listing: Path | None, exclude: Sequence[str], allowed: Sequence[str]) -> list[str]:
    """The token files: in a list's order, or else sorted as trainers sort them."""
    paths = (path.relative_to(folder) for path in folder.rglob("*"))
    names = sorted(path.as_posix() for path in paths if may_hold_tokens(path))
    if listing:
        names = list(_listed(listing, names, folder))
        if not names:
            raise SharderError(f"{listing} names no shard. List one on each line, or leave out --files.")
    return choose(folder, str(folder), names, exclude, allowed, are_all_meant=listing is not None)


def choose(
    base: PurePath, place: str, names: list[str], exclude: Sequence[str], allowed: Sequence[str], are_all_meant: bool
) -> list[str]:
    """Of the names below `base`, those that are not excluded, with validation first. `place` is for messages."""
    but = " but excluded ones" if names else ""
    names, doubts = without_excluded(names, base, exclude)
    if not names:
        raise SharderError(f"There are no .npy or .bin files{but} in {place}. Give the folder that holds the shards.")
    if not are_all_meant:
        doubts += foreign_doubts.about_names(names, split_of)
    refuse(doubts, allowed)
    if unusable := [name for name in names if not is_inside(name)]:
        raise SharderError(f"The name {unusable[0]!r} would not work on every system. Rename the file.")
    return sorted(names, key=lambda name: split_of(name) == "train")


def may_hold_tokens(path: PurePath) -> bool:
    if path.suffix.lower() not in (".npy", ".bin") or path.parts[0] == "index":
        return False
    return not any(part.startswith((".", "global_indices")) for part in path.parts)


def _listed(listing: Path, names: list[str], folder: Path) -> Iterator[str]:
    """The names that a list's lines stand for, in its order."""
    by_ending: dict[str, list[str]] = {}
    for name in names:
        for ending in _endings(name):
            by_ending.setdefault(ending, []).append(name)
    seen = set()
    for number, entry in _entries(listing):
        found = _names_for(entry, by_ending)
        if len(found) != 1 or found[0] in seen:
            problem = "is missing from" if not found else "is ambiguous or listed twice in"
            raise SharderError(
                f"{listing}, line {number}: {entry} {problem} {folder}. Download it, or correct the list."
            )
        seen.add(found[0])
        yield found[0]


def _entries(listing: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and path, without what a YAML list has around it."""
    try:
        data = listing.read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot read the list {listing}: {error}. Give --files a UTF-8 file, one name a line."
        ) from None
    for number, line in enumerate(lines, 1):
        if entry := _DASH_OR_COMMENT.sub("", line).strip(" \t'\","):
            yield number, entry.replace("\\", "/")


def _endings(path: str) -> list[str]:
    """The longest first: a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def _names_for(entry: str, by_ending: dict[str, list[str]]) -> list[str]:
    """An entry may be a URL from a trainer's config, so the file that shares the most of its ending is meant."""
    for ending in _endings(entry):
        names = by_ending.get(ending, [])
        if ending in names:  # a file's whole name
            return [ending]
        if names:
            return names
    return []


def split_of(name: str) -> Split:
    return "val" if re.search(r"(?<![a-z])(val|valid|validation)(?![a-z])", name.lower()) else "train"


def detect(paths: list[Path]) -> tuple[Format, Dtype | None]:
    """The format and dtype that most headers give. Headerless files say nothing of their dtype."""
    found: Counter[tuple[Format, Dtype]] = Counter()
    for path in paths:
        for format, read_header in layout.HEADER_READERS.items():
            with path.open("rb") as file, suppress(ValueError):
                found[cast(Format, format), cast(Dtype, read_header(file)[0])] += 1
    return found.most_common(1)[0][0] if found else ("raw", None)


def checked_blocks(path: Path, manifest: Manifest, digest: "hashlib._Hash", allows_zeros: bool) -> Iterator[TokenArray]:
    """Read a file's ids once, and give `digest` all its bytes.

    The ValueError for a damaged file completes a sentence that starts with its name.
    """
    dtype = layout.token_dtype(manifest)
    tail = b""  # of the bytes so far
    hole = None  # a file has runs of zeros where it was never written
    with path.open("rb") as file:
        header_bytes, num_tokens = _check_header_and_size(file, manifest, path.stat().st_size)
        file.seek(0)
        digest.update(file.read(header_bytes))
        for start in range(0, num_tokens, _BLOCK_TOKENS):
            data = file.read(_BLOCK_TOKENS * dtype.itemsize)
            ids: TokenArray = np.frombuffer(data, dtype)
            digest.update(data)
            _check_ids(start, ids, manifest.vocab_size)
            if hole is None and (at := (tail + data).find(_HOLE)) >= 0:
                hole = start + divide_up(at - len(tail), dtype.itemsize)
            tail = (tail + data[-len(_HOLE) :])[-len(_HOLE) :]
            yield ids
    if allows_zeros:
        return
    if tail.endswith(bytes(_ZERO_TAIL_TOKENS * dtype.itemsize)):
        raise ValueError(f"has a zero-filled tail, as a file does whose writer was stopped. {_IF_PADDING}")
    if hole is not None:
        raise ValueError(f"has a zero-filled stretch of {len(_HOLE):,} bytes or more at token {hole:,}. {_IF_PADDING}")


def _check_header_and_size(file: BinaryIO, manifest: Manifest, size: int) -> tuple[int, int]:
    """Returns the header's bytes and the number of tokens."""
    token_bytes = layout.token_dtype(manifest).itemsize
    header_bytes = 0
    if manifest.format == "raw":
        if file.read(len(npy.MAGIC)) == npy.MAGIC:
            raise ValueError("has an NPY header that is cut short or is not that of a row of unsigned integers")
    else:
        try:
            dtype, num_promised = layout.HEADER_READERS[manifest.format](file)
        except ValueError as error:
            raise ValueError(f"is unlike the others: {error}") from None
        if dtype != manifest.dtype:
            raise ValueError(f"holds {dtype}, and the others {manifest.dtype}")
        header_bytes = file.tell()
        expected = header_bytes + num_promised * token_bytes
        if size != expected:
            how = "shorter" if size < expected else "longer"
            raise ValueError(f"is {how} than its header says: expected {expected:,} bytes, found {size:,}")
    num_tokens, extra_bytes = divmod(size - header_bytes, token_bytes)
    if extra_bytes:
        raise ValueError(f"has an odd length for {manifest.dtype}: {size:,} bytes")
    if not num_tokens:
        raise ValueError("has no tokens")
    return header_bytes, num_tokens


def _check_ids(start: int, ids: TokenArray, vocab_size: int | None) -> None:
    if vocab_size and ids.max() >= vocab_size:
        at = int(np.argmax(ids >= vocab_size))
        raise ValueError(f"has the id {ids[at]} at token {start + at:,}, beyond the vocabulary of {vocab_size:,}")
