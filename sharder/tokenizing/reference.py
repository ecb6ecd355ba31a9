"""The libraries that define the right ids: tiktoken for its encodings, and tokenizers for a tokenizer.json."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

from sharder.errors import SharderError
from sharder.tokenizing.tokenizer import GPT2_PATTERN, SCHEMES, Tokenizer

_BLANK = r"\t\x0b\x0c \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # white space but for line ends


class Reference(Protocol):
    library: str

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone. What looks like a special token stays text."""

    def decode(self, ids: Sequence[int]) -> str: ...


def load_reference(tokenizer: Tokenizer) -> Reference:
    return Tiktoken(tokenizer) if tokenizer.pattern else Tokenizers(tokenizer)


class Tiktoken:
    library = "tiktoken"

    def __init__(self, tokenizer: Tokenizer, long_run: int = 100_000) -> None:
        self._tokenizer = tokenizer
        self._encoding = self._with_pattern(tokenizer.pattern or "")
        # The pattern's `\s+(?!\S)` overflows tiktoken's stack on a long run, so such a run is taken out and encoded
        # as the one piece that it is. Later patterns match up to a run's last line end in another way.
        blank = _BLANK + r"\r\n" * (tokenizer.pattern == GPT2_PATTERN)
        follower = rf"(?![{_BLANK}\r\n])" + r"(?!\Z)" * ("$" in (tokenizer.pattern or ""))
        self._long_run, self._long_runs = long_run, re.compile(rf"(?<![{blank}])[{blank}]{{{long_run},}}+{follower}")

    def _with_pattern(self, pattern: str) -> Any:
        import tiktoken

        return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=self._tokenizer.ranks(), special_tokens={})

    @cached_property
    def _one_piece(self) -> Any:
        return self._with_pattern(r"[\s\S]+")

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        done = 0
        for run in (
            self._long_runs.finditer(text) if len(text) >= self._long_run and self._tokenizer.pattern in SCHEMES else ()
        ):
            ids += self._encoding.encode_ordinary(text[done : run.start()])
            done = run.end() - (run.end() < len(text))  # the run's last character goes with the next word
            ids += self._one_piece.encode_ordinary(text[run.start() : done])
        ids += self._encoding.encode_ordinary(text[done:])
        return ids

    @cached_property
    def _pieces(self) -> dict[int, bytes]:
        return {rank: piece for piece, rank in self._tokenizer.ranks().items()}

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._pieces.get(each) or b"<|%d|>" % each for each in ids).decode(errors="replace")


class Tokenizers:
    """Works with tokenizers 0.2x and with 1.x, where a tokenizer is compiled first and takes its options per call."""

    library = "tokenizers"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def _load(self, settings: dict[str, Any]) -> Any:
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
    def _as_saved(self) -> Any:
        return self._load(self._tokenizer.settings())

    @cached_property
    def _text_only(self) -> tuple[Any, dict[str, bool]]:
        settings = self._tokenizer.settings()
        if isinstance(pieces := settings["model"]["vocab"], list):
            # A Unigram model would still find "</s>" among its own pieces, so those get names that no text has.
            special = [token for token in settings["added_tokens"] if token.get("special")]
            for token in (token for token in special if token["id"] < len(pieces)):
                token["content"] = pieces[token["id"]][0] = f"\U0010ffff\0{token['id']}\0\U0010ffff"
        loaded = self._load(settings)
        if hasattr(loaded, "encode_special_tokens"):
            loaded.encode_special_tokens = True
            return loaded, {}
        return loaded, {"encode_special_tokens": True}

    def encode(self, text: str) -> list[int]:
        loaded, options = self._text_only
        return list(loaded.encode(text, add_special_tokens=False, **options).ids)

    def encode_as_usual(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer adds, as transformers would encode it."""
        return list(self._as_saved.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._as_saved.decode(list(ids), skip_special_tokens=False))
