"""A tokenizer's files from the Hub, through huggingface_hub and its cache."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sharder.endpoint import read_endpoint
from sharder.errors import SharderError
from sharder.terminal import excerpt

_XET_TIMEOUT = "HF_XET_CLIENT_READ_TIMEOUT"
_DISK_ERRORS = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOLCK)  # which may come without a file name


class UnreachableError(SharderError):
    """The Hub has given no answer at all."""


def fetch(repo: str, name: str) -> Path | None:
    """None only if the Hub says that the repository has no such file. A cached answer needs no network."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is None:
            endpoint, login = read_endpoint()
            with allowing_slow_uploads():  # this download may start the Xet client that a push uses later
                if login:
                    return Path(hf_hub_download(repo, name, endpoint=endpoint, headers={"authorization": login}))
                return Path(hf_hub_download(repo, name))
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers that a file is missing
    except Exception as error:  # the Hub client's errors share no base class
        if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
            cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
            raise SharderError(
                f"Cannot keep {name} of the tokenizer {repo} in the cache folder {constants.HF_HUB_CACHE} ({cause}). "
                "Set HF_HOME to a folder on a local disk that you can write to, and run this again."
            ) from error
        status, headers = answer_behind(error)
        # A mirror may answer a bare 404, without the Hub's code for what is missing.
        if status == 404 and headers.get("X-Error-Code") in (None, "EntryNotFound"):
            return None
        reason = f"status {status}" if status else type(error).__name__
        if message := headers.get("X-Error-Message"):
            reason += f': "{excerpt(message)}"'
        raise (SharderError if status else UnreachableError)(
            f"Cannot get {name} of the tokenizer {repo} from the Hub ({reason}). Check the name and the network; a "
            "gated model needs `hf auth login`. --tokenizer also takes a local tokenizer.json, or a tiktoken encoding "
            "such as gpt2."
        ) from error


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


def answer_behind(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """The status and headers of the response that caused the error, if one did."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code, response.headers
        error = error.__cause__
    return None, {}
