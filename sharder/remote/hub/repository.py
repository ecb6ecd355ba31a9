"""A Hub data set at one commit: its listings and its small files."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Self
from urllib.parse import quote, urlsplit

from sharder.errors import SharderError
from sharder.folder.recipe import Source, SourceFile
from sharder.remote.checksum import SHA256, is_sha256
from sharder.remote.hub.connection import NETWORK_ERRORS, Connection, HubEnvironment, host_of
from sharder.remote.hub.downloads import Downloads
from sharder.remote.hub.refusals import MissingError
from sharder.remote.ranges import RemoteFile
from sharder.remote.retry import TransientError

XET = "xet:"  # how the version of a file begins that is listed by its Xet hash


class HubRepository:
    """A listing.Repository. Each folder is listed at most once."""

    def __init__(self, downloads: Downloads, name: str, commit: str) -> None:
        self.name = name
        self.commit = commit
        self.files: dict[str, SourceFile] = {}  # those listed so far, as a recipe records them
        self.versions: dict[str, str] = {}  # for each of those, a text that changes whenever the file's bytes do
        self._downloads = downloads
        self._listed: dict[tuple[str, bool], list[str]] = {}

    @classmethod
    def pin(cls, downloads: Downloads, name: str, revision: str | None) -> Self:
        """At the commit that a branch or tag points at now."""
        endpoint = downloads.connection.settings.endpoint
        url = f"{endpoint}/api/datasets/{name}/revision/{quote(revision or 'main', safe='')}?expand=sha"
        answer = next(_pages(downloads.connection, url, f"The data set {name}"))
        if not isinstance(answer, dict) or not isinstance(answer.get("sha"), str):
            raise SharderError(
                f"{host_of(endpoint)} gave no commit for {name}. Check that HF_ENDPOINT is a Hub mirror."
            )
        return cls(downloads, name, answer["sha"])

    def files_in(self, folder: str, recursive: bool) -> list[str]:
        # A recursive listing of a folder at or above this one has the answer already.
        for (listed_folder, was_recursive), paths in self._listed.items():
            if was_recursive and (not listed_folder or f"{folder}/".startswith(f"{listed_folder}/")):
                prefix = f"{folder}/" if folder else ""
                inside = [path for path in paths if path.startswith(prefix)]
                return inside if recursive else [path for path in inside if "/" not in path[len(prefix) :]]
        if (folder, recursive) not in self._listed:
            self._listed[folder, recursive] = self._list(folder, recursive)
        return self._listed[folder, recursive]

    def _list(self, folder: str, recursive: bool) -> list[str]:
        connection = self._downloads.connection
        url = f"{connection.settings.endpoint}/api/datasets/{self.name}/tree/{self.commit}/{quote(folder, safe='')}"
        entries: dict[str, dict[str, Any]] = {}
        try:
            for page in _pages(connection, f"{url.rstrip('/')}?recursive={str(recursive).lower()}", self.name):
                if not isinstance(page, list):
                    raise SharderError(f"{host_of(url)} gave no listing of {self.name}. Check HF_ENDPOINT.")
                entries |= {entry["path"]: entry for entry in page if entry["type"] == "file"}
        except MissingError:
            if entries or not folder:  # only a folder's first page can say that there is no such folder
                raise
        self.versions |= {path: _version_of(entry, self.commit) for path, entry in entries.items()}
        self.files |= {path: _source_file(path, entry["size"], self.versions[path]) for path, entry in entries.items()}
        return list(entries)

    def open(self, file: SourceFile) -> RemoteFile:
        return self._downloads.open_file(Source("hub", self.name, self.commit), file)

    def read(self, path: str) -> bytes:
        """The bytes of a file, which must have been listed."""
        file = self.open(self.files[path])
        return file.read(0, file.size)


def is_private(name: str) -> bool:
    """Ask the Hub whether a data set is private."""
    with closing(Connection(HubEnvironment.read())) as connection:
        answer = next(_pages(connection, f"{connection.settings.endpoint}/api/datasets/{name}?expand=private", name))
    return isinstance(answer, dict) and bool(answer.get("private"))


def _version_of(entry: dict[str, Any], commit: str) -> str:
    """Return the best hash that the listing gives for a file, or the commit if it gives none.

    A large file has a SHA-256, or in a Xet V2 repository only a Xet hash. A small file has only git's hash. In a gated
    data set, a hash can be a row of stars.
    """
    if is_sha256(sha256 := str((entry.get("lfs") or {}).get("oid"))):
        return f"{SHA256}{sha256}"
    for kind, key in ((XET, "xetHash"), ("git:", "oid")):
        if re.fullmatch("[0-9a-f]{40,}", str(entry.get(key))):
            return f"{kind}{entry[key]}"
    return f"commit:{commit}"


def _source_file(path: str, size: int, version: str) -> SourceFile:
    """Keep only a SHA-256, against which a download is checked. A source needs no other hash: its commit pins it."""
    return SourceFile(path, size, version if version.startswith(SHA256) else "")


def _pages(connection: Connection, first_url: str, subject: str) -> Iterator[object]:
    """The JSON of each page. A mirror's link to the next may name another host, so only its query is taken."""

    def fetch() -> tuple[object, str | None]:
        with connection.get(url, subject) as response:
            try:
                content = response.json()
            except (ValueError, *NETWORK_ERRORS):
                raise TransientError(host_of(url), "the answer was cut short, or was not JSON") from None
            connection.patience.note_answer(host_of(response.url))
            return content, response.links.get("next", {}).get("url")

    url = first_url
    while True:
        content, link = connection.patience.retrying(fetch)
        yield content
        if link is None:
            return
        url = urlsplit(first_url)._replace(query=urlsplit(link).query).geturl()
