"""Encode text with the fast tokenizer (gigatoken), with checks that keep its ids equal to the reference ids.

- `Engine` is the class that a build calls. It chooses gigatoken or the reference tokenizer for each text.
- `Cutter` finds positions where a long text can be cut without changing its tokens, so that a long text needs no more
  memory than a short text.
- `Gigatoken` configures gigatoken so that it behaves like the reference tokenizer.
"""

import json
import os
import re
import string
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil
from numpy.typing import NDArray

from sharder.concurrency.resources import release_freed_memory
from sharder.errors import SharderError
from sharder.paths import quoted
from sharder.tokenizer import checks
from sharder.tokenizer.checks import Family, Losses, NeedsReferenceError, Risks, missing_bytes
from sharder.tokenizer.joined import MARKER, Joined
from sharder.tokenizer.reference import Reference, load_reference
from sharder.tokenizer.tokenizer import (
    CL100K_PATTERN,
    O200K_PATTERN,
    SCHEMES,
    Stage,
    Tokenizer,
    TokenizerJson,
    byte_alphabet,
    ordinary_tokens,
    plain_token,
    pre_tokenizers,
)

if TYPE_CHECKING:
    import gigatoken

# This matches any character except white space. It does not match part of a character at the edge of the searched
# bytes, because that character could be white space.
_NON_SPACE = r"[^\s\udc80-\udcff]"
_BEFORE_SPACE = rf"(?<={_NON_SPACE})(?= )"
_AFTER_LINE = rf"(?:(?<={_NON_SPACE}\n)|(?<={_NON_SPACE}\r\n))(?={_NON_SPACE})(?!/)"
_BEFORE_STOP = r"(?<=[^\W\d_])(?=[,.，。、])"
ALL_CUTS = (_BEFORE_SPACE, _AFTER_LINE, _BEFORE_STOP)
_NOWHERE = "(?!)"
# Qwen's pattern starts in the same way as Llama 3's.
_START_OF_LLAMA3_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"

Ids = NDArray[np.unsignedinteger]

BATCH_BYTES = 1_000_000  # Callers pass about this much text at a time.
_LONG_BYTES = 1_000_000  # A text that is longer than this is encoded in parts.
_RISKY_PART_BYTES = 1_000
_CHECK_EVERY_BYTES = 4_000_000
_CHECK_BYTES = 2_000  # The reference tokenizer is 20 times slower, so the checks cost about 1%.
_CACHE_BYTES = 80_000_000
# The reference tokenizer needs one call for each text, so it is faster only if the average text is longer than this.
_WORTH_A_CALL_BYTES = 500


class DisagreementError(SharderError):
    """Raised when a spot check finds that the fast tokenizer and the reference tokenizer give different ids."""

    def __init__(self, engine: str, finding: str) -> None:
        super().__init__(engine, finding)
        self.engine = engine  # This is the library's name and version.
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding}. Run the command again with SHARDER_ENGINE=reference, and please report this bug."


@dataclass(frozen=True)
class Encoded:
    """Hold documents as they appear in the token stream, where each document is a delimiter and then its tokens."""

    ids: Ids
    starts: NDArray[np.int64]  # These are the offsets of the delimiters.


def concatenate(parts: Sequence[Encoded]) -> Encoded:
    if len(parts) == 1:
        return parts[0]
    offsets = accumulate((len(part.ids) for part in parts), initial=0)
    starts = [part.starts + offset for part, offset in zip(parts, offsets, strict=False)]
    return Encoded(np.concatenate([part.ids for part in parts]), np.concatenate(starts))


@dataclass(frozen=True)
class EngineReport:
    """Describe which library tokenizes the text, and why."""

    libraries: list[str]  # Each entry is a name and a version. The first library does the work.
    objection: str | None  # This is the reason why gigatoken is not used, or None if it is used.
    is_broken: bool  # This is True if gigatoken should have been used but failed to load.

    def __str__(self) -> str:
        if self.objection:
            return f"Tokenizing with {self.libraries[0]}, which is exact but slower ({self.objection})."
        return f"Tokenizing with {self.libraries[0]}, checked against {self.libraries[1]}."


