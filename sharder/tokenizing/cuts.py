"""Places where a long text can be cut without changing its tokens, so that it needs no more memory than a short one."""

import re
from collections.abc import Iterator
from functools import cached_property

from sharder.tokenizing import agreement
from sharder.tokenizing.reference import Reference, load_reference
from sharder.tokenizing.tokenizer import CL100K_PATTERN, O200K_PATTERN, SCHEMES, Tokenizer

_INK = r"[^\s\udc80-\udcff]"  # a character that the window cut in two could be white space
BEFORE_SPACE = rf"(?<={_INK})(?= )"
_AFTER_LINE = rf"(?:(?<={_INK}\n)|(?<={_INK}\r\n))(?={_INK})(?!/)"
_BEFORE_STOP = r"(?<=[^\W\d_])(?=[,.，。、])"
ALL_CUTS = (BEFORE_SPACE, _AFTER_LINE, _BEFORE_STOP)


def last_cut(places: re.Pattern[str], data: bytes) -> int:
    """The byte offset of the last place, or 0."""
    length = 256
    while True:
        text = data[-length:].decode("utf-8", "surrogateescape")
        if ends := [match.end() for match in places.finditer(text)]:
            return len(data) - len(text[ends[-1] :].encode("utf-8", "surrogateescape"))
        if length >= len(data):
            return 0
        length *= 32


def _splits_at_spaces(step: dict[str, object]) -> bool:
    switch = {"ByteLevel": "use_regex", "Metaspace": "split"}.get(str(step["type"]))
    return (
        bool(step.get(switch, True))
        if switch
        else step["type"] in ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")
    )


def _is_familiar(pattern: str) -> bool:
    """tiktoken's later patterns, and the variants of them in Llama 3's and Qwen's files."""
    return pattern in (CL100K_PATTERN, O200K_PATTERN) or pattern.startswith(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    )


class Cutter:
    """A kind of place is used only if the tokenizer's settings allow it and a probe confirms it."""

    def __init__(self, tokenizer: Tokenizer, reference: Reference | None = None) -> None:
        self._tokenizer, self._reference = tokenizer, reference

    @cached_property
    def _places(self) -> re.Pattern[str]:
        settings = None if self._tokenizer.pattern else self._tokenizer.settings()
        steps = agreement.steps(settings.get("pre_tokenizer"), "pretokenizers") if settings else []
        if self._tokenizer.pattern in SCHEMES or (
            settings
            and agreement.splits_like_tiktoken(settings)
            and (len(steps) == 1 or _is_familiar(steps[0]["pattern"]["Regex"]))
        ):
            allowed: tuple[str, ...] = ALL_CUTS
        else:
            allowed = (BEFORE_SPACE,) * any(map(_splits_at_spaces, steps))
        encode = (self._reference or load_reference(self._tokenizer)).encode
        text = agreement.probe_text(settings).replace("\r", "")
        whole = encode(text)
        exact = [
            place for place in allowed if [each for part in re.split(place, text) for each in encode(part)] == whole
        ]
        return re.compile("|".join(exact) or "(?!)")

    def __call__(self, data: bytes) -> int:
        return last_cut(self._places, data)

    def parts(self, text: bytes, num_bytes: int) -> Iterator[bytes]:
        start = 0
        for window in range(0, len(text) - num_bytes, num_bytes):
            # Within a document \r is text, and \r\n is two characters of white space.
            if (cut := self(text[window : window + num_bytes])) and text[window + cut - 2] != 13:
                yield text[start : window + cut]
                start = window + cut
        yield text[start:]
