"""Write sharder/tokenizer/risky.txt. Needs Python 3.11, whose unicodedata is version 14, and tokenizers 0.2x."""

import textwrap
import unicodedata
from itertools import groupby
from pathlib import Path

from tokenizers.normalizers import NFC

HEADER = """\
# Code points, in hexadecimal, on which two tokenizer libraries can disagree because they know different versions
# of Unicode: those unassigned in Unicode 14, and the marks that the older NFC tables of tokenizers 0.2x lack.
# Written by scripts/make_risky_table.py.
"""


def is_risky(character: str, nfc=NFC()) -> bool:  # noqa: B008
    category = unicodedata.category(character)
    if category in ("Cn", "Cs", "Co"):
        return category == "Cn"
    text = f"a{character}\u0301 a{character}\u0334 a\u0345{character} {unicodedata.normalize('NFD', character)}"
    if nfc.normalize_str(text) != unicodedata.normalize("NFC", text):
        return True
    return 0x11930 <= ord(character) <= 0x11935  # the two halves of U+11938, which those tables do not compose


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        raise SystemExit(__doc__)
    runs = (list(run) for risky, run in groupby(range(0x110000), lambda point: is_risky(chr(point))) if risky)
    text = " ".join(f"{run[0]:X}-{run[-1]:X}" for run in runs)
    path = Path(__file__).parent.parent / "sharder/tokenizer/risky.txt"
    path.write_text(HEADER + textwrap.fill(text, 120, break_on_hyphens=False) + "\n")


if __name__ == "__main__":
    main()
