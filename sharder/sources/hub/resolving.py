"""Hub data sets: pinning a revision and listing its files."""

import logging
import posixpath
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote

from sharder.errors import SharderError
from sharder.folder.recipe import Reading, Source, SourceFile
from sharder.sources import kinds, patterns
from sharder.sources.hub.downloads import Client
from sharder.units import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubFile:
    client: Client
    url: str
    name: str
    size: int

    def depth(self) -> int:
        return self.client.depth()

    def read(self, start: int, end: int) -> bytes:
        return self.view(start, end).tobytes() if start < end else b""

    def view(self, start: int, end: int) -> memoryview:
        return memoryview(self.client.read(self.url, self.name, start, end, self.size))


def open_file(client: Client, source: Source, file: SourceFile) -> HubFile:
    url = f"{client.endpoint}/datasets/{source.root}/resolve/{source.revision}/{quote(file.path)}"
    return HubFile(client, url, f"{source.root}/{file.path}", file.size)


def pin(client: Client, repo: str, revision: str | None) -> str:
    """The commit that a branch or tag points at now."""
    url = f"{client.endpoint}/api/datasets/{repo}/revision/{quote(revision or 'main', safe='')}?expand=sha"
    answer = next(client.pages(url, f"The data set {repo}"))
    if not isinstance(answer, dict) or not isinstance(answer.get("sha"), str):
        raise SharderError(f"{client.endpoint} gave no commit for {repo}. Check that HF_ENDPOINT is a Hub mirror.")
    return str(answer["sha"])


def list_files(client: Client, repo: str, commit: str, folder: str, recursive: bool) -> dict[str, int]:
    """Each file's size, by path."""
    url = f"{client.endpoint}/api/datasets/{repo}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
    pages = client.pages(f"{url}?recursive={str(recursive).lower()}", f"{repo}/{folder}")
    return {entry["path"]: entry["size"] for page in pages for entry in page if entry["type"] == "file"}


def resolve(wanted: Source, reading: Reading, is_preset: bool = False) -> Source:
    """The source with its revision pinned and its files listed."""
    repo, selection = wanted.root, wanted.selection
    with closing(Client.from_environment()) as client:
        commit = pin(client, repo, selection.revision)
        if is_preset:  # its folder is known, which saves the half minute that `datasets` takes to list all of FineWeb
            sizes = list_files(client, repo, commit, selection.data_files[0].removesuffix("/**"), recursive=True)
            paths = [path for path in sorted(sizes) if path.endswith(".parquet")]
        else:
            from sharder.sources.configs import selected_paths

            paths = selected_paths(client.endpoint, repo, commit, selection)
            folders = {posixpath.dirname(path) for path in paths}
            sizes = list_files(client, repo, commit, posixpath.commonpath(list(folders) or [""]), len(folders) > 1)
    kept = [path for path in paths if not patterns.is_excluded(PurePosixPath(path), PurePosixPath(), selection.exclude)]
    if selection.exclude and len(kept) == len(paths):
        log.warning("--exclude %s leaves out no file that would be read.", some(selection.exclude))
    unread = [path for path in kept if not kinds.file_type(path, reading.file_type)]
    files = tuple(SourceFile(path, sizes[path]) for path in kept if kinds.file_type(path, reading.file_type))
    if not files:
        why = f"Passed over: {some(unread)}. {kinds.advice_for_unread(unread)}" if unread else "Check --exclude."
        raise SharderError(f"Nothing to read in {repo} at {commit[:10]}. {why}")
    if unread:
        log.warning(
            "Passed over files that sharder does not read: %s. %s", some(unread), kinds.advice_for_unread(unread)
        )
    return Source("hub", repo, commit, selection, files)
