"""gigatoken, guarded so that its ids are the reference's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate

import numpy as np
import psutil
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.paths import quoted
from sharder.tokenizing import agreement
from sharder.tokenizing.agreement import Family, ObjectionError
from sharder.tokenizing.cuts import Cutter
from sharder.tokenizing.fast import Gigatoken
from sharder.tokenizing.joined import Joined
from sharder.tokenizing.losses import Losses
from sharder.tokenizing.reference import Reference, load_reference
from sharder.tokenizing.risky import Risks
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.workers.resources import release_freed_memory

Ids = NDArray[np.unsignedinteger]

BATCH_BYTES = 1_000_000  # the most text to pass at once
_LONG_BYTES = 1_000_000  # a longer text is encoded in parts
_RISKY_PART_BYTES = 1_000
_CHECK_EVERY_BYTES = 4_000_000
_CHECK_BYTES = 2_000  # the reference is 20 times slower, so this costs about 1%
_CACHE_BYTES = 80_000_000
_WORTH_A_CALL_BYTES = 500  # of a text, since the reference takes each by itself


class DisagreementError(SharderError):
    """A spot check has caught the fast engine giving other ids than the reference."""

    def __init__(self, engine: str, finding: str) -> None:
        super().__init__(engine, finding)
        self.engine = engine  # with its version
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding}. Run this again with SHARDER_ENGINE=reference, and please report it."


@dataclass(frozen=True)
class Encoded:
    """Documents as they stand in the token stream: each one's delimiter, and then its tokens."""

    ids: Ids
    starts: NDArray[np.int64]  # the offset of each delimiter


def concatenate(parts: Sequence[Encoded]) -> Encoded:
    if len(parts) == 1:
        return parts[0]
    offsets = accumulate((len(part.ids) for part in parts), initial=0)
    starts = [part.starts + offset for part, offset in zip(parts, offsets, strict=False)]
    return Encoded(np.concatenate([part.ids for part in parts]), np.concatenate(starts))


@dataclass(frozen=True)
class EngineReport:
    """Which library does the work, and why."""

    libraries: list[str]  # with their versions; the first does the work
    objection: str | None  # why the reference does it all
    is_broken: bool  # gigatoken should have run, and cannot be loaded

    def __str__(self) -> str:
        if self.objection:
            return f"Tokenizing with {self.libraries[0]}, which is exact but slower ({self.objection})."
        return f"Tokenizing with {self.libraries[0]}, checked against {self.libraries[1]}."


class Engine:
    """Encodes text with gigatoken where that is known to be exact, and with the reference library elsewhere."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._dtype = np.dtype(tokenizer.dtype).newbyteorder("<")
        self._delimiter = np.array([tokenizer.delimiter], self._dtype)
        self._reference = load_reference(tokenizer)
        self._cutter = Cutter(tokenizer, self._reference)
        self._fast: _GuardedGigatoken | None = None
        reference = _with_version(self._reference.library)
        try:
            self._fast = _GuardedGigatoken(tokenizer, self._reference, self._dtype)
            self.report = EngineReport([_with_version("gigatoken"), reference], None, is_broken=False)
        except ObjectionError as objection:
            self.report = EngineReport([reference], str(objection), is_broken=isinstance(objection, _BrokenError))
        splits_by_pattern = self._fast is not None and self._fast.family is not Family.BYTE_FALLBACK
        self._reference_leads_on_chinese = splits_by_pattern and reference.startswith("tokenizers 1.")
        self.losses = Losses(tokenizer, self._reference, keeps_all_pieces=self._fast is not None)

    def encode(self, texts: Sequence[bytes] | Joined) -> Encoded:
        """About BATCH_BYTES of valid UTF-8 texts, as documents."""
        if not texts:
            return Encoded(np.empty(0, self._dtype), np.empty(0, np.int64))
        if self._fast is None:
            return concatenate([self._encode_one_document(text) for text in texts])
        # Joining and looking for risky characters take memory, so a long text is searched later, a part at a time.
        if isinstance(texts, Joined) and texts.lengths.max() <= _LONG_BYTES:
            joined, long = texts, set()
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
        """A long text, or one that needs the reference."""
        if len(text) <= _LONG_BYTES:
            return self._as_document([self._encode_risky(text)])
        parts = self._cutter.parts(text, _LONG_BYTES // 2)
        return self._as_document([self._encode_part_of_long_text(part) for part in parts])

    def _as_document(self, parts: list[Ids]) -> Encoded:
        return Encoded(np.concatenate([self._delimiter, *parts]), np.zeros(1, np.int64))

    def _encode_part_of_long_text(self, text: bytes) -> Ids:
        if self._fast and not self._fast.risks.among(Joined.of([text])):
            return self._fast.encode(text)
        return self._encode_risky(text)

    def _encode_risky(self, text: bytes) -> Ids:
        """A text that gigatoken cannot be given as it is."""
        if not self._fast or self._fast.family is not Family.SINGLE_DIGITS or len(text) <= _RISKY_PART_BYTES:
            return self._encode_by_reference(text)
        # Here a ½ is risky, and 2% of English has one somewhere. So only its surroundings go to the reference.
        parts = list(self._cutter.parts(text, _RISKY_PART_BYTES))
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
    """Or Japanese: without spaces, few words recur for gigatoken's cache. It goes by a sample of the bytes."""
    sample = np.frombuffer(texts.data, np.uint8)[::61]
    share = 3 * np.count_nonzero((sample >= 0xE3) & (sample <= 0xE9)) / len(sample)  # each begins three bytes
    return bool(share > 0.5) and texts.text_bytes > _WORTH_A_CALL_BYTES * len(texts)


