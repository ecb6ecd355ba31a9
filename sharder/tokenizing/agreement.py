"""Where gigatoken is known to give the reference's ids: for which tokenizers, and on which characters."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MEASURED = ("tiktoken 0.14.", "tokenizers 0.23.", "tokenizers 1.0.")  # by the test of every code point

PROBE = (
    "The quick brown fox isn't here; it's gone, THEY'LL say. We've I'M don'T o'clock 'tis CamelCaseWord snake_case\n"
    "1 22 333 4444 1234567 3.14159 1,000,000 2nd x86_64 $5.00 100% ½ ² ٣٤٥ a/b/c http://a.b/c?d=e#f\n"
    "def f(x):\n    if x:\n\t\treturn  [1,   2]  \n\n\n}\r\n\r\n...\n/x !!! ?!\n"
    " -- \u00a0a\u2003b \u3000 c\x00\x1f\x85d\n"
    "naïve cafe\u0301 Å A\u030a ﬁ ß İı Привет, мир. Ελλάδα مرحبا بالعالم. שלום हिन्दी में लिखा है। தமிழ் ภาษาไทย\n"
    "中文，没有空格。日本語のテキスト、です。\n한국어 \u1112\u1161\u11ab "
    "👩‍👩‍👧 🙂🙂 \ufeff\ufffd <s></s> <|endoftext|> [CLS] <pad>  end  "
)


def probe_text(settings: dict[str, Any] | None) -> str:
    """Text that exercises a tokenizer's rules, with its added tokens in several surroundings."""
    added = settings["added_tokens"] if settings else []
    contents = [token["content"] for token in added if not token.get("special")][:2000]
    contents += [token["content"] for token in added if token.get("special")][:20]
    return "".join(f"a{each}a {each} a\n{each}\na{each}, {each}{each}." for each in contents) + PROBE


def steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list."""
    if component and component["type"] == "Sequence":
        return [step for each in component[key] for step in steps(each, key)]
    return [component] if component else []


def splits_like_tiktoken(settings: dict[str, Any]) -> bool:
    """Whether one regular expression splits the text, and bytes are then merged within each piece."""
    match steps(settings.get("pre_tokenizer"), "pretokenizers"):
        case [{"type": "ByteLevel", "add_prefix_space": False} as byte_level]:
            return bool(byte_level.get("use_regex", True))  # gigatoken loads `false` and is then silently wrong
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": _}},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return True  # gigatoken refuses an expression that it does not know
    return False


def objection(settings: dict[str, Any]) -> str | None:
    """Why a tokenizer.json must run on the reference, if it must."""
    model = settings["model"]
    normalizers = [step["type"] for step in steps(settings.get("normalizer"), "normalizers")]
    if "merges" not in model or any(
        map(model.get, ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"))
    ):
        return "it is not byte-level BPE"
    if set(normalizers) - {"NFC"} or settings.get("piece_normalizer"):
        return "it normalizes text"
    if not splits_like_tiktoken(settings):
        return "it splits text in its own way"
    special = [token["content"] for token in settings["added_tokens"] if token.get("special")]
    ordinary = [token for token in settings["added_tokens"] if not token.get("special")]
    if len({token.get("normalized") for token in ordinary}) > 1 or any(
        any(map(token.get, ("single_word", "lstrip", "rstrip")))
        or (normalizers and token.get("normalized") and token["content"].strip(" \t\n"))
        or any(_overlap(token["content"], each) for each in special)
        for token in ordinary
    ):
        return "its added tokens have matching rules of their own"
    return None


def _overlap(one: str, other: str) -> bool:
    ends = range(1, min(len(one), len(other)))
    return one in other or other in one or any(one.endswith(other[:n]) or other.endswith(one[:n]) for n in ends)


@cache
def _risky_table() -> NDArray[np.bool_]:
    table = np.zeros(1 << 21, np.bool_)
    for line in files(__package__).joinpath("risky.txt").read_text().splitlines():
        for span in [] if line.startswith("#") else line.split():
            first, last = span.split("-")
            table[int(first, 16) : int(last, 16) + 1] = True
    return table


def is_risky(text: bytes) -> bool:
    """Whether valid UTF-8 text holds a character that libraries may classify differently."""
    if text.isascii():
        return False
    data = np.frombuffer(text, np.uint8)
    without_ascii = data[data >= 0x80].tobytes()  # in English text, that leaves a hundredth to decode
    code_points = np.frombuffer(without_ascii.decode().encode("utf-32-le"), "<u4")
    return bool(_risky_table().take(code_points).any())


def risky_texts(texts: Sequence[bytes], reference: str) -> set[int]:
    """The numbers of the texts that go to the reference, which is named with its version."""
    if reference.startswith(_MEASURED):
        # Against these, only characters with five first bytes differ, and looking for a byte is 10 times as fast.
        suspects = [
            number
            for number, text in enumerate(texts)
            if 0xF0 in text or 0xE0 in text or 0xE1 in text or 0xEA in text or 0xDF in text
        ]
    else:
        suspects = list(range(len(texts)))
    if not suspects or not is_risky(b"".join(texts[number] for number in suspects)):
        return set()
    return {number for number in suspects if is_risky(texts[number])}
