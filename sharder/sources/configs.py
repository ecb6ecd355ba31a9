"""Which files a Hub data set's config, split or --data-files stand for. `datasets` decides, and reads no data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
from datasets.data_files import resolve_pattern

from sharder.errors import SharderError
from sharder.folder.recipe import Selection
from sharder.units import some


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


def selected_paths(endpoint: str, repo: str, commit: str, selection: Selection) -> list[str]:
    """In the order in which `datasets` would read them, each once."""
    try:
        with _using(endpoint):
            if selection.data_files:
                urls = [url for pattern in selection.data_files for url in _matching(repo, commit, pattern)]
            else:
                urls = _of_split(repo, commit, selection)
    except SharderError:
        raise
    except Exception as error:  # it raises many kinds, of no common base
        raise SharderError(
            f"`datasets` cannot list {repo} ({type(error).__name__}: {error}). Name the files with --data-files, "
            "or log in with `hf auth login` if it is gated."
        ) from error
    found = [re.fullmatch(rf"hf://datasets/[^@]+@{commit}/(.+)", url) for url in urls]
    if not all(found):
        raise SharderError(f"{repo} points at files outside its repository. Download them, and build from the copies.")
    return list(dict.fromkeys(match[1] for match in found if match))


def _matching(repo: str, commit: str, pattern: str) -> list[str]:
    try:
        if "://" not in pattern and not pattern.startswith("/"):
            return list(resolve_pattern(pattern, f"hf://datasets/{repo}@{commit}"))
    except FileNotFoundError:
        pass
    raise SharderError(f"No file of {repo} matches {pattern}. Give --data-files a path within the repository.")


def _of_split(repo: str, commit: str, selection: Selection) -> list[str]:
    try:
        splits = datasets.load_dataset_builder(repo, selection.config, revision=commit).config.data_files
    except ValueError:
        configs = datasets.get_dataset_config_names(repo, revision=commit)
        if selection.config in configs or (selection.config is None and len(configs) < 2):
            raise
        problem = f"has no config {selection.config!r}" if selection.config else "has several configs"
        raise SharderError(f"{repo} {problem}. Choose one with --config: {some(configs, 200)}.") from None
    split = selection.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise SharderError(f"{repo} has no split {split!r}. Choose one with --source-split: {some(splits, 200)}.")
    return list(splits[split])
