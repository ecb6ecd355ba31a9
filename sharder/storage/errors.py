"""The errors of a storage and its files, and the one place that decides what kind of failure a request has met.

A SourceFileError is about a file's content. It names the file, so that a build can withdraw that file's shards. A
StorageError is about reaching the file.

`classify_answer` takes an HTTP status, and `classify` takes an exception of a client library. Only a TRANSIENT
failure is retried. Each service words its own message for the other kinds.

Two libraries, obstore and hf_xet, give the status only in the text of their exceptions. That text is parsed here and
nowhere else. It can hold a signed address, so it is never shown as it is.
"""

import errno
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from sharder.errors import SharderError
from sharder.terminal import excerpt, printable

# The classes of Python, requests, urllib3, httpx and botocore are known by name, so that none needs to be imported.
_NETWORK_CLASSES = {
    *("ConnectionError", "TimeoutError", "SSLError", "gaierror"),
    *("Timeout", "ChunkedEncodingError", "ContentDecodingError", "ProtocolError", "TransportError", "HTTPClientError"),
}
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_DISK_ERRNOS = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOLCK)  # these may come without a file name

_OBSTORE_STATUS = re.compile(r"status code: (\d{3})")
_OBSTORE_CODE = re.compile(r'(?:<Code>|"error": ?")(\w{1,60})[<"]')
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")
_XET_NETWORK = "error sending request"  # older versions raise this as a RuntimeError
_ADDRESS = re.compile(r"\w+://\S+")


