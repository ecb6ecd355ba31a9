"""Train a byte-level BPE tokenizer with rustbpe.

- `serve_trainer` runs rustbpe in a separate process. rustbpe holds the GIL while it merges, so in the main process it
  would freeze the progress bars and block Ctrl-C.
- `NewWordCounter` estimates how many new words a text adds. The trainer's memory and merging time depend on the number
  of distinct words, and not on the size of the text.
- `tokenizer_files` converts the trained tokens into a tokenizer.json and a tokenizer_config.json, which transformers
  and tokenizers can load.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import cast

import regex

from sharder.concurrency.pool import Channel, PeerGoneError
from sharder.tokenizer.tokenizer import CONFIG_NAME, END_OF_TEXT, GPT2_PATTERN, byte_alphabet, config_text

_PROBED_IN_FULL_BYTES = 1_000_000
_PROBED_ONE_IN = 256  # After the first _PROBED_IN_FULL_BYTES, one byte in this many is sampled.
_MOST_WORDS = 1_000_000
_MEMORY_BYTES = 48_000  # The share of new words is averaged over about this much sampled text.

FILE_NAMES = (CONFIG_NAME, "tokenizer.json")  # The files are written in this order.


class _Report(logging.Handler):
    """Forward rustbpe's progress to the parent process. rustbpe reports its progress only through logging."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        if percent := re.match(r"Progress: (\d+)%", record.getMessage()):
            try:
                self._channel.send(int(percent[1]))
            except PeerGoneError:
                os._exit(1)


def serve_trainer(vocab_size: int, pattern: str, num_threads: int, channel: Channel) -> None:
    """Train on the batches of text that arrive on `channel`, until None arrives.

    While merging, send the progress as a percentage. At the end, send the list of tokens, ordered by id.
    """
    os.environ.setdefault("RAYON_NUM_THREADS", str(num_threads))
    logging.basicConfig(level=logging.INFO, handlers=[_Report(channel)])
    import rustbpe

    def texts() -> Iterator[str]:
        try:
            while (batch := channel.receive()) is not None:
                yield from map(bytes.decode, cast(list[bytes], batch))
        except PeerGoneError:
            os._exit(1)

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts(), vocab_size, buffer_size=4096, pattern=pattern)
    channel.send([bytes(token) for token, _ in sorted(trainer.get_mergeable_ranks(), key=lambda each: each[1])])


class NewWordCounter:
    """Estimate how many bytes of new words each byte of text adds, from a small sample of the text."""

    def __init__(self, pattern: str) -> None:
        self._pattern = regex.compile(pattern)
        self._words: set[str] = set()
        self._probed_bytes = 0
        self._unprobed_bytes = 0  # No sampled passage represents these bytes yet.
        self._share_in_probe = 1.0

    def see(self, passages: list[bytes]) -> None:
        """Update the estimate from a sample of the passages."""
        self._unprobed_bytes += sum(map(len, passages))
        for passage in passages:
            stands_for = _PROBED_ONE_IN * len(passage)
            if self._probed_bytes > _PROBED_IN_FULL_BYTES and self._unprobed_bytes < stands_for:
                return
            self._probed_bytes += len(passage)
            self._unprobed_bytes = max(0, self._unprobed_bytes - stands_for)
            self._probe(passage)

    def _probe(self, passage: bytes) -> None:
        new_words = set(self._pattern.findall(passage.decode())) - self._words
        if len(self._words) < _MOST_WORDS:
            self._words |= new_words
        share = len("".join(new_words).encode()) / len(passage)
        weight = len(passage) / (len(passage) + _MEMORY_BYTES)
        self._share_in_probe += weight * (share - self._share_in_probe)

    @property
    def rate(self) -> float:
        """Return the estimated bytes of new words per byte of the current text.

        The trainer has seen hundreds of times more text than the sample contains. For a natural language, far fewer
        words are therefore new to the trainer than to the sample. For random text, all words are new to both. The
        exponent was fitted to these two extremes.
        """
        return float(max(self._share_in_probe, 0.01) ** 1.8)

    @property
    def later_rate(self) -> float:
        """Return the estimated rate for future text. The rate falls for a natural language, but not for random text."""
        return float(self.rate**1.35)


def tokenizer_files(tokens: Sequence[bytes], pattern: str, special: Sequence[str]) -> dict[str, bytes]:
    """Return the content of each tokenizer file by file name. The special tokens get the highest ids."""
    settings = json.dumps(_settings(tokens, pattern, special), ensure_ascii=False).encode() + b"\n"
    return dict(zip(FILE_NAMES, (config_text(special, END_OF_TEXT, END_OF_TEXT), settings), strict=True))


def _settings(tokens: Sequence[bytes], pattern: str, special: Sequence[str]) -> dict[str, object]:
    is_gpt2 = pattern == GPT2_PATTERN  # The ByteLevel step has GPT-2's pattern built in.
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": is_gpt2}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": at, "content": text} | flags for at, text in enumerate(special, len(tokens))],
        "normalizer": None,
        "pre_tokenizer": byte_level if is_gpt2 else {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": _model(tokens),
    }


def _model(tokens: Sequence[bytes]) -> dict[str, object]:
    alphabet = byte_alphabet()
    ranks = {token: rank for rank, token in enumerate(tokens)}

    def spelled(token: bytes) -> str:
        return token.decode("latin-1").translate(alphabet)

    return {
        "type": "BPE",
        "vocab": {spelled(token): rank for token, rank in ranks.items()},
        "merges": [[spelled(half) for half in _halves(token, ranks)] for token in tokens if len(token) > 1],
    }


def _halves(token: bytes, ranks: dict[bytes, int]) -> tuple[bytes, bytes]:
    """Return the two tokens that merge into `token`, by applying all earlier merges to its bytes."""
    own_rank = ranks[token]
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pair_ranks = [ranks.get(left + right, own_rank) for left, right in pairwise(parts)]
        # The merges never produce this token, so any split into two known tokens works.
        if min(pair_ranks) >= own_rank:
            cut = next(at for at in range(1, len(token)) if token[:at] in ranks and token[at:] in ranks)
            return token[:cut], token[cut:]
        at = pair_ranks.index(min(pair_ranks))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts[0], parts[1]
