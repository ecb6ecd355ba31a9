"""Check every file of a folder against its manifest."""

import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from sharder import terminal, units
from sharder.concurrency import threads
from sharder.folder import files, hashed, presence
from sharder.folder.hashed import Listed
from sharder.folder.lock import has_writer
from sharder.folder.state import MANIFEST, FolderState
from sharder.format import layout, publishing
from sharder.format.manifest import Manifest
from sharder.options import MapOptions

_refreshing = threading.Lock()  # of two threads that reload a growing manifest, one would find it shorter than it was


@dataclass(frozen=True)
class Problem:
    """One file that is not as it should be. The fields are keys of `verify --json`."""

    file: str
    kind: Literal["missing", "short", "altered", "unreadable", "stray", "distrusted", "unfinished"]
    detail: str
    shard: int | None = None  # the shard that must be made again to repair it


@dataclass(frozen=True)
class _Expected:
    """One file as the manifest describes it."""

    file: str
    sha256: str
    size: int | None = None
    shard: int | None = None
    slot: int | None = None  # in the record of hashed files, which has no place for the tokenizer


def _expected(manifest: Manifest) -> Iterator[_Expected]:
    for number, shard in enumerate(manifest.shards):
        sizes = {hashed.listed_shard(shard, number): layout.shard_bytes(manifest, shard.tokens)}
        if shard.index_sha256:
            sizes[hashed.listed_index(shard, number)] = layout.index_size(shard.documents)
        for listed, size in sizes.items():
            yield _Expected(listed.name, listed.sha256, size, number, listed.slot)
    if manifest.tokenizer and manifest.shards:
        yield _Expected(manifest.tokenizer.file, manifest.tokenizer.sha256)


def _has_its_hash(folder: Path, expected: _Expected) -> bool:
    if expected.slot is None:
        return files.has_hash(folder / expected.file, expected.sha256)
    return hashed.check(folder, Listed(expected.file, expected.sha256, expected.slot)) is not None


def _check(folder_state: FolderState, expected: _Expected) -> Problem | None:
    name, number = expected.file, expected.shard
    path = folder_state.folder / name
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and _has_its_hash(folder_state.folder, expected):
            return None
    except FileNotFoundError:
        if number is not None:
            with _refreshing:
                is_evicted = isinstance(presence.absence(folder_state, number, path), presence.EvictedError)
            if is_evicted or path.exists():  # a builder may have made it again meanwhile
                return None
        return Problem(name, "missing", "the manifest lists it", number)
    except OSError as error:
        return Problem(name, "unreadable", str(error.strerror), number)
    found = status.st_size
    if expected.size is None or found == expected.size:
        return Problem(name, "altered", "its SHA-256 is not the recorded one", number)
    sizes = f"expected {expected.size:,} bytes, found {found:,}"
    return Problem(name, "short" if found < expected.size else "altered", sizes, number)


@dataclass(frozen=True)
class Verdict:
    """What `verify` has found and done."""

    folder_state: FolderState
    problems: list[Problem]  # that are left
    repaired: list[Problem]

    @property
    def published(self) -> publishing.Comparison | None:
        return publishing.compare_with_published(
            self.folder_state.manifest, frozenset(problem.file for problem in self.problems)
        )


def verify(folder: Path, repair: bool, options: MapOptions | None = None) -> Verdict:
    """Find the problems of a folder. With `repair`, get the damaged files again and check them again."""
    folder_state = FolderState.load(folder)
    problems = find_problems(folder_state)
    damage = [problem for problem in problems if problem.kind not in ("stray", "unfinished")]
    if not repair or not damage or folder_state.manifest.distrust:
        return Verdict(folder_state, problems, [])
    from sharder.building import api

    api.repair(folder, {problem.shard for problem in damage if problem.shard is not None}, options or {})
    return Verdict(folder_state, find_problems(folder_state, only={problem.shard for problem in damage}), damage)


def find_problems(folder_state: FolderState, only: set[int | None] | None = None) -> list[Problem]:
    expected = [each for each in _expected(folder_state.manifest) if only is None or each.shard in only]
    findings = threads.mapped(partial(_check, folder_state), expected, lambda: hashed.NUM_THREADS)
    problems = []
    with terminal.progress_bar("verifying", sum(each.size or 0 for each in expected), "B", leave=False) as bar:
        for each, problem in zip(expected, findings, strict=True):
            if problem:
                problems.append(problem)
            bar.update(each.size or 0)
    # Before the manifest, which then lists all of them but a builder's newest.
    names = set(layout.entry_names(folder_state.folder))
    is_being_written = has_writer(folder_state.folder)
    folder_state.refresh()
    manifest = folder_state.manifest
    if is_being_written:
        names.difference_update(layout.unrecorded(manifest, names))
    if manifest.distrust:
        problems.append(Problem(MANIFEST, "distrusted", f"when the folder was built, {manifest.distrust}"))
    # Under a budget, the other shards come when they are needed.
    if not (folder_state.is_finished or folder_state.max_disk):
        so_far = f"the folder has only the first {units.plural(len(manifest.shards), 'shard')}"
        problems.append(Problem(MANIFEST, "unfinished", so_far))
    detail = "the manifest does not list it, and a trainer would load it"
    return problems + [Problem(name, "stray", detail) for name in layout.unlisted_files(names, manifest)]
