"""Which files a data set's config, split or --data-files stand for, by the rules of `datasets`."""

import glob
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import yaml
from datasets.data_files import sanitize_patterns

from sharder.errors import SharderError
from sharder.folder.recipe import FileType, Reading, Selection
from sharder.safe_text import get_logger
from sharder.sources import kinds, listing
from sharder.sources.listing import Repository
from sharder.sources.settings import choose_split
from sharder.units import some

log = get_logger(__name__)

Config = Mapping[str, object]

# What a config may set without changing which text is read: any value, or one of these.
_CHOOSING_KEYS = ("config_name", "data_files", "data_dir", "default")
_HARMLESS_KEYS = ("description", "version", "features", "batch_size", "chunksize", "block_size", "use_threads")
_SEPARATORS = (",", ";", "\t", "|")  # which are recognised from the file
_HARMLESS_VALUES = {"sep": _SEPARATORS, "delimiter": _SEPARATORS, "encoding": ("utf-8", "utf8")}
_FRONT_MATTER = re.compile(r"\s*---[\r\n]+(.*?)[\r\n]+---[ \t]*(?:[\r\n]|$)", re.DOTALL)
_TYPES_BY_PREFERENCE: tuple[FileType, ...] = ("parquet", "arrow", "jsonl", "csv", "text", "tsv")
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl|parquet)")  # which describes the other files


def selected_files(
    repository: Repository, selection: Selection, reading: Reading, way_around: str
) -> tuple[list[str], list[str]]:
    """In the order in which `datasets` would read them, each once; and those that it alone would read by lines.

    `way_around` says how to do without the card.
    """
    if selection.data_files:
        paths = _matching_all(repository, "", selection.data_files, each_must_match=True)
        return paths, _whole_text_files(paths, reading)
    config = _choose_config(repository, selection.config, way_around)
    if unapplied := [f"{key}={value!r:.80}" for key, value in config.items() if not _is_honoured(key, value, reading)]:
        raise SharderError(
            f"The card of {repository.name} sets {some(unapplied)} for the config {config['config_name']!r}, which "
            f"sharder does not apply. To read it all the same, {way_around}, and say what is meant with --where, "
            "--column or --lines."
        )
    folder = _inside(repository, str(config.get("data_dir") or "."))
    splits = _patterns_by_split(repository, folder, config)
    if not splits:
        return [], []
    split = choose_split(repository.name, list(splits), selection)
    paths = _matching_all(repository, folder, splits[split], each_must_match=False)
    if not reading.file_type:
        paths = _of_the_main_type(paths)
    return paths, [] if config.get("sample_by") == "document" else _whole_text_files(paths, reading)


def _whole_text_files(paths: list[str], reading: Reading) -> list[str]:
    if reading.lines or reading.separator or reading.file_type:
        return []
    return [path for path in paths if kinds.unpacked_name(path).lower().endswith(".txt")]


def _is_honoured(key: str, value: object, reading: Reading) -> bool:
    if value is None or key in _CHOOSING_KEYS or key in _HARMLESS_KEYS:
        return True
    if key == "sample_by":
        return value == "document" or (value == "line" and reading.lines)
    return str(value).lower() in _HARMLESS_VALUES.get(key, ())


def _choose_config(repository: Repository, wanted: str | None, way_around: str) -> Config:
    top_files = repository.files_in("", recursive=False)
    card = _read_card(repository, top_files)
    listed = _dicts_in(card.get("configs"))
    if not all("config_name" in each for each in listed):
        raise SharderError(
            f"The card of {repository.name} has a config without a name. To do without it, {way_around}."
        )
    if not listed and (script := f"{posixpath.basename(repository.name)}.py") in top_files:
        raise SharderError(
            f"{repository.name} is loaded by {script}, which sharder does not run. Instead, {way_around}."
        )
    configs = {str(each["config_name"]): each for each in listed or [{"config_name": "default"}]}
    name = wanted or _default_config(configs, card)
    if name not in configs:
        problem = f"has no config {wanted!r}" if wanted else "has several configs"
        raise SharderError(f"{repository.name} {problem}. Choose one with --config: {some(configs, 200)}.")
    return configs[name]


def _default_config(configs: Mapping[str, Config], card: Config) -> str | None:
    """The only one, or the only one that is marked as the default, or the only one that the card describes."""
    marked = [name for name, config in configs.items() if name == "default" or config.get("default")]
    described = [str(each.get("config_name", "default")) for each in _dicts_in(card.get("dataset_info"))]
    for names in (list(configs), marked, described):
        if len(names) == 1:
            return names[0]
    return None


def _dicts_in(value: object) -> list[Config]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _read_card(repository: Repository, top_files: list[str]) -> dict[str, object]:
    card: dict[str, object] = {}
    try:
        if "README.md" in top_files:
            text = repository.read("README.md").decode("utf-8-sig", "replace")
            if front_matter := _FRONT_MATTER.match(text):
                card |= yaml.safe_load(front_matter[1]) or {}
        if ".huggingface.yaml" in top_files:
            card |= yaml.safe_load(repository.read(".huggingface.yaml")) or {}
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise SharderError(f"The card of {repository.name} is not valid ({error}). Name the files instead.") from error
    return card


def _patterns_by_split(repository: Repository, folder: str, config: Config) -> dict[str, list[str]]:
    try:
        if config.get("data_files") is None:
            return listing.usual_patterns(repository, folder)
        return dict(sanitize_patterns(config["data_files"]))
    except (ValueError, TypeError) as error:
        raise SharderError(f"`datasets` cannot list {repository.name} ({error}). Name the files instead.") from error


def _matching_all(repository: Repository, folder: str, patterns: Sequence[str], each_must_match: bool) -> list[str]:
    """Of the globs that `datasets` tries for a split, most match nothing. A plain name must always exist."""
    paths: list[str] = []
    for pattern in patterns:
        found = listing.matching(repository, folder, _inside(repository, pattern))
        if not found and (each_must_match or not glob.has_magic(pattern)):
            raise SharderError(f"No file of {repository.name} matches {pattern}. Check that path within it.")
        paths += found
    return list(dict.fromkeys(paths))


def _inside(repository: Repository, path: str) -> str:
    normal = posixpath.normpath(path)
    if "://" in path or "::" in path or normal.startswith(("/", "../")):
        raise SharderError(f"{path} lies outside {repository.name}. Download those files, and build from the copies.")
    return "" if normal == "." else normal


def _of_the_main_type(paths: list[str]) -> list[str]:
    """`datasets` reads one type of file, the commonest, and no Markdown. Unknown types are left to be warned of."""

    def is_read_with(path: str, main: str) -> bool:
        found = kinds.file_type(path)
        return found in (main, None) or {found, main} == {"csv", "tsv"}

    counted = [path for path in paths if not path.lower().endswith(".md") and not _METADATA.fullmatch(path)]
    counts = Counter(kinds.file_type(path) for path in counted)
    main = max(_TYPES_BY_PREFERENCE, key=counts.__getitem__)
    if not counts[main]:
        return paths
    others = {path for path in paths if not is_read_with(path, main) or path.lower().endswith(".md")}
    if others:
        log.warning("The data set's files are %s, so these are passed over: %s.", main, some(sorted(others)))
    return [path for path in paths if path not in others]
