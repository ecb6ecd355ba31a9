"""Places where a long text can be cut without changing its tokens, so that it needs no more memory than a short one."""

import re
from collections.abc import Iterator
from functools import cached_property

from sharder.tokenizing import agreement
from sharder.tokenizing.reference import Reference, load_reference
from sharder.tokenizing.settings import Stage, pre_tokenizers
from sharder.tokenizing.tokenizer import CL100K_PATTERN, O200K_PATTERN, SCHEMES, Tokenizer

# Any character but white space. One that the window cut in two could be white space, so it does not count.
_INK = r"[^\s\udc80-\udcff]"
_BEFORE_SPACE = rf"(?<={_INK})(?= )"
_AFTER_LINE = rf"(?:(?<={_INK}\n)|(?<={_INK}\r\n))(?={_INK})(?!/)"
_BEFORE_STOP = r"(?<=[^\W\d_])(?=[,.，。、])"
ALL_CUTS = (_BEFORE_SPACE, _AFTER_LINE, _BEFORE_STOP)
_NOWHERE = "(?!)"
_START_OF_LLAMA3_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"  # and of Qwen's


def last_cut(places: re.Pattern[str], data: bytes) -> int:
    """The byte offset of the last place, or 0. It looks at ever longer ends of the data."""
    length = 256
    while True:
        text = data[-length:].decode("utf-8", "surrogateescape")
        if ends := [match.end() for match in places.finditer(text)]:
            return len(data) - len(text[ends[-1] :].encode("utf-8", "surrogateescape"))
        if length >= len(data):
            return 0
        length *= 32


def _allowed_cuts(tokenizer: Tokenizer) -> tuple[str, ...]:
    """The kinds of place that are safe for this tokenizer, as far as its settings tell."""
    if tokenizer.pattern:
        return ALL_CUTS if tokenizer.pattern in SCHEMES else ()
    steps = pre_tokenizers(tokenizer.settings())
    if agreement.splits_like_tiktoken(steps) and _has_a_familiar_pattern(steps[0]):
        return ALL_CUTS
    return (_BEFORE_SPACE,) if any(map(_splits_at_spaces, steps)) else ()


def _has_a_familiar_pattern(step: Stage) -> bool:
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return pattern in (CL100K_PATTERN, O200K_PATTERN) or pattern.startswith(_START_OF_LLAMA3_PATTERN)
    return step["type"] == "ByteLevel"  # which has GPT-2's


def _splits_at_spaces(step: Stage) -> bool:
    if step["type"] == "ByteLevel":
        return bool(step.get("use_regex", True))
    if step["type"] == "Metaspace":
        return bool(step.get("split", True))
    return step["type"] in ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")


class Cutter:
    """Finds cuts for one tokenizer. A kind of place is used only if its settings allow it and a probe confirms it."""

    def __init__(self, tokenizer: Tokenizer, reference: Reference | None = None) -> None:
        self._tokenizer = tokenizer
        self._reference = reference

    @cached_property
    def _places(self) -> re.Pattern[str]:
        encode = (self._reference or load_reference(self._tokenizer)).encode
        text = agreement.probe_text(self._tokenizer).replace("\r", "")
        whole = encode(text)

        def is_exact(place: str) -> bool:
            return [each for part in re.split(place, text) for each in encode(part)] == whole

        return re.compile("|".join(filter(is_exact, _allowed_cuts(self._tokenizer))) or _NOWHERE)

    def __call__(self, data: bytes) -> int:
        return last_cut(self._places, data)

    def parts(self, text: bytes, num_bytes: int) -> Iterator[bytes]:
        """Of about that size, wherever there is a place to cut."""
        start = 0
        for window in range(0, len(text) - num_bytes, num_bytes):
            cut = self(text[window : window + num_bytes])
            # Within a document \r is text, and \r\n is two characters of white space.
            if cut and text[window + cut - 2] != ord("\r"):
                yield text[start : window + cut]
                start = window + cut
        yield text[start:]
