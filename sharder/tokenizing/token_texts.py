"""The bytes of text that each token stands for.

They come from the vocabulary. Decoding a token alone would give U+FFFD for a part of a character, and drop a leading
space.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from sharder.tokenizing.settings import (
    SPACE_MARK,
    Stage,
    TokenizerJson,
    decoders,
    normalizers,
    piece_ids,
    pre_tokenizers,
    special_tokens,
)
from sharder.tokenizing.tokenizer import Tokenizer, byte_alphabet

_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_LLAMA_DECODERS = [
    {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


class Decoding(Enum):
    """How a document's text follows from its tokens' texts."""

    JOINED = auto()
    JOINED_WITHOUT_FIRST_SPACE = auto()
    OTHER = auto()  # only the reference library can say


def decoding_of(tokenizer: Tokenizer) -> Decoding:
    if tokenizer.pattern:
        return Decoding.JOINED
    steps = decoders(tokenizer.settings())
    if [step["type"] for step in steps] == ["ByteLevel"] or steps == _LLAMA_DECODERS[:-1]:
        return Decoding.JOINED
    if steps == _LLAMA_DECODERS:
        return Decoding.JOINED_WITHOUT_FIRST_SPACE
    return Decoding.OTHER


def token_texts(tokenizer: Tokenizer) -> list[bytes]:
    """By id. An unused id has none, and neither has a special token of tiktoken."""
    if tokenizer.pattern:
        texts = {rank: piece for piece, rank in tokenizer.ranks().items()}
    else:
        settings = tokenizer.settings()
        text_of = _piece_reader(settings)
        texts = {number: text_of(piece) for piece, number in piece_ids(settings).items()}
        space_mark = SPACE_MARK if _has_space_marks(settings) else " "
        for token in settings["added_tokens"]:  # which are plain text, also in a byte-level vocabulary
            texts[token["id"]] = token["content"].replace(space_mark, " ").encode()
    return [texts.get(number, b"") for number in range(tokenizer.vocab_size)]


def token_bytes(tokenizer: Tokenizer) -> NDArray[np.int64]:
    """The length of each id's text, with 0 for special tokens."""
    lengths = np.array([len(text) for text in token_texts(tokenizer)], np.int64)
    if not tokenizer.pattern:
        lengths[[token["id"] for token in special_tokens(tokenizer.settings()) if token["id"] < len(lengths)]] = 0
    return lengths


def _steps(settings: TokenizerJson) -> list[Stage]:
    return [*normalizers(settings), *pre_tokenizers(settings), *decoders(settings)]


def _has_space_marks(settings: TokenizerJson) -> bool:
    return any(step["type"] == "Metaspace" or step.get("content") == SPACE_MARK for step in _steps(settings))


def _piece_reader(settings: TokenizerJson) -> Callable[[str], bytes]:
    if any(step["type"] == "ByteLevel" for step in _steps(settings)):
        byte_of = {character: bytes([byte]) for byte, character in byte_alphabet().items()}
        return lambda piece: b"".join([byte_of.get(each) or each.encode() for each in piece])

    model = settings["model"]
    has_space_marks = _has_space_marks(settings)
    continuation = model.get("continuing_subword_prefix")
    word_end = model.get("end_of_word_suffix")

    def text_of(piece: str) -> bytes:
        if model.get("byte_fallback") and (one_byte := _ONE_BYTE.fullmatch(piece)):
            return bytes.fromhex(one_byte[1])
        if has_space_marks:
            piece = piece.replace(SPACE_MARK, " ")
        if continuation:  # WordPiece drops the spaces, so each word gets one
            piece = piece.removeprefix(continuation) if piece.startswith(continuation) else f" {piece}"
        if word_end:
            piece = piece.replace(word_end, " ")
        return piece.encode()

    return text_of
