"""The parts of a tokenizer.json that sharder looks at."""

import json
from collections.abc import Mapping
from typing import NotRequired, TypedDict, cast

Stage = Mapping[str, object]  # of a normalizer, a pre-tokenizer or a decoder

SPACE_MARK = "\u2581"  # as SentencePiece writes a space


class AddedToken(TypedDict):
    id: int
    content: str
    special: NotRequired[bool]
    normalized: NotRequired[bool]
    single_word: NotRequired[bool]
    lstrip: NotRequired[bool]
    rstrip: NotRequired[bool]


class Model(TypedDict):
    vocab: dict[str, int] | list[list[str | float]]  # a Unigram model lists its pieces, each with a score
    merges: NotRequired[list[object]]
    unk_token: NotRequired[str | None]
    dropout: NotRequired[float | None]
    byte_fallback: NotRequired[bool]
    ignore_merges: NotRequired[bool]
    continuing_subword_prefix: NotRequired[str | None]
    end_of_word_suffix: NotRequired[str | None]


class TokenizerJson(TypedDict):
    model: Model
    added_tokens: list[AddedToken]
    normalizer: NotRequired[Stage | None]
    pre_tokenizer: NotRequired[Stage | None]
    decoder: NotRequired[Stage | None]
    piece_normalizer: NotRequired[Stage | None]


def parse(data: bytes) -> TokenizerJson:
    """Without what would cut, pad or randomise a document."""
    settings = json.loads(data) | {"truncation": None, "padding": None}
    settings["added_tokens"] = settings.get("added_tokens") or []
    if settings["model"].get("dropout"):
        settings["model"]["dropout"] = None
    return cast(TokenizerJson, settings)


def piece_ids(settings: TokenizerJson) -> dict[str, int]:
    """The model's own pieces, without the added tokens."""
    vocab = settings["model"]["vocab"]
    if isinstance(vocab, dict):
        return dict(vocab)
    return {str(entry[0]): number for number, entry in enumerate(vocab)}


def all_ids(settings: TokenizerJson) -> dict[str, int]:
    return piece_ids(settings) | {token["content"]: token["id"] for token in settings.get("added_tokens") or []}


def normalizers(settings: TokenizerJson) -> list[Stage]:
    return _flattened(settings.get("normalizer"), "normalizers")


def pre_tokenizers(settings: TokenizerJson) -> list[Stage]:
    return _flattened(settings.get("pre_tokenizer"), "pretokenizers")


def decoders(settings: TokenizerJson) -> list[Stage]:
    return _flattened(settings.get("decoder"), "decoders")


def _flattened(step: Stage | None, key: str) -> list[Stage]:
    if not step:
        return []
    if step["type"] == "Sequence":
        return [each for inner in cast(list[Stage], step[key]) for each in _flattened(inner, key)]
    return [step]


def special_tokens(settings: TokenizerJson) -> list[AddedToken]:
    """These are never found in a document's text."""
    return [token for token in settings["added_tokens"] if token.get("special")]


def ordinary_tokens(settings: TokenizerJson) -> list[AddedToken]:
    """These are found in the text before it is split in any other way."""
    return [token for token in settings["added_tokens"] if not token.get("special")]


def plain_token(number: int, content: str) -> AddedToken:
    """An ordinary token that is matched wherever it stands."""
    return AddedToken(
        id=number, content=content, special=False, normalized=False, single_word=False, lstrip=False, rstrip=False
    )
