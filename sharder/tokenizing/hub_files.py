"""A tokenizer's files from the Hub, through huggingface_hub and its cache."""

from pathlib import Path

from sharder.errors import SharderError


class FetchError(SharderError):
    """It is not known whether the file exists."""


def fetch(repo: str, name: str) -> Path | None:
    """None only if the Hub says that the repository has no such file. A cached answer needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is None:
            return Path(hf_hub_download(repo, name))
        return Path(cached) if isinstance(cached, str) else None
    except Exception as error:  # the Hub client's errors share no base class
        if _says_no_such_file(error):
            return None
        raise FetchError(
            f"Cannot get {name} of the tokenizer {repo} from the Hub ({type(error).__name__}). Check the name and the "
            "network; a gated model needs `hf auth login`. --tokenizer also takes a local tokenizer.json, or a "
            "tiktoken encoding such as gpt2."
        ) from error


def _says_no_such_file(error: BaseException) -> bool:
    """A mirror may answer a bare 404, without the Hub's code for what is missing."""
    response = getattr(error, "response", None)
    if response is None:
        return error.__cause__ is not None and _says_no_such_file(error.__cause__)
    return response.status_code == 404 and response.headers.get("X-Error-Code") in (None, "EntryNotFound")
