"""Text that a tokenizer drops without a trace.

Only BPE can: its library passes over what the vocabulary lacks unless it has an unknown token, and no token need say
where a space was. WordPiece and Unigram, as in BERT and T5, mark what they lack.
"""

from collections.abc import Iterable, Iterator
from functools import cache

from sharder.tokenizing import agreement
from sharder.tokenizing.reference import Reference
from sharder.tokenizing.settings import pre_tokenizers
from sharder.tokenizing.token_texts import token_texts
from sharder.tokenizing.tokenizer import SCHEMES, Tokenizer

_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


class Losses:
    """Finds what one tokenizer drops. For most, it knows from their settings that there is nothing to look for."""

    def __init__(self, tokenizer: Tokenizer, reference: Reference, keeps_all_pieces: bool) -> None:
        """With `keeps_all_pieces`, it is known that normalizing and splitting drop nothing."""
        self._reference = reference
        self._missing_bytes = b""
        self._may_drop_characters = not keeps_all_pieces and tokenizer.pattern not in SCHEMES
        if tokenizer.pattern is None:
            settings = tokenizer.settings()
            is_byte_level = any(step["type"] == "ByteLevel" for step in pre_tokenizers(settings))
            if "merges" not in settings["model"]:
                self._may_drop_characters = False
            elif is_byte_level and not settings["model"].get("unk_token"):
                self._missing_bytes = bytes(set(agreement.missing_bytes(settings)) - _NEVER_IN_UTF8)
        self._texts = token_texts(tokenizer) if self._may_drop_characters else []
        self._is_dropped = cache(self._try_character)

    def among(self, texts: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """The number of each text that loses something, with the characters that it loses in whole or in part."""
        if self._may_drop_characters or self._missing_bytes:
            for number, text in enumerate(texts):
                if self._may_drop_characters or len(text.translate(None, self._missing_bytes)) < len(text):
                    decoded = text.decode()
                    dropped = sorted(filter(self._is_dropped, set(decoded)))
                    if dropped:
                        yield number, "".join(each * decoded.count(each) for each in dropped).encode()

    def _try_character(self, character: str) -> bool:
        if not set(self._missing_bytes).isdisjoint(character.encode()):
            return True
        if not self._may_drop_characters:
            return False
        if character.isspace():  # which a mark on the word before or after it can stand for
            return self._kept_of(f"a{character}a") == self._kept_of("aa")
        return not self._kept_of(character).strip()

    def _kept_of(self, text: str) -> bytes:
        return b"".join(self._texts[each] for each in self._reference.encode(text))
