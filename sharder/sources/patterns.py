"""Globs, which mean the same on every system: they mind case, and only a literal dot matches a hidden name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from wcmatch import glob

from sharder.doubts import Doubt
from sharder.folder.files import PRIVATE
from sharder.sources.name_doubts import unused_excludes


def entries(folder: Path) -> list[Path]:
    """The files and folders in it that are not hidden."""
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def is_output(folder: Path) -> bool:
    """Whether sharder has written shards or a tokenizer there."""
    return (folder / PRIVATE).is_dir()


def split(pattern: str) -> tuple[Path, tuple[str, ...]]:
    """The start of a pattern that exists, which is taken literally whatever characters it has, and the other parts."""
    path = Path(pattern).expanduser()
    base = next((each for each in (path, *path.parents) if os.path.lexists(each)), Path())
    return base, path.parts[len(base.parts) :]


def matches(pattern: str) -> list[Path]:
    base, parts = split(pattern)
    return _matches_in(base, parts)


def _matches_in(base: Path, parts: Sequence[str]) -> list[Path]:
    if not parts:
        return [base]
    if not base.is_dir():
        return []
    if "**" not in parts:
        return [base / name for name in glob.glob("/".join(parts), root_dir=base, flags=glob.CASE)]
    # The library's own ** either ignores links to folders or follows them round a circle for ever.
    at = parts.index("**")
    tops = [top for top in _matches_in(base, parts[:at]) if top.is_dir()]
    return [path for top in tops for folder in folders_from(top) for path in _matches_in(folder, parts[at + 1 :])]


def folders_from(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The folder and all below it."""
    if folder.resolve() not in above:
        yield folder
        for path in entries(folder):
            if path.is_dir():
                yield from folders_from(path, above | {folder.resolve()})


def is_excluded(path: PurePath, base: PurePath, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the file or a folder above it: at any depth below `base`, or as the path was typed."""

    def matches_from_the_start(name: PurePath, pattern: str) -> bool:
        flags = glob.CASE | glob.GLOBSTAR | glob.DOTGLOB
        return glob.globmatch(name.as_posix(), [pattern, f"{pattern}/**", glob.escape(pattern)], flags=flags)

    for each in patterns:
        pattern = PurePath(each).as_posix()
        if matches_from_the_start(path, pattern) or matches_from_the_start(path.relative_to(base), f"**/{pattern}"):
            return True
    return False


def without_excluded(names: Sequence[str], base: PurePath, patterns: Sequence[str]) -> tuple[list[str], list[Doubt]]:
    """Of the names below `base`. A pattern that leaves out none is a doubt."""
    excluded = {each: {name for name in names if is_excluded(base / name, base, [each])} for each in patterns}
    left_out = set().union(*excluded.values())
    unused = [each for each, matching in excluded.items() if not matching]
    return [name for name in names if name not in left_out], list(unused_excludes(unused))
