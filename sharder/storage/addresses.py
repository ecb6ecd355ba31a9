"""Open the storage for a URL, a path or a recorded source.

Each client library is imported only when it is needed.
"""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from sharder.errors import UsageError
from sharder.format.recipe import Source
from sharder.paths import is_address
from sharder.storage.files import DownloadOptions
from sharder.storage.interface import Storage, WritableStorage

_HUB = re.compile(r"hf://datasets/(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<folder>.+))?", re.ASCII)
_BUCKET = re.compile(r"(s3|gs|az)://[\w.-]+(/.+)?", re.ASCII)
_WEB = re.compile(r"https://[^/\s]+(/.*)?")
_FORMS = "hf://datasets/owner/name[@revision][/folder], s3://, gs://, az://, https:// (read-only) or a path"


def parse_address(given: object) -> str:
    """Validate a URL or path, and return it in the form that sharder shows and records.

    That form is absolute and has no trailing slash.
    """
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text:
        raise UsageError(f"A URL or path is required. Use {_FORMS}.")
    if re.match(r"[\w.-]+@[\w.-]+:", text):  # As a path, this would silently create a local folder called "me@host:".
        raise UsageError(f"{text} looks like an ssh address, which sharder does not support. Use {_FORMS}.")
    if not is_address(text):
        return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (Path's method raises for an unknown user)
    scheme, _, rest = text.partition(":")
    # The message does not show the URL, because the URL may contain a secret.
    if "?" in rest or "#" in rest or "@" in rest.lstrip("/").partition("/")[0]:
        raise UsageError(
            f"This {scheme} URL contains a password or a query string, which may be secret, and sharder would have to "
            "record the URL in the folder. Remove that part, or use the bucket's own URL and set its credentials in "
            "the usual environment variables."
        )
    if scheme.lower() == "http":
        raise UsageError(
            f"{text} uses http://, but only https:// works, because anyone on the network can change an http download. "
            "To read files, use an https:// URL or a local path. To push, use a bucket, the Hub or a path."
        )
    url = f"{scheme.lower()}:{rest}".rstrip("/")
    has_plain_parts = all(part.strip(".") for part in url.split("/")[2:])
    if not (has_plain_parts and url.isprintable() and any(form.fullmatch(url) for form in (_HUB, _BUCKET, _WEB))):
        raise UsageError(f"{text} is not a URL that sharder supports. Use {_FORMS}.")
    return url


def hub_parts(url: str) -> tuple[str, str | None, str] | None:
    """Return the repository, revision and folder of an hf:// URL, or None for any other URL."""
    if found := _HUB.fullmatch(url.rstrip("/")):
        return found["repo"], found["revision"] and unquote(found["revision"]), found["folder"] or ""
    return None


def open_storage(url: str, download_options: DownloadOptions, commit: str | None = None) -> Storage:
    """Open the storage at a URL or path from `parse_address`. For the Hub, `commit` selects the commit to read."""
    if not is_address(url):
        from sharder.storage.local import LocalStorage

        return LocalStorage(Path(url))
    if parts := hub_parts(url):
        from sharder.storage.hub import HubStorage

        return HubStorage(url, download_options, *parts, commit)
    if _BUCKET.fullmatch(url):
        from sharder.storage.bucket import BucketStorage

        return BucketStorage(url, download_options)
    from sharder.storage.http import HttpsStorage

    return HttpsStorage(parse_address(url), download_options)


def open_source_storage(source: Source, download_options: DownloadOptions) -> Storage:
    """Open the storage that contains a source's files. The recorded file names are relative to this storage.

    A Hub data set is opened at its recorded commit. If no commit is recorded yet, `storage.commit` gives the commit to
    record.
    """
    assert source.can_be_read_again
    if source.kind != "hub":
        return open_storage(source.root, download_options)
    from sharder.storage.hub import HubStorage

    url = f"hf://datasets/{source.root}"
    return HubStorage(url, download_options, source.root, source.selection.revision, commit=source.revision)


def open_writable(url: str) -> WritableStorage:
    """Open the storage at a URL or path from `parse_address`, in order to push to it."""
    if parts := hub_parts(url):
        from sharder.storage.hub_push import WritableHubStorage

        return WritableHubStorage(url, DownloadOptions(), *parts)
    storage = open_storage(url, DownloadOptions())
    if not isinstance(storage, WritableStorage):
        raise UsageError(
            f"Cannot push to {url}, because an https URL is read-only. Push to the bucket, Hub repository or path "
            "that the URL serves."
        )
    return storage
