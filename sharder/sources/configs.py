"""Which files a data set's config, split or --data-files stand for. `datasets` decides, and reads no data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import datasets
from datasets.data_files import resolve_pattern

from sharder.errors import SharderError
from sharder.folder.recipe import Selection
from sharder.sources.declared import choose_split
from sharder.units import some

# A card's config may set these without changing which text is read. A table's separator is recognised from the file.
_HARMLESS_PARAMETERS = {
    *("name", "version", "description", "data_dir", "data_files", "features"),
    *("batch_size", "chunksize", "block_size", "use_threads", "sep", "delimiter"),
}


def files_of_card(folder: Path, selection: Selection) -> list[Path]:
    """Of a local folder, in the order in which `datasets` would read them, each once."""
    with _explaining_failures(str(folder), "Correct its README.md, or name the files."):
        names = _of_split(str(folder.resolve()), None, selection, "name its files instead of the folder")
    if remote := [name for name in names if "://" in name]:
        raise SharderError(f"The card of {folder} points at {remote[0]}. Download the files, and name them.")
    inside = folder.resolve()
    paths = [Path(name) for name in dict.fromkeys(names)]
    return [folder / path.relative_to(inside) if path.is_relative_to(inside) else path for path in paths]


def selected_paths(endpoint: str, repo: str, commit: str, selection: Selection) -> list[str]:
    """Of a Hub data set, likewise."""
    advice = "Name the files with --data-files, or log in with `hf auth login` if it is gated."
    with _explaining_failures(repo, advice), _using(endpoint):
        if selection.data_files:
            urls = [url for pattern in selection.data_files for url in _matching(repo, commit, pattern)]
        else:
            urls = _of_split(repo, commit, selection, "name its files with --data-files")
    found = [re.fullmatch(rf"hf://datasets/[^@]+@{commit}/(.+)", url) for url in urls]
    if not all(found):
        raise SharderError(f"{repo} points at files outside its repository. Download them, and build from the copies.")
    return list(dict.fromkeys(match[1] for match in found if match))


@contextmanager
def _explaining_failures(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except SharderError:
        raise
    except Exception as error:  # it raises many kinds, of no common base
        raise SharderError(f"`datasets` cannot list {name} ({type(error).__name__}: {error}). {advice}") from error


@contextmanager
def _using(endpoint: str) -> Iterator[None]:
    """Left to itself, `datasets` reads HF_ENDPOINT only at import, and calls two more hosts."""
    settings = {"HF_ENDPOINT": endpoint, "USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
    before = {name: getattr(datasets.config, name, None) for name in settings}
    vars(datasets.config).update(settings)
    try:
        yield
    finally:
        vars(datasets.config).update(before)


def _matching(repo: str, commit: str, pattern: str) -> list[str]:
    try:
        if "://" not in pattern and not pattern.startswith("/"):
            return list(resolve_pattern(pattern, f"hf://datasets/{repo}@{commit}"))
    except FileNotFoundError:
        pass
    raise SharderError(f"No file of {repo} matches {pattern}. Give --data-files a path within the repository.")


def _of_split(name: str, commit: str | None, selection: Selection, way_around: str) -> list[str]:
    try:
        config = datasets.load_dataset_builder(name, selection.config, revision=commit).config
    except ValueError:
        configs = datasets.get_dataset_config_names(name, revision=commit)
        if selection.config in configs or (selection.config is None and len(configs) < 2):
            raise
        problem = f"has no config {selection.config!r}" if selection.config else "has several configs"
        raise SharderError(f"{name} {problem}. Choose one with --config: {some(configs, 200)}.") from None
    if parameters := _parameters_that_matter(config):
        raise SharderError(
            f"The card of {name} sets {some(parameters)} for the config {config.name!r}, which sharder does not apply. "
            f"To read it all the same, {way_around}, and say what is meant with --where, --column or --lines."
        )
    return list(config.data_files[choose_split(name, list(config.data_files), selection)])


def _parameters_that_matter(config: "datasets.BuilderConfig") -> list[str]:
    usual = type(config)()
    names = [field.name for field in fields(config) if field.name not in _HARMLESS_PARAMETERS]
    return [f"{name}={getattr(config, name)!r:.80}" for name in names if getattr(config, name) != getattr(usual, name)]
