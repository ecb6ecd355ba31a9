"""Draw calibration samples for pruning and quantization, in the same way as the code of GPTQ and Wanda."""

import os
import random
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from sharder import transforms
from sharder.errors import SharderError, UsageError
from sharder.format.recipe import Cursor
from sharder.options import PathName, SourceOptions, TokenizerObject, check_options, whole_number
from sharder.sources.arguments import parse_reading
from sharder.sources.chunks import documents
from sharder.sources.locate import open_for_text
from sharder.tokenizer import loading
from sharder.tokenizer.reference import Tiktoken, Tokenizers
from sharder.tokenizer.tokenizer import END_OF_TEXT

_DRAWS_BEFORE_CHECKING = 1000


def calibration(
    source: str | os.PathLike[str] | Iterable[object],
    tokenizer: PathName | TokenizerObject = "gpt2",
    samples: int = 128,
    seq_len: int = 2048,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> NDArray[np.int64]:
    """An int64 array of (samples, seq_len): each row a random window of a random document that is long enough.

    `tokenizer` is a name as `build` takes it, or a transformers tokenizer. The other keywords select and read the
    source as in `build`, such as `data_files`. The source's text is held in memory.
    """
    samples, seq_len = whole_number(samples, "samples", 1), whole_number(seq_len, "seq_len", 1)
    options = check_options(SourceOptions, options)
    encode, texts = _encoder(tokenizer), _texts(source, options)

    @lru_cache(maxsize=2)
    def ids(number: int) -> Sequence[int]:
        return encode(texts[number].decode())

    @cache
    def length(number: int) -> int:
        return len(ids(number))

    rng = random.Random(seed)
    windows: list[Sequence[int]] = []
    misses = 0
    while len(windows) < samples:
        if not texts or (misses == _DRAWS_BEFORE_CHECKING and not windows):
            _check_one_is_long_enough(texts, length, seq_len)
        number = rng.randint(0, len(texts) - 1)
        if length(number) > seq_len:
            start = rng.randint(0, length(number) - seq_len - 1)
            windows.append(ids(number)[start : start + seq_len])
        else:
            misses += 1
    return np.array(windows, np.int64)


def _check_one_is_long_enough(texts: list[bytes], length: Callable[[int], int], seq_len: int) -> None:
    # A byte gives at most one token, but for a few special ones and what normalizing adds.
    hopeful = [number for number, text in enumerate(texts) if 2 * len(text) + 16 > seq_len]
    if not any(length(number) > seq_len for number in sorted(hopeful, key=lambda number: -len(texts[number]))):
        raise SharderError(
            f"None of the {len(texts):,} documents is longer than {seq_len:,} tokens. "
            "Use a smaller seq_len, or a source with longer documents."
        )


def _texts(source: object, options: SourceOptions) -> list[bytes]:
    parts: list[list[bytes]] = []
    reading, steps = transforms.for_text(options, parse_reading(options))
    with open_for_text(source, options, reading, None) as feed:
        for chunk in feed.fetch(feed.chunks(Cursor())):
            for _, text in documents(chunk, feed.reading, steps):
                if isinstance(text, bytes):
                    if not chunk.continued:
                        parts.append([])
                    parts[-1].append(text)
    return [b"".join(each) for each in parts]


def _encoder(tokenizer: object) -> Callable[[str], Sequence[int]]:
    """With the special tokens that the tokenizer usually adds and recognises."""
    if callable(tokenizer):
        return lambda text: tokenizer(text)["input_ids"]
    if not isinstance(tokenizer, str | os.PathLike):
        raise UsageError(
            f"tokenizer must be a name, a path or a transformers tokenizer; got {type(tokenizer).__name__}."
        )
    name = os.fspath(tokenizer)
    if name not in loading.TIKTOKEN_NAMES:
        return Tokenizers(loading.load(name, delimiter="0")).encode_as_usual  # the delimiter is not used
    loaded = loading.load(name)
    encode = Tiktoken(loaded).encode

    def encode_with_special_token(text: str) -> list[int]:
        first, *others = text.split(END_OF_TEXT)
        ids = encode(first)
        for part in others:
            ids += [loaded.delimiter, *encode(part)]
        return ids

    return encode_with_special_token
