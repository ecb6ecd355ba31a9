"""Single requests to the Hub and to the hosts that it sends us to, over connections that stay open."""

import math
import os
import re
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH

from sharder import __version__
from sharder.endpoint import read_endpoint
from sharder.errors import SharderError, UsageError
from sharder.remote.hub import refusals
from sharder.remote.retry import THE_HUB, ExpiredError, Patience, TransientError
from sharder.terminal import excerpt
from sharder.units import parse_count

NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, OSError)
_CONNECT_SECONDS = 5
_DEFAULT_READ_SECONDS = 20
_FIRST_READ_SECONDS = 35  # at most, so that a host that never answers is named within a minute
_MOST_REDIRECTS = 8
_QUOTA_USED_UP = re.compile(r"\br=0; *t=(\d+)")


@dataclass(frozen=True)
class HubEnvironment:
    """What huggingface_hub's environment variables say. It reads them only once, at import."""

    endpoint: str
    token: str | None = field(default=None, repr=False)
    login: str | None = field(default=None, repr=False)  # for a mirror that has a password, and no use for a token
    read_seconds: float = _DEFAULT_READ_SECONDS  # between bytes
    is_offline: bool = False
    withholds_token: bool = False

    @classmethod
    def read(cls) -> Self:
        from huggingface_hub import get_token

        endpoint, login = read_endpoint()
        if not re.match(r"https?://[^/]", endpoint, re.IGNORECASE):
            raise UsageError("HF_ENDPOINT must be an address that begins with https:// or http://.")
        timeout = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or str(_DEFAULT_READ_SECONDS)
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
            raise SharderError(f"HF_HUB_OFFLINE is set, and this needs {self.endpoint}. Unset it.")

    @property
    def authorization(self) -> str | None:
        return self.login or (self.token and f"Bearer {self.token}")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def host_of(url: str) -> str:
    """The host of an address, with its port and without any password."""
    return urlsplit(url).netloc.rpartition("@")[2].lower()


class _SystemTrust(HTTPAdapter):
    """Trusts SSL_CERT_FILE, SSL_CERT_DIR and the system's store, and besides certifi or REQUESTS_CA_BUNDLE.

    All are loaded here, once. requests would have each new connection load its bundle into the context that the
    others are using, which is slow, and can crash their handshakes.
    """

    def __init__(self) -> None:
        self._context = _trusting_context()
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
        try:
            if Path(bundle).is_dir():
                self._context.load_verify_locations(capath=bundle)
            else:
                self._context.load_verify_locations(cafile=bundle)
        except OSError as error:
            raise UsageError(f"Cannot load the certificates in {bundle} ({error}). Check REQUESTS_CA_BUNDLE.") from None
        super().__init__(pool_maxsize=64)

    def build_connection_pool_key_attributes(self, request, verify, cert=None):  # type: ignore[no-untyped-def]
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"ssl_context": self._context, "cert_reqs": "CERT_REQUIRED"}

    def cert_verify(self, conn, url, verify, cert):  # type: ignore[no-untyped-def]
        """The context does it all."""


def _trusting_context() -> ssl.SSLContext:
    if sys.platform == "darwin" and not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        import truststore  # Python itself does not read the keychain

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return ssl.create_default_context()


