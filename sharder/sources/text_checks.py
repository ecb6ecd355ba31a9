"""Run the input checks that find documents which are readable, but do not look like training text.

The workers call `text_problems` on the text that they tokenize.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from sharder.options import InputProblem
from sharder.paths import quoted
from sharder.sources import file_names
from sharder.sources.chunks import ENCODING_CAVEAT, TextColumn

_COMMON_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "</s>", "<eos>")
# This matches what usually follows a special token when a sentence or source code only mentions the token.
_AS_IN_A_MENTION = rb"""["'`)\]>.,;:?!\\|*]| +[a-z(=,"'`#|-]"""
_MANY_MARKERS = 20
# This matches HTML's <s>...</s> within a line, which is struck-through text and not a special token.
_STRUCK_THROUGH = re.compile(rb"<s>(?<=[^\n]<s>)(?<!</s><s>)(?<!</s> <s>)[^\n<]*</s>")
_ADDRESS = re.compile(rb"https?://\S+")
_CONTROL_BYTES = bytes({*range(0x20)} - set(b"\a\b\t\n\v\f\r\x1b"))
_BINARY_SHARE = 0.02  # Text with a higher share of control characters counts as binary. Random bytes have 9%.


def text_problems(
    texts: Sequence[bytes], name: str, column: TextColumn | None, is_plain: bool, markers: Sequence[str]
) -> Iterator[InputProblem]:
    """Yield a failed input check for binary data, for a column of URLs, and for special tokens in the text.

    `texts` are some documents of the file `name`. `is_plain` says whether it is a plain text file. `markers` are
    the special tokens to look for in addition to the common ones.
    """
    text = b"\n".join(texts)
    if text.find(0) != text.rfind(0) and len(text.translate(None, _CONTROL_BYTES)) < (1 - _BINARY_SHARE) * len(text):
        yield InputProblem(
            "binary",
            f"{name} contains many NUL bytes and other control characters. It is probably a binary file, or "
            "UTF-16 without a byte-order mark. Convert the file to UTF-8, exclude it with --exclude, or add "
            f"--encoding utf-16-le. {ENCODING_CAVEAT}",
        )
    if column and 2 * sum(bool(_ADDRESS.fullmatch(each)) for each in texts) > len(texts) > 1:
        yield InputProblem(
            "addresses",
            f"In {name}, the column {column.name!r} contains URLs instead of text. Choose the text column "
            "with --column.",
        )
    if b"<" not in text and b"[" not in text:  # This test is much faster than searching for each marker.
        return
    text = _STRUCK_THROUGH.sub(b"", text)
    for marker in dict.fromkeys([*_COMMON_MARKERS, *markers]):
        if marker.encode() not in text:
            continue
        problem = f"{name} contains {marker}, which would be tokenized as ordinary text, not as a special token."
        if is_plain and _separates_documents(marker, text, name):
            advice = f"If it separates your documents, add --separator {quoted(_separator_for(marker, text))}."
            yield InputProblem("special-text", f"{problem} {advice}")
        elif not is_plain and _count_as_separator(marker, text) >= max(2, len(texts) / 2):
            yield InputProblem(
                "special-text",
                f"{problem} Remove it from the text, because sharder adds the delimiter to each document.",
            )


def _count_as_separator(marker: str, text: bytes) -> int:
    """Count the occurrences of a special token that do not look like a mention in a sentence or in code."""
    return len(re.findall(rb"%s(?!%s)" % (re.escape(marker.encode()), _AS_IN_A_MENTION), text))


def _separates_documents(marker: str, text: bytes, name: str) -> bool:
    """Return whether a special token seems to separate the documents of a plain text file.

    Source code and Markdown often show special tokens in examples, so any file other than .txt needs many of them.
    """
    total, separating = text.count(marker.encode()), _count_as_separator(marker, text)
    if PurePath(file_names.unpacked_name(name)).suffix.lower() != ".txt":
        return separating >= max(_MANY_MARKERS, 0.9 * total)
    has_its_own_line = marker.encode() in text.splitlines()
    # In a corpus that is all lower case, every separator looks like a mention.
    is_all_over = text.count(f" {marker} ".encode()) >= 10 * _MANY_MARKERS
    return is_all_over or (2 * separating > total and (separating > 1 or has_its_own_line))


def _separator_for(marker: str, text: bytes) -> str:
    """Return the --separator value to suggest. It includes line breaks if the token is always on its own line."""
    on_own_lines = rf"\n{marker}\n"
    has_both = text.count(f"\n{marker}\n".encode()) == text.count(marker.encode())
    return on_own_lines if has_both else marker
