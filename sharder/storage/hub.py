"""Reading a data set on the Hub at one commit: the user's settings, the requests, and the storage.

Any password is taken out of HF_ENDPOINT, so that no address that is printed or logged has one.
"""

import base64
import os
import re
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

import requests

from sharder.errors import UsageError
from sharder.storage.errors import (
    ExpiredAddressError,
    Failure,
    Kind,
    MissingError,
    StorageError,
    TransientError,
    classify_answer,
)
from sharder.storage.files import SHA256, DownloadOptions, File, is_sha256
from sharder.storage.http import DEFAULT_READ_SECONDS, REQUEST_ERRORS, HttpClient, HttpRangeStorage, host_of
from sharder.storage.interface import Entry
from sharder.storage.network import RemoteFile
from sharder.storage.retry import Service
from sharder.units import parse_count

_WITH_LOGIN = re.compile(r"(?P<scheme>https?://)(?P<login>.*)@(?P<rest>.*)", re.IGNORECASE)

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_QUOTA_USED_UP = re.compile(r"\br=0; *t=(\d+)")
_XET_TIMEOUT = "HF_XET_CLIENT_READ_TIMEOUT"

XET = "xet:"  # the prefix of the digest of a file that is listed by its Xet hash


def read_endpoint() -> tuple[str, str | None]:
    """Return HF_ENDPOINT without any password, and the Authorization header for its user and password."""
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if found := _WITH_LOGIN.fullmatch(endpoint):
        return found["scheme"] + found["rest"], f"Basic {base64.b64encode(unquote(found['login']).encode()).decode()}"
    return endpoint, None


@dataclass(frozen=True)
class HubEnvironment:
    """The settings in huggingface_hub's environment variables. That library reads them only once, at import."""

    endpoint: str
    token: str | None = field(default=None, repr=False)
    login: str | None = field(default=None, repr=False)  # for a mirror that has a password, and no use for a token
    read_seconds: float = DEFAULT_READ_SECONDS  # between bytes
    is_offline: bool = False
    withholds_token: bool = False

    @classmethod
    def read(cls) -> Self:
        from huggingface_hub import get_token

        endpoint, login = read_endpoint()
        if not re.match(r"https?://[^/]", endpoint, re.IGNORECASE):
            raise UsageError("HF_ENDPOINT must be an address that begins with https:// or http://.")
        timeout = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or str(DEFAULT_READ_SECONDS)
        try:
            token = get_token()
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"The file with the Hub token cannot be read ({type(error).__name__}). Run `hf auth login`, or set "
                "HF_TOKEN."
            ) from None
        if token and not (token.isascii() and token.isprintable()):
            raise UsageError("The Hub token has a character that no token has. Copy it into HF_TOKEN again.")
        withholds_token = _is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")
        return cls(
            endpoint=endpoint,
            token=None if withholds_token else token,
            login=login,
            read_seconds=parse_count(timeout, "HF_HUB_DOWNLOAD_TIMEOUT", least=1),
            is_offline=_is_set("HF_HUB_OFFLINE"),
            withholds_token=withholds_token,
        )

    def refuse_if_offline(self) -> None:
        if self.is_offline:
            raise StorageError(f"HF_HUB_OFFLINE is set, and this needs {self.endpoint}. Unset it.")

    @property
    def authorization(self) -> str | None:
        return self.login or (self.token and f"Bearer {self.token}")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


@contextmanager
def allowing_slow_uploads() -> Iterator[None]:
    """Raise the timeout of the Hub's Xet client, unless the user has set it. The client reads it once, when it starts.

    The timeout also runs while a block of 64 MB is being sent, and the client begins with two blocks at once. So its
    own five minutes need 3.6 Mbit/s, and twenty minutes need 0.9 Mbit/s.
    """
    is_given = _XET_TIMEOUT in os.environ
    os.environ.setdefault(_XET_TIMEOUT, "1200s")
    try:
        yield
    finally:
        if not is_given:
            os.environ.pop(_XET_TIMEOUT, None)


class HubStorage(HttpRangeStorage):
    """A data set on the Hub, or a folder in one. Each folder is listed at most once for each commit."""

    def __init__(
        self,
        url: str,
        download_options: DownloadOptions,
        repo: str,
        revision: str | None = None,
        folder: str = "",
        commit: str | None = None,
        settings: HubEnvironment | None = None,
    ) -> None:
        """Without a `commit`, the storage is pinned to the newest commit of `revision` when it is first used."""
        self.client = HubClient(settings or HubEnvironment.read(), download_options)
        super().__init__(url, download_options, self.client)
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
    with closing(HubClient(HubEnvironment.read(), DownloadOptions())) as client:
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


