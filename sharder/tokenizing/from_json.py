"""Tokenizers that are a tokenizer.json, with the BOS and EOS that the files beside it name."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sharder.errors import SharderError, UsageError
from sharder.tokenizing.settings import all_ids
from sharder.tokenizing.tokenizer import IN_BRACKETS, Tokenizer, find_token_id, how_to_choose_delimiter, token_id

# The files that can name BOS and EOS, in the order in which they count, with how their keys end.
_CONFIG_FILES = {"tokenizer_config.json": "_token", "special_tokens_map.json": "_token", "config.json": "_token_id"}
_SENTENCEPIECE = (
    "a SentencePiece model",
    "Convert it with transformers: LlamaTokenizer.from_pretrained(its folder).save_pretrained(DIR), or with the "
    "class of its model, and give --tokenizer DIR.",
)
_RANKS = (
    "a list of tiktoken ranks, which lacks the split pattern and the special tokens",
    "In Python, make a tiktoken.Encoding of it with tiktoken.load.load_tiktoken_bpe, and pass that as "
    "sharder.build(..., tokenizer=encoding).",
)
_PICKLE = (
    "a pickle, which sharder never loads, because that can run any code",
    "If you trust it, load it yourself in Python, and pass the object as sharder.build(..., tokenizer=it).",
)


@dataclass(frozen=True)
class Roles:
    """A tokenizer's BOS and EOS, each as its text or its id."""

    bos: str | None = None
    eos: str | None = None
    are_ids: bool = False  # from a model's config.json, which is often left over from another tokenizer


def as_utf8(data: bytes) -> bytes:
    return data.decode(json.detect_encoding(data)).encode()


def parse(name: str, data: bytes, roles: Callable[[], Roles], delimiter: str | None, prefer_eos: bool) -> Tokenizer:
    try:
        data = as_utf8(data)
        settings = json.loads(data)
        ids = all_ids(settings)
        added = settings.get("added_tokens") or []
        vocab_size = max(ids.values()) + 1
    except (ValueError, LookupError, TypeError) as error:
        raise not_a_tokenizer_json(name, data, f"{type(error).__name__}: {error}") from error
    named = roles()
    texts = {number: text for text, number in ids.items()}
    special = [token["content"] for token in added if token.get("special")]
    how_to_choose = how_to_choose_delimiter(special)

    def id_of(role: str | None) -> int | None:
        found = None if role is None else find_token_id(role, ids, vocab_size)
        text = texts.get(found, "") if found is not None else ""
        is_a_word = named.are_ids and text not in special and not IN_BRACKETS.fullmatch(text)
        return None if is_a_word else found

    if delimiter is None:
        delimiter = (named.eos or named.bos) if prefer_eos else (named.bos or named.eos)
        if delimiter is None:
            raise UsageError(f"The tokenizer {name} names no BOS or EOS token. {how_to_choose}")
        if named.are_ids and id_of(delimiter) is None:
            raise UsageError(
                f"The config.json beside {name} gives the id {delimiter} for BOS or EOS, which is not a special token "
                f"there. {how_to_choose}"
            )
    chosen = token_id(name, delimiter, ids, vocab_size, "--delimiter")
    markers = tuple(texts[number] for number in (id_of(named.bos), id_of(named.eos)) if number in texts)
    return Tokenizer(name, data, None, vocab_size, chosen, id_of(named.eos), texts.get(chosen), markers)


def not_a_tokenizer_json(name: str, data: bytes, reason: str) -> SharderError:
    """Says what the file is instead, if it is a kind that people have."""
    if re.match(rb"\x80[\x02-\x05]", data):
        what, advice = _PICKLE
    elif re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", data):
        what, advice = _RANKS
    elif re.match(rb"\n.{1,2}\n", data, re.DOTALL):  # a protocol buffer that begins with a list of pieces
        what, advice = _SENTENCEPIECE
    else:
        return SharderError(f"{name} is not a tokenizer.json ({reason}). Write one with transformers' save_pretrained.")
    return SharderError(f"{name} is {what}. {advice}")


def roles_beside(find: Callable[[str], Path | None]) -> Roles:
    """From the first of the config files that names either token. `find` gives None for one that does not exist."""
    for name, ending in _CONFIG_FILES.items():
        if path := find(name):
            config = read_config(path)
            bos, eos = _token_in(config.get(f"bos{ending}")), _token_in(config.get(f"eos{ending}"))
            if bos or eos:
                return Roles(bos, eos, are_ids=ending == "_token_id")
    return Roles()


def read_config(path: Path) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SharderError(f"Cannot read {path} ({error}).") from error


def _token_in(value: object) -> str | None:
    if isinstance(value, dict):
        value = value.get("content")
    if isinstance(value, list):
        value = value[0] if value else None
    return None if value in (None, "") else str(value)
