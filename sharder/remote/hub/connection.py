"""Requests to the Hub and its file servers: the user's settings, the token, and the messages for its refusals."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import urlsplit

import requests

from sharder.endpoint import read_endpoint
from sharder.errors import UsageError
from sharder.remote.failures import (
    ExpiredAddressError,
    Failure,
    Kind,
    MissingError,
    StorageError,
    TransientError,
    classify_answer,
)
from sharder.remote.http import DEFAULT_READ_SECONDS, REQUEST_ERRORS, HttpClient, host_of
from sharder.remote.retry import Service
from sharder.remote.storage import Fetching
from sharder.units import parse_count

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_QUOTA_USED_UP = re.compile(r"\br=0; *t=(\d+)")
_XET_TIMEOUT = "HF_XET_CLIENT_READ_TIMEOUT"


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
        token = get_token()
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


class HubClient(HttpClient):
    """Makes requests to the Hub. The token goes to the endpoint alone, and never to a host that it redirects to."""

    def __init__(self, settings: HubEnvironment, fetching: Fetching) -> None:
        service = Service("the Hub", host_of(settings.endpoint), "the network, any proxy and HF_ENDPOINT")
        super().__init__(service, fetching, settings.read_seconds)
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
