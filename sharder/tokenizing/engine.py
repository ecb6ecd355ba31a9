"""gigatoken, guarded so that its ids are the reference's."""

import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import psutil
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.tokenizing import agreement
from sharder.tokenizing.cuts import Cutter
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.tokenizer import SCHEMES, Tokenizer

if TYPE_CHECKING:
    from gigatoken.gigatoken_rs import BPETokenizer

Ids = NDArray[np.unsignedinteger]

BATCH_BYTES = 1_000_000  # the most text to pass at once
_LONG_BYTES = 1_000_000  # a longer text is encoded in parts
_CHECK_EVERY_BYTES = 4_000_000
_CHECK_BYTES = 2_000  # the reference is 20 times slower, so this costs about 1%
_CACHE_BYTES = 112_000_000

# One call for a batch takes a tenth less time than a call for each text. So texts are joined with this marker, which
# gigatoken is given as an added token, and it encodes what lies between two markers as it would on its own. The marker
# is a risky character (see agreement.py), so a text that holds it goes to the reference. A tokenizer with added tokens
# of its own gets a call for each text, because looking for those and the marker together more than doubles the time.
_MARKER = "\U0001ffff"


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
        self._tokenizer = tokenizer
        self._dtype = np.dtype(tokenizer.dtype).newbyteorder("<")
        self._marker_id = tokenizer.vocab_size
        self._reference = load_reference(tokenizer)
        self._cutter = Cutter(tokenizer, self._reference)
        self._fast: BPETokenizer | None = None
        self._bytes_encoded = 0
        self._next_check = 0
        self._is_broken = False
        self._has_added_tokens = False
        objection = self._start_fast()
        names = [self._reference.library] if objection else ["gigatoken", self._reference.library]
        self.report = EngineReport([f"{name} {version(name)}" for name in names], objection, self._is_broken)
        self._process = psutil.Process()
        self._start_bytes = self._private_bytes()
        self._reload_above = self._start_bytes + _CACHE_BYTES

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        """About BATCH_BYTES of valid UTF-8 texts, as documents."""
        if not texts:
            return Encoded(np.empty(0, self._dtype), np.empty(0, np.int64))
        apart = self._texts_to_encode_apart(texts)
        if not apart:
            return self._encode_together(texts)
        parts: list[Encoded] = []
        for is_apart, numbers in groupby(range(len(texts)), apart.__contains__):
            if is_apart:
                parts += [self._encode_apart(texts[number]) for number in numbers]
            else:
                parts.append(self._encode_together([texts[number] for number in numbers]))
        return concatenate(parts)

    def _texts_to_encode_apart(self, texts: Sequence[bytes]) -> set[int]:
        if not self._fast:
            return set(range(len(texts)))
        reference = self.report.libraries[-1]
        if max(map(len, texts)) <= _LONG_BYTES:
            return agreement.risky_texts(texts, reference)
        # Looking for risky characters takes memory, so a long text is searched later, a part at a time.
        long = {number for number, text in enumerate(texts) if len(text) > _LONG_BYTES}
        short_texts = [b"" if number in long else text for number, text in enumerate(texts)]
        return long | agreement.risky_texts(short_texts, reference)

    def _encode_together(self, texts: Sequence[bytes]) -> Encoded:
        encoded = self._encode_joined(texts)
        if len(encoded.starts) != len(texts):
            raise self._disagreement(texts[0].decode())
        self._watch(texts)
        return encoded

    def _encode_joined(self, texts: Sequence[bytes]) -> Encoded:
        assert self._fast
        if self._has_added_tokens:
            marker_id = np.array([self._marker_id], np.uint32)
            marked = np.concatenate([part for text in texts for part in (marker_id, self._fast.encode(text))])
        else:
            marked = self._fast.encode(_MARKER.encode().join([b"", *texts]))
        starts = np.flatnonzero(marked == self._marker_id)
        ids = marked.astype(self._dtype)
        ids[starts] = self._tokenizer.delimiter
        return Encoded(ids, starts)

    def _encode_apart(self, text: bytes) -> Encoded:
        """A long text, or one for the reference."""
        if len(text) > _LONG_BYTES:
            parts = [self._encode_part(part) for part in self._cutter.parts(text, _LONG_BYTES // 2)]
        else:
            parts = [self._encode_by_reference(text)]
        delimiter = np.array([self._tokenizer.delimiter], self._dtype)
        return Encoded(np.concatenate([delimiter, *parts]), np.zeros(1, np.int64))

    def _encode_by_reference(self, text: bytes) -> Ids:
        return np.array(self._reference.encode(text.decode()), self._dtype)

    def _encode_part(self, text: bytes) -> Ids:
        if not self._fast or agreement.risky_texts([text], self.report.libraries[-1]):
            return self._encode_by_reference(text)
        if len(text) <= _LONG_BYTES:
            ids = self._fast.encode(text)
        else:
            # One endless word takes many seconds. This call frees the GIL, so that a worker still notices when its
            # parent is gone.
            ids = np.asarray(self._fast.encode_batch([text], parallel=False)[0])
        self._watch([text])
        return ids.astype(self._dtype)

    def _watch(self, texts: Sequence[bytes]) -> None:
        """After gigatoken has encoded these: every few megabytes, check its ids and its memory."""
        self._bytes_encoded += sum(map(len, texts))
        if self._bytes_encoded < self._next_check:
            return
        self._next_check = self._bytes_encoded + _CHECK_EVERY_BYTES
        sample = texts[self._bytes_encoded % len(texts)][:_CHECK_BYTES].decode(errors="ignore")
        if not agreement.is_risky(sample.encode()) and not self._agrees_on([sample, sample[:20]]):
            raise self._disagreement(sample)
        if self._private_bytes() > self._reload_above:
            self._drop_word_cache()

    def _private_bytes(self) -> int:
        """Without shared pages, since a worker on Ray comes to touch much of the object store."""
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def _agrees_on(self, texts: Sequence[str]) -> bool:
        expected = [each for text in texts for each in (self._tokenizer.delimiter, *self._reference.encode(text))]
        return bool(self._encode_joined([text.encode() for text in texts]).ids.tolist() == expected)

    def _disagreement(self, text: str) -> DisagreementError:
        engine, reference = self.report.libraries
        return DisagreementError(engine, f"{engine} and {reference} disagree on the text {text[:60]!r}")

    def _start_fast(self) -> str | None:
        """Load gigatoken, or return the reason not to."""
        if os.environ.get("SHARDER_ENGINE") == "reference":
            return "SHARDER_ENGINE asks for it"
        settings = None if self._tokenizer.pattern else self._tokenizer.settings()
        if settings is None and self._tokenizer.pattern not in SCHEMES:
            return "it splits text in its own way"
        if settings and (objection := agreement.objection(settings)):
            return objection
        try:
            self._fast = self._load_fast()
        except Exception as error:
            self._is_broken = isinstance(error, ImportError) or self._tokenizer.name == "gpt2"
            return f"gigatoken cannot load: {str(error).partition(chr(10))[0]:.100}"
        # The second text would merge with the probe's last spaces, were it not for the marker.
        if not self._agrees_on([agreement.probe_text(settings), " a", ""]):
            self._fast = None
            return "gigatoken gave other ids on a probe"
        return None

    def _load_fast(self) -> "BPETokenizer":
        import gigatoken

        if self._tokenizer.pattern is None:
            settings = self._tokenizer.settings()
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
            ordinary = [token for token in settings["added_tokens"] if not token.get("special")]
            self._has_added_tokens = bool(ordinary)
            settings["added_tokens"] = ordinary or [{"id": self._marker_id, "content": _MARKER} | flags]
            return cast("BPETokenizer", gigatoken.Tokenizer.from_json(json.dumps(settings)).backend)
        scheme = SCHEMES[self._tokenizer.pattern]

        def from_ranks(path: str | Path) -> "BPETokenizer":
            loaded = gigatoken.Tokenizer.from_tiktoken(path, scheme, {_MARKER: self._marker_id})
            return cast("BPETokenizer", loaded.backend)

        if sys.platform == "win32" or not Path("/dev/fd").is_dir():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "ranks").write_bytes(self._tokenizer.data)
                return from_ranks(Path(folder, "ranks"))
        with tempfile.TemporaryFile() as file:  # it wants a path; a file without a name cannot be left behind
            file.write(self._tokenizer.data)
            file.seek(0)
            return from_ranks(f"/dev/fd/{file.fileno()}")

    def _drop_word_cache(self) -> None:
        """gigatoken remembers every word that it has seen, at up to ten times the size of the text."""
        self._fast = None
        if sys.platform == "linux":  # glibc would keep what was just freed
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        self._fast = self._load_fast()
        # Memory that is not the cache's moves the mark up, but only so far, or it would creep without end.
        above = max(self._start_bytes + _CACHE_BYTES, self._private_bytes() + _CACHE_BYTES // 2)
        self._reload_above = min(above, self._start_bytes + 3 * _CACHE_BYTES)
