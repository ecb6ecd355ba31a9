"""Check when the fast tokenizer (gigatoken) gives the correct ids, and whether a tokenizer loses text.

- `family_of` decides whether gigatoken is known to give the same ids as the reference tokenizer for a given tokenizer.
- `Risks` finds the *risky* characters, on which the two libraries may still differ. The reference tokenizer encodes any
  text that contains a risky character.
- `Losses` finds text that a tokenizer drops silently. Only BPE can do that. A BPE model without an unknown token skips
  anything that is missing from its vocabulary, and its tokens do not have to record spaces. WordPiece and Unigram, as
  in BERT and T5, emit an unknown token instead.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from sharder.tokenizer.decoding import token_texts
from sharder.tokenizer.joined import Joined
from sharder.tokenizer.reference import Reference
from sharder.tokenizer.tokenizer import (
    SCHEMES,
    SPACE_MARK,
    Stage,
    Tokenizer,
    TokenizerJson,
    byte_alphabet,
    normalizers,
    ordinary_tokens,
    pre_tokenizers,
    special_tokens,
)

_PROBE = (
    "The quick brown fox isn't here; it's gone, THEY'LL say. We've I'M don'T o'clock 'tis CamelCaseWord snake_case\n"
    "1 22 333 4444 1234567 3.14159 1,000,000 2nd x86_64 $5.00 100% ½ ² ٣٤٥ a/b/c http://a.b/c?d=e#f  7\n\n8\n"
    "def f(x):\n    if x:\n\t\treturn  [1,   2]  \n\n\n}\r\n\r\n...\n/x !!! ?!\n"
    " -- \u00a0a\u2003b \u3000 c\x00\x1f\x85d \u2581e\u2581 <0x41>\n"
    "naïve cafe\u0301 Å A\u030a ﬁ ß İı Привет, мир. Ελλάδα مرحبا بالعالم. שלום हिन्दी में लिखा है। தமிழ் ภาษาไทย\n"
    "中文，没有空格。日本語のテキスト、です。\n한국어 \u1112\u1161\u11ab "
    "👩‍👩‍👧 🙂🙂 \ufeff\ufffd <s></s> <|endoftext|> [CLS] <pad>  end  "
)
# A vocabulary may lack these bytes and still run on gigatoken, because `Risks` can detect text that contains them. They
# are the control characters, and the bytes that do not start any assigned character in UTF-8.
_BYTES_THAT_MAY_LACK = {*range(0x20), 0xC0, 0xC1, 0xF1, 0xF2, *range(0xF5, 0x100)}

# These versions of the reference tokenizers were compared with gigatoken on every code point.
_MEASURED = ("tiktoken 0.14.", "tokenizers 0.23.", "tokenizers 1.0.")
# With the measured versions, only characters that start with one of these bytes give different ids. Searching for a few
# bytes is faster than decoding the text.
_FIRST_BYTES = b"\xdf\xe0\xe1\xea\xf0"
_NUM_CODE_POINTS = 0x110000
_NUMERALS_END = 0x20000  # Unicode has no numerals after this code point.

_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


class Family(Enum):
    """List the kinds of tokenizer that gigatoken can run."""

    BYTE_LEVEL = auto()  # As in GPT-2, a regex splits the text, and bytes merge within each piece.
    SINGLE_DIGITS = auto()  # As in SmolLM2, each numeral is split off first. The rest is like BYTE_LEVEL.
    BYTE_FALLBACK = auto()  # As in Llama 2, characters merge, and a character without a token becomes its bytes.


class NeedsReferenceError(Exception):
    """Raised when the reference tokenizer must do all of the work. The message gives the reason."""


def family_of(tokenizer: Tokenizer) -> Family:
    """Return a tokenizer's family, or raise NeedsReferenceError if gigatoken cannot run it."""
    if tokenizer.pattern in SCHEMES:
        return Family.BYTE_LEVEL
    if tokenizer.pattern:
        raise NeedsReferenceError("this tokenizer has an unusual split pattern")
    settings = tokenizer.settings()
    model = settings["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise NeedsReferenceError("this tokenizer is not byte-level BPE")
    if settings.get("piece_normalizer"):
        raise NeedsReferenceError("this tokenizer normalizes text")
    _check_added_tokens(settings)
    if model.get("byte_fallback"):
        _check_byte_fallback(settings)
        return Family.BYTE_FALLBACK
    if any(step["type"] != "NFC" for step in normalizers(settings)):
        raise NeedsReferenceError("this tokenizer normalizes text")
    normalized = [token["content"] for token in ordinary_tokens(settings) if token.get("normalized")]
    if normalizers(settings) and "".join(normalized).strip(" \t\n"):
        raise NeedsReferenceError("this tokenizer's added tokens have their own matching rules")
    if splits_like_tiktoken(pre_tokenizers(settings)):
        return Family.BYTE_LEVEL
    if _splits_single_digits(settings):
        return Family.SINGLE_DIGITS
    raise NeedsReferenceError("this tokenizer splits text in an unusual way")


def splits_like_tiktoken(steps: list[Stage]) -> bool:
    """Return whether the pre-tokenizers split text with one regular expression and then convert it to bytes."""
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False} as byte_level]:
            # gigatoken accepts use_regex=false, but then gives wrong ids without an error.
            return bool(byte_level.get("use_regex", True))
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": _}},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return True  # gigatoken itself refuses a regular expression that it does not know.
    return False