class SourceFileError(SharderError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name = name
        self.message = message

    def __str__(self) -> str:
        return printable(self.message)


class DamagedFileError(SourceFileError):
    """The file has failed its checksum, so any text that came from it may be wrong."""


class BadRecordError(SourceFileError):
    """One record of the file cannot be read."""


class StorageError(SharderError):
    """A storage cannot give or take a file. This says nothing about the file's content."""


class MissingError(StorageError):
    """The storage has no such file or folder."""


class ConflictError(StorageError):
    """The storage has refused a put, because the put's condition does not hold."""


class UnsupportedError(StorageError):
    """The storage does not offer that kind of request."""


class ChangedError(StorageError):
    """A file is no longer the one that was listed."""

    def __init__(self, name: str) -> None:
        super().__init__(name)

    def __str__(self) -> str:
        return (
            f"{super().__str__()} has changed or gone since it was listed, so none of it is used. Put it back as it "
            "was, or use a new folder."
        )


class TransientError(Exception):
    """Tells the retry policy to repeat the request. It never holds an address, which may be signed."""

    def __init__(self, host: str, reason: str) -> None:
        super().__init__(host, reason)
        self.host = host
        self.reason = reason


class ExpiredAddressError(TransientError):
    """A file server has refused a signed address. A new signature helps at once or never, so retries are brief."""


class Kind(Enum):
    TRANSIENT = auto()  # the network has failed, or the server asks for another try
    UNTRUSTED = auto()  # the server's certificate cannot be verified
    DENIED = auto()  # the keys or the token are missing, wrong, expired or not enough
    MISSING = auto()
    NO_BUCKET = auto()
    WRONG_REGION = auto()
    CONFLICT = auto()
    UNSUPPORTED = auto()
    NO_RANGES = auto()  # a bucket sends an object without its size, or ignores the byte range
    BAD_NAME = auto()  # an object has a name that the bucket's client cannot handle
    LOCAL_DISK = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Failure:
    """What is known about a failed request. Every field is safe to show."""

    kind: Kind
    reason: str  # a few words, such as "status 503" or "ReadTimeout"
    status: int | None = None
    code: str = ""  # the service's own name for the error
    message: str = ""  # the service's or the library's own explanation

    @property
    def is_missing_file(self) -> bool:
        """Whether the Hub lacks the file, as opposed to its repository. A mirror may answer 404 without a code."""
        return self.status == 404 and self.code in ("", "EntryNotFound")


_KIND_BY_CODE = {
    **dict.fromkeys(
        ("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "ConditionalRequestConflict"),
        Kind.TRANSIENT,
    ),
    **dict.fromkeys(
        ("ExpiredToken", "TokenRefreshRequired", "InvalidToken", "invalid_grant", "invalid_client"), Kind.DENIED
    ),
    **dict.fromkeys(("NoSuchBucket", "ContainerNotFound"), Kind.NO_BUCKET),
    "AuthorizationHeaderMalformed": Kind.WRONG_REGION,
}
_KIND_BY_STATUS = {
    **dict.fromkeys((401, 402, 403), Kind.DENIED),
    **dict.fromkeys((404, 410), Kind.MISSING),
    **dict.fromkeys((408, 429), Kind.TRANSIENT),
    **dict.fromkeys((409, 412), Kind.CONFLICT),
    501: Kind.UNSUPPORTED,
    507: Kind.OTHER,  # the storage is full
}

_KIND_BY_OBSTORE_CLASS = {
    "FileNotFoundError": Kind.MISSING,
    "NotFoundError": Kind.MISSING,
    "AlreadyExistsError": Kind.CONFLICT,
    "PreconditionError": Kind.CONFLICT,
    "NotImplementedError": Kind.UNSUPPORTED,
    "NotSupportedError": Kind.UNSUPPORTED,
    "UnauthenticatedError": Kind.DENIED,
    "PermissionDeniedError": Kind.DENIED,
    "InvalidPathError": Kind.BAD_NAME,
    "ValueError": Kind.BAD_NAME,
}
_KIND_BY_OBSTORE_TEXT = {  # the first match counts
    "InvalidCertificate": Kind.UNTRUSTED,
    "HttpError {": Kind.TRANSIENT,
    "BareRedirect": Kind.WRONG_REGION,
    "NotPartial": Kind.NO_RANGES,
    "MissingContentLength": Kind.NO_RANGES,
}


def classify_answer(status: int, headers: Mapping[str, str]) -> Failure:
    """Classify an HTTP answer that is not a success."""
    failure = _of_status(status, headers.get("X-Error-Code", ""))
    return replace(failure, message=excerpt(headers.get("X-Error-Message", "")))


def classify(error: BaseException) -> Failure:
    """Classify an exception of requests, huggingface_hub, hf_xet or botocore, by itself or by what caused it."""
    name = type(error).__name__
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore's
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
            return _of_status(status, response.get("Error", {}).get("Code", ""))
        if response is not None and getattr(response, "status_code", 0) >= 300:
            return classify_answer(response.status_code, response.headers)
        if isinstance(cause, OSError) and (cause.filename or cause.errno in _DISK_ERRNOS):
            return Failure(Kind.LOCAL_DISK, ": ".join(str(part) for part in (cause.strerror, cause.filename) if part))
        if type(cause) in (ConnectionError, RuntimeError) and (found := _XET_STATUS.search(str(cause))):
            return _of_status(int(found[1]))
        if type(cause).__name__ == "SSLCertVerificationError":
            return Failure(Kind.UNTRUSTED, "its certificate is not trusted")
        if type(cause).__name__ == "XetAuthenticationError":
            return Failure(Kind.DENIED, name)
    return Failure(Kind.TRANSIENT if any(map(_is_network_failure, _causes(error))) else Kind.OTHER, name)


def classify_obstore(error: Exception) -> Failure:
    """Classify an exception of obstore, which has no attributes, and one class for most failures."""
    text, kind = str(error), _KIND_BY_OBSTORE_CLASS.get(type(error).__name__)
    if status := _OBSTORE_STATUS.search(text):
        code = _OBSTORE_CODE.search(text)
        failure = _of_status(int(status[1]), code[1] if code else "")
        # obstore knows the forms in which each store refuses a conditional put.
        return replace(failure, kind=kind) if kind is Kind.CONFLICT and failure.kind is Kind.OTHER else failure
    if kind is Kind.DENIED:  # the text may hold the output of a program that prints keys
        return Failure(kind, "no valid keys")
    kind = kind or next((kind for part, kind in _KIND_BY_OBSTORE_TEXT.items() if part in text), Kind.OTHER)
    reason = "no whole answer" if kind is Kind.TRANSIENT else type(error).__name__
    return Failure(kind, reason, message=_ADDRESS.sub("...", text.partition("\n")[0])[:300])


def _of_status(status: int, code: str = "") -> Failure:
    kind = _KIND_BY_CODE.get(code) or _KIND_BY_STATUS.get(status, Kind.TRANSIENT if status >= 500 else Kind.OTHER)
    return Failure(kind, f"status {status} {code}".strip(), status, code)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those behind it. urllib3 keeps a cause as an argument, without raising from it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or next((each for each in error.args if isinstance(each, BaseException)), None)


def _is_network_failure(error: BaseException) -> bool:
    return (
        any(each.__name__ in _NETWORK_CLASSES for each in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS)
        or (type(error) is RuntimeError and _XET_NETWORK in str(error))
    )
