"""Read a data set on the Hub at one commit, using the user's Hub settings.

Any password is removed from HF_ENDPOINT, so that no printed or logged URL contains a password.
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

XET = "xet:"  # An entry's digest starts with this prefix if the Hub lists the file by its Xet hash.


def read_endpoint() -> tuple[str, str | None]:
    """Return HF_ENDPOINT without its user name and password, and an Authorization header for them, if any."""
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if found := _WITH_LOGIN.fullmatch(endpoint):
        return found["scheme"] + found["rest"], f"Basic {base64.b64encode(unquote(found['login']).encode()).decode()}"
    return endpoint, None


@dataclass(frozen=True)
class HubEnvironment:
    """Hold the settings from huggingface_hub's environment variables.

    sharder reads the variables itself, because huggingface_hub reads them only once, when it is imported.
    """

    endpoint: str
    token: str | None = field(default=None, repr=False)
    # This Authorization header is for a mirror that needs a password instead of a token.
    login: str | None = field(default=None, repr=False)
    read_seconds: float = DEFAULT_READ_SECONDS  # This is the longest wait for the next byte of a response.
    is_offline: bool = False
    withholds_token: bool = False

    @classmethod
    def read(cls) -> Self:
        from huggingface_hub import get_token

        endpoint, login = read_endpoint()
        if not re.match(r"https?://[^/]", endpoint, re.IGNORECASE):
            raise UsageError("HF_ENDPOINT must be a URL that starts with https:// or http://.")
        timeout = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or str(DEFAULT_READ_SECONDS)
        try:
            token = get_token()
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Cannot read the file that contains the Hub token ({type(error).__name__}). Run `hf auth login`, or "
                "set HF_TOKEN."
            ) from None
        if token and not (token.isascii() and token.isprintable()):
            raise UsageError("The Hub token contains an invalid character. Copy the token into HF_TOKEN again.")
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
            raise StorageError(
                f"HF_HUB_OFFLINE is set, but sharder needs to connect to {self.endpoint}. Unset HF_HUB_OFFLINE."
            )

    @property
    def authorization(self) -> str | None:
        return self.login or (self.token and f"Bearer {self.token}")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


@contextmanager
def allowing_slow_uploads() -> Iterator[None]:
    """Increase the timeout of the Hub's Xet client during the `with` block, unless the user has set the timeout.

    The client reads the timeout once, when it starts. The timeout includes the time to send a block of 64 MB, and the
    client starts by sending two blocks at the same time. The default of five minutes therefore requires 3.6 Mbit/s,
    while twenty minutes require only 0.9 Mbit/s.
    """
    is_given = _XET_TIMEOUT in os.environ
    os.environ.setdefault(_XET_TIMEOUT, "1200s")
    try:
        yield
    finally:
        if not is_given:
            os.environ.pop(_XET_TIMEOUT, None)


class HubStorage(HttpRangeStorage):
    """Read a data set on the Hub, or a folder in a data set. Each folder is listed at most once per commit."""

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
        """Open the storage. Without `commit`, it stays at the commit of `revision` that is newest at first use."""
        self.client = HubClient(settings or HubEnvironment.read(), download_options)
        super().__init__(url, download_options, self.client)
        self.repo, self._revision, self._folder, self._commit = repo, revision, folder, commit
        self._prefix = f"{folder}/" if folder else ""
        # The listings are cached by (commit, folder, recursive).
        self._listed: dict[tuple[str, str, bool], dict[str, Entry]] = {}
        # Resolving a file counts against the Hub's request limit, so each signed URL is kept until it expires.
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
            raise StorageError(f"{host} returned no commit for {self.repo}. Check that HF_ENDPOINT is a Hub mirror.")
        return commit

    def listing(self, folder: str = "", recursive: bool = True) -> list[Entry]:
        prefix = f"{folder}/" if folder else ""
        entries = self._entries_around(folder, recursive)
        names = (name for name in entries if name.startswith(prefix) and (recursive or "/" not in name[len(prefix) :]))
        return [entries[name] for name in sorted(names)]

    def find(self, name: str) -> Entry | None:
        """Look up a file in a listing of the whole storage, so that finding many files needs no extra requests."""
        return self._entries_around("", recursive=True).get(name)

    def _entries_around(self, folder: str, recursive: bool) -> dict[str, Entry]:
        """Return entries by name that include the files in `folder`. Reuse a parent folder's listing if possible."""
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
                    raise StorageError(f"{host} returned no file list for {self.repo}. Check HF_ENDPOINT.")
                for each in page:
                    if each["type"] == "file":
                        name = each["path"].removeprefix(self._prefix)
                        entries[name] = Entry(name, each["size"], _digest_of(each, commit))
        except MissingError:
            # A 404 means that the folder is absent only if it is the response to the first page of a subfolder.
            if entries or not in_repo:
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
                if self._signed.get(file.url) == address:  # Another thread may already have a new URL.
                    del self._signed[file.url]
            raise

    def _signed_address(self, file: RemoteFile) -> str:
        """Return the signed URL of a file. Ask the Hub only if the URL is not cached."""
        with self._signing[file.url]:
            if file.url not in self._signed:
                address, sha256 = self.client.locate(file.url, file.name)
                if file.sha256 and is_sha256(sha256) and sha256 != file.sha256:
                    raise StorageError(
                        f"{host_of(file.url)} serves {file.name} with a different SHA-256 than it listed for the same "
                        "commit. If HF_ENDPOINT is a mirror, the mirror is out of date. Use another mirror."
                    )
                self._signed[file.url] = address
            return self._signed[file.url]


