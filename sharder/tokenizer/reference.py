"""Run the libraries that define the right ids: tiktoken for its encodings, and tokenizers for a tokenizer.json.

For both, `encode` adds no special tokens, and treats text that looks like a special token as ordinary text.
`encode_to_array` gives the same ids, as fast as the library allows.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.tokenizer.tokenizer import GPT2_PATTERN, SCHEMES, Tokenizer, TokenizerJson, special_tokens

if TYPE_CHECKING:
    import tiktoken
    import tokenizers

_BLANK = r"\t\x0b\x0c \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # white space but for line ends


def _long_runs(pattern: str, length: int) -> re.Pattern[str]:
    r"""Finds the runs of white space that the pattern's `\s+(?!\S)` would match, from that length up."""
    # Later patterns than GPT-2's match up to a run's last line end in another way.
    blank = _BLANK + r"\r\n" if pattern == GPT2_PATTERN else _BLANK
    not_at_the_end = r"(?!\Z)" if "$" in pattern else ""
    return re.compile(rf"(?<![{blank}])[{blank}]{{{length},}}+(?![{_BLANK}\r\n]){not_at_the_end}")


class Tiktoken:
    """A long run of white space overflows tiktoken's stack, so it is taken out and encoded as the one piece it is."""

    library = "tiktoken"

    def __init__(self, tokenizer: Tokenizer, long_run: int = 100_000) -> None:
        assert tokenizer.pattern
        self._tokenizer = tokenizer
        self._encoding = self._with_pattern(tokenizer.pattern)
        self._long_run = long_run
        self._long_runs = _long_runs(tokenizer.pattern, long_run) if tokenizer.pattern in SCHEMES else None

    def _with_pattern(self, pattern: str) -> "tiktoken.Encoding":
        import tiktoken

        return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=self._tokenizer.ranks(), special_tokens={})

    @cached_property
    def _as_one_piece(self) -> "tiktoken.Encoding":
        return self._with_pattern(r"[\s\S]+")

    def encode(self, text: str) -> list[int]:
        if self._long_runs is None or len(text) < self._long_run:
            return self._encoding.encode_ordinary(text)
        ids: list[int] = []
        done = 0
        for run in self._long_runs.finditer(text):
            ids += self._encoding.encode_ordinary(text[done : run.start()])
            done = run.end() if run.end() == len(text) else run.end() - 1  # its last space goes with the next word
            ids += self._as_one_piece.encode_ordinary(text[run.start() : done])
        return ids + self._encoding.encode_ordinary(text[done:])

    def encode_to_array(self, text: str) -> NDArray[np.integer]:
        return np.array(self.encode(text), np.uint32)

    @cached_property
    def _pieces(self) -> dict[int, bytes]:
        pieces = {rank: piece for piece, rank in self._tokenizer.ranks().items()}
        if self._tokenizer.delimiter_text:
            pieces.setdefault(self._tokenizer.delimiter, self._tokenizer.delimiter_text.encode())
        return pieces

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._pieces.get(each) or b"<|%d|>" % each for each in ids).decode(errors="replace")


class Tokenizers:
    """Works with tokenizers 0.2x and with 1.x, where a tokenizer is compiled first and takes its options per call."""

    library = "tokenizers"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def _load(self, settings: TokenizerJson) -> "tokenizers.Tokenizer":
        import tokenizers

        try:
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            return loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # it raises the base class
            raise SharderError(
                f"tokenizers {tokenizers.__version__} cannot load {self._tokenizer.name}: {error}. "
                "Check the file, or upgrade tokenizers."
            ) from error

    @cached_property
    def _as_saved(self) -> "tokenizers.Tokenizer":
        return self._load(self._tokenizer.settings())

    @cached_property
    def _for_plain_text(self) -> "tokenizers.Tokenizer":
        settings = self._tokenizer.settings()
        _hide_special_pieces(settings)
        loaded = self._load(settings)
        if hasattr(loaded, "encode_special_tokens"):
            loaded.encode_special_tokens = True
        return loaded

    def _encoding_of(self, text: str) -> "tokenizers.Encoding":
        loaded = self._for_plain_text
        if hasattr(loaded, "encode_special_tokens"):
            return loaded.encode(text, add_special_tokens=False)
        return loaded.encode(text, add_special_tokens=False, encode_special_tokens=True)

    def encode(self, text: str) -> list[int]:
        return list(self._encoding_of(text).ids)

    def encode_to_array(self, text: str) -> NDArray[np.integer]:
        encoding = self._encoding_of(text)
        if hasattr(encoding, "ids_dlpack"):  # in 1.x, making the list takes longer than tokenizing
            return np.asarray(np.from_dlpack(encoding.ids_dlpack), np.int64)
        return np.array(encoding.ids, np.uint32)

    def encode_as_usual(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer adds, as transformers would encode it."""
        return list(self._as_saved.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._as_saved.decode(list(ids), skip_special_tokens=False))


Reference = Tiktoken | Tokenizers


def load_reference(tokenizer: Tokenizer) -> Reference:
    return Tiktoken(tokenizer) if tokenizer.pattern else Tokenizers(tokenizer)


def _hide_special_pieces(settings: TokenizerJson) -> None:
    """A Unigram model would still find "</s>" among its own pieces, so those get names that no text has."""
    pieces = settings["model"]["vocab"]
    if isinstance(pieces, list):
        for token in special_tokens(settings):
            if token["id"] < len(pieces):
                token["content"] = pieces[token["id"]][0] = f"\U0010ffff\0{token['id']}\0\U0010ffff"