class Engine:
    """Encode text with gigatoken where its ids are known to be correct, and with the reference elsewhere."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._dtype = np.dtype(tokenizer.dtype).newbyteorder("<")
        self._delimiter = np.array([tokenizer.delimiter], self._dtype)
        self._reference = load_reference(tokenizer)
        self.cutter = Cutter(tokenizer, self._reference)
        self._fast: _GuardedGigatoken | None = None
        reference = _with_version(self._reference.library)
        try:
            self._fast = _GuardedGigatoken(tokenizer, self._reference, self._dtype)
            self.report = EngineReport([_with_version("gigatoken"), reference], None, is_broken=False)
        except NeedsReferenceError as objection:
            self.report = EngineReport([reference], str(objection), is_broken=isinstance(objection, _BrokenError))
        splits_by_pattern = self._fast is not None and self._fast.family is not Family.BYTE_FALLBACK
        self._reference_leads_on_chinese = splits_by_pattern and reference.startswith("tokenizers 1.")
        self.losses = Losses(tokenizer, self._reference, keeps_all_pieces=self._fast is not None)

    def encode(self, texts: Sequence[bytes] | Joined) -> Encoded:
        """Encode each text as one document. The texts must be valid UTF-8, and about BATCH_BYTES in total."""
        if not texts:
            return Encoded(np.empty(0, self._dtype), np.empty(0, np.int64))
        if self._fast is None:
            return concatenate([self._encode_one_document(text) for text in texts])
        # Joining texts and searching them for risky characters uses memory. A long text is therefore not joined here,
        # and is searched later, one part at a time.
        long: set[int] = set()
        if isinstance(texts, Joined) and texts.lengths.max() <= _LONG_BYTES:
            joined = texts
        elif not isinstance(texts, Joined) and max(map(len, texts)) <= _LONG_BYTES:
            joined = Joined.of(texts)
        else:
            long = {number for number, text in enumerate(texts) if len(text) > _LONG_BYTES}
            joined = Joined.of([b"" if len(text) > _LONG_BYTES else text for text in texts])
        if self._reference_leads_on_chinese and not long and _are_chinese_documents(joined):
            return concatenate([self._as_document([self._encode_by_reference(text)]) for text in texts])
        parts: list[Encoded] = []
        done = 0
        for number in [*sorted(long | self._fast.risks.among(joined)), len(texts)]:
            if done < number:
                parts.append(self._fast.encode_documents(joined.part(done, number)))
            if number < len(texts):
                parts.append(self._encode_one_document(texts[number]))
            done = number + 1
        return concatenate(parts)

    def _encode_one_document(self, text: bytes) -> Encoded:
        """Encode one document that is long or that needs the reference tokenizer."""
        if len(text) <= _LONG_BYTES:
            return self._as_document([self._encode_risky(text)])
        parts = self.cutter.parts(text, _LONG_BYTES // 2)
        return self._as_document([self._encode_part_of_long_text(part) for part in parts])

    def _as_document(self, parts: list[Ids]) -> Encoded:
        return Encoded(np.concatenate([self._delimiter, *parts]), np.zeros(1, np.int64))

    def _encode_part_of_long_text(self, text: bytes) -> Ids:
        if self._fast and not self._fast.risks.among(Joined.of([text])):
            return self._fast.encode(text)
        return self._encode_risky(text)

    def _encode_risky(self, text: bytes) -> Ids:
        """Encode a text that gigatoken cannot safely encode as a whole. The result has no delimiter."""
        if not self._fast or self._fast.family is not Family.SINGLE_DIGITS or len(text) <= _RISKY_PART_BYTES:
            return self._encode_by_reference(text)
        # In this family a numeral such as ½ is risky, and 2% of English text contains such a numeral somewhere. To stay
        # fast, only the part around the numeral goes to the reference tokenizer.
        parts = list(self.cutter.parts(text, _RISKY_PART_BYTES))
        risky = self._fast.risks.among(Joined.of(parts))
        ids = []
        for number, part in enumerate(parts):
            if number in risky:
                ids.append(self._encode_by_reference(part))
            else:
                ids.append(self._fast.encode(part))
        return np.concatenate(ids)

    def _encode_by_reference(self, text: bytes) -> Ids:
        return self._reference.encode_to_array(text.decode()).astype(self._dtype)


def _are_chinese_documents(texts: Joined) -> bool:
    """Return whether the texts are mostly Chinese or Japanese, and not very short, judging by a sample of bytes.

    These languages have no spaces, so few words repeat, and gigatoken's word cache does not help.
    """
    sample = np.frombuffer(texts.data, np.uint8)[::61]
    # Each of these bytes starts a character of three bytes.
    share = 3 * np.count_nonzero((sample >= 0xE3) & (sample <= 0xE9)) / len(sample)
    return bool(share > 0.5) and texts.text_bytes > _WORTH_A_CALL_BYTES * len(texts)


def _with_version(library: str) -> str:
    return f"{library} {version(library)}"


def refuse_another_reference(libraries: Sequence[str]) -> None:
    """Raise an error if a folder was built with a different major version of the tokenizers library.

    `libraries` lists the libraries that built the folder. tokenizers 0.2x and 1.x give different ids for some text.
    """
    recorded = [library for library in libraries if library.startswith("tokenizers ")]
    if not recorded:
        return
    installed = _with_version("tokenizers")
    if installed.partition(".")[0] not in [library.partition(".")[0] for library in recorded]:
        raise SharderError(
            f"The folder was started with {recorded[0]}, but the installed {installed} gives different ids for some "
            f"text. Build into a new folder, or run: pip install {quoted(recorded[0].replace(' ', '=='))}"
        )


class _BrokenError(NeedsReferenceError):
    """Raised when gigatoken should support the tokenizer but fails to load."""


class _GuardedGigatoken:
    """Run gigatoken on text that has no risky characters, and compare it with the reference tokenizer.

    The two are compared on a test text at the start, and on a sample of the real text every few megabytes.
    """

    def __init__(self, tokenizer: Tokenizer, reference: Reference, dtype: np.dtype[np.unsignedinteger]) -> None:
        """Load and test gigatoken. Raise NeedsReferenceError if the reference tokenizer must do all of the work."""
        if os.environ.get("SHARDER_ENGINE") == "reference":
            raise NeedsReferenceError("SHARDER_ENGINE=reference is set")
        self.family = checks.family_of(tokenizer)
        self.risks = Risks(tokenizer, self.family, _with_version(reference.library))
        self._tokenizer = tokenizer
        self._reference = reference
        self._dtype = dtype
        self._bytes_encoded = 0
        self._next_check = 0
        try:
            self._gigatoken = Gigatoken(tokenizer, self.family)
        except Exception as error:
            if isinstance(error, ImportError) or tokenizer.name == "gpt2":
                first_line = str(error).partition("\n")[0]
                raise _BrokenError(f"gigatoken failed to load: {first_line}") from error
            # gigatoken's own message quotes the tokenizer's regular expression, which does not help the user.
            raise NeedsReferenceError("gigatoken does not support this tokenizer") from error
        # The second text checks that texts stay separate: otherwise it would merge with the first text's trailing
        # spaces.
        if not self._agrees_on([self.risks.without_risky(checks.probe_text(tokenizer)), " a", ""]):
            raise NeedsReferenceError("gigatoken gave different ids on a test text")
        release_freed_memory()  # Loading needed temporary memory.
        self._process = psutil.Process()
        self._start_bytes = self._private_bytes()
        self._reload_above = self._start_bytes + _CACHE_BYTES

    def encode_documents(self, texts: Joined) -> Encoded:
        encoded = self._encode_unchecked(texts)
        if len(encoded.starts) != len(texts):
            raise self._disagreement(texts[0].decode())
        self._check_when_due(texts, texts.text_bytes)
        return encoded

    def encode(self, text: bytes) -> Ids:
        """Encode one text, without a delimiter."""
        encode = self._gigatoken.encode
        if len(text) > _LONG_BYTES:
            # A very long word takes many seconds. During that time, the worker must still be able to notice that its
            # parent process has exited.
            encode = self._gigatoken.encode_without_the_gil
        ids = encode(text)
        self._check_when_due([text], len(text))
        return ids.astype(self._dtype)

    def _encode_unchecked(self, texts: Joined) -> Encoded:
        marked = self._gigatoken.encode_marked(texts)
        starts = np.flatnonzero(marked == self._gigatoken.marker_id)
        ids = marked.astype(self._dtype)
        ids[starts] = self._tokenizer.delimiter
        return Encoded(ids, starts)

    def _check_when_due(self, texts: Sequence[bytes] | Joined, num_bytes: int) -> None:
        """Count the texts that gigatoken has encoded, and check its ids and its memory use every few megabytes."""
        self._bytes_encoded += num_bytes
        if self._bytes_encoded < self._next_check:
            return
        self._next_check = self._bytes_encoded + _CHECK_EVERY_BYTES
        start = texts[self._bytes_encoded % len(texts)][:_CHECK_BYTES].decode(errors="ignore")
        sample = self.risks.without_risky(start)
        if not self._agrees_on([sample, sample[:20]]):
            raise self._disagreement(sample)
        if self._private_bytes() > self._reload_above:
            self._drop_word_cache()

    def _agrees_on(self, texts: Sequence[str]) -> bool:
        expected = [each for text in texts for each in (self._tokenizer.delimiter, *self._reference.encode(text))]
        found = self._encode_unchecked(Joined.of([text.encode() for text in texts]))
        return bool(found.ids.tolist() == expected)

    def _disagreement(self, text: str) -> DisagreementError:
        engine, reference = _with_version("gigatoken"), _with_version(self._reference.library)
        return DisagreementError(engine, f"{engine} and {reference} disagreed on the text {text[:60]!r}")

    def _private_bytes(self) -> int:
        """Return the memory that this process uses, excluding shared pages.

        Shared pages are excluded because a Ray worker eventually touches much of Ray's object store.
        """
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _drop_word_cache(self) -> None:
        """Reload gigatoken in order to free its word cache.

        gigatoken caches every word that it sees, and the cache can grow to ten times the size of the text.
        """
        del self._gigatoken
        release_freed_memory()
        self._gigatoken = Gigatoken(self._tokenizer, self.family)
        # Memory that is used for other purposes raises the threshold. The threshold has a maximum, because it could
        # otherwise grow without limit.
        above = max(self._start_bytes + _CACHE_BYTES, self._private_bytes() + _CACHE_BYTES // 2)
        self._reload_above = min(above, self._start_bytes + 3 * _CACHE_BYTES)


def last_cut(places: re.Pattern[str], data: bytes) -> int:
    """Return the byte offset of the last match of `places` in `data`, or 0 if there is no match.

    The search starts with the last 256 bytes, and widens until it finds a match.
    """
    length = 256
    while True:
        text = data[-length:].decode("utf-8", "surrogateescape")
        if ends := [match.end() for match in places.finditer(text)]:
            return len(data) - len(text[ends[-1] :].encode("utf-8", "surrogateescape"))
        if length >= len(data):
            return 0
        length *= 32


def _allowed_cuts(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Return the patterns for the cut positions that are safe according to the tokenizer's settings."""
    if tokenizer.pattern:
        return ALL_CUTS if tokenizer.pattern in SCHEMES else ()
    steps = pre_tokenizers(tokenizer.settings())
    if checks.splits_like_tiktoken(steps) and _has_a_familiar_pattern(steps[0]):
        return ALL_CUTS
    return (_BEFORE_SPACE,) if any(map(_splits_at_spaces, steps)) else ()


