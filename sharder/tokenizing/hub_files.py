"""A tokenizer's files from the Hub, through huggingface_hub and its cache."""

from pathlib import Path

from sharder.errors import SharderError


class UnreachableError(SharderError):
    """The Hub has given no answer at all."""


def fetch(repo: str, name: str) -> Path | None:
    """Return the path of a file in the cache, after downloading it if necessary. A cached file needs no network.

    Returns None only if the Hub says that the repository has no such file.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is None:
            return _download(repo, name)
        return Path(cached) if isinstance(cached, str) else None  # the cache also remembers that a file is missing
    except Exception as error:  # the Hub client's errors share no base class
        _raise_unless_missing(error, repo, name)
        return None


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    from sharder.endpoint import read_endpoint
    from sharder.remote.hub.connection import allowing_slow_uploads

    endpoint, login = read_endpoint()
    with allowing_slow_uploads():  # this download may start the Xet client that a push uses later
        if login:
            return Path(hf_hub_download(repo, name, endpoint=endpoint, headers={"authorization": login}))
        return Path(hf_hub_download(repo, name))


def _raise_unless_missing(error: Exception, repo: str, name: str) -> None:
    from huggingface_hub import constants

    from sharder.remote.failures import Kind, classify

    failure = classify(error)
    if failure.kind is Kind.LOCAL_DISK:
        raise SharderError(
            f"Cannot keep {name} of the tokenizer {repo} in the cache folder {constants.HF_HUB_CACHE} "
            f"({failure.reason}). Set HF_HOME to a folder on a local disk that you can write to, and run this again."
        ) from error
    if not failure.is_missing_file:
        reason = f'{failure.reason}: "{failure.message}"' if failure.message else failure.reason
        raise (SharderError if failure.status else UnreachableError)(
            f"Cannot get {name} of the tokenizer {repo} from the Hub ({reason}). Check the name and the network; a "
            "gated model needs `hf auth login`. --tokenizer also takes a local tokenizer.json, or a tiktoken encoding "
            "such as gpt2."
        ) from error
