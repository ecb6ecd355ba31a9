"""Hub data sets: pinning a revision and listing its files."""

from contextlib import closing
from dataclasses import dataclass
from urllib.parse import quote

from sharder.errors import SharderError
from sharder.recipe import Selection, Source, SourceFile
from sharder.sources.http import Client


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


def list_files(client: Client, repo: str, commit: str, folder: str, recursive: bool = True) -> dict[str, int]:
    """Each file's size, by path."""
    url = f"{client.endpoint}/api/datasets/{repo}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
    pages = client.pages(f"{url}?recursive={str(recursive).lower()}", f"{repo}/{folder}")
    return {entry["path"]: entry["size"] for page in pages for entry in page if entry["type"] == "file"}


def resolve(wanted: Source, is_preset: bool) -> Source:
    """The source with its revision pinned and its files listed."""
    with closing(Client.from_environment()) as client:
        return _preset_source(client, wanted.root, wanted.selection)


def _preset_source(client: Client, repo: str, selection: Selection) -> Source:
    """A preset's folder is known, which saves the half minute that `datasets` takes to list all of FineWeb."""
    commit = pin(client, repo, selection.revision)
    folder = selection.data_files[0].removesuffix("/**")
    sizes = list_files(client, repo, commit, folder)
    files = tuple(SourceFile(path, sizes[path]) for path in sorted(sizes) if path.endswith(".parquet"))
    if not files:
        raise SharderError(f"{repo} has no Parquet files in {folder} at {commit[:10]}. Check --size and --revision.")
    return Source("hub", repo, commit, selection, files)