def _with_version(library: str) -> str:
    return f"{library} {version(library)}"


def refuse_another_reference(libraries: Sequence[str]) -> None:
    """For a folder that those have made. tokenizers 0.2x and 1.x differ on some text."""
    recorded = [library for library in libraries if library.startswith("tokenizers ")]
    if not recorded:
        return
    installed = _with_version("tokenizers")
    if installed.partition(".")[0] not in [library.partition(".")[0] for library in recorded]:
        raise SharderError(
            f"The folder was begun with {recorded[0]}, and {installed} gives other ids for some text. Build into a "
            f"new folder, or run: pip install {quoted(recorded[0].replace(' ', '=='))}"
        )


class _BrokenError(ObjectionError):
    """gigatoken should have run, and cannot be loaded."""


class _GuardedGigatoken:
    """gigatoken, for text without risky characters. It is probed at the start, and checked every few megabytes."""

    def __init__(self, tokenizer: Tokenizer, reference: Reference, dtype: np.dtype[np.unsignedinteger]) -> None:
        """Raises ObjectionError if the reference must do all the work."""
        if os.environ.get("SHARDER_ENGINE") == "reference":
            raise ObjectionError("SHARDER_ENGINE asks for it")
        self.family = agreement.family_of(tokenizer)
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
                raise _BrokenError(f"gigatoken cannot load: {first_line}") from error
            # Its own words would quote the tokenizer's regular expression, and give the user nothing to do.
            raise ObjectionError("gigatoken does not support this tokenizer") from error
        # The second text would merge with the probe's last spaces, were they not kept apart.
        if not self._agrees_on([self.risks.without_risky(agreement.probe_text(tokenizer)), " a", ""]):
            raise ObjectionError("gigatoken gave other ids on a probe")
        release_freed_memory()  # that loading took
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
        """Without a delimiter."""
        encode = self._gigatoken.encode
        if len(text) > _LONG_BYTES:
            # One endless word takes many seconds, in which a worker must still notice that its parent is gone.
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
        """After gigatoken has encoded these: every few megabytes, check its ids and its memory."""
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
        return DisagreementError(engine, f"{engine} and {reference} disagree on the text {text[:60]!r}")

    def _private_bytes(self) -> int:
        """Without shared pages, since a worker on Ray comes to touch much of the object store."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _drop_word_cache(self) -> None:
        """gigatoken remembers every word that it has seen, at up to ten times the size of the text."""
        del self._gigatoken
        release_freed_memory()
        self._gigatoken = Gigatoken(self._tokenizer, self.family)
        # Memory that is not the cache's moves the mark up, but only so far, or it would creep without end.
        above = max(self._start_bytes + _CACHE_BYTES, self._private_bytes() + _CACHE_BYTES // 2)
        self._reload_above = min(above, self._start_bytes + 3 * _CACHE_BYTES)
