"""gigatoken, guarded so that its ids are the reference's."""

import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from sharder.errors import SharderError
from sharder.tokenizing import agreement
from sharder.tokenizing.cuts import Cutter
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.tokenizer import SCHEMES, Tokenizer

Ids = NDArray[Any]

BATCH_BYTES = 1_000_000  # how much text to pass at once
_PART_BYTES = 1_000_000
_CHECK_EVERY_BYTES = 4_000_000
_CHECK_BYTES = 2_000  # the reference is 20 times slower, so this costs about 1%
_CACHE_BYTES = 96_000_000


class Engine:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._reference = tokenizer, load_reference(tokenizer)
        self._cutter = Cutter(tokenizer, self._reference)
        self._fast: Any = None
        self._process = psutil.Process()
        self._num_bytes = self._next_check = 0
        self.broken = False  # gigatoken should have run, and cannot be loaded
        self.objection = self._start_fast()  # why the reference does all the work
        self._start_bytes = self._process.memory_info().rss
        self._reload_above = self._start_bytes + _CACHE_BYTES

    @cached_property
    def libraries(self) -> list[str]:
        """With their versions; the first does the work."""
        reference = self._reference.library
        return [f"{name} {version(name)}" for name in (["gigatoken", reference] if self._fast else [reference])]

    def _start_fast(self) -> str | None:
        if os.environ.get("SHARDER_ENGINE") == "reference":
            return "SHARDER_ENGINE asks for it"
        settings = None if self._tokenizer.pattern else self._tokenizer.settings()
        if settings is None and self._tokenizer.pattern not in SCHEMES:
            return "it splits text in its own way"
        if settings and (objection := agreement.objection(settings)):
            return objection
        probe = agreement.probe_text(settings)
        expected = self._reference.encode(probe)
        try:
            fast = self._load_fast(settings)
        except Exception as error:
            self.broken = isinstance(error, ImportError) or self._tokenizer.name == "gpt2"
            return f"gigatoken cannot load: {str(error).partition(chr(10))[0]:.100}"
        if fast.encode(probe).tolist() != expected:
            return "gigatoken gave other ids on a probe"
        self._fast = fast
        return None

    def _load_fast(self, settings: dict[str, Any] | None = None) -> Any:
        import gigatoken

        if self._tokenizer.pattern is None:
            settings = settings or self._tokenizer.settings()
            settings["added_tokens"] = [token for token in settings["added_tokens"] if not token.get("special")]
            return gigatoken.Tokenizer.from_json(json.dumps(settings)).backend
        scheme = SCHEMES[self._tokenizer.pattern]
        if not Path("/dev/fd").is_dir():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "ranks").write_bytes(self._tokenizer.data)
                return gigatoken.Tokenizer.from_tiktoken(Path(folder, "ranks"), scheme).backend
        with tempfile.TemporaryFile() as file:  # it wants a path; a file without a name cannot be left behind
            file.write(self._tokenizer.data)
            file.seek(0)
            return gigatoken.Tokenizer.from_tiktoken(f"/dev/fd/{file.fileno()}", scheme).backend

    def encode(self, texts: Sequence[bytes]) -> list[Ids]:
        """The ids of each of about BATCH_BYTES of valid UTF-8 texts."""
        if max(map(len, texts), default=0) <= _PART_BYTES:
            return self._encode(texts)
        parts = (self._cutter.parts(text, _PART_BYTES // 2) for text in texts)
        return [
            np.concatenate([self._encode([part])[0].astype(self._tokenizer.dtype) for part in each]) for each in parts
        ]

    def _encode(self, texts: Sequence[bytes]) -> list[Ids]:
        if not self._fast or not texts:
            return [self._slowly(text) for text in texts]
        risky = agreement.risky_texts(texts, self.libraries[-1])
        encode = self._fast.encode if len(texts[0]) <= _PART_BYTES else self._encode_releasing_the_gil
        encoded = [self._slowly(text) if number in risky else encode(text) for number, text in enumerate(texts)]
        self._num_bytes += sum(map(len, texts))
        if self._num_bytes >= self._next_check:
            self._next_check = self._num_bytes + _CHECK_EVERY_BYTES
            self._spot_check(texts[self._num_bytes % len(texts)])
            if self._process.memory_info().rss > self._reload_above:
                self._drop_word_cache()
        return encoded

    def _encode_releasing_the_gil(self, text: bytes) -> Ids:
        """One endless word takes many seconds, during which a worker must still notice that its parent is gone."""
        return np.asarray(self._fast.encode_batch([text], parallel=False)[0])

    def _slowly(self, text: bytes) -> Ids:
        return np.array(self._reference.encode(text.decode()), np.uint32)

    def _spot_check(self, text: bytes) -> None:
        sample = text[:_CHECK_BYTES].decode(errors="ignore")
        if agreement.is_risky(sample.encode()) or self._fast.encode(sample).tolist() == self._reference.encode(sample):
            return
        raise SharderError(
            f"{' and '.join(self.libraries)} disagree on the text {sample[:60]!r}, so the shards of this run cannot "
            "be trusted. Build into a new folder with SHARDER_ENGINE=reference, and please report this."
        )

    def _drop_word_cache(self) -> None:
        """gigatoken remembers every word that it has seen, at up to ten times the size of the text."""
        self._fast = None
        if sys.platform == "linux":  # glibc would keep what was just freed
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        self._fast = self._load_fast()
        # Memory that is not the cache's moves the mark up, but only so far, or it would creep without end.
        above = max(self._start_bytes + _CACHE_BYTES, self._process.memory_info().rss + _CACHE_BYTES // 2)
        self._reload_above = min(above, self._start_bytes + 3 * _CACHE_BYTES)
