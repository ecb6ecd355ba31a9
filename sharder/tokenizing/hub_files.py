"""A tokenizer's files from the Hub, through huggingface_hub and its cache."""

from pathlib import Path

from sharder.errors import SharderError


class FetchError(SharderError):
    """It is not known whether the file exists."""


def fetch(repo: str, name: str) -> Path | None:
    """None only if the Hub says that the repository has no such file. A cached answer needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        cached = try_to_load_from_cache(repo, name)
        if cached is None:
            return Path(hf_hub_download(repo, name))
        return Path(cached) if isinstance(cached, str) else None
    except Exception as error:  # the Hub client's errors share no base class
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise FetchError(
            f"Cannot get {name} of the tokenizer {repo} from the Hub ({type(error).__name__}). Check the name and the "
            "network; a gated model needs `hf auth login`. --tokenizer also takes a local tokenizer.json, or a "
            "tiktoken encoding such as gpt2."
        ) from error
