"""The old way to open Hub files. Delete this module once its callers use `open_source_storage`."""

from sharder.folder.recipe import Source, SourceFile
from sharder.remote.hub.connection import HubEnvironment
from sharder.remote.hub.repository import HubStorage
from sharder.remote.storage import Fetching, File


class Downloads:
    def __init__(self, settings: HubEnvironment | None = None, fetching: Fetching = Fetching()) -> None:  # noqa: B008
        self._settings, self._fetching = settings, fetching
        self._opened: list[HubStorage] = []

    def storage(self, repo: str, revision: str | None, commit: str | None = None) -> HubStorage:
        self._opened.append(
            HubStorage(f"hf://datasets/{repo}", self._fetching, repo, revision, "", commit, self._settings)
        )
        return self._opened[-1]

    def open_file(self, source: Source, file: SourceFile) -> File:
        return self.storage(source.root, None, source.revision).open(file)

    def bytes_received(self) -> int:
        return sum(storage.bytes_received() for storage in self._opened)

    def close(self) -> None:
        for storage in self._opened:
            storage.close()
