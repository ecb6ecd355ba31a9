"""Find the files of a data set, which is a folder that declares which of its files are the data.

Such a folder was written by `save_to_disk`, or has a card (a README.md with `configs` in its front matter).

The `datasets` library resolves a config, a split or --data-files to files. If that library listed the Hub itself, it
would follow a mirror's links to another host, and would use its own retries and messages. sharder therefore gives it a
file system that contains only the names from sharder's own listing, so `datasets` makes no request.

Importing `datasets` takes seconds, so it is imported only inside the functions that need it.
"""

import glob
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

from sharder.errors import SharderError
from sharder.format.recipe import Reading, Selection
from sharder.sources import file_names
from sharder.sources.listing import Listing
from sharder.units import some

if TYPE_CHECKING:
    from datasets import DownloadConfig

_CARD_WITH_CONFIGS = re.compile(
    rb"(\xef\xbb\xbf)?\s*---\s*[\r\n](?:(?!---).*\n)*?configs\s*:(?:(?!---).*\n)*?.*config_name"
)
_RECORDS = frozenset({"state.json", "dataset_dict.json"})  # `save_to_disk` writes these metadata files.
_MOST_STATE_BYTES = 50_000_000  # A larger state.json is a data file, so it is not downloaded to check its content.
# `datasets` recognises a split by these words in the name of a folder.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}

Config = Mapping[str, object]

# A config may set the following keys, because sharder applies them or they do not change which text is read. The keys
# in _HARMLESS_VALUES are accepted only with the listed values.
_CHOOSING_KEYS = ("config_name", "data_files", "data_dir", "default")
_HARMLESS_KEYS = ("description", "version", "features", "batch_size", "chunksize", "block_size", "use_threads")
_SEPARATORS = (",", ";", "\t", "|")  # sharder detects these separators from the file.
_HARMLESS_VALUES = {"sep": _SEPARATORS, "delimiter": _SEPARATORS, "encoding": ("utf-8", "utf8")}
_FRONT_MATTER = re.compile(r"\s*---[\r\n]+(.*?)[\r\n]+---[ \t]*(?:[\r\n]|$)", re.DOTALL)
_WAY_AROUND = "name its files with --data-files"
_PROTOCOL = "sharderlisting"
_ROOT = "root"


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
    """Return whether a folder was written by `save_to_disk`."""
    if listing.size(posixpath.join(folder, "dataset_dict.json")):
        return True
    state = posixpath.join(folder, "state.json")
    return 0 < (listing.size(state) or 0) <= _MOST_STATE_BYTES and b'"_data_files"' in listing.read(state)


def is_saved_repository(listing: Listing, is_data: Callable[[str], bool]) -> bool:
    """Return whether the metadata from `save_to_disk` decides which files of a Hub repository are read.

    A repository can still contain that metadata after it gets a card with configs, or data files of another type. In
    both cases the metadata is ignored.
    """
    if _RECORDS.isdisjoint(listing.files_in("", recursive=False)) or _has_card(listing, ""):
        return False
    types = {file_names.file_type(path) for path in listing.files_in("", recursive=True) if is_data(path)}
    return types - {None} == {"arrow"} and is_saved(listing, "")


def saved_files(listing: Listing, folder: str, selection: Selection) -> list[str]:
    """Return the files that `load_from_disk` would read for the chosen split, in the same order."""
    name = listing.describe(folder)
    if selection.config not in (None, "default"):
        raise SharderError(f"{name} was written by save_to_disk, so it has no configs. Remove --config.")
    if listing.size(dictionary := posixpath.join(folder, "dataset_dict.json")):
        splits = [str(split) for split in _read_list(listing, dictionary, "splits")]
        folder = posixpath.join(folder, _choose_saved_split(name, splits, selection))
    else:
        saved_split = _read_json(listing, posixpath.join(folder, "state.json")).get("_split") or "train"
        if selection.split not in (None, saved_split):
            raise SharderError(f"{name} contains one saved data set without splits. Remove --source-split.")
    entries = _read_list(listing, posixpath.join(folder, "state.json"), "_data_files")
    return [posixpath.join(folder, str(each.get("filename") if isinstance(each, dict) else each)) for each in entries]


def _choose_split(name: str, splits: list[str], selection: Selection) -> str:
    """Return the requested split. The default is the only split, or else "train"."""
    split = selection.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise SharderError(f"{name} has no split {split!r}. Choose one with --source-split: {some(splits, 200)}.")
    return split


