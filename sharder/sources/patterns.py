"""Globs, which mean the same in every place: they mind case, and only a literal dot matches a hidden name."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePath

from wcmatch import glob

from sharder.doubts import Doubt
from sharder.sources.listing import DiskListing, Listing, folders_from
from sharder.sources.name_doubts import unused_excludes


def split_on_disk(name: str) -> tuple[str, tuple[str, ...]]:
    """Split a typed path into the start that exists, whatever characters it has, and the parts of a glob."""
    path = Path(name).expanduser()
    base = next((each for each in (path, *path.parents) if os.path.lexists(each)), Path())
    return base.as_posix() if base.parts else "", path.parts[len(base.parts) :]


def matches_on_disk(name: str) -> list[str]:
    return matches(DiskListing(), *split_on_disk(name))


def matches(listing: Listing, base: str, parts: Sequence[str]) -> list[str]:
    """Return the files and folders below `base` that match the parts of a glob, in any order."""
    if not parts:
        return [base]
    if not listing.is_folder(base):
        return []
    if parts[0] == "**":
        found = list(folders_from(listing, base))
    else:
        found = [posixpath.join(base, name) for name in _matching_names(listing, base, parts[0])]
    return [path for each in found for path in matches(listing, each, parts[1:])]


def _matching_names(listing: Listing, folder: str, pattern: str) -> list[str]:
    if pattern == "..":
        return [pattern]
    try:
        return list(filter(_matcher((pattern,), glob.CASE), listing.children(folder)))
    except OSError:  # like a shell, a glob passes over a folder that it may not read
        return []


@cache
def _matcher(patterns: tuple[str, ...], flags: int) -> Callable[[str], bool]:
    expressions = re.compile("|".join(glob.translate(patterns, flags=flags)[0]))
    return lambda name: expressions.fullmatch(name) is not None


def is_excluded(pattern: str, path: str, relative_path: str) -> bool:
    """Check whether --exclude matches a file or a folder above it.

    The pattern may match from the start of `path`, or at any depth of `relative_path`.
    """
    from_the_start, at_any_depth = _exclude_matchers(pattern)
    return from_the_start(path) or at_any_depth(relative_path)


@cache
def _exclude_matchers(pattern: str) -> list[Callable[[str], bool]]:
    plain, flags = PurePath(pattern).as_posix(), glob.CASE | glob.GLOBSTAR | glob.DOTGLOB
    return [_matcher((each, f"{each}/**", glob.escape(each)), flags) for each in (plain, f"**/{plain}")]


def without_excluded(names: Sequence[str], base: PurePath, patterns: Sequence[str]) -> tuple[list[str], list[Doubt]]:
    """Return the names below `base` that are not excluded, and a failed check for each pattern that matches none."""
    excluded = {
        each: {name for name in names if is_excluded(each, (base / name).as_posix(), name)} for each in patterns
    }
    left_out = set().union(*excluded.values())
    unused = [each for each, matching in excluded.items() if not matching]
    return [name for name in names if name not in left_out], list(unused_excludes(unused))
