"""Trained tokens as the tokenizer.json and tokenizer_config.json that transformers and tokenizers load."""

import json
from collections.abc import Sequence
from itertools import pairwise

from sharder.tokenizing.for_transformers import CONFIG_NAME, config_text
from sharder.tokenizing.tokenizer import END_OF_TEXT, GPT2_PATTERN, byte_alphabet

FILE_NAMES = (CONFIG_NAME, "tokenizer.json")  # in the order in which they are written


def tokenizer_files(tokens: Sequence[bytes], pattern: str, special: Sequence[str]) -> dict[str, bytes]:
    """Their contents by name. The special tokens get the highest ids."""
    settings = json.dumps(_settings(tokens, pattern, special), ensure_ascii=False).encode() + b"\n"
    return dict(zip(FILE_NAMES, (config_text(special, END_OF_TEXT, END_OF_TEXT), settings), strict=True))


def _settings(tokens: Sequence[bytes], pattern: str, special: Sequence[str]) -> dict[str, object]:
    is_gpt2 = pattern == GPT2_PATTERN  # which the ByteLevel step has built in
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": is_gpt2}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": at, "content": text} | flags for at, text in enumerate(special, len(tokens))],
        "normalizer": None,
        "pre_tokenizer": byte_level if is_gpt2 else {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": _model(tokens),
    }


def _model(tokens: Sequence[bytes]) -> dict[str, object]:
    alphabet = byte_alphabet()
    ranks = {token: rank for rank, token in enumerate(tokens)}

    def spelled(token: bytes) -> str:
        return token.decode("latin-1").translate(alphabet)

    return {
        "type": "BPE",
        "vocab": {spelled(token): rank for token, rank in ranks.items()},
        "merges": [[spelled(half) for half in _halves(token, ranks)] for token in tokens if len(token) > 1],
    }


def _halves(token: bytes, ranks: dict[bytes, int]) -> tuple[bytes, bytes]:
    """The merge that made a token: what is left of it after all earlier merges."""
    own_rank = ranks[token]
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pair_ranks = [ranks.get(left + right, own_rank) for left, right in pairwise(parts)]
        if min(pair_ranks) >= own_rank:  # no text is ever merged into this token, so any two known halves will do
            cut = next(at for at in range(1, len(token)) if token[:at] in ranks and token[at:] in ranks)
            return token[:cut], token[cut:]
        at = pair_ranks.index(min(pair_ranks))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts[0], parts[1]
