"""Local folders that say which of their files are the data: those of `save_to_disk`, and those with a card."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from sharder.errors import SharderError
from sharder.folder.recipe import Reading, Selection
from sharder.sources import patterns
from sharder.sources.settings import choose_split

_CARD_WITH_CONFIGS = re.compile(
    rb"(\xef\xbb\xbf)?\s*---\s*[\r\n](?:(?!---).*\n)*?configs\s*:(?:(?!---).*\n)*?.*config_name"
)


@dataclass(frozen=True)
class _Folder:
    """A listing.Repository on this disk."""

    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        top = self.path / folder
        if not top.is_dir():
            return []
        folders = patterns.folders_from(top) if recursive else [top]
        paths = [path for each in folders for path in each.iterdir() if not path.is_dir()]
        return [path.relative_to(self.path).as_posix() for path in paths]

    def read(self, path: str) -> bytes:
        return (self.path / path).read_bytes()


def declares_files(folder: Path) -> bool:
    return _is_saved(folder) or _saved_splits(folder) is not None or _has_card(folder)


def declared_files(folder: Path, selection: Selection, reading: Reading) -> tuple[list[Path], list[Path]]:
    """The files that `datasets` would read for that config and split, in its order; and those that only it splits."""
    splits = _saved_splits(folder)
    if splits is None and not _is_saved(folder):
        from sharder.sources import configs  # `datasets` takes seconds to import

        way_around = "name its files instead of the folder"
        paths, by_lines = configs.selected_files(_Folder(folder), selection, reading, way_around)
        return [folder / path for path in paths], [folder / path for path in by_lines]
    if selection.config:
        raise SharderError(f"{folder} was written by save_to_disk, and so has no configs. Leave out --config.")
    if splits is not None:
        return _saved_files(folder / choose_split(str(folder), splits, selection)), []
    if selection.split not in (None, _read_json(folder / "state.json").get("_split")):
        raise SharderError(f"{folder} holds one saved data set, without splits. Leave out --source-split.")
    return _saved_files(folder), []


def _has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(_CARD_WITH_CONFIGS.match(card.read_bytes()))


def _is_saved(folder: Path) -> bool:
    state = folder / "state.json"
    return state.is_file() and b'"_data_files"' in state.read_bytes()


def _saved_splits(folder: Path) -> list[str] | None:
    path = folder / "dataset_dict.json"
    if not path.is_file():
        return None
    return [str(split) for split in _read_list(path, "splits")]


def _saved_files(folder: Path) -> list[Path]:
    entries = _read_list(folder / "state.json", "_data_files")
    return [folder / str(entry.get("filename") if isinstance(entry, dict) else entry) for entry in entries]


def _read_list(path: Path, key: str) -> list[object]:
    found = _read_json(path).get(key)
    if not isinstance(found, list):
        raise SharderError(f"{path} does not list {key}. Save the data set again, or name its data-*.arrow files.")
    return found


def _read_json(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SharderError(
            f"{path} is damaged ({error}). Save the data set again, or name its data-*.arrow files."
        ) from None
