"""The --map function that this user has given for a folder on this machine, and what that function depends on.

Both are kept in the user's cache folder. A shard folder can come from anywhere, so sharder never runs code from it.
"""

import base64
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder import files
from sharder.folder.state import FolderState
from sharder.format import records
from sharder.paths import place_in_users_cache, quoted
from sharder.terminal import get_logger
from sharder.transforms.map.dependencies import MOST_FILES, UNREADABLE, Usage, digest_of, versions_of
from sharder.transforms.map.function import RowFunction

log = get_logger(__name__)

_PYTHON = sys.implementation.cache_tag
_QUICK_CHECK_SECONDS = 10  # of one worker


@dataclass(frozen=True)
class _Dependencies:
    """What the function has used for the recorded shards."""

    files: dict[str, str] = field(default_factory=dict)  # the digest of each
    absent_paths: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # of each package


@dataclass(frozen=True)
class _Given:
    fingerprint: str  # that the folder had
    python: str | None  # whose bytecode it is
    name: str
    code: str  # in Base64
    path: str | None
    working_folder: str
    import_folders: tuple[str, ...]
    dependencies: _Dependencies | None = None  # None if the shards were made elsewhere, or by release 0.1.0
    milliseconds: int = 0  # that the workers of the last run took
    num_tokens: int = 0  # that they made in that time


def _place_for(folder: Path) -> Path:
    return place_in_users_cache(folder).with_suffix(".map")


def _given_for(folder: Path) -> _Given | None:
    with suppress(OSError, ValueError):
        return records.load(_Given, json.loads(_place_for(folder).read_bytes()))
    return None


