"""Trained tokens as the tokenizer.json and tokenizer_config.json that transformers and tokenizers load."""

import json
from collections.abc import Sequence

from sharder.tokenizing.tokenizer import GPT2_PATTERN, byte_alphabet

DELIMITER = "<|endoftext|>"


def _halves(token: bytes, ranks: dict[bytes, int]) -> tuple[bytes, bytes]:
    """The merge that made a token: what is left of it after all earlier merges."""
    parts, limit = [token[at : at + 1] for at in range(len(token))], ranks[token]
    while len(parts) > 2:
        rank, at = min((ranks.get(parts[at] + parts[at + 1], limit), at) for at in range(len(parts) - 1))
        if rank >= limit:  # no text is ever merged into this token, so any two known halves will do
            cut = next(at for at in range(1, len(token)) if token[:at] in ranks and token[at:] in ranks)
            return token[:cut], token[cut:]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts[0], parts[1]


def tokenizer_files(tokens: Sequence[bytes], pattern: str, special: Sequence[str]) -> dict[str, bytes]:
    """The special tokens get the highest ids."""
    alphabet, ranks = byte_alphabet(), {token: rank for rank, token in enumerate(tokens)}

    def spelled(token: bytes) -> str:
        return token.decode("latin-1").translate(alphabet)

    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": pattern == GPT2_PATTERN,
    }
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    settings = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": at, "content": text} | flags for at, text in enumerate(special, len(tokens))],
        "normalizer": None,
        "pre_tokenizer": byte_level
        if byte_level["use_regex"]
        else {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {spelled(token): rank for token, rank in ranks.items()},
            "merges": [list(map(spelled, _halves(token, ranks))) for token in tokens if len(token) > 1],
        },
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": DELIMITER,
        "eos_token": DELIMITER,
        "clean_up_tokenization_spaces": False,  # so that any text decodes back to itself
    }
    for text in special:
        if text.strip("<>[]|").lower() == "pad":
            config["pad_token"] = text
    named = {"tokenizer_config.json": config, "tokenizer.json": settings}
    return {name: json.dumps(content, ensure_ascii=False).encode() + b"\n" for name, content in named.items()}
