"""A Hub data set at one commit: its listings and its small files."""

from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import quote, urlsplit

from sharder.errors import SharderError
from sharder.folder.recipe import Source, SourceFile
from sharder.remote.checksum import SHA256, is_sha256
from sharder.remote.hub.connection import NETWORK_ERRORS, Connection, host_of
from sharder.remote.hub.downloads import Downloads
from sharder.remote.hub.refusals import MissingError
from sharder.remote.patience import TransientError
from sharder.remote.ranges import RemoteFile


class HubRepository:
    """A listing.Repository. Each folder is listed at most once."""

    def __init__(self, downloads: Downloads, name: str, commit: str) -> None:
        self.name = name
        self.commit = commit
        self.files: dict[str, SourceFile] = {}  # those listed so far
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
        files: dict[str, SourceFile] = {}
        try:
            for page in _pages(connection, f"{url.rstrip('/')}?recursive={str(recursive).lower()}", self.name):
                if not isinstance(page, list):
                    raise SharderError(f"{host_of(url)} gave no listing of {self.name}. Check HF_ENDPOINT.")
                files |= {entry["path"]: _listed_file(entry) for entry in page if entry["type"] == "file"}
        except MissingError:
            if files or not folder:  # only a folder's first page can say that there is no such folder
                raise
        self.files |= files
        return list(files)

    def open(self, file: SourceFile) -> RemoteFile:
        return self._downloads.open_file(Source("hub", self.name, self.commit), file)

    def read(self, path: str) -> bytes:
        """The bytes of a file, which must have been listed."""
        file = self.open(self.files[path])
        return file.read(0, file.size)


def _listed_file(entry: dict[str, Any]) -> SourceFile:
    """Only a large file comes with its SHA-256. Of a gated data set, that can be a row of stars."""
    sha256 = str((entry.get("lfs") or {}).get("oid"))
    return SourceFile(entry["path"], entry["size"], f"{SHA256}{sha256}" if is_sha256(sha256) else "")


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
