"""The characters on which gigatoken may differ from the reference. Text that holds one goes to the reference."""

import unicodedata
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from sharder.tokenizing.agreement import Family, missing_bytes
from sharder.tokenizing.joined import Joined
from sharder.tokenizing.tokenizer import Tokenizer

_MEASURED = ("tiktoken 0.14.", "tokenizers 0.23.", "tokenizers 1.0.")  # by the test of every code point
# Against those versions, only characters that begin with one of these differ, and such a byte is quick to find.
_FIRST_BYTES = b"\xdf\xe0\xe1\xea\xf0"
_NUM_CODE_POINTS = 0x110000
_NUMERALS_END = 0x20000  # no later plane has any


class Risks:
    """Finds the risky texts for one tokenizer and one version of its reference."""

    def __init__(self, tokenizer: Tokenizer, family: Family, reference: str) -> None:
        self._table: NDArray[np.bool_] | None = None  # by code point
        self._goes_by_first_bytes = False
        if family is Family.BYTE_LEVEL:
            self._table = _newer_than_unicode_14()
            self._goes_by_first_bytes = reference.startswith(_MEASURED)
        elif family is Family.SINGLE_DIGITS:  # gigatoken is told of 0 to 9 only
            self._table = _newer_than_unicode_14().copy()
            numerals = [point for point in range(0x80, _NUMERALS_END) if unicodedata.category(chr(point))[0] == "N"]
            self._table[numerals] = True
            self._table[[byte for byte in missing_bytes(tokenizer.settings()) if byte < 0x80]] = True
        # Family.BYTE_FALLBACK asks nothing of Unicode's tables, and so has no risks.

    def among(self, texts: Joined) -> set[int]:
        """The numbers of the risky ones. They must be valid UTF-8."""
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
    """The byte offsets of the table's characters. Printable ASCII is never among them, and is not even decoded."""
    data = np.frombuffer(text, np.uint8)
    places = np.flatnonzero(data.view(np.int8) < 0x20)  # as a signed byte, what is beyond ASCII is negative
    others = data[places]
    code_points = np.frombuffer(others.tobytes().decode().encode("utf-32-le"), "<u4")
    is_first_byte = others & 0xC0 != 0x80
    found: NDArray[np.intp] = places[is_first_byte][table.take(code_points)]
    return found


@cache
def _newer_than_unicode_14() -> NDArray[np.bool_]:
    """Libraries that know different versions of Unicode can split or normalize these differently."""
    table = np.zeros(_NUM_CODE_POINTS, np.bool_)
    lines = files(__package__).joinpath("risky.txt").read_text().splitlines()
    for span in " ".join(line for line in lines if not line.startswith("#")).split():
        first, last = span.split("-")
        table[int(first, 16) : int(last, 16) + 1] = True
    return table
