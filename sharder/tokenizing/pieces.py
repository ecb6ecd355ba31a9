"""How many bytes of text each token stands for."""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sharder.tokenizing.settings import Settings, decoders, normalizers, piece_ids, pre_tokenizers
from sharder.tokenizing.tokenizer import Tokenizer

_SPACE_MARK = "▁"  # SentencePiece's sign for a space
_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def token_bytes(tokenizer: Tokenizer) -> NDArray[np.int64]:
    """By id. Special tokens and unused ids have 0.

    Each token is measured from its piece of the vocabulary. Decoding it alone would give three bytes for a part of a
    character, and none for a leading space.
    """
    counts = _bytes_by_id(tokenizer)
    return np.array([counts.get(number, 0) for number in range(tokenizer.vocab_size)], np.int64)


def _bytes_by_id(tokenizer: Tokenizer) -> dict[int, int]:
    if tokenizer.pattern:
        return {rank: len(piece) for piece, rank in tokenizer.ranks().items()}
    settings = tokenizer.settings()
    measure = _measure_for(settings)
    counts = {number: measure(piece) for piece, number in piece_ids(settings).items()}
    for token in settings["added_tokens"]:  # which are plain text, also in a byte-level vocabulary
        counts[token["id"]] = 0 if token.get("special") else len(token["content"].encode())
    return counts


def _measure_for(settings: Settings) -> Callable[[str], int]:
    steps = [*normalizers(settings), *pre_tokenizers(settings), *decoders(settings)]
    model = settings["model"]
    if any(step["type"] == "ByteLevel" for step in steps):
        return len  # each character stands for one byte
    has_space_marks = any(step["type"] == "Metaspace" or step.get("content") == _SPACE_MARK for step in steps)
    continuation = model.get("continuing_subword_prefix")
    word_end = model.get("end_of_word_suffix")

    def measure(piece: str) -> int:
        if model.get("byte_fallback") and _ONE_BYTE.fullmatch(piece):
            return 1
        if has_space_marks:
            piece = piece.replace(_SPACE_MARK, " ")
        if continuation:  # WordPiece drops the spaces, so one is counted for each word
            piece = piece.removeprefix(continuation) if piece.startswith(continuation) else f" {piece}"
        if word_end:
            piece = piece.replace(word_end, " ")
        return len(piece.encode())

    return measure
