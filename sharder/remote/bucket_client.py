"""Calls to S3, GCS and Azure through obstore, with the user's usual variables and profiles."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from sharder import __version__, threads
from sharder.errors import UsageError, missing_extra
from sharder.remote import aws_profile
from sharder.remote.failures import (
    ConflictError,
    Failure,
    Kind,
    MissingError,
    StorageError,
    UnsupportedError,
    classify_obstore,
)
from sharder.remote.retry import RetryPolicy, Service

if TYPE_CHECKING:
    from obstore.store import ObjectStore

T = TypeVar("T")

_KEYS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE (for a public bucket, AWS_SKIP_SIGNATURE=true)",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SENT_IN_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN")
_ANSWER_SECONDS = 20
_SLOWEST_BYTES_PER_SECOND = 62_500  # 0.5 Mbit/s. A body that is sent more slowly looks like a dead connection
# obstore repeats a single part, for up to three minutes. Once it gives up, the whole file must be sent again.
_RETRIES, _RETRIES_OF_A_PART = 2, 30


class BucketClient:
    """Makes requests to one bucket, and explains its refusals."""

    def __init__(self, url: str, waits_for_network: bool) -> None:
        self._scheme, self._bucket = urlsplit(url)[:2]
        self.name = f"{self._scheme}://{self._bucket}"
        to_check = f"the network, the bucket's endpoint, and the keys in {_KEYS[self._scheme]}"
        self.retry = RetryPolicy(Service("the bucket", self.name, to_check), waits_for_network)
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
        except UsageError:
            raise
        except Exception as error:  # obstore's and botocore's share no base class
            raise StorageError(
                f"Cannot use {self.name} with the present settings ({type(error).__name__}). Check "
                f"{_KEYS[self._scheme]}."
            ) from None
        return store

    def call(
        self,
        key: str,
        action: Callable[["ObjectStore"], T],
        body_bytes: int = 0,
        progress: Callable[[], int] = lambda: 0,
    ) -> T:
        """Repeat the action until it succeeds or fails for good. It runs in a thread, since obstore ignores Ctrl-C.

        `key` names the object or folder in messages. `body_bytes` is the size of the action's largest request.
        """
        store = self._store_for(body_bytes)

        def attempt() -> T:
            with self.explaining(key):
                return action(store)

        return threads.result(threads.start(self.retry.run, attempt, progress))

    @contextmanager
    def explaining(self, key: str) -> Iterator[None]:
        """Turn the library's errors into sharder's."""
        from obstore import exceptions

        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, NotImplementedError, ValueError) as error:
            failure = classify_obstore(error)
            if failure.status:
                self.retry.note_answer(self.name)
            elif failure.kind is Kind.DENIED and self._profile and (renewal := self._profile.renewal_failure):
                self.retry.raise_if_transient(renewal, self.name)
                raise StorageError(
                    f"Cannot renew the keys of the AWS profile {self._profile.name} ({renewal.reason}). Log in again, "
                    "for example with `aws sso login`, then run the same command again: what was finished is kept."
                ) from None
            self.retry.raise_if_transient(failure, self.name)
            raise self._explain(failure, f"{self.name}/{key}") from None
        self.retry.note_answer(self.name)

    def _explain(self, failure: Failure, subject: str) -> StorageError:
        reason, keys = failure.reason, _KEYS[self._scheme]
        match failure.kind:
            case Kind.NO_BUCKET:
                return StorageError(
                    f"There is no bucket {self.name}. Make it first, or check its name and the endpoint."
                )
            case Kind.MISSING:
                return MissingError(f"{self.name} has answered {reason}. Check the address.")
            case Kind.CONFLICT:
                return ConflictError(f"{self.name} has answered {reason}.")
            case Kind.UNSUPPORTED:
                return UnsupportedError(f"{self.name} cannot do what sharder has asked ({reason}).")
            case Kind.WRONG_REGION:
                return StorageError(f"{self.name} is in another region. Name it in AWS_REGION.")
            case Kind.DENIED if failure.status:
                return StorageError(
                    f"{self.name} has refused the keys ({reason}). They may be wrong, have expired, or not allow "
                    f"this. Check {keys}, then run the same command again: what was finished is kept."
                )
            case Kind.DENIED:
                return StorageError(f"The keys for {self.name} cannot be read. Check {keys}.")
            case Kind.NO_RANGES:
                return StorageError(
                    f"{subject} cannot be read: the bucket sends it without its size, or ignores byte ranges. GCS does "
                    "that for an object that is stored with Content-Encoding: gzip. Remove that setting, and give the "
                    "object a name that ends in .gz."
                )
            case Kind.BAD_NAME:
                return StorageError(
                    f"Sharder cannot handle the name of an object at {subject} ({failure.message}). Rename or delete "
                    "that object, or give an address that does not include it."
                )
        if failure.status:
            return StorageError(f"{self.name} has refused a request ({reason}). Check its settings and its quota.")
        return StorageError(f"A request for {subject} has failed ({failure.message}). Check the endpoint, and {keys}.")


def _s3_settings(profile: aws_profile.AwsProfile | None) -> dict[str, Any]:
    """Return the settings that obstore does not find in the variables by itself."""
    for variable in _SENT_IN_HEADERS:  # obstore would crash
        if not os.environ.get(variable, "").isprintable():
            raise UsageError(f"{variable} has a character that no key has, such as a line end. Set it again.")
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), None)
    settings: dict[str, Any] = {"endpoint": endpoint}
    if profile:
        endpoint = endpoint or profile.own_endpoint()
        settings = {"endpoint": endpoint, "region": profile.region, "credential_provider": profile.keys}
    return {name: value for name, value in settings.items() if value}
