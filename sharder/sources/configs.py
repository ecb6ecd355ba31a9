"""Finding the files of a data set's config, split or --data-files, by the rules of the `datasets` library.

If `datasets` listed the Hub itself, it would follow a mirror's links to another host, and have other retries and
messages. So it is shown a file system that only has the names from our listing, and it makes no request.

Importing `datasets` takes seconds, so only the functions that need it import it.
"""

import glob
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from sharder.errors import SharderError
from sharder.folder.recipe import Reading, Selection
from sharder.sources.declared import choose_split
from sharder.sources.listing import Listing
from sharder.units import some

if TYPE_CHECKING:
    from datasets import DownloadConfig

Config = Mapping[str, object]

# What a config may set without changing which text is read: any value, or one of these.
_CHOOSING_KEYS = ("config_name", "data_files", "data_dir", "default")
_HARMLESS_KEYS = ("description", "version", "features", "batch_size", "chunksize", "block_size", "use_threads")
_SEPARATORS = (",", ";", "\t", "|")  # which are recognised from the file
_HARMLESS_VALUES = {"sep": _SEPARATORS, "delimiter": _SEPARATORS, "encoding": ("utf-8", "utf8")}
_FRONT_MATTER = re.compile(r"\s*---[\r\n]+(.*?)[\r\n]+---[ \t]*(?:[\r\n]|$)", re.DOTALL)
_WAY_AROUND = "name its files with --data-files"
_PROTOCOL = "sharderlisting"
_ROOT = "root"


@dataclass(frozen=True)
class DataSet:
    """The folder of a data set. Its paths are relative to that folder, which is itself ""."""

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


def files_of(data_set: DataSet, selection: Selection, reading: Reading) -> tuple[list[str], bool]:
    """Return the files that `datasets` matches, in its order, and whether it would read text files line by line."""
    if selection.data_files:
        return _matching_all(data_set, "", selection.data_files, each_must_match=True), True
    config = _choose_config(data_set, selection.config)
    if unapplied := [f"{key}={value!r:.80}" for key, value in config.items() if not _is_honoured(key, value, reading)]:
        raise SharderError(
            f"The card of {data_set.name} sets {some(unapplied)} for the config {config['config_name']!r}, which "
            f"sharder does not apply. To read it all the same, {_WAY_AROUND}, and say what is meant with --where, "
            "--column or --lines."
        )
    folder = _inside(data_set, str(config.get("data_dir") or "."))
    splits = _patterns_by_split(data_set, folder, config)
    patterns = splits[choose_split(data_set.name, list(splits), selection)] if splits else []
    return _matching_all(data_set, folder, patterns, each_must_match=False), config.get("sample_by") != "document"


def _is_honoured(key: str, value: object, reading: Reading) -> bool:
    if value is None or key in _CHOOSING_KEYS or key in _HARMLESS_KEYS:
        return True
    if key == "sample_by":
        return value == "document" or (value == "line" and reading.lines)
    return str(value).lower() in _HARMLESS_VALUES.get(key, ())


def _choose_config(data_set: DataSet, wanted: str | None) -> Config:
    top_files = data_set.files_in("", recursive=False)
    card = _read_card(data_set, top_files)
    listed = _dicts_in(card.get("configs"))
    if not all("config_name" in each for each in listed):
        raise SharderError(f"The card of {data_set.name} has a config without a name. To do without it, {_WAY_AROUND}.")
    if not listed and (script := f"{posixpath.basename(data_set.name)}.py") in top_files:
        raise SharderError(
            f"{data_set.name} is loaded by {script}, which sharder does not run. Instead, {_WAY_AROUND}."
        )
    configs = {str(each["config_name"]): each for each in listed or [{"config_name": "default"}]}
    name = wanted or _default_config(configs, card)
    if name not in configs:
        problem = f"has no config {wanted!r}" if wanted else "has several configs"
        raise SharderError(f"{data_set.name} {problem}. Choose one with --config: {some(configs, 200)}.")
    return configs[name]


def _default_config(configs: Mapping[str, Config], card: Config) -> str | None:
    """Return the only config, or the only one that is marked as the default, or the only one that is described."""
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
        raise SharderError(f"The card of {data_set.name} is not valid ({error}). Name the files instead.") from error
    return card


def _patterns_by_split(data_set: DataSet, folder: str, config: Config) -> dict[str, list[str]]:
    from datasets.data_files import sanitize_patterns

    try:
        if config.get("data_files") is None:
            return _usual_patterns(data_set, folder)
        return dict(sanitize_patterns(config["data_files"]))
    except (ValueError, TypeError) as error:
        raise SharderError(f"`datasets` cannot list {data_set.name} ({error}). Name the files instead.") from error


def _matching_all(data_set: DataSet, folder: str, patterns: Sequence[str], each_must_match: bool) -> list[str]:
    """Return each matching file once. Most globs that `datasets` tries match nothing, but a plain name must exist."""
    paths: list[str] = []
    for pattern in patterns:
        found = _matching(data_set, folder, _inside(data_set, pattern))
        if not found and (each_must_match or not glob.has_magic(pattern)):
            raise SharderError(f"No file of {data_set.name} matches {pattern}. Check that path within it.")
        paths += found
    return list(dict.fromkeys(paths))


def _inside(data_set: DataSet, path: str) -> str:
    normal = posixpath.normpath(path)
    if "://" in path or "::" in path or normal.startswith(("/", "../")):
        raise SharderError(f"{path} lies outside {data_set.name}. Download those files, and build from the copies.")
    return "" if normal == "." else normal


def _matching(data_set: DataSet, folder: str, pattern: str) -> list[str]:
    """Return the files that a pattern matches in that folder, as `datasets` selects and sorts them."""
    from datasets.data_files import resolve_pattern

    try:
        urls = resolve_pattern(pattern, _url_of(folder), download_config=_config_for(data_set))
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise SharderError(f"{pattern} is no valid pattern for {data_set.name} ({error}). Correct it.") from error
    return [_path_of(url) for url in urls]


def _usual_patterns(data_set: DataSet, folder: str) -> dict[str, list[str]]:
    """Guess the patterns of each split from the names of the files, for a config that lists none."""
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
    from datasets import DownloadConfig

    _register_file_system()
    return DownloadConfig(storage_options={_PROTOCOL: {"data_set": data_set}})


def _entry(path: str) -> dict[str, object]:
    return {"name": f"{_ROOT}/{path}", "type": "file", "size": 0}


@cache
def _register_file_system() -> None:
    import fsspec

    class NamesOnly(fsspec.AbstractFileSystem):  # type: ignore[misc]
        """As much of a file system as `glob` needs."""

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
            """Look the file up. The base class would take a failed request for a missing file."""
            name = _path_of(path)
            return name in self._data_set.files_in(posixpath.dirname(name), recursive=False)

        def find(self, path: str, maxdepth: int | None = None, **_: object) -> dict[str, dict[str, object]]:
            paths = self._data_set.files_in(_path_of(path), recursive=maxdepth != 1)
            return {f"{_ROOT}/{each}": _entry(each) for each in paths}

    fsspec.register_implementation(_PROTOCOL, NamesOnly, clobber=True)
