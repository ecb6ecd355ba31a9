"""Which --map function this user has given for a folder on this machine.

It is kept in the user's cache folder. A folder can come from anywhere, so no code is ever run on its word.
"""

import base64
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sharder.building.mapping.fingerprints import identified
from sharder.building.mapping.opened_files import MOST_FILES, OpenedFile
from sharder.errors import SharderError
from sharder.folder import files, records
from sharder.folder.ledger import Ledger
from sharder.paths import place_in_users_cache, quoted
from sharder.safe_text import get_logger
from sharder.sources.row_function import UNREADABLE, RowFunction, changed_during_run, digest_of

log = get_logger(__name__)

_PYTHON = sys.implementation.cache_tag


@dataclass(frozen=True)
class _Given:
    fingerprint: str  # that the folder had
    python: str | None  # whose bytecode it is
    name: str
    code: str  # in Base64
    path: str | None
    working_folder: str
    import_folders: tuple[str, ...]
    opened: dict[str, str] = field(default_factory=dict)  # the files that it has read, with their digests then


def _place_for(folder: Path) -> Path:
    return place_in_users_cache(folder).with_suffix(".map")


def _given_for(folder: Path) -> _Given | None:
    with suppress(OSError, ValueError):
        return records.load(_Given, json.loads(_place_for(folder).read_bytes()))
    return None


def remember(ledger: Ledger, function: RowFunction, is_proven: bool = False) -> None:
    """Of the folder's function. With `is_proven`, it has just given every shard, with its files as they are."""
    known = _given_for(ledger.folder)
    code, python = base64.b64encode(function.code).decode(), None if function.path else _PYTHON
    given = _Given(
        function.fingerprint,
        python,
        function.name,
        code,
        function.path,
        function.working_folder,
        function.import_folders,
        known.opened if known and ledger.manifest.shards and not is_proven else {},
    )
    if not (known and replace(known, code=code) == given):  # as every rank of a run gives it
        _keep(ledger, given)


def record_opened(ledger: Ledger, function: RowFunction, opened: Iterable[OpenedFile]) -> None:
    """Keep those files' digests, and mark the recipe as resting on some. Raises if one had another digest before.

    Call it before what the function has made of them goes into a shard.
    """
    given, recipe = _given_for(ledger.folder), ledger.manifest.own_recipe
    digests = dict(given.opened) if given else {}
    for path, digest, may_be_scratch in sorted(opened, key=lambda each: each.may_be_scratch):
        if not may_be_scratch:
            digests.setdefault(path, digest)
        if digests.get(path, digest) != digest:
            raise changed_during_run(path)
    if given and digests != given.opened:
        _keep(ledger, replace(given, opened=digests))
    if digests.keys() - dict(function.files).keys():
        ledger.manifest.recipe = replace(recipe, map=replace(function.record(), opens_files=True))


def has_opened_others(ledger: Ledger, function: RowFunction, opened: Iterable[OpenedFile]) -> bool:
    """Whether it now reads files for recorded rows that it did not read then, as when a glob finds one more."""
    known = _opened_before(ledger) | dict(function.files)
    return len(known) < MOST_FILES and any(each.path not in known and not each.may_be_scratch for each in opened)


def _opened_before(ledger: Ledger) -> dict[str, str]:
    given = _given_for(ledger.folder)
    return given.opened if given else {}


def has_changed(ledger: Ledger, function: RowFunction | None, if_in_doubt: bool) -> bool:
    """Whether it, or a file that it has read, is not as when the shards were made. Its text may be the same still.

    `if_in_doubt` is the answer where such a file is gone, or where they are unknown, as for a folder that has moved.
    """
    recipe = ledger.manifest.recipe
    if not (function and recipe and recipe.map and ledger.manifest.shards):
        return False
    if function.fingerprint != recipe.map.fingerprint:
        return True
    opened = _opened_before(ledger)
    others = {now for path, before in opened.items() if (now := digest_of(Path(path))) != before}
    if others - {UNREADABLE}:
        return True
    return if_in_doubt and (UNREADABLE in others or (recipe.map.opens_files and not opened))


def _keep(ledger: Ledger, given: _Given) -> None:
    """Only this user can read it: it may hold a secret."""
    try:
        place = _place_for(ledger.folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        files.replace_text(place, records.dumps(given), mode=0o600)
    except OSError as error:
        problem = f"The function cannot be kept in the cache folder ({error}). Set XDG_CACHE_HOME to another"
        if ledger.max_disk:
            raise SharderError(f"{problem}: --max-disk needs it to make shards again.") from error
        log.warning("%s, or give --map to `resume` too.", problem)


def recall(ledger: Ledger) -> RowFunction | None:
    """None for a folder without --map."""
    recorded = ledger.manifest.own_recipe.map
    if recorded is None:
        return None
    given = _given_for(ledger.folder)
    if given is None or given.fingerprint != recorded.fingerprint or given.python not in (None, _PYTHON):
        raise SharderError(
            f"{ledger.folder} is made with --map {recorded.name}, which you have not given for it on this machine and "
            f"under this Python. Sharder runs no code on a folder's word. Add --map FILE.py:FUNCTION, as in: sharder "
            f"resume {quoted(ledger.folder)} --map FILE.py:FUNCTION. In Python, pass map=."
        )
    code = base64.b64decode(given.code)
    if given.path and Path(given.path).is_file() and Path(given.path).read_bytes() != code:
        log.warning("%s has been edited. This run uses it as it was; to use it as it is, give --map.", given.path)
    return identified(RowFunction(given.name, code, given.path, given.working_folder, given.import_folders))