def _choose_saved_split(name: str, splits: list[str], selection: Selection) -> str:
    """Return the split with the requested name, or else the only split with an equivalent name.

    For example, "valid" is equivalent to "validation". `datasets` uses the same rule on the Hub.
    """
    wanted = selection.split or "train"
    alike = [split for split in splits if _SPLIT_WORDS.get(wanted, set()).intersection(re.split("[-._ 0-9]", split))]
    return alike[0] if wanted not in splits and len(alike) == 1 else _choose_split(name, splits, selection)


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
    return SharderError(
        f"{listing.describe(path)} {problem}. Save the data set again, or give its data-*.arrow files as the source."
    )


@dataclass(frozen=True)
class DataSet:
    """Give access to the folder of a data set. All paths are relative to that folder, and "" is the folder itself."""

    listing: Listing
    folder: str

    @property
    def name(self) -> str:
        return self.listing.describe(self.folder)

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        start = posixpath.join(self.folder, "")
        found = self.listing.files_in(start + folder if folder else self.folder, recursive)
        return [path[len(start) :] for path in found]

    def read(self, path: str) -> bytes:
        return self.listing.read(posixpath.join(self.folder, path))


def files_by_patterns(data_set: DataSet, selection: Selection, reading: Reading) -> tuple[list[str], bool]:
    """Return the files that `datasets` would read, in order, and whether it would read text files line by line."""
    if selection.data_files:
        return _matching_all(data_set, "", selection.data_files, each_must_match=True), True
    config = _choose_config(data_set, selection.config)
    if unapplied := [f"{key}={value!r:.80}" for key, value in config.items() if not _is_honoured(key, value, reading)]:
        raise SharderError(
            f"The card (README.md) of {data_set.name} sets {some(unapplied)} for the config "
            f"{config['config_name']!r}, but sharder does not support that setting. To read the data set anyway, "
            f"{_WAY_AROUND}. Then use --where, --column or --lines to get the same effect."
        )
    folder = _inside(data_set, str(config.get("data_dir") or "."))
    splits = _patterns_by_split(data_set, folder, config)
    patterns = splits[_choose_split(data_set.name, list(splits), selection)] if splits else []
    return _matching_all(data_set, folder, patterns, each_must_match=False), config.get("sample_by") != "document"


def _is_honoured(key: str, value: object, reading: Reading) -> bool:
    """Return whether sharder reads the same text as `datasets` when a config has this setting."""
    if value is None or key in _CHOOSING_KEYS or key in _HARMLESS_KEYS:
        return True
    if key == "sample_by":
        return value == "document" or (value == "line" and reading.lines)
    return str(value).lower() in _HARMLESS_VALUES.get(key, ())


def _choose_config(data_set: DataSet, wanted: str | None) -> Config:
    """Return the requested config from the card, or the default config."""
    top_files = data_set.files_in("", recursive=False)
    card = _read_card(data_set, top_files)
    listed = _dicts_in(card.get("configs"))
    if not all("config_name" in each for each in listed):
        raise SharderError(
            f"The card (README.md) of {data_set.name} has a config without a name. To read the data set without its "
            f"card, {_WAY_AROUND}."
        )
    if not listed and (script := f"{posixpath.basename(data_set.name)}.py") in top_files:
        raise SharderError(
            f"{data_set.name} has a loading script, {script}, and sharder does not run such scripts. To read the data "
            f"set, {_WAY_AROUND}."
        )
    configs = {str(each["config_name"]): each for each in listed or [{"config_name": "default"}]}
    name = wanted or _default_config(configs, card)
    if name not in configs:
        problem = f"has no config {wanted!r}" if wanted else "has several configs"
        raise SharderError(f"{data_set.name} {problem}. Choose one with --config: {some(configs, 200)}.")
    return configs[name]


def _default_config(configs: Mapping[str, Config], card: Config) -> str | None:
    """Return the name of the default config, or None if there is no clear default.

    The default is the only config, or else the only config marked as default, or else the only one in `dataset_info`.
    """
    marked = [name for name, config in configs.items() if name == "default" or config.get("default")]
    described = [str(each.get("config_name", "default")) for each in _dicts_in(card.get("dataset_info"))]
    for names in (list(configs), marked, described):
        if len(names) == 1:
            return names[0]
    return None


def _dicts_in(value: object) -> list[Config]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _read_card(data_set: DataSet, top_files: list[str]) -> dict[str, object]:
    """Return the YAML metadata from README.md and .huggingface.yaml."""
    import yaml

    card: dict[str, object] = {}
    try:
        if "README.md" in top_files:
            text = data_set.read("README.md").decode("utf-8-sig", "replace")
            if front_matter := _FRONT_MATTER.match(text):
                card |= yaml.safe_load(front_matter[1]) or {}
        if ".huggingface.yaml" in top_files:
            card |= yaml.safe_load(data_set.read(".huggingface.yaml")) or {}
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise SharderError(
            f"The card (README.md) of {data_set.name} is not valid ({error}). To read the data set without its card, "
            f"{_WAY_AROUND}."
        ) from error
    return card