def _keep(folder_state: FolderState, given: _Given) -> None:
    """Write the record so that only this user can read it, because the function may hold a secret."""
    try:
        place = _place_for(folder_state.folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        files.replace_text(place, records.dumps(given), mode=0o600)
    except OSError as error:
        problem = f"The function cannot be kept in the cache folder ({error}). Set XDG_CACHE_HOME to another"
        if folder_state.max_disk:
            raise SharderError(f"{problem}: --max-disk needs it to make shards again.") from error
        log.warning("%s, or give --map to `resume` too.", problem)


def remember(folder_state: FolderState, function: RowFunction) -> None:
    """Keep the folder's function for later runs. What is known of its dependencies stays, unless the folder is new."""
    known = _given_for(folder_state.folder)
    code, python = base64.b64encode(function.code).decode(), None if function.path else _PYTHON
    given = _Given(
        function.fingerprint,
        python,
        function.name,
        code,
        function.path,
        function.working_folder,
        function.import_folders,
    )
    if not folder_state.manifest.shards:
        given = replace(given, dependencies=_Dependencies())
    elif known and known.fingerprint == function.fingerprint:
        given = replace(
            given, dependencies=known.dependencies, milliseconds=known.milliseconds, num_tokens=known.num_tokens
        )
    if not (known and replace(known, code=code) == given):  # every rank of a training run gives the function again
        _keep(folder_state, given)


def recall(folder_state: FolderState) -> RowFunction:
    """Return the function that this user has last given for the folder."""
    recorded = folder_state.manifest.own_recipe.map
    assert recorded
    given = _given_for(folder_state.folder)
    if given is None or given.fingerprint != recorded.fingerprint or given.python not in (None, _PYTHON):
        raise SharderError(
            f"{folder_state.folder} is made with --map {recorded.name}, "
            "which you have not given for it on this machine and "
            "under this Python. Sharder never runs code that it finds in a folder. Add --map FILE.py:FUNCTION, as in: "
            f"sharder resume {quoted(folder_state.folder)} --map FILE.py:FUNCTION. In Python, pass map=."
        )
    code = base64.b64decode(given.code)
    if given.path and Path(given.path).is_file() and Path(given.path).read_bytes() != code:
        log.warning("%s has been edited. This run uses it as it was; to use it as it is, give --map.", given.path)
    return RowFunction(given.name, code, given.fingerprint, given.path, given.working_folder, given.import_folders)


def may_have_changed(folder_state: FolderState, function: RowFunction, if_unknown: bool) -> bool:
    """Return whether the function or a dependency is not as when the shards were made. The text may still be the same.

    `if_unknown` is the answer if a file that it read is gone, or if its dependencies are unknown, as after a move.
    """
    recipe = folder_state.manifest.recipe
    if not (recipe and recipe.map and folder_state.manifest.shards):
        return False
    if function.fingerprint != recipe.map.fingerprint:
        return True
    given = _given_for(folder_state.folder)
    if given is None or given.fingerprint != function.fingerprint or (before := given.dependencies) is None:
        return if_unknown
    if (
        any(map(os.path.lexists, before.absent_paths))
        or not before.versions.items() <= versions_of(before.versions).items()
    ):
        return True
    new_digests = {now for path, digest in before.files.items() if (now := digest_of(Path(path))) != digest}
    return if_unknown if new_digests == {UNREADABLE} else bool(new_digests)


def is_quick_to_check(folder_state: FolderState) -> bool:
    """Return whether making all recorded shards again would take only seconds, going by the last run."""
    given, manifest = _given_for(folder_state.folder), folder_state.manifest
    if not (given and manifest.recipe and manifest.recipe.map and manifest.shards):
        return False
    times_the_last_run = max(1, manifest.total_tokens / max(1, given.num_tokens))
    return given.milliseconds * times_the_last_run < 1000 * _QUICK_CHECK_SECONDS


class DependencyRecorder:
    """Gathers what the workers report during one run, and adds it to the record in the user's cache folder."""

    def __init__(self, folder_state: FolderState, function: RowFunction) -> None:
        self._folder_state = folder_state
        self._function = function
        self._usage = self._saved_usage = Usage()
        self._seconds, self._num_tokens = 0.0, 0

    def note_chunk(self, usage: Usage, seconds: float, num_tokens: int) -> None:
        self._usage |= usage
        self._seconds += seconds
        self._num_tokens += num_tokens

    def has_opened_new_files(self) -> bool:
        """Return whether recorded rows now need a file that they did not need before, as when a glob finds one more."""
        given = _given_for(self._folder_state.folder)
        known = given.dependencies.files if given and given.dependencies else {}
        opened = self._usage.opened_files
        return len(known) < MOST_FILES and any(each.path not in known and not each.may_be_scratch for each in opened)

    def save_if_grown(self) -> None:
        """Call this before the tokens of the noted chunks go into a new shard."""
        if self._usage != self._saved_usage:
            self.save()

    def save_as_all_dependencies(self) -> None:
        """Forget the earlier dependencies, because the function has just made every recorded shard."""
        remember(self._folder_state, self._function)
        self.save(known=_Dependencies())

    def save(self, known: _Dependencies | None = None) -> None:
        """Raise if the function has seen two versions of one file."""
        given = _given_for(self._folder_state.folder)
        known = known or (given and given.dependencies) or _Dependencies()
        digests = dict(known.files)
        for path, digest, may_be_scratch in sorted(self._usage.opened_files, key=lambda each: each.may_be_scratch):
            if not may_be_scratch:
                digests.setdefault(path, digest)
            if digests.get(path, digest) != digest:
                raise SharderError(
                    f"{path}, which --map uses, has changed during this run. Run the same command again. If the "
                    "function itself writes to it, have it write to a file that it does not read."
                )
        self._saved_usage = self._usage
        if given:
            absent_paths = tuple(sorted(self._usage.absent_paths.union(known.absent_paths)))
            versions = versions_of(self._usage.packages - known.versions.keys()) | known.versions
            given = replace(given, dependencies=_Dependencies(digests, absent_paths, versions))
            _keep(
                self._folder_state,
                replace(given, milliseconds=round(1000 * self._seconds), num_tokens=self._num_tokens),
            )