def as_source_file(entry: Entry) -> Entry:
    """Return a Hub file's entry in the form that a recipe records.

    The commit already identifies the file's content, so the digest is kept only if it is a SHA-256.
    """
    return entry if entry.digest.startswith(SHA256) else replace(entry, digest="")


def is_private(repo: str) -> bool:
    """Ask the Hub whether a data set is private."""
    with closing(HubClient(HubEnvironment.read(), DownloadOptions())) as client:
        answer = next(client.pages(f"{repo}?expand=private", repo))
    return isinstance(answer, dict) and bool(answer.get("private"))


def _digest_of(entry: dict[str, Any], commit: str) -> str:
    """Return the best hash that the listing gives for a file, or the commit if the listing gives no hash.

    A large file has a SHA-256, or only a Xet hash if it is in a Xet V2 repository. A small file has only a git hash. In
    a gated data set, the Hub may replace a hash with asterisks.
    """
    if is_sha256(sha256 := str((entry.get("lfs") or {}).get("oid"))):
        return f"{SHA256}{sha256}"
    for kind, key in ((XET, "xetHash"), ("git:", "oid")):
        if re.fullmatch("[0-9a-f]{40,}", str(entry.get(key))):
            return f"{kind}{entry[key]}"
    return f"commit:{commit}"


class HubClient(HttpClient):
    """Make requests to the Hub. The token is sent only to the endpoint, never to a host that it redirects to."""

    def __init__(self, settings: HubEnvironment, download_options: DownloadOptions) -> None:
        service = Service("the Hub", host_of(settings.endpoint), "your network, your proxy settings and HF_ENDPOINT")
        super().__init__(service, download_options, settings.read_seconds)
        self.settings = settings

    def pages(self, path: str, subject: str) -> Iterator[object]:
        """Yield the parsed JSON of each page of an API response. `path` is the part after /api/datasets/."""

        def fetch() -> tuple[object, str | None]:
            with self.get(url, subject) as response:
                try:
                    content = response.json()
                except (ValueError, *REQUEST_ERRORS):
                    raise TransientError(host_of(url), "the response was incomplete or was not JSON") from None
                self.retry.note_answer(host_of(response.url))
                return content, response.links.get("next", {}).get("url")

        url = f"{self.settings.endpoint}/api/datasets/{path}"
        while True:
            content, link = self.retry.run(fetch)
            yield content
            if link is None:
                return
            # Use only the link's query, because a mirror's link may point to another host.
            url = urlsplit(url)._replace(query=urlsplit(link).query).geturl()

    def locate(self, url: str, subject: str) -> tuple[str, str]:
        """Return the signed URL for downloading a file, and the hash that the Hub reports for the file, if any.

        The request has no Range header, because the Hub would then sign the URL for that range only.
        """
        response, address = self._follow("HEAD", url, subject, {}, self._is_on_a_hub)
        return address, response.headers.get("X-Linked-Etag", "").removeprefix("W/").strip('"')

    def denial_of(self, path: str) -> Failure | None:
        """Request an API path once. Return the failure if the Hub denies access, and None otherwise."""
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
        """Return whether a URL points to a Hub rather than a file server. A mirror may redirect to the real Hub."""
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
        # Every response has a RateLimit header. Its time is a required wait only when no requests remain (r=0).
        if quota := _QUOTA_USED_UP.search(response.headers.get("RateLimit", "")):
            advice = "" if self.settings.token else f" A logged-in user has a higher limit. {LOG_IN}."
            self.retry.pause(int(quota[1]), "You have reached the Hub's request limit", advice)
        else:
            super()._pause_as_asked(response)

    def _has_another_token(self, refused: requests.Response) -> bool:
        """Reload the token, and return whether it differs from the token that was refused.

        Some tokens are valid for only an hour and are then renewed.
        """
        if token := HubEnvironment.read().token:
            self.settings = replace(self.settings, token=token)
        return self.settings.authorization != refused.request.headers.get("Authorization")


def _cause_and_advice(failure: Failure, subject: str, endpoint: str, has_token: bool, other_hub: str | None) -> str:
    """Return a message that explains why the Hub refused a request, and what to do next.

    `other_hub` is set if a mirror redirected the request to another Hub, which did not receive the token.
    """
    status, code = failure.status, failure.code
    is_about_access = status == 401 or code in ("GatedRepo", "RepoNotFound")
    if other_hub and has_token and is_about_access:
        return (
            f"{subject} cannot be read: {endpoint} redirected to {other_hub}, and sharder sends your token only to "
            f"HF_ENDPOINT. If you trust {other_hub}, set HF_ENDPOINT to that host."
        )
    if code == "GatedRepo":
        return f"{subject} is gated. Accept its terms on its page at {endpoint}. {LOG_IN}."
    if code == "RevisionNotFound":
        return (
            f"{subject} has no such revision. Check that --revision, or the name after the @ in the URL, is a branch, "
            "tag or commit of the repository."
        )
    if code == "RepoNotFound" or (status == 401 and not has_token):
        return (
            f"{subject} was not found at {endpoint}, or is private. Check the name. A private repository needs a "
            f"token that can read it. {LOG_IN}."
        )
    if status == 401:
        return (
            f"{subject} cannot be read: the Hub refused your token. {LOG_IN} to a valid token. For public data, you "
            "can also unset HF_TOKEN."
        )
    if status == 402:
        return (
            f"{subject} cannot be read: the Hub refuses further downloads (status 402). Run the same command again "
            "when the Hub allows them."
        )
    if status == 403:
        return (
            f"{subject} cannot be read: the Hub denied access (status 403). Check the repository's page on the Hub, "
            "and the permissions of your token."
        )
    return f"{subject} cannot be read: {endpoint} returned status {status}. Check HF_ENDPOINT, and try again."