class HubClient(HttpClient):
    """Makes requests to the Hub. The token goes to the endpoint alone, and never to a host that it redirects to."""

    def __init__(self, settings: HubEnvironment, download_options: DownloadOptions) -> None:
        service = Service("the Hub", host_of(settings.endpoint), "the network, any proxy and HF_ENDPOINT")
        super().__init__(service, download_options, settings.read_seconds)
        self.settings = settings

    def pages(self, path: str, subject: str) -> Iterator[object]:
        """Yield the JSON of each page of an answer of the API. `path` follows /api/datasets/."""

        def fetch() -> tuple[object, str | None]:
            with self.get(url, subject) as response:
                try:
                    content = response.json()
                except (ValueError, *REQUEST_ERRORS):
                    raise TransientError(host_of(url), "the answer was cut short, or was not JSON") from None
                self.retry.note_answer(host_of(response.url))
                return content, response.links.get("next", {}).get("url")

        url = f"{self.settings.endpoint}/api/datasets/{path}"
        while True:
            content, link = self.retry.run(fetch)
            yield content
            if link is None:
                return
            url = urlsplit(url)._replace(query=urlsplit(link).query).geturl()  # a mirror's link may name another host

    def locate(self, url: str, subject: str) -> tuple[str, str]:
        """Return the signed address of a file's bytes, and the hash that the Hub gives for the file, if any.

        The request has no Range, because the address would then be signed for that range only.
        """
        response, address = self._follow("HEAD", url, subject, {}, self._is_on_a_hub)
        return address, response.headers.get("X-Linked-Etag", "").removeprefix("W/").strip('"')

    def denial_of(self, path: str) -> Failure | None:
        """Request that path of the API once, and return the failure if the Hub denies access to it."""
        with suppress(TransientError), self._send("GET", f"{self.settings.endpoint}/api/datasets/{path}", {}) as answer:
            failure = classify_answer(answer.status_code, answer.headers)
            if failure.kind is Kind.DENIED:
                return failure
        return None

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        self.settings.refuse_if_offline()
        if (authorization := self.settings.authorization) and self._is_endpoint(request.url or ""):
            request.headers["Authorization"] = authorization
        return request

    def _is_endpoint(self, url: str) -> bool:
        return urlsplit(url.lower())[:2] == urlsplit(self.settings.endpoint.lower())[:2]

    def _is_on_a_hub(self, url: str) -> bool:
        """Return whether an address is on a Hub, and not on a file server. A mirror may redirect to the real Hub."""
        return self._is_endpoint(url) or bool(re.search("/resolve/|^/api/", urlsplit(url).path))

    def _explain(self, failure: Failure, response: requests.Response, subject: str) -> Exception:
        url, settings = response.url, self.settings
        if failure.status == 401 and self._is_endpoint(url) and self._has_another_token(response):
            return TransientError(host_of(url), "the token had expired")
        if failure.status != 402 and not self._is_on_a_hub(url):
            return ExpiredAddressError(host_of(url), failure.reason)
        said = f' The Hub says: "{failure.message}"' if failure.message else ""
        if failure.is_missing_file:
            return MissingError(f"{subject} was not found at {settings.endpoint}. Check the name.{said}")
        if settings.withholds_token and failure.status in (401, 403):
            said += " No token was sent, because HF_HUB_DISABLE_IMPLICIT_TOKEN is set."
        other_hub = None if self._is_endpoint(url) else host_of(url)
        return StorageError(
            _cause_and_advice(failure, subject, settings.endpoint, bool(settings.token), other_hub) + said
        )

    def _pause_as_asked(self, response: requests.Response) -> None:
        # RateLimit is on every answer, and names a time to wait only once none of the quota is left.
        if quota := _QUOTA_USED_UP.search(response.headers.get("RateLimit", "")):
            advice = "" if self.settings.token else f" {LOG_IN}, for a higher one."
            self.retry.pause(int(quota[1]), "The Hub's request limit is reached", advice)
        else:
            super()._pause_as_asked(response)

    def _has_another_token(self, refused: requests.Response) -> bool:
        """Read the token again, and return whether it is new. Some last only an hour, and are then renewed."""
        if token := HubEnvironment.read().token:
            self.settings = replace(self.settings, token=token)
        return self.settings.authorization != refused.request.headers.get("Authorization")


def _cause_and_advice(failure: Failure, subject: str, endpoint: str, has_token: bool, other_hub: str | None) -> str:
    """Explain a refusal. `other_hub` is set if a mirror has redirected to another Hub, which got no token."""
    status, code = failure.status, failure.code
    is_about_access = status == 401 or code in ("GatedRepo", "RepoNotFound")
    if other_hub and has_token and is_about_access:
        return (
            f"{subject} was refused: {endpoint} redirected to {other_hub}. Your token goes to HF_ENDPOINT "
            f"alone, so the redirect dropped it. If you trust {other_hub}, make that the HF_ENDPOINT."
        )
    if code == "GatedRepo":
        return f"{subject} is gated. Accept its terms on its page at {endpoint}. {LOG_IN}."
    if code == "RevisionNotFound":
        return f"{subject} has no such revision. Check --revision, or what follows the @, against its branches."
    if code == "RepoNotFound" or (status == 401 and not has_token):
        return (
            f"{subject} was not found at {endpoint}, or is private. Check the name. "
            f"If it is private: {LOG_IN} to a token that can read it."
        )
    if status == 401:
        return f"{subject} cannot be read: the Hub refused your token. {LOG_IN} to a valid one, or unset it."
    if status == 402:
        return f"{subject} cannot be read: the Hub will send no more (402). Run the same command again once it will."
    if status == 403:
        return f"{subject} cannot be read: the Hub refused it (403). Look at its page, and at what your token may read."
    return f"{subject} cannot be read: {endpoint} answered {status}. Check HF_ENDPOINT, and try again."
