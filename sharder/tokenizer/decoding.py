"""Find the bytes of text that each token stands for, and give trainers a folder's own tokenizer.

The bytes come from the vocabulary. Decoding one token alone would give U+FFFD for a part of a character, and would drop
a leading space.
"""

import operator
import os
import re
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cached_property
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

from sharder.errors import UsageError
from sharder.folder.state import FolderState
from sharder.paths import parse_path
from sharder.terminal import get_logger
from sharder.tokenizer.reference import Reference, load_reference
from sharder.tokenizer.tokenizer import (
    SPACE_MARK,
    Stage,
    Tokenizer,
    TokenizerJson,
    byte_alphabet,
    decoders,
    load_folder_tokenizer,
    normalizers,
    piece_ids,
    pre_tokenizers,
    special_tokens,
)

log = get_logger(__name__)

_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_LLAMA_DECODERS = [
    {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]

_PROBE = "Plain words, then  two spaces,\n\n\ta tab, 12345, café, 中文 and 🙂."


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


def load_tokenizer(path: str | os.PathLike[str]) -> "FolderTokenizer":
    """The tokenizer that made a folder's shards, from the copy that the folder keeps. It needs no network."""
    return FolderTokenizer(load_folder_tokenizer(FolderState.load(parse_path(path, "the folder"))))


class FolderTokenizer:
    """Text to the ids that the shards have for it, and back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _reference(self) -> Reference:
        return load_reference(self._tokenizer)

    @property
    def vocab_size(self) -> int:
        """The highest id plus one."""
        return self._tokenizer.vocab_size

    @property
    def delimiter(self) -> int:
        """The id between documents. Begin a prompt with it."""
        return self._tokenizer.delimiter

    def encode(self, text: str) -> list[int]:
        """The ids of a document with that text, without its delimiter. What looks like a special token stays text."""
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string; got {text!r:.60}.")
        return self._reference.encode(text)

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of a list, array or tensor of ids, with the special tokens spelled out."""
        try:
            numbers = [operator.index(each) for each in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        except TypeError:
            raise UsageError(f"decode takes one row of ids; got {ids!r:.60}.") from None
        if wrong := [each for each in numbers if not 0 <= each < self.vocab_size]:
            raise UsageError(
                f"{wrong[0]} is no id of {self._tokenizer.name}, which has 0 to {self.vocab_size - 1:,}. Leave out "
                "padding, and sample only from the first vocab_size logits."
            )
        return self._reference.decode(numbers)

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """For each id, the bytes of UTF-8 that it stands for, with 0 for special tokens. It is for bits per byte."""
        table = token_bytes(self._tokenizer)
        counted, true = int(table[self.encode(_PROBE)].sum()), len(_PROBE.encode())
        if counted not in (true, true + 1):  # SentencePiece puts a space before each document
            log.warning(
                "The tokenizer %s changes or drops a part of the text, so token_bytes is not exact: it counts %d bytes "
                "for a sample of %d. Do not compare its bits per byte with another tokenizer's.",
                self._tokenizer.name,
                counted,
                true,
            )
        return table

    def __getstate__(self) -> dict[str, object]:
        return {"_tokenizer": self._tokenizer}

    def __repr__(self) -> str:
        return f"<the tokenizer {self._tokenizer.name}, with {self.vocab_size:,} ids>"
