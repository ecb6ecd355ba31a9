"""Folders that say which of their files are the data: those of `save_to_disk`, and those whose card has configs."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable
from functools import partial

from sharder.errors import SharderError
from sharder.folder.recipe import Selection
from sharder.sources import kinds
from sharder.sources.listing import Listing
from sharder.units import some

_CARD_WITH_CONFIGS = re.compile(
    rb"(\xef\xbb\xbf)?\s*---\s*[\r\n](?:(?!---).*\n)*?configs\s*:(?:(?!---).*\n)*?.*config_name"
)
_RECORDS = frozenset({"state.json", "dataset_dict.json"})  # of `save_to_disk`
_MOST_STATE_BYTES = 50_000_000  # a larger state.json is somebody's data, and is not downloaded to find that out
# The words by which `datasets` knows a split in the name of a folder.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}


def data_sets_among(listing: Listing, folders: Iterable[str]) -> set[str]:
    """Return the folders that were written by `save_to_disk`, or have a card with configs."""
    names = ("README.md", *_RECORDS)
    to_read = [folder for folder in folders if any(listing.size(posixpath.join(folder, name)) for name in names)]
    answers = listing.map(partial(_declares_files, listing), to_read)
    return {folder for folder, declares_files in zip(to_read, answers, strict=True) if declares_files}


def _declares_files(listing: Listing, folder: str) -> bool:
    return is_saved(listing, folder) or _has_card(listing, folder)


def _has_card(listing: Listing, folder: str) -> bool:
    card = posixpath.join(folder, "README.md")
    return bool(listing.size(card) and _CARD_WITH_CONFIGS.match(listing.read(card)))


def is_saved(listing: Listing, folder: str) -> bool:
    if listing.size(posixpath.join(folder, "dataset_dict.json")):
        return True
    state = posixpath.join(folder, "state.json")
    return 0 < (listing.size(state) or 0) <= _MOST_STATE_BYTES and b'"_data_files"' in listing.read(state)


def is_saved_repository(listing: Listing, is_data: Callable[[str], bool]) -> bool:
    """Check whether the records of `save_to_disk` decide which files of a repository on the Hub are read.

    A repository may still have those records after it got a card with configs, or data files of another type.
    """
    if _RECORDS.isdisjoint(listing.files_in("", recursive=False)) or _has_card(listing, ""):
        return False
    types = {kinds.file_type(path) for path in listing.files_in("", recursive=True) if is_data(path)}
    return types - {None} == {"arrow"} and is_saved(listing, "")


def saved_files(listing: Listing, folder: str, selection: Selection) -> list[str]:
    """Return the files that `load_from_disk` would read for the chosen split, in its order."""
    name = listing.describe(folder)
    if selection.config not in (None, "default"):
        raise SharderError(f"{name} was written by save_to_disk, and so has no configs. Leave out --config.")
    if listing.size(dictionary := posixpath.join(folder, "dataset_dict.json")):
        splits = [str(split) for split in _read_list(listing, dictionary, "splits")]
        folder = posixpath.join(folder, _choose_saved_split(name, splits, selection))
    else:
        saved_split = _read_json(listing, posixpath.join(folder, "state.json")).get("_split") or "train"
        if selection.split not in (None, saved_split):
            raise SharderError(f"{name} holds one saved data set, without splits. Leave out --source-split.")
    entries = _read_list(listing, posixpath.join(folder, "state.json"), "_data_files")
    return [posixpath.join(folder, str(each.get("filename") if isinstance(each, dict) else each)) for each in entries]


def choose_split(name: str, splits: list[str], selection: Selection) -> str:
    """Return the split that is asked for, or the only one, or else train."""
    split = selection.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise SharderError(f"{name} has no split {split!r}. Choose one with --source-split: {some(splits, 200)}.")
    return split


def _choose_saved_split(name: str, splits: list[str], selection: Selection) -> str:
    """Choose a split by its name, or else as `datasets` does on the Hub, where "valid" stands for "validation"."""
    wanted = selection.split or "train"
    alike = [split for split in splits if _SPLIT_WORDS.get(wanted, set()).intersection(re.split("[-._ 0-9]", split))]
    return alike[0] if wanted not in splits and len(alike) == 1 else choose_split(name, splits, selection)


def _read_list(listing: Listing, path: str, key: str) -> list[object]:
    found = _read_json(listing, path).get(key)
    if not isinstance(found, list):
        raise _damaged(listing, path, f"does not list {key}")
    return found


def _read_json(listing: Listing, path: str) -> dict[str, object]:
    if listing.size(path) is None:
        raise _damaged(listing, path, "is missing")
    try:
        return dict(json.loads(listing.read(path)))
    except (ValueError, TypeError) as error:
        raise _damaged(listing, path, f"is damaged ({error})") from None


def _damaged(listing: Listing, path: str, problem: str) -> SharderError:
    return SharderError(f"{listing.describe(path)} {problem}. Save the data set again, or name its data-*.arrow files.")