def _splits_single_digits(settings: TokenizerJson) -> bool:
    match pre_tokenizers(settings):
        case [{"type": "Digits", "individual_digits": True}, byte_level] if splits_like_tiktoken([byte_level]):
            is_plain = not normalizers(settings) and not ordinary_tokens(settings)
            return is_plain and set(missing_bytes(settings)) <= _BYTES_THAT_MAY_LACK
    return False


def missing_bytes(settings: TokenizerJson) -> list[int]:
    """Return the bytes that have no token in a byte-level vocabulary. The reference tokenizer drops these bytes."""
    return [byte for byte, character in byte_alphabet().items() if character not in settings["model"]["vocab"]]


def _check_byte_fallback(settings: TokenizerJson) -> None:
    """Raise NeedsReferenceError unless a tokenizer with byte fallback works like Llama 2's tokenizer."""
    match normalizers(settings), pre_tokenizers(settings):
        case [
            {"type": "Prepend", "prepend": "\u2581"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        ], []:
            pass  # Older conversions of SentencePiece models have this form.
        case [], [{"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": _}]:
            pass  # Newer conversions have this form.
        case _:
            raise NeedsReferenceError("this tokenizer normalizes or splits text in an unusual way")
    vocab = settings["model"]["vocab"]
    if settings["model"].get("ignore_merges") or not all(f"<0x{byte:02X}>" in vocab for byte in range(256)):
        raise NeedsReferenceError("this tokenizer's merges or byte fallback differ from Llama 2's")
    if any(re.search(f"[^{SPACE_MARK}]{SPACE_MARK}", str(piece)) for piece in vocab):
        raise NeedsReferenceError("this tokenizer has tokens that span several words")


def _check_added_tokens(settings: TokenizerJson) -> None:
    """Raise NeedsReferenceError if gigatoken might match the added tokens differently from the reference."""
    ordinary = ordinary_tokens(settings)
    special = [token["content"] for token in special_tokens(settings)]
    is_mixed = len({token.get("normalized") for token in ordinary}) > 1
    has_rules = any(token.get("single_word") or token.get("lstrip") or token.get("rstrip") for token in ordinary)
    if is_mixed or has_rules or any(_overlap(token["content"], each) for token in ordinary for each in special):
        raise NeedsReferenceError("this tokenizer's added tokens have their own matching rules")


def _overlap(one: str, other: str) -> bool:
    """Return whether one string contains the other, or ends with the start of the other."""
    lengths = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one.endswith(other[:n]) or other.endswith(one[:n]) for n in lengths)


def probe_text(tokenizer: Tokenizer) -> str:
    """Return a test text that exercises a tokenizer's rules, and contains its added tokens in several contexts."""
    tokens = []
    if tokenizer.pattern is None:
        settings = tokenizer.settings()
        tokens = [token["content"] for token in ordinary_tokens(settings)[:2000] + special_tokens(settings)[:20]]
    return "".join(f"a{each}a {each} a\n{each}\na{each}, {each}{each}." for each in tokens) + _PROBE