def _has_a_familiar_pattern(step: Stage) -> bool:
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return pattern in (CL100K_PATTERN, O200K_PATTERN) or pattern.startswith(_START_OF_LLAMA3_PATTERN)
    return step["type"] == "ByteLevel"  # A ByteLevel step uses GPT-2's pattern.


def _splits_at_spaces(step: Stage) -> bool:
    if step["type"] == "ByteLevel":
        return bool(step.get("use_regex", True))
    if step["type"] == "Metaspace":
        return bool(step.get("split", True))
    return step["type"] in ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")


class Cutter:
    """Find positions where a text can be cut without changing its tokens.

    A kind of position is used only if the tokenizer's settings allow it, and a test text confirms that the ids stay the
    same.
    """

    def __init__(self, tokenizer: Tokenizer, reference: Reference | None = None) -> None:
        self._tokenizer = tokenizer
        self._reference = reference

    @cached_property
    def _places(self) -> re.Pattern[str]:
        encode = (self._reference or load_reference(self._tokenizer)).encode
        text = checks.probe_text(self._tokenizer).replace("\r", "")
        whole = encode(text)

        def is_exact(place: str) -> bool:
            return [each for part in re.split(place, text) for each in encode(part)] == whole

        return re.compile("|".join(filter(is_exact, _allowed_cuts(self._tokenizer))) or _NOWHERE)

    def __call__(self, data: bytes) -> int:
        return last_cut(self._places, data)

    def parts(self, text: bytes, num_bytes: int) -> Iterator[bytes]:
        """Split a text into parts of about `num_bytes` bytes. A part is longer if it contains no safe position."""
        start = 0
        for window in range(0, len(text) - num_bytes, num_bytes):
            cut = self(text[window : window + num_bytes])
            # Do not cut after \r\n. Inside a document, \r is part of the text, so \r\n is two white space characters.
            if cut and text[window + cut - 2] != ord("\r"):
                yield text[start : window + cut]
                start = window + cut
        yield text[start:]


