"""Reading a data set on the Hub, at one commit."""

import re
import threading
from collections import defaultdict
from collections.abc import Hashable
from contextlib import closing
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import requests

from sharder.remote.checksum import SHA256, is_sha256
from sharder.remote.failures import ExpiredAddressError, MissingError, StorageError
from sharder.remote.http import HttpStorage, host_of
from sharder.remote.hub.connection import HubClient, HubEnvironment
from sharder.remote.ranges import RemoteFile
from sharder.remote.remote import Entry
from sharder.remote.storage import Fetching, File

XET = "xet:"  # the prefix of the digest of a file that is listed by its Xet hash


class HubStorage(HttpStorage):
    """A data set on the Hub, or a folder in one. Each folder is listed at most once for each commit."""

    def __init__(
        self,
        url: str,
        fetching: Fetching,
        repo: str,
        revision: str | None = None,
        folder: str = "",
        commit: str | None = None,
        settings: HubEnvironment | None = None,
    ) -> None:
        """Without a `commit`, the storage is pinned to the newest commit of `revision` when it is first used."""
        self.client = HubClient(settings or HubEnvironment.read(), fetching)
        super().__init__(url, fetching, self.client)
        self.repo, self._revision, self._folder, self._commit = repo, revision, folder, commit
        self._prefix = f"{folder}/" if folder else ""
        self._listed: dict[tuple[str, str, bool], dict[str, Entry]] = {}  # by commit, folder, and whether recursive
        # Resolving a file counts against the Hub's quota, so its signed address is kept until it expires.
        self._signed: dict[str, str] = {}
        self._signing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def _more_arguments(self) -> tuple[Hashable, ...]:
        return self.repo, self._revision, self._folder, self.commit, self.client.settings

    @property
    def commit(self) -> str:
        if self._commit is None:
            self._commit = self._newest_commit()
        return self._commit

    def refresh(self) -> None:
        if (commit := self._newest_commit()) != self._commit:
            listed = {(commit, "", True): self._list(commit, "", recursive=True)}
            self._listed, self._commit = listed, commit

    def _newest_commit(self) -> str:
        path = f"{self.repo}/revision/{quote(self._revision or 'main', safe='')}?expand=sha"
        answer = next(self.client.pages(path, f"The data set {self.repo}"))
        if not isinstance(answer, dict) or not isinstance(commit := answer.get("sha"), str):
            host = host_of(self.client.settings.endpoint)
            raise StorageError(f"{host} gave no commit for {self.repo}. Check that HF_ENDPOINT is a Hub mirror.")
        return commit

    def listing(self, folder: str = "", recursive: bool = True) -> list[Entry]:
        prefix = f"{folder}/" if folder else ""
        entries = self._entries_around(folder, recursive)
        names = (name for name in entries if name.startswith(prefix) and (recursive or "/" not in name[len(prefix) :]))
        return [entries[name] for name in sorted(names)]

    def find(self, name: str) -> Entry | None:
        """Look the file up in a listing of the whole storage, so that finding many files takes no more requests."""
        return self._entries_around("", recursive=True).get(name)

    def _entries_around(self, folder: str, recursive: bool) -> dict[str, Entry]:
        """Return a listing, by name, that includes those files. It may be an earlier listing of a folder above."""
        commit, listed = self.commit, self._listed
        parts = folder.split("/")
        for above in ("/".join(parts[:depth]) for depth in range(len(parts) + 1)):
            if (commit, above, True) in listed:
                return listed[commit, above, True]
        if (commit, folder, recursive) not in listed:
            listed[commit, folder, recursive] = self._list(commit, folder, recursive)
        return listed[commit, folder, recursive]

    def _list(self, commit: str, folder: str, recursive: bool) -> dict[str, Entry]:
        in_repo = (self._prefix + folder).rstrip("/")
        path = f"{self.repo}/tree/{commit}/{quote(in_repo, safe='')}".rstrip("/")
        entries: dict[str, Entry] = {}
        try:
            for page in self.client.pages(f"{path}?recursive={str(recursive).lower()}", self.repo):
                if not isinstance(page, list):
                    host = host_of(self.client.settings.endpoint)
                    raise StorageError(f"{host} gave no listing of {self.repo}. Check HF_ENDPOINT.")
                for each in page:
                    if each["type"] == "file":
                        name = each["path"].removeprefix(self._prefix)
                        entries[name] = Entry(name, each["size"], _digest_of(each, commit))
        except MissingError:
            if entries or not in_repo:  # only a folder's first page can say that there is no such folder
                raise
        return entries

    def open(self, entry: Entry) -> File:
        path = self._prefix + entry.path
        url = f"{self.client.settings.endpoint}/datasets/{self.repo}/resolve/{self.commit}/{quote(path)}"
        sha256 = entry.digest.removeprefix(SHA256) if entry.digest.startswith(SHA256) else None
        return RemoteFile(f"{self.repo}/{path}", url, entry.size, self, sha256=sha256)

    def _get(self, file: RemoteFile, headers: dict[str, str]) -> requests.Response:
        address = self._signed_address(file)
        try:
            return self.client.get(address, file.name, headers)
        except ExpiredAddressError:
            with self._signing[file.url]:
                if self._signed.get(file.url) == address:  # another thread may have got a new one already
                    del self._signed[file.url]
            raise

    def _signed_address(self, file: RemoteFile) -> str:
        with self._signing[file.url]:
            if file.url not in self._signed:
                address, sha256 = self.client.locate(file.url, file.name)
                if file.sha256 and is_sha256(sha256) and sha256 != file.sha256:
                    raise StorageError(
                        f"{host_of(file.url)} offers {file.name} with another SHA-256 than it has listed for that "
                        "commit. If HF_ENDPOINT is a mirror, it is out of date: use another."
                    )
                self._signed[file.url] = address
            return self._signed[file.url]


def as_source_file(entry: Entry) -> Entry:
    """Return what a recipe records of a Hub file. The commit pins it, so the only digest that is kept is a SHA-256."""
    return entry if entry.digest.startswith(SHA256) else replace(entry, digest="")


def is_private(repo: str) -> bool:
    """Ask the Hub whether a data set is private."""
    with closing(HubClient(HubEnvironment.read(), Fetching())) as client:
        answer = next(client.pages(f"{repo}?expand=private", repo))
    return isinstance(answer, dict) and bool(answer.get("private"))


def _digest_of(entry: dict[str, Any], commit: str) -> str:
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
