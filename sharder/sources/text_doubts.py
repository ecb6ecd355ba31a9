"""Documents that can be read, and do not look like text to train on. Workers ask this of what they tokenize."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from sharder.doubts import Doubt
from sharder.paths import quoted
from sharder.sources import kinds
from sharder.sources.chunks import ENCODING_CAVEAT, Chunk

_COMMON_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "</s>", "<eos>")
_AS_IN_A_MENTION = rb"""["'`)\]>.,;:?!\\|*]| +[a-z(=,"'`#|-]"""  # what follows a token that a sentence or code names
_MANY_MARKERS = 20
_STRUCK_THROUGH = re.compile(rb"<s>(?<=[^\n]<s>)(?<!</s><s>)(?<!</s> <s>)[^\n<]*</s>")  # HTML, within a line
_ADDRESS = re.compile(rb"https?://\S+")
_CONTROL_BYTES = bytes({*range(0x20)} - set(b"\a\b\t\n\v\f\r\x1b"))
_BINARY_SHARE = 0.02  # of control characters. Random bytes have 9%


def doubts_about(texts: Sequence[bytes], chunk: Chunk, is_plain: bool, markers: Sequence[str]) -> Iterator[Doubt]:
    """`texts` are some of the chunk's documents, and `is_plain` says whether it is of a text file."""
    text = b"\n".join(texts)
    if text.find(0) != text.rfind(0) and len(text.translate(None, _CONTROL_BYTES)) < (1 - _BINARY_SHARE) * len(text):
        yield Doubt(
            "binary",
            f"{chunk.name} is full of NULs and other control characters, as a binary file is, or UTF-16 without a "
            "byte-order mark. Convert the file to UTF-8, leave it out with --exclude, or add --encoding utf-16-le "
            f"({ENCODING_CAVEAT}).",
        )
    if chunk.column and 2 * sum(bool(_ADDRESS.fullmatch(each)) for each in texts) > len(texts) > 1:
        yield Doubt("addresses", f"In {chunk.name}, the column {chunk.column.name!r} holds addresses. Check --column.")
    if b"<" not in text and b"[" not in text:  # which is much faster than looking for each marker
        return
    text = _STRUCK_THROUGH.sub(b"", text)
    for marker in dict.fromkeys([*_COMMON_MARKERS, *markers]):
        if marker.encode() not in text:
            continue
        problem = f"{chunk.name} holds {marker}, which would be tokenized as text, and not as that special token."
        if is_plain and _parts_a_text_file(marker, text, chunk.name):
            advice = f"If it stands between documents, use --separator {quoted(_separator_for(marker, text))}."
            yield Doubt("special-text", f"{problem} {advice}")
        elif not is_plain and _count_as_separator(marker, text) >= max(2, len(texts) / 2):
            yield Doubt("special-text", f"{problem} Sharder adds the delimiter itself, so take it out of the text.")


def _count_as_separator(marker: str, text: bytes) -> int:
    return len(re.findall(rb"%s(?!%s)" % (re.escape(marker.encode()), _AS_IN_A_MENTION), text))


def _parts_a_text_file(marker: str, text: bytes, name: str) -> bool:
    """Code and Markdown show such tokens in examples, so there it takes many."""
    total, separating = text.count(marker.encode()), _count_as_separator(marker, text)
    if PurePath(kinds.unpacked_name(name)).suffix.lower() != ".txt":
        return separating >= max(_MANY_MARKERS, 0.9 * total)
    has_its_own_line = marker.encode() in text.splitlines()
    is_all_over = text.count(f" {marker} ".encode()) >= 10 * _MANY_MARKERS  # as in a corpus in lower case
    return is_all_over or (2 * separating > total and (separating > 1 or has_its_own_line))


def _separator_for(marker: str, text: bytes) -> str:
    """With the line ends around it, if it always has them."""
    on_own_lines = rf"\n{marker}\n"
    has_both = text.count(f"\n{marker}\n".encode()) == text.count(marker.encode())
    return on_own_lines if has_both else marker
