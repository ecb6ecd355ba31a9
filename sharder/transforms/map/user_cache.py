"""Store the --map function that this user gave for a shard folder, and the function's dependencies.

Both are stored in the user's cache folder on this machine. A shard folder can come from anywhere, so sharder never runs
code that it finds in a shard folder.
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
_QUICK_CHECK_SECONDS = 10  # A check is quick if one worker would finish it in this time.


@dataclass(frozen=True)
class _Dependencies:
    """Hold everything that the function used while it built the recorded shards."""

    files: dict[str, str] = field(default_factory=dict)  # This maps each file's path to its digest.
    absent_paths: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # This maps each package to its version.


@dataclass(frozen=True)
class _Given:
    """Hold the record that the user's cache folder stores for one shard folder."""

    fingerprint: str  # This is the function's fingerprint, as the folder recorded it.
    python: str | None  # This is the Python version that pickled the function, or None for a file.
    name: str
    code: str  # The code is encoded in Base64.
    path: str | None
    working_folder: str
    import_folders: tuple[str, ...]
    # The dependencies are None if the shards were built on another machine, or by release 0.1.0.
    dependencies: _Dependencies | None = None
    milliseconds: int = 0  # This is the total time that the workers spent in the last run.
    num_tokens: int = 0  # The workers produced this many tokens in that time.


def _place_for(folder: Path) -> Path:
    return place_in_users_cache(folder).with_suffix(".map")


def _given_for(folder: Path) -> _Given | None:
    """Return the cached record for a shard folder, or None if there is no valid record."""
    with suppress(OSError, ValueError):
        return records.load(_Given, json.loads(_place_for(folder).read_bytes()))
    return None


def _keep(folder_state: FolderState, given: _Given) -> None:
    """Save the record. Only this user can read the file, because the function may contain a secret."""
    try:
        place = _place_for(folder_state.folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        files.replace_text(place, records.dumps(given), mode=0o600)
    except OSError as error:
        problem = (
            f"Cannot save the --map function in the cache folder ({error}). Set XDG_CACHE_HOME to a writable folder"
        )
        if folder_state.max_disk:
            raise SharderError(f"{problem}. --max-disk needs the saved function to rebuild shards.") from error
        log.warning("%s, or add --map when you run `sharder resume`.", problem)


def remember(folder_state: FolderState, function: RowFunction) -> None:
    """Save the folder's function for later runs. Keep its recorded dependencies, unless the folder is new."""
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
    # Skip an unchanged record, because every rank of a training run passes the function again.
    if not (known and replace(known, code=code) == given):
        _keep(folder_state, given)


def recall(folder_state: FolderState) -> RowFunction:
    """Return the function that this user last gave for the folder. Raise an error if it is not in the cache."""
    recorded = folder_state.manifest.own_recipe.map
    assert recorded
    given = _given_for(folder_state.folder)
    if given is None or given.fingerprint != recorded.fingerprint or given.python not in (None, _PYTHON):
        raise SharderError(
            f"{folder_state.folder} was built with --map {recorded.name}, but you have not given that function for "
            "this folder on this machine with this Python version. sharder never runs code that it finds in a shard "
            "folder. Pass map= in Python, or add --map to your command, as in: sharder resume "
            f"{quoted(folder_state.folder)} --map FILE.py:FUNCTION"
        )
    code = base64.b64decode(given.code)
    if given.path and Path(given.path).is_file() and Path(given.path).read_bytes() != code:
        log.warning(
            "%s has been edited. This run uses the earlier version. To use the new version, add --map.", given.path
        )
    return RowFunction(given.name, code, given.fingerprint, given.path, given.working_folder, given.import_folders)


def may_have_changed(folder_state: FolderState, function: RowFunction, if_unknown: bool) -> bool:
    """Return whether the function or one of its dependencies has changed since the shards were built.

    A changed function may still return the same text. Return `if_unknown` if the only change is that a file is missing,
    or if the dependencies are unknown, for example because the folder was moved.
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
    """Return whether rebuilding all recorded shards would take only seconds, at the speed of the last run."""
    given, manifest = _given_for(folder_state.folder), folder_state.manifest
    if not (given and manifest.recipe and manifest.recipe.map and manifest.shards):
        return False
    times_the_last_run = max(1, manifest.total_tokens / max(1, given.num_tokens))
    return given.milliseconds * times_the_last_run < 1000 * _QUICK_CHECK_SECONDS


class DependencyRecorder:
    """Collect the dependencies that workers report during one run, and add them to the record in the cache."""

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
        """Return whether the function opened a file that is not a recorded dependency, such as a new glob match."""
        given = _given_for(self._folder_state.folder)
        known = given.dependencies.files if given and given.dependencies else {}
        opened = self._usage.opened_files
        return len(known) < MOST_FILES and any(each.path not in known and not each.may_be_scratch for each in opened)

    def save_if_grown(self) -> None:
        """Save any new dependencies. Call this before the tokens of the noted chunks go into a new shard."""
        if self._usage != self._saved_usage:
            self.save()

    def save_as_all_dependencies(self) -> None:
        """Replace the recorded dependencies with this run's, after the function has rebuilt every recorded shard."""
        remember(self._folder_state, self._function)
        self.save(known=_Dependencies())

    def save(self, known: _Dependencies | None = None) -> None:
        """Add this run's dependencies to the record. Raise an error if the function read two versions of a file."""
        given = _given_for(self._folder_state.folder)
        known = known or (given and given.dependencies) or _Dependencies()
        digests = dict(known.files)
        for path, digest, may_be_scratch in sorted(self._usage.opened_files, key=lambda each: each.may_be_scratch):
            if not may_be_scratch:
                digests.setdefault(path, digest)
            if digests.get(path, digest) != digest:
                raise SharderError(
                    f"{path}, which --map uses, has changed during this run. Run the same command again. If the "
                    "function itself writes to that file, make it write to a file that it does not read."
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
