"""Added tokens that only the files beside a tokenizer.json list. transformers adds them when it loads the folder."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sharder.errors import SharderError
from sharder.tokenizing.from_json import as_utf8, read_config
from sharder.tokenizing.hub_files import UnreachableError
from sharder.tokenizing.settings import AddedToken, all_ids, plain_token

_RULES = ("special", "normalized", "single_word", "lstrip", "rstrip")


def with_added_tokens(name: str, data: bytes, find: Callable[[str], Path | None]) -> bytes:
    """The tokenizer.json with those tokens in it. If there are none, or it is no tokenizer.json, its very bytes."""
    try:
        settings = json.loads(as_utf8(data))
        added = settings.get("added_tokens") or []
        ids = all_ids(settings)
    except (ValueError, LookupError, TypeError, AttributeError):
        return data
    known = {token["content"] for token in added}
    # A special token that is a piece already changes nothing, since special tokens are never looked for in text.
    new = [
        token
        for token in _listed_beside(name, find)
        if token["content"] not in known and not (token["special"] and token["content"] in ids)
    ]
    if not new:
        return data
    next_id = max(ids.values()) + 1
    for token in sorted(new, key=lambda token: token["id"]):
        if token["id"] != ids.get(token["content"], next_id):
            raise SharderError(
                f"The files beside {name} give the added token {token['content']!r} the id {token['id']}, which does "
                "not fit its tokenizer.json. Load it with transformers, and give --tokenizer what save_pretrained "
                "writes."
            )
        next_id = max(next_id, token["id"] + 1)
        added.append(token)
    return json.dumps(settings | {"added_tokens": added}, ensure_ascii=False).encode()


def _listed_beside(name: str, find: Callable[[str], Path | None]) -> list[AddedToken]:
    """In tokenizer_config.json, or as older versions of transformers saved them."""
    config = _config_in(find, "tokenizer_config.json")
    try:
        if "added_tokens_decoder" in config:
            listed = config["added_tokens_decoder"].items()
            return [_token(int(number), token["content"], token) for number, token in listed]
        ids = _config_in(find, "added_tokens.json")
        special = _special_texts(config | _config_in(find, "special_tokens_map.json")) if ids else set()
        return [_token(int(number), text, {"special": text in special}) for text, number in ids.items()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SharderError(f"The list of added tokens beside {name} is damaged ({error!r}). Save it again.") from None


def _config_in(find: Callable[[str], Path | None], name: str) -> dict[str, Any]:
    """Without the network, a cached tokenizer is what the cache has of it, as it is for transformers."""
    with suppress(UnreachableError):
        if path := find(name):
            return read_config(path)
    return {}


def _token(number: int, content: str, rules: dict[str, Any]) -> AddedToken:
    rules = {"normalized": not rules.get("special")} | rules
    return plain_token(number, content) | {key: bool(rules.get(key)) for key in _RULES}  # type: ignore[return-value]


def _special_texts(config: dict[str, Any]) -> set[str]:
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    tokens += config.get("additional_special_tokens") or []
    return {token["content"] if isinstance(token, dict) else token for token in tokens}
