"""Calls to S3, GCS and Azure through obstore, with the user's usual variables and profiles."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from sharder import __version__, threads
from sharder.errors import SharderError, missing_extra
from sharder.remote import aws_profile
from sharder.remote.retry import Patience, Service, TransientError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

T = TypeVar("T")

_KEYS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE (for a public bucket, AWS_SKIP_SIGNATURE=true)",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired", "InvalidToken")
_ANSWER_SECONDS = 20
_SLOWEST_BYTES_PER_SECOND = 62_500  # 0.5 Mbit/s. A body that is sent more slowly looks like a dead connection
# obstore repeats a single part, for up to three minutes. Once it gives up, the whole file must be sent again.
_RETRIES, _RETRIES_OF_A_PART = 2, 30


class AbsentError(SharderError):
    """There is no such object."""


class PreconditionError(SharderError):
    """The object is not as the call has asked it to be."""


class UnsupportedError(SharderError):
    """The store does not do that."""


class BucketClient:
    """One bucket. The library's own messages can hold a signature, so only their status and code are shown."""

    def __init__(self, url: str, is_patient: bool) -> None:
        self._scheme, self._bucket = urlsplit(url)[:2]
        self.name = f"{self._scheme}://{self._bucket}"
        to_check = f"the network, the bucket's endpoint, and the keys in {_KEYS[self._scheme]}"
        self.patience = Patience(self.name, is_patient, None, Service("the bucket", to_check))
        self._profile: aws_profile.AwsProfile | None = None
        self._settings: dict[str, Any] | None = None
        self._stores: dict[int, ObjectStore] = {}  # by their timeout, which obstore cannot set for a single request
        self.store = self._store_for(body_bytes=0)

    def _store_for(self, body_bytes: int) -> "ObjectStore":
        """Return a store whose timeout leaves enough time to send a request of that size over a slow link."""
        seconds = _ANSWER_SECONDS * (1 + int(body_bytes // (_ANSWER_SECONDS * _SLOWEST_BYTES_PER_SECOND)))
        if seconds not in self._stores:
            self._stores[seconds] = self._open(seconds)
        return self._stores[seconds]

    def _open(self, read_seconds: int) -> "ObjectStore":
        try:
            from obstore.store import from_url
        except ImportError:
            raise missing_extra(self.name, "obstore", "cloud") from None
        options = {
            "read_timeout": timedelta(seconds=read_seconds),  # this also runs while the request is being sent
            "timeout": timedelta(hours=1, seconds=read_seconds),  # by default, a whole body must come within 30 s
            "user_agent": f"sharder/{__version__}",
            "allow_http": True,
        }
        retries = {"max_retries": _RETRIES_OF_A_PART if read_seconds > _ANSWER_SECONDS else _RETRIES}
        try:
            if self._settings is None:
                self._profile = aws_profile.AwsProfile() if self._scheme == "s3" and aws_profile.is_used() else None
                self._settings = _s3_settings(self._profile) if self._scheme == "s3" else {}
            store: ObjectStore = from_url(self.name, client_options=options, retry_config=retries, **self._settings)  # type: ignore[call-overload]
        except ImportError:
            raise missing_extra("An AWS profile", "boto3", "cloud") from None
        except Exception as error:  # obstore's and botocore's share no base class
            raise SharderError(
                f"Cannot use {self.name} with the present settings ({type(error).__name__}). Check "
                f"{_KEYS[self._scheme]}."
            ) from None
        return store

    def call(
        self, action: Callable[["ObjectStore"], T], body_bytes: int = 0, progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Repeat the action until it succeeds or fails for good. It runs in a thread, since obstore ignores Ctrl-C.

        `body_bytes` is the size of the largest request that the action sends.
        """
        store = self._store_for(body_bytes)

        def attempt() -> T:
            with self.explaining():
                return action(store)

        return threads.result(threads.start(self.patience.retrying, attempt, progress))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the library's errors into sharder's."""
        from obstore import exceptions

        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, NotImplementedError) as error:
            raise self._explain(error) from None
        self.patience.note_answer(self.name)

    def _explain(self, error: Exception) -> Exception:
        from obstore import exceptions

        status_found, code_found = _STATUS.search(str(error)), _CODE.search(str(error))
        status, code = int(status_found[1]) if status_found else None, code_found[1] if code_found else ""
        said = f"status {status} {code}".strip() if status else "no whole answer"
        if status:
            self.patience.note_answer(self.name)
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return SharderError(f"There is no bucket {self.name}. Make it first, or check its name and the endpoint.")
        if status == 404 or isinstance(error, FileNotFoundError | exceptions.NotFoundError):
            return AbsentError(f"{self.name} has answered {said}. Check the address.")
        if status == 412 or isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
            return PreconditionError(f"{self.name} has answered {said}.")
        if status == 501 or isinstance(error, NotImplementedError | exceptions.NotSupportedError):
            return UnsupportedError(f"{self.name} cannot do what sharder has asked ({said}).")
        if status in (401, 403) or code in _EXPIRED:
            return SharderError(
                f"{self.name} has refused the keys ({said}). They may be wrong, have expired, or not allow this. Check "
                f"{_KEYS[self._scheme]}, then run the same command again: what was finished is kept."
            )
        if "redirect without LOCATION" in str(error) or code == "AuthorizationHeaderMalformed":
            return SharderError(f"{self.name} is in another region. Name it in AWS_REGION.")
        if status is None and self._profile and (renewal_error := self._profile.renewal_error()):
            return renewal_error
        if status is None or status in (408, 409, 429) or (status >= 500 and status != 507) or code == "RequestTimeout":
            return TransientError(self.name, said)
        return SharderError(f"{self.name} has refused a request ({said}). Check its settings and its quota.")


def _s3_settings(profile: aws_profile.AwsProfile | None) -> dict[str, Any]:
    """Return the settings that obstore does not find in the variables by itself."""
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), None)
    settings: dict[str, Any] = {"endpoint": endpoint}
    if profile:
        endpoint = endpoint or profile.own_endpoint()
        settings = {"endpoint": endpoint, "region": profile.region, "credential_provider": profile.keys}
    return {name: value for name, value in settings.items() if value}