def _patterns_by_split(data_set: DataSet, folder: str, config: Config) -> dict[str, list[str]]:
    from datasets.data_files import sanitize_patterns

    try:
        if config.get("data_files") is None:
            return _usual_patterns(data_set, folder)
        return dict(sanitize_patterns(config["data_files"]))
    except (ValueError, TypeError) as error:
        raise SharderError(
            f"The `datasets` library cannot list the files of {data_set.name} ({error}). To read the data set, "
            f"{_WAY_AROUND}."
        ) from error


def _matching_all(data_set: DataSet, folder: str, patterns: Sequence[str], each_must_match: bool) -> list[str]:
    """Return the files that match any of the patterns, without repeats.

    A pattern without wildcards must match a file. A glob must match only with `each_must_match`, because most of the
    globs that `datasets` tries match nothing.
    """
    paths: list[str] = []
    for pattern in patterns:
        found = _matching(data_set, folder, _inside(data_set, pattern))
        if not found and (each_must_match or not glob.has_magic(pattern)):
            raise SharderError(
                f"No file of {data_set.name} matches {pattern}. Check the path, which must be relative to the data set."
            )
        paths += found
    return list(dict.fromkeys(paths))


def _inside(data_set: DataSet, path: str) -> str:
    """Normalize a relative path, and raise an error if it points outside the data set."""
    normal = posixpath.normpath(path)
    if "://" in path or "::" in path or normal.startswith(("/", "../")):
        raise SharderError(
            f"{path} is outside the data set {data_set.name}. Download those files, and build from the local copies."
        )
    return "" if normal == "." else normal


def _matching(data_set: DataSet, folder: str, pattern: str) -> list[str]:
    """Return the files in a folder that match a pattern, selected and sorted by `datasets`."""
    from datasets.data_files import resolve_pattern

    try:
        urls = resolve_pattern(pattern, _url_of(folder), download_config=_config_for(data_set))
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise SharderError(
            f"{pattern} is not a valid pattern for {data_set.name} ({error}). Fix the pattern."
        ) from error
    return [_path_of(url) for url in urls]


def _usual_patterns(data_set: DataSet, folder: str) -> dict[str, list[str]]:
    """Guess the patterns of each split from the file names. This is for a config that does not list its files."""
    from datasets.data_files import get_data_patterns

    try:
        found = get_data_patterns(_url_of(folder), download_config=_config_for(data_set))
    except FileNotFoundError:
        return {}
    return {str(split): list(patterns) for split, patterns in found.items()}


def _url_of(folder: str) -> str:
    return f"{_PROTOCOL}://{posixpath.join(_ROOT, folder)}".rstrip("/")


def _path_of(url: str) -> str:
    return url.removeprefix(f"{_PROTOCOL}://").removeprefix(_ROOT).removeprefix("/").rstrip("/")


def _config_for(data_set: DataSet) -> "DownloadConfig":
    """Return the options that make `datasets` use sharder's listing of this data set."""
    from datasets import DownloadConfig

    _register_file_system()
    return DownloadConfig(storage_options={_PROTOCOL: {"data_set": data_set}})


def _entry(path: str) -> dict[str, object]:
    return {"name": f"{_ROOT}/{path}", "type": "file", "size": 0}


@cache
def _register_file_system() -> None:
    """Register an fsspec file system that serves the file names of a `DataSet`."""
    import fsspec

    class NamesOnly(fsspec.AbstractFileSystem):  # type: ignore[misc]
        """Implement only the methods of a file system that `glob` needs."""

        protocol = _PROTOCOL
        cachable = False

        def __init__(self, data_set: DataSet, **options: object) -> None:
            super().__init__(**options)
            self._data_set = data_set

        def info(self, path: str, **_: object) -> dict[str, object]:
            if not self.exists(path):
                raise FileNotFoundError(path)
            return _entry(_path_of(path))

        def exists(self, path: str, **_: object) -> bool:
            """Return whether a file exists. The base class would treat a failed request as a missing file."""
            name = _path_of(path)
            return name in self._data_set.files_in(posixpath.dirname(name), recursive=False)

        def find(self, path: str, maxdepth: int | None = None, **_: object) -> dict[str, dict[str, object]]:
            paths = self._data_set.files_in(_path_of(path), recursive=maxdepth != 1)
            return {f"{_ROOT}/{each}": _entry(each) for each in paths}

    fsspec.register_implementation(_PROTOCOL, NamesOnly, clobber=True)
