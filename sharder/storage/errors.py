"""Define the storage errors, and decide which kind of failure a request had.

A SourceFileError reports a problem with a file's content. The error names the file, so that a build can discard the
shards that came from that file. A StorageError reports a problem with accessing the file.

`classify_answer` takes an HTTP status, and `classify` takes an exception from a client library. Only a TRANSIENT
failure is retried. For the other kinds, each storage service writes its own message.

Two libraries, obstore and hf_xet, give the HTTP status only in the text of their exceptions. Only this module parses
that text. The text can contain a signed URL, so sharder never shows it unchanged.
"""

import errno
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from sharder.errors import SharderError
from sharder.terminal import excerpt, printable

# These exception classes of Python, requests, urllib3, httpx and botocore are matched by name, so that this module does
# not have to import the libraries.
_NETWORK_CLASSES = {
    *("ConnectionError", "TimeoutError", "SSLError", "gaierror"),
    *("Timeout", "ChunkedEncodingError", "ContentDecodingError", "ProtocolError", "TransportError", "HTTPClientError"),
}
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# An OSError with one of these numbers is a disk error, even if it has no file name.
_DISK_ERRNOS = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOLCK)

_OBSTORE_STATUS = re.compile(r"status code: (\d{3})")
_OBSTORE_CODE = re.compile(r'(?:<Code>|"error": ?")(\w{1,60})[<"]')
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")
_XET_NETWORK = "error sending request"  # Older versions of hf_xet raise a RuntimeError with this text.
_ADDRESS = re.compile(r"\w+://\S+")


class SourceFileError(SharderError):
    """Raised when the content of the source file `name` cannot be used."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name = name
        self.message = message

    def __str__(self) -> str:
        return printable(self.message)


class DamagedFileError(SourceFileError):
    """Raised when a file fails its checksum, which means that any text read from the file may be wrong."""


class BadRecordError(SourceFileError):
    """Raised when one record of a file cannot be read."""


class StorageError(SharderError):
    """Raised when a storage cannot read or write a file. The file's content may still be valid."""


class MissingError(StorageError):
    """Raised when a file or folder does not exist in the storage."""


class ConflictError(StorageError):
    """Raised when the storage refuses a write because of a conflict, such as a failed precondition."""


class UnsupportedError(StorageError):
    """Raised when the storage does not support a kind of request."""


class ChangedError(StorageError):
    """Raised when a file was changed or deleted after it was listed."""

    def __init__(self, name: str) -> None:
        super().__init__(name)

    def __str__(self) -> str:
        return (
            f"{super().__str__()} has changed or disappeared since it was listed, so sharder does not use it. Restore "
            "the original file, or use a new folder."
        )


class TransientError(Exception):
    """Raised to make the retry policy repeat a request. It never contains a URL, because a URL may be signed."""

    def __init__(self, host: str, reason: str) -> None:
        super().__init__(host, reason)
        self.host = host
        self.reason = reason


class ExpiredAddressError(TransientError):
    """Raised when a file server refuses a signed URL.

    A new signature either helps immediately or does not help at all, so this error is retried only briefly.
    """


class Kind(Enum):
    """List the kinds of failure that sharder handles differently."""

    TRANSIENT = auto()  # The network failed, or the server asked for a retry.
    UNTRUSTED = auto()  # The server's certificate cannot be verified.
    DENIED = auto()  # The credentials are missing, wrong or expired, or do not have the permission.
    MISSING = auto()
    NO_BUCKET = auto()
    WRONG_REGION = auto()
    CONFLICT = auto()
    UNSUPPORTED = auto()
    NO_RANGES = auto()  # A bucket sends an object without its size, or ignores the byte range.
    BAD_NAME = auto()  # An object has a name that the bucket's client cannot handle.
    LOCAL_DISK = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Failure:
    """Describe a failed request. No field contains a secret, so every field can be shown to the user."""

    kind: Kind
    reason: str  # The reason is a few words, such as "status 503" or "ReadTimeout".
    status: int | None = None
    code: str = ""  # This is the service's own name for the error.
    message: str = ""  # This is the explanation that the service or the library gave.

    @property
    def is_missing_file(self) -> bool:
        """Return whether the Hub reported that the file is missing, rather than its whole repository.

        A mirror may return status 404 without an error code. That also counts as a missing file.
        """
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
    507: Kind.OTHER,  # The storage is full, so a retry would not help.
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
_KIND_BY_OBSTORE_TEXT = {  # The first text that matches decides the kind.
    "InvalidCertificate": Kind.UNTRUSTED,
    "HttpError {": Kind.TRANSIENT,
    "BareRedirect": Kind.WRONG_REGION,
    "NotPartial": Kind.NO_RANGES,
    "MissingContentLength": Kind.NO_RANGES,
}


def classify_answer(status: int, headers: Mapping[str, str]) -> Failure:
    """Classify an unsuccessful HTTP response."""
    failure = _of_status(status, headers.get("X-Error-Code", ""))
    return replace(failure, message=excerpt(headers.get("X-Error-Message", "")))


def classify(error: BaseException) -> Failure:
    """Classify an exception from requests, huggingface_hub, hf_xet or botocore, using its chain of causes too."""
    name = type(error).__name__
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore stores the response as a dict.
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
    """Classify an exception from obstore.

    obstore's exceptions have no attributes, and most failures share one class, so this function parses the text.
    """
    text, kind = str(error), _KIND_BY_OBSTORE_CLASS.get(type(error).__name__)
    if status := _OBSTORE_STATUS.search(text):
        code = _OBSTORE_CODE.search(text)
        failure = _of_status(int(status[1]), code[1] if code else "")
        # Each service refuses a conditional write in its own way, and obstore recognizes all of them.
        return replace(failure, kind=kind) if kind is Kind.CONFLICT and failure.kind is Kind.OTHER else failure
    # The text is not shown, because it may include the output of a program that prints credentials.
    if kind is Kind.DENIED:
        return Failure(kind, "no valid credentials")
    kind = kind or next((kind for part, kind in _KIND_BY_OBSTORE_TEXT.items() if part in text), Kind.OTHER)
    reason = "no complete response" if kind is Kind.TRANSIENT else type(error).__name__
    return Failure(kind, reason, message=_ADDRESS.sub("...", text.partition("\n")[0])[:300])


def _of_status(status: int, code: str = "") -> Failure:
    kind = _KIND_BY_CODE.get(code) or _KIND_BY_STATUS.get(status, Kind.TRANSIENT if status >= 500 else Kind.OTHER)
    return Failure(kind, f"status {status} {code}".strip(), status, code)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then each error in its chain of causes.

    urllib3 stores a cause in the exception's arguments instead of in `__cause__`, so both places are checked.
    """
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