class Gigatoken:
    """Hold one loaded gigatoken tokenizer, which has its own cache of the words that it has seen."""

    def __init__(self, tokenizer: Tokenizer, family: Family) -> None:
        import gigatoken

        self.marker_id = tokenizer.vocab_size
        self._knows_marker = True
        if tokenizer.pattern:
            self._backend = _from_ranks(tokenizer.data, SCHEMES[tokenizer.pattern], self.marker_id).backend
            return
        settings = tokenizer.settings()
        settings["added_tokens"] = ordinary_tokens(settings)  # Text that looks like a special token stays text.
        if family is Family.SINGLE_DIGITS:
            _split_digits_as_added_tokens(settings, first_spare_id=self.marker_id + 1)
        if family is Family.BYTE_LEVEL and not settings["added_tokens"]:
            settings["added_tokens"] = [plain_token(self.marker_id, MARKER)]
        else:  # Searching for both the marker and other added tokens more than doubles the time.
            self._knows_marker = False
        self._backend = gigatoken.Tokenizer.from_json(json.dumps(settings)).backend

    def encode(self, text: bytes) -> NDArray[np.uint32]:
        return self._backend.encode(text)

    def encode_without_the_gil(self, text: bytes) -> NDArray[np.uint32]:
        return np.asarray(self._backend.encode_batch([text], parallel=False)[0])

    def encode_marked(self, texts: Joined) -> NDArray[np.uint32]:
        """Return the ids of all texts in one array, with `marker_id` before each text."""
        if self._knows_marker:
            return self._backend.encode(bytes(texts.data))
        marker = np.array([self.marker_id], np.uint32)
        return np.concatenate([part for text in texts for part in (marker, self._backend.encode(text))])