class Connection:
    """One client's requests, from any thread. It follows redirects itself, so the token goes to the endpoint alone."""

    service = THE_HUB

    def __init__(self, settings: HubEnvironment, is_patient: bool = False, pause_file: Path | None = None) -> None:
        self.settings = settings
        self.patience = Patience(host_of(settings.endpoint), is_patient, pause_file, self.service)
        self._session = requests.Session()
        self._session.headers["User-Agent"] = f"sharder/{__version__}"
        self._session.mount("http://", HTTPAdapter(pool_maxsize=64))
        self._session.mount("https://", _SystemTrust())

    def close(self) -> None:
        self.patience.cancel()
        self._session.close()

    def get(self, url: str, subject: str, headers: dict[str, str] | None = None) -> requests.Response:
        """A successful response, whose body is still to be read. `subject` names what is asked for, in messages.

        It may be a proxy's block page, so the caller tells `patience` of the answer once it has seen what it is.
        """
        response, _ = self._follow("GET", url, subject, headers or {}, lambda _: True)
        return response

    def locate(self, url: str, subject: str) -> tuple[str, str]:
        """The address that a file's bytes come from, and the hash that the Hub gives for it, if any.

        Asked for with a Range, the address would be signed for that range only.
        """
        response, address = self._follow("HEAD", url, subject, {}, self._is_on_a_hub)
        return address, response.headers.get("X-Linked-Etag", "").removeprefix("W/").strip('"')

    def _follow(
        self, method: str, url: str, subject: str, headers: dict[str, str], goes_on_to: Callable[[str], bool]
    ) -> tuple[requests.Response, str]:
        """The last response, and the address that it came from or points to."""
        for _ in range(_MOST_REDIRECTS):
            response = self._send(method, url, headers)
            if response.status_code >= 400 or (response.status_code >= 300 and not response.is_redirect):
                with response:
                    raise self._refusal(response, url, subject)
            if method == "HEAD" or response.is_redirect:
                self.patience.note_answer(host_of(url))
                response.raw.drain_conn()  # which leaves the connection open for the next request
            if not response.is_redirect:
                return response, url
            url = urljoin(url, response.headers["Location"])
            if not goes_on_to(url):
                return response, url
        raise TransientError(host_of(url), "too many redirects")

    def _send(self, method: str, url: str, headers: dict[str, str]) -> requests.Response:
        self.settings.refuse_if_offline()
        host = host_of(url)
        is_known = self.patience.waits_long_for(host)
        read_seconds = self.settings.read_seconds if is_known else min(self.settings.read_seconds, _FIRST_READ_SECONDS)
        try:
            return self._session.request(
                method,
                url,
                headers=headers,
                auth=self._add_token,
                stream=True,
                allow_redirects=False,
                timeout=(_CONNECT_SECONDS, read_seconds),
            )
        except NETWORK_ERRORS as error:  # their messages hold the address
            if "CERTIFICATE_VERIFY_FAILED" in str(error) and not is_known:
                raise SharderError(
                    f"The certificate of {host} is not trusted here. If a proxy signs it, put that proxy's authority "
                    "in the system's store, or in a file that SSL_CERT_FILE names."
                ) from None
            raise TransientError(host, type(error).__name__) from None

    def _is_endpoint(self, url: str) -> bool:
        return urlsplit(url.lower())[:2] == urlsplit(self.settings.endpoint.lower())[:2]

    def _is_on_a_hub(self, url: str) -> bool:
        """As opposed to a file server. A mirror may redirect to the Hub itself."""
        return self._is_endpoint(url) or bool(re.search("/resolve/|^/api/", urlsplit(url).path))

    def _add_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if (authorization := self.settings.authorization) and self._is_endpoint(request.url or ""):
            request.headers["Authorization"] = authorization
        return request

    def _refusal(self, response: requests.Response, url: str, subject: str) -> Exception:
        status, host = response.status_code, host_of(url)
        if status == 429:
            self.patience.note_answer(host)
            self._pause_as_asked(response)
            return TransientError(host, "too many requests")
        if status == 401 and self._is_endpoint(url) and self._has_another_token(response):
            return TransientError(host, "the token had expired")
        if status >= 500 or status == 408:
            self.patience.note_answer(host)
            said = response.headers.get("X-Error-Message")
            return TransientError(host, f"status {status}: {excerpt(said)}" if said else f"status {status}")
        if status != 402 and not self._is_on_a_hub(url):  # a file server refuses an address that has expired
            return ExpiredError(host, f"status {status}")
        other_hub = None if self._is_endpoint(url) else host
        error = refusals.explain(response, subject, self.settings.endpoint, bool(self.settings.token), other_hub)
        if self.settings.withholds_token and status in (401, 403):
            return SharderError(f"{error} No token was sent, because HF_HUB_DISABLE_IMPLICIT_TOKEN is set.")
        return error

    def _pause_as_asked(self, response: requests.Response) -> None:
        """RateLimit is on every answer, and names a time to wait only once none of the quota is left."""
        if quota := _QUOTA_USED_UP.search(response.headers.get("RateLimit", "")):
            advice = "" if self.settings.token else f" {refusals.LOG_IN}, for a higher one."
            self.patience.pause(int(quota[1]), "The Hub's request limit is reached", advice)
            return
        with suppress(urllib3.exceptions.InvalidHeader):
            seconds = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", ""))
            self.patience.pause(math.ceil(seconds), f"{host_of(response.url)} is busy", "")

    def _has_another_token(self, refused: requests.Response) -> bool:
        """Some tokens last an hour. huggingface_hub renews its own, and the user may have logged in again."""
        if token := HubEnvironment.read().token:
            self.settings = replace(self.settings, token=token)
        return self.settings.authorization != refused.request.headers.get("Authorization")
