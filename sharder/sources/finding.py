"""Pinning the files that a source has on this disk."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sharder.errors import cannot_read
from sharder.folder.recipe import Reading, Selection, Source
from sharder.sources import local
from sharder.sources.listing import DiskListing
from sharder.sources.origins import LocalOrigin
from sharder.sources.patterns import split_on_disk
from sharder.sources.selection import Argument, SelectedFiles, select_files
from sharder.units import some


def find(names: Sequence[str], selection: Selection, reading: Reading, out: Path | None) -> LocalOrigin:
    """Choose and hash the files that these paths and globs stand for, and warn of whatever is left out."""
    arguments = [Argument(name, *split_on_disk(name)) for name in names]
    try:
        selected = select_files(DiskListing(), arguments, selection, reading, out.resolve().as_posix() if out else None)
        selected.check_and_warn(arguments, some(names))
        return _pin_on_disk(selected, names, selection)
    except OSError as error:
        raise cannot_read(error.filename, error) from error


def _pin_on_disk(selected: SelectedFiles, names: Sequence[str], selection: Selection) -> LocalOrigin:
    # The excluded files count towards the root and the kind of hash, so that --exclude can be added later.
    excluded = [path for path in selected.excluded if selected.listing.size(path) is not None]
    root = _shared_folder([*selected.files, *excluded])
    whole = sum(selected.listing.size(path) or 0 for path in (*selected.files, *excluded)) <= local.HASH_WHOLE_BYTES
    files = tuple(local.fingerprint(Path(path), path[len(root) :], whole) for path in selected.files)
    source = Source("local", Path(root).as_posix(), selection=selection, files=files, names=tuple(names))
    pinned = selected.pin(source, root, hide_folders=_may_name_a_user(Path(root)))
    return LocalOrigin(
        pinned.source,
        excluded=frozenset(path[len(root) :] for path in set(excluded).difference(selected.files)),
        doubts=pinned.doubts,
        doubts_if_new=pinned.doubts_if_new,
    )


def _shared_folder(paths: list[str]) -> str:
    """Return the folder that holds all the files, with a slash at its end. It is "" for files on several drives."""
    first, last = min(paths), max(paths)
    folders = (first[: at + 1] for at in reversed(range(len(first))) if first[at] == "/")
    return next(filter(last.startswith, folders), "")


def _may_name_a_user(root: Path) -> bool:
    """Check whether the paths below a folder can have a user's name in them, as those below / or /home do."""
    with suppress(RuntimeError):  # a container's user may have no home
        if Path.home().is_relative_to(root):
            return True
    return len(root.parts) <= 2