def _split_digits_as_added_tokens(settings: TokenizerJson, first_spare_id: int) -> None:
    """Replace the Digits step in `settings` with an added token for each digit.

    gigatoken does not support the Digits step, but it splits text at added tokens in the same way.

    gigatoken also requires a token for every byte, so each missing byte gets a spare id. Those ids never appear in the
    output, because text that contains a missing byte goes to the reference tokenizer.
    """
    vocab = settings["model"]["vocab"]
    assert isinstance(vocab, dict)
    settings["pre_tokenizer"] = pre_tokenizers(settings)[-1]
    settings["added_tokens"] = [plain_token(vocab[digit], digit) for digit in string.digits]
    for number, byte in enumerate(missing_bytes(settings), first_spare_id):
        vocab[byte_alphabet()[byte]] = number


def _from_ranks(ranks: bytes, scheme: str, marker_id: int) -> "gigatoken.Tokenizer":
    """Load gigatoken from a list of tiktoken ranks.

    gigatoken needs a file path. On POSIX, this function uses the /dev/fd path of an unnamed temporary file, so that a
    killed process leaves no file behind.
    """
    import gigatoken

    if sys.platform != "win32" and Path("/dev/fd").is_dir():
        with tempfile.TemporaryFile() as file:
            file.write(ranks)
            file.seek(0)
            return gigatoken.Tokenizer.from_tiktoken(f"/dev/fd/{file.fileno()}", scheme, {MARKER: marker_id})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ranks").write_bytes(ranks)
        return gigatoken.Tokenizer.from_tiktoken(Path(folder, "ranks"), scheme, {MARKER: marker_id})
