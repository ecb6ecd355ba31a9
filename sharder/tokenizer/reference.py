"""Run the reference tokenizers, which define the correct ids.

The reference tokenizer is tiktoken for a tiktoken encoding, and the tokenizers library for a tokenizer.json. In both
classes, `encode` adds no special tokens, and treats text that looks like a special token as ordinary text.
`encode_to_array` returns the same ids as an array, as fast as the library allows.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.tokenizer.tokenizer import GPT2_PATTERN, SCHEMES, Tokenizer, TokenizerJson, special_tokens

if TYPE_CHECKING:
    import tiktoken
    import tokenizers

# These are all of the white space characters except the line breaks \r and \n.
_BLANK = r"\t\x0b\x0c \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"


def _long_runs(pattern: str, length: int) -> re.Pattern[str]:
    r"""Return a regex for the runs of `length` or more white space characters that `\s+(?!\S)` in `pattern` takes."""
    # Patterns newer than GPT-2's have a separate rule that matches a run up to its last line break.
    blank = _BLANK + r"\r\n" if pattern == GPT2_PATTERN else _BLANK
    not_at_the_end = r"(?!\Z)" if "$" in pattern else ""
    return re.compile(rf"(?<![{blank}])[{blank}]{{{length},}}+(?![{_BLANK}\r\n]){not_at_the_end}")


class Tiktoken:
    """Encode and decode text with tiktoken.

    A long run of white space overflows tiktoken's stack. The split pattern would make such a run a single piece, so
    this class cuts the run out of the text and encodes it as a single piece.
    """

    library = "tiktoken"

    def __init__(self, tokenizer: Tokenizer, long_run: int = 100_000) -> None:
        assert tokenizer.pattern
        self._tokenizer = tokenizer
        self._encoding = self._with_pattern(tokenizer.pattern)
        self._long_run = long_run
        self._long_runs = _long_runs(tokenizer.pattern, long_run) if tokenizer.pattern in SCHEMES else None

    def _with_pattern(self, pattern: str) -> "tiktoken.Encoding":
        import tiktoken

        tokenizer = self._tokenizer
        # Only `decode` uses this special token, because `encode_ordinary` ignores special tokens.
        special = {tokenizer.delimiter_text: tokenizer.delimiter} if tokenizer.delimiter_text else {}
        return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=tokenizer.ranks(), special_tokens=special)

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
            # The last space of the run belongs to the next word.
            done = run.end() if run.end() == len(text) else run.end() - 1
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
        with suppress(KeyError):  # tiktoken is faster, but it knows no special token except the delimiter.
            return self._encoding.decode(list(ids))
        return b"".join(self._pieces.get(each) or b"<|%d|>" % each for each in ids).decode(errors="replace")


class Tokenizers:
    """Encode and decode text with the tokenizers library, version 0.2x or 1.x.

    In version 1.x, a tokenizer must be compiled before use, and takes its options with each call.
    """

    library = "tokenizers"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def _load(self, settings: TokenizerJson) -> "tokenizers.Tokenizer":
        import tokenizers

        try:
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            return loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises a plain Exception.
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
        if hasattr(encoding, "ids_dlpack"):  # In 1.x, building the list takes longer than tokenizing.
            return np.asarray(np.from_dlpack(encoding.ids_dlpack), np.int64)
        return np.array(encoding.ids, np.uint32)

    def encode_as_usual(self, text: str) -> list[int]:
        """Encode text as transformers would, including the special tokens that the tokenizer adds."""
        return list(self._as_saved.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._as_saved.decode(list(ids), skip_special_tokens=False))


Reference = Tiktoken | Tokenizers


def load_reference(tokenizer: Tokenizer) -> Reference:
    return Tiktoken(tokenizer) if tokenizer.pattern else Tokenizers(tokenizer)


def _hide_special_pieces(settings: TokenizerJson) -> None:
    """Rename the special tokens in a Unigram model's vocabulary, so that no real text matches them.

    Otherwise the model would match text such as "</s>" as one of its own pieces.
    """
    pieces = settings["model"]["vocab"]
    if isinstance(pieces, list):
        for token in special_tokens(settings):
            if token["id"] < len(pieces):
                token["content"] = pieces[token["id"]][0] = f"\U0010ffff\0{token['id']}\0\U0010ffff"
