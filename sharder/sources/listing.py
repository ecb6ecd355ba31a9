"""Matching `datasets`' patterns against a listing of ours.

Left to list the Hub itself, `datasets` would follow a mirror's links to another host, and have other retries and
messages. So it is shown a file system that has only names, and it makes no request.
"""

import posixpath
from typing import Protocol

import fsspec
from datasets import DownloadConfig
from datasets.data_files import get_data_patterns, resolve_pattern

from sharder.errors import SharderError

_PROTOCOL = "sharderlisting"
_ROOT = "root"


class Repository(Protocol):
    """The files of a data set, on the Hub or in a folder. Paths have forward slashes, and its top folder is ""."""

    @property
    def name(self) -> str: ...

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        """None at all if there is no such folder."""

    def read(self, path: str) -> bytes: ...


def matching(repository: Repository, folder: str, pattern: str) -> list[str]:
    """The files that a pattern within that folder stands for, as `datasets` selects and sorts them."""
    try:
        urls = resolve_pattern(pattern, _url_of(folder), download_config=_config_for(repository))
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise SharderError(f"{pattern} is no valid pattern for {repository.name} ({error}). Correct it.") from error
    return [_path_of(url) for url in urls]


def usual_patterns(repository: Repository, folder: str) -> dict[str, list[str]]:
    """By split, for a folder whose card lists no files. `datasets` goes by the names of its files."""
    try:
        found = get_data_patterns(_url_of(folder), download_config=_config_for(repository))
    except FileNotFoundError:
        return {}
    return {str(split): list(patterns) for split, patterns in found.items()}


def _url_of(folder: str) -> str:
    return f"{_PROTOCOL}://{posixpath.join(_ROOT, folder)}".rstrip("/")


def _path_of(url: str) -> str:
    return url.removeprefix(f"{_PROTOCOL}://").removeprefix(_ROOT).removeprefix("/").rstrip("/")


def _config_for(repository: Repository) -> DownloadConfig:
    return DownloadConfig(storage_options={_PROTOCOL: {"repository": repository}})


def _entry(path: str) -> dict[str, object]:
    return {"name": f"{_ROOT}/{path}", "type": "file", "size": 0}


class _NamesOnly(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """As much of a file system as `glob` needs."""

    protocol = _PROTOCOL
    cachable = False

    def __init__(self, repository: Repository, **options: object) -> None:
        super().__init__(**options)
        self._repository = repository

    def info(self, path: str, **_: object) -> dict[str, object]:
        if not self.exists(path):
            raise FileNotFoundError(path)
        return _entry(_path_of(path))

    def exists(self, path: str, **_: object) -> bool:
        """The base class would take a failed request for a missing file."""
        name = _path_of(path)
        return name in self._repository.files_in(posixpath.dirname(name), recursive=False)

    def find(self, path: str, maxdepth: int | None = None, **_: object) -> dict[str, dict[str, object]]:
        paths = self._repository.files_in(_path_of(path), recursive=maxdepth != 1)
        return {f"{_ROOT}/{each}": _entry(each) for each in paths}


fsspec.register_implementation(_PROTOCOL, _NamesOnly, clobber=True)
