"""Opening the storage for an address, or for a recorded source. Each client is imported only when it is needed."""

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
_FORMS = "hf://datasets/owner/name[@revision][/folder], s3://, gs://, az://, a path, or for reading https://"


def parse_address(given: object) -> str:
    """Check an address, and return the form that is shown and recorded: absolute, and with no slash at the end."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text:
        raise UsageError(f"An address is needed: {_FORMS}.")
    if not is_address(text):
        return str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (Path's own raises for an unknown user)
    scheme, _, rest = text.partition(":")
    if "?" in rest or "#" in rest or "@" in rest.lstrip("/").partition("/")[0]:  # and so it is not repeated here
        raise UsageError(
            f"That {scheme} address has a password or a query, which may be a secret, and a folder must keep its "
            "address. Give it without them, or use the bucket's own address with keys in the usual variables."
        )
    url = f"{scheme.lower()}:{rest}".rstrip("/")
    has_plain_parts = all(part.strip(".") for part in url.split("/")[2:])
    if not (has_plain_parts and url.isprintable() and any(form.fullmatch(url) for form in (_HUB, _BUCKET, _WEB))):
        raise UsageError(f"{text} is no address that sharder knows. It takes {_FORMS}.")
    return url


def hub_parts(url: str) -> tuple[str, str | None, str] | None:
    """Return the repository, the revision and the folder of an address on the Hub, or None for any other address."""
    if found := _HUB.fullmatch(url.rstrip("/")):
        return found["repo"], found["revision"] and unquote(found["revision"]), found["folder"] or ""
    return None


def open_storage(url: str, download_options: DownloadOptions, commit: str | None = None) -> Storage:
    """Open the storage at an address from `parse_address`. On the Hub, `commit` pins it."""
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
    """Open the storage that has a source's files, whose recorded entries are relative to it.

    A Hub data set is opened at its recorded commit. If it has none yet, `storage.commit` gives the one to record.
    """
    assert source.can_be_read_again
    if source.kind != "hub":
        return open_storage(source.root, download_options)
    from sharder.storage.hub import HubStorage

    url = f"hf://datasets/{source.root}"
    return HubStorage(url, download_options, source.root, source.selection.revision, commit=source.revision)


def open_writable(url: str) -> WritableStorage:
    """Open the storage at an address from `parse_address`, in order to push to it."""
    if parts := hub_parts(url):
        from sharder.storage.hub_push import WritableHubStorage

        return WritableHubStorage(url, DownloadOptions(), *parts)
    storage = open_storage(url, DownloadOptions())
    if not isinstance(storage, WritableStorage):
        raise UsageError(f"{url} can only be read. Push to the bucket, the Hub or the path behind it.")
    return storage
