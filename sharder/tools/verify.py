"""Checking every file of a folder against its manifest."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sharder import progress, threads
from sharder.folder import files, index, layout, ledger, published
from sharder.folder.lock import has_writer
from sharder.folder.manifest import Manifest


@dataclass(frozen=True)
class Problem:
    """One file that is not as it should be. The fields are keys of `verify --json`."""

    file: str
    kind: Literal["missing", "short", "altered", "unreadable", "stray", "distrusted"]
    detail: str
    shard: int | None = None  # the shard whose rebuilding mends it


@dataclass(frozen=True)
class _Expected:
    """One file as the manifest describes it."""

    file: str
    sha256: str
    size: int | None
    shard: int | None


def _expected(manifest: Manifest) -> Iterator[_Expected]:
    for number, shard in enumerate(manifest.shards):
        if not shard.evicted:
            yield _Expected(shard.file, shard.sha256, layout.shard_bytes(manifest, shard.tokens), number)
            if shard.index_sha256:
                yield _Expected(index.name(number), shard.index_sha256, index.size(shard.documents), number)
    if manifest.tokenizer and manifest.shards:
        yield _Expected(manifest.tokenizer.file, manifest.tokenizer.sha256, None, None)


def _check(folder: Path, expected: _Expected) -> Problem | None:
    name, number = expected.file, expected.shard
    path = folder / name
    try:
        found = path.stat().st_size
        if path.is_file() and files.sha256(path) == expected.sha256:
            return None
    except FileNotFoundError:
        return Problem(name, "missing", "the manifest lists it", number)
    except OSError as error:
        return Problem(name, "unreadable", str(error.strerror), number)
    if expected.size is None or found == expected.size:
        return Problem(name, "altered", "its SHA-256 is not the recorded one", number)
    sizes = f"expected {expected.size:,} bytes, found {found:,}"
    return Problem(name, "short" if found < expected.size else "altered", sizes, number)


@dataclass(frozen=True)
class Verdict:
    """What `verify` has found and done."""

    manifest: Manifest
    problems: list[Problem]  # that are left
    repaired: list[Problem]

    @property
    def published(self) -> published.Comparison | None:
        return published.compare(self.manifest, frozenset(problem.file for problem in self.problems))


def verify(folder: Path, repair: bool) -> Verdict:
    """With `repair`, what is damaged is made again and checked again."""
    manifest = ledger.load(folder)
    problems = find_problems(folder, manifest)
    damage = [problem for problem in problems if problem.kind != "stray"]
    if not repair or not damage or manifest.is_distrusted:
        return Verdict(manifest, problems, [])
    from sharder.building import maintenance

    maintenance.repair(folder, {problem.shard for problem in damage if problem.shard is not None})
    manifest = ledger.load(folder)
    return Verdict(manifest, find_problems(folder, manifest, only={problem.shard for problem in damage}), damage)


def find_problems(folder: Path, manifest: Manifest, only: set[int | None] | None = None) -> list[Problem]:
    expected = [each for each in _expected(manifest) if only is None or each.shard in only]
    checks = (threads.start(_check, folder, each) for each in expected)  # hashing releases the GIL
    depth = min(8, 2 * (os.cpu_count() or 1))
    problems = []
    with progress.bar("verifying", sum(each.size or 0 for each in expected), "B", leave=False) as bar:
        for each, check in zip(expected, threads.buffered(checks, lambda: depth), strict=True):
            if problem := threads.result(check):
                problems.append(problem)
            bar.update(each.size or 0)
    names = layout.entry_names(folder)  # before the manifest, which then lists all of them but a builder's newest
    is_being_written = has_writer(folder)
    now = ledger.load(folder)
    if is_being_written and now.recipe:
        names = [name for name in names if name != layout.slot(now, len(now.shards)).file]
    if manifest.max_disk or now.max_disk:
        problems = _without_evicted(folder, problems, expected)
    if now.is_distrusted:
        problems.append(Problem(ledger.NAME, "distrusted", f"when the folder was built, {now.error}"))
    detail = "the manifest does not list it, and a trainer would load it"
    return problems + [Problem(name, "stray", detail) for name in layout.strays(names, now)]


def _without_evicted(folder: Path, problems: list[Problem], expected: list[_Expected]) -> list[Problem]:
    """A builder may have evicted a shard since the manifest was read, made it again, and even evicted it again."""
    by_file = {each.file: each for each in expected}
    for _ in range(2):
        shards = ledger.load(folder).shards
        unexplained = [each for each in problems if each.shard is None or not shards[each.shard].evicted]
        problems = [each for each in unexplained if _check(folder, by_file[each.file])]
    return problems