class Risks:
    """Find the texts on which gigatoken may differ from a given version of the reference tokenizer."""

    def __init__(self, tokenizer: Tokenizer, family: Family, reference: str) -> None:
        self._table: NDArray[np.bool_] | None = None  # The table says, for each code point, whether it is risky.
        self._goes_by_first_bytes = False
        if family is Family.BYTE_LEVEL:
            self._table = _newer_than_unicode_14()
            self._goes_by_first_bytes = reference.startswith(_MEASURED)
        elif family is Family.SINGLE_DIGITS:  # gigatoken splits off only 0 to 9, so other numerals are risky.
            self._table = _newer_than_unicode_14().copy()
            numerals = [point for point in range(0x80, _NUMERALS_END) if unicodedata.category(chr(point))[0] == "N"]
            self._table[numerals] = True
            self._table[[byte for byte in missing_bytes(tokenizer.settings()) if byte < 0x80]] = True
        # Family.BYTE_FALLBACK does not use Unicode's tables, so it has no risky characters.

    def among(self, texts: Joined) -> set[int]:
        """Return the numbers of the texts that contain a risky character. The texts must be valid UTF-8."""
        if self._table is None:
            return set()
        if not self._goes_by_first_bytes:
            return texts.texts_at(_places_in(texts.data, self._table))
        suspects = sorted(texts.holding(_FIRST_BYTES))
        if not suspects:
            return set()
        joined = Joined.of([texts[number] for number in suspects])
        return {suspects[at] for at in joined.texts_at(_places_in(joined.data, self._table))}

    def without_risky(self, text: str) -> str:
        table = self._table
        return text if table is None else "".join(character for character in text if not table[ord(character)])


def _places_in(text: bytes | memoryview, table: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the byte offsets of the characters in `text` that `table` marks.

    Printable ASCII characters are never marked, so this function does not decode them.
    """
    data = np.frombuffer(text, np.uint8)
    places = np.flatnonzero(data.view(np.int8) < 0x20)  # As a signed number, a byte outside ASCII is negative.
    others = data[places]
    code_points = np.frombuffer(others.tobytes().decode().encode("utf-32-le"), "<u4")
    is_first_byte = others & 0xC0 != 0x80
    found: NDArray[np.intp] = places[is_first_byte][table.take(code_points)]
    return found


@cache
def _newer_than_unicode_14() -> NDArray[np.bool_]:
    """Return a table that marks the code points listed in risky.txt.

    Libraries that use different versions of Unicode can split or normalize these code points differently.
    """
    table = np.zeros(_NUM_CODE_POINTS, np.bool_)
    lines = files(__package__).joinpath("risky.txt").read_text().splitlines()
    for span in " ".join(line for line in lines if not line.startswith("#")).split():
        first, last = span.split("-")
        table[int(first, 16) : int(last, 16) + 1] = True
    return table


class Losses:
    """Find the text that a tokenizer drops. For most tokenizers, the settings show that no search is needed."""

    def __init__(self, tokenizer: Tokenizer, reference: Reference, keeps_all_pieces: bool) -> None:
        """Prepare the search. Pass `keeps_all_pieces` if normalizing and splitting are known to drop nothing."""
        self._reference = reference
        self._missing_bytes = b""
        self._may_drop_characters = not keeps_all_pieces and tokenizer.pattern not in SCHEMES
        if tokenizer.pattern is None:
            settings = tokenizer.settings()
            is_byte_level = any(step["type"] == "ByteLevel" for step in pre_tokenizers(settings))
            if "merges" not in settings["model"]:
                self._may_drop_characters = False
            elif is_byte_level and not settings["model"].get("unk_token"):
                self._missing_bytes = bytes(set(missing_bytes(settings)) - _NEVER_IN_UTF8)
        self._texts = token_texts(tokenizer) if self._may_drop_characters else []
        self._is_dropped = cache(self._try_character)

    def among(self, texts: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yield the number of each text that loses something, and the characters that it loses fully or partly."""
        if self._may_drop_characters or self._missing_bytes:
            for number, text in enumerate(texts):
                if self._may_drop_characters or len(text.translate(None, self._missing_bytes)) < len(text):
                    decoded = text.decode()
                    dropped = sorted(filter(self._is_dropped, set(decoded)))
                    if dropped:
                        yield number, "".join(each * decoded.count(each) for each in dropped).encode()

    def _try_character(self, character: str) -> bool:
        """Return whether the tokenizer drops a character or any of its bytes."""
        if not set(self._missing_bytes).isdisjoint(character.encode()):
            return True
        if not self._may_drop_characters:
            return False
        # A mark on a neighbouring word can represent white space, so test it between two words.
        if character.isspace():
            return self._kept_of(f"a{character}a") == self._kept_of("aa")
        return not self._kept_of(character).strip()

    def _kept_of(self, text: str) -> bytes:
        """Encode `text`, and return the bytes that its tokens represent."""
        return b"".join(self._texts[each] for each in self._reference.encode(text))
