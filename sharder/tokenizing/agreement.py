"""For which tokenizers gigatoken is known to give the reference's ids. risky.py says on which characters."""

import re
from enum import Enum, auto

from sharder.tokenizing.settings import (
    SPACE_MARK,
    Stage,
    TokenizerJson,
    normalizers,
    ordinary_tokens,
    pre_tokenizers,
    special_tokens,
)
from sharder.tokenizing.tokenizer import SCHEMES, Tokenizer, byte_alphabet

_PROBE = (
    "The quick brown fox isn't here; it's gone, THEY'LL say. We've I'M don'T o'clock 'tis CamelCaseWord snake_case\n"
    "1 22 333 4444 1234567 3.14159 1,000,000 2nd x86_64 $5.00 100% ½ ² ٣٤٥ a/b/c http://a.b/c?d=e#f  7\n\n8\n"
    "def f(x):\n    if x:\n\t\treturn  [1,   2]  \n\n\n}\r\n\r\n...\n/x !!! ?!\n"
    " -- \u00a0a\u2003b \u3000 c\x00\x1f\x85d \u2581e\u2581 <0x41>\n"
    "naïve cafe\u0301 Å A\u030a ﬁ ß İı Привет, мир. Ελλάδα مرحبا بالعالم. שלום हिन्दी में लिखा है। தமிழ் ภาษาไทย\n"
    "中文，没有空格。日本語のテキスト、です。\n한국어 \u1112\u1161\u11ab "
    "👩‍👩‍👧 🙂🙂 \ufeff\ufffd <s></s> <|endoftext|> [CLS] <pad>  end  "
)
# Control characters, and first bytes that no assigned character has. risky.py can keep text with these from gigatoken.
_BYTES_THAT_MAY_LACK = {*range(0x20), 0xC0, 0xC1, 0xF1, 0xF2, *range(0xF5, 0x100)}


class Family(Enum):
    """The kinds of tokenizer that gigatoken runs."""

    BYTE_LEVEL = auto()  # GPT-2 and its kin: a regular expression splits the text, and bytes merge within each piece
    SINGLE_DIGITS = auto()  # SmolLM2: the same, after each numeral has been split off
    BYTE_FALLBACK = auto()  # Llama 2: characters merge, and those without a token become their bytes


class ObjectionError(Exception):
    """Why a tokenizer must run on the reference."""


def family_of(tokenizer: Tokenizer) -> Family:
    """Raises ObjectionError for any other tokenizer."""
    if tokenizer.pattern in SCHEMES:
        return Family.BYTE_LEVEL
    if tokenizer.pattern:
        raise ObjectionError("it splits text in its own way")
    settings = tokenizer.settings()
    model = settings["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ObjectionError("it is not BPE over bytes")
    if settings.get("piece_normalizer"):
        raise ObjectionError("it normalizes text")
    _check_added_tokens(settings)
    if model.get("byte_fallback"):
        _check_byte_fallback(settings)
        return Family.BYTE_FALLBACK
    if any(step["type"] != "NFC" for step in normalizers(settings)):
        raise ObjectionError("it normalizes text")
    normalized = [token["content"] for token in ordinary_tokens(settings) if token.get("normalized")]
    if normalizers(settings) and "".join(normalized).strip(" \t\n"):
        raise ObjectionError("its added tokens have matching rules of their own")
    if splits_like_tiktoken(pre_tokenizers(settings)):
        return Family.BYTE_LEVEL
    if _splits_single_digits(settings):
        return Family.SINGLE_DIGITS
    raise ObjectionError("it splits text in its own way")


def splits_like_tiktoken(steps: list[Stage]) -> bool:
    """Whether these pre-tokenizers are one regular expression, after which text is taken as bytes."""
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False} as byte_level]:
            return bool(byte_level.get("use_regex", True))  # gigatoken loads `false` and is then silently wrong
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": _}},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return True  # gigatoken refuses an expression that it does not know
    return False


def _splits_single_digits(settings: TokenizerJson) -> bool:
    match pre_tokenizers(settings):
        case [{"type": "Digits", "individual_digits": True}, byte_level] if splits_like_tiktoken([byte_level]):
            is_plain = not normalizers(settings) and not ordinary_tokens(settings)
            return is_plain and set(missing_bytes(settings)) <= _BYTES_THAT_MAY_LACK
    return False


def missing_bytes(settings: TokenizerJson) -> list[int]:
    """Of a byte-level vocabulary. The reference drops these from the text."""
    return [byte for byte, character in byte_alphabet().items() if character not in settings["model"]["vocab"]]


def _check_byte_fallback(settings: TokenizerJson) -> None:
    match normalizers(settings), pre_tokenizers(settings):
        case [
            {"type": "Prepend", "prepend": "\u2581"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
        ], []:
            pass  # as SentencePiece models used to be converted
        case [], [{"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": _}]:
            pass  # as they are now
        case _:
            raise ObjectionError("it normalizes or splits text in its own way")
    vocab = settings["model"]["vocab"]
    if settings["model"].get("ignore_merges") or not all(f"<0x{byte:02X}>" in vocab for byte in range(256)):
        raise ObjectionError("it does not merge and fall back on bytes as Llama 2 does")
    if any(re.search(f"[^{SPACE_MARK}]{SPACE_MARK}", str(piece)) for piece in vocab):
        raise ObjectionError("it merges across words")


def _check_added_tokens(settings: TokenizerJson) -> None:
    ordinary = ordinary_tokens(settings)
    special = [token["content"] for token in special_tokens(settings)]
    is_mixed = len({token.get("normalized") for token in ordinary}) > 1
    has_rules = any(token.get("single_word") or token.get("lstrip") or token.get("rstrip") for token in ordinary)
    if is_mixed or has_rules or any(_overlap(token["content"], each) for token in ordinary for each in special):
        raise ObjectionError("its added tokens have matching rules of their own")


def _overlap(one: str, other: str) -> bool:
    lengths = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one.endswith(other[:n]) or other.endswith(one[:n]) for n in lengths)


def probe_text(tokenizer: Tokenizer) -> str:
    """Text that exercises a tokenizer's rules, with its added tokens in several surroundings."""
    tokens = []
    if tokenizer.pattern is None:
        settings = tokenizer.settings()
        tokens = [token["content"] for token in ordinary_tokens(settings)[:2000] + special_tokens(settings)[:20]]
    return "".join(f"a{each}a {each} a\n{each}\na{each}, {each}{each}." for each in tokens) + _PROBE
