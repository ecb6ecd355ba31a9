"""Draw calibration samples for pruning and quantization, in the same way as the code of GPTQ and Wanda."""

import os
import random
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from sharder import terminal, transforms
from sharder.errors import SharderError, UsageError
from sharder.format.recipe import Cursor
from sharder.options import CalibrationOptions, PathName, SourceOptions, TokenizerObject, check_options, whole_number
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
    **options: Unpack[CalibrationOptions],
) -> NDArray[np.int64]:
    """Draw random windows of tokens from a source, as calibration samples for pruning or quantization.

    The windows are drawn in the same way as in the code of GPTQ and Wanda. For each sample, this function picks random
    documents until it finds one that is longer than `seq_len` tokens. It then picks a random window in that document.
    Documents are tokenized with the special tokens that the tokenizer normally adds.

    This function writes no shards. It loads all the text of the source into memory, so select only part of a large data
    set, for example with `data_files`.

    Args:
        source: The text to draw from, as for `sharder.build`: a file, a folder, a glob, a URL, the name of a Hub data
            set, or an iterable of documents.
        tokenizer: A transformers tokenizer, or a name as for `sharder.build`: a tiktoken encoding, a Hub model id, or
            the path of a tokenizer.json or of its folder.
        samples: The number of windows to draw.
        seq_len: The number of tokens in each window.
        seed: The seed for `random.Random`. The global random state is not used or changed.
        **options: The keywords below, which select and read the source in the same way as for `sharder.build`.
        config: The config of a data set.
        source_split: The split of a data set. The default is "train", or the only split.
        data_files: One or more globs that select files of a data set, instead of a config.
        revision: The branch, tag or commit of a Hub data set. The default is "main".
        exclude: One or more globs of files or folders to exclude.
        file_type: Read the files as "text", "jsonl", "csv", "tsv", "parquet" or "arrow", and ignore their extension.
        column: The column that contains the text, or a path such as "data.text".
        lines: Whether each line of a text file is a document. The default is False.
        separator: Split text files into documents at this text.
        quotes: Pass False to treat quotes in CSV and TSV files as ordinary text.
        encoding: The encoding of text files. The default is UTF-8, unless a byte order mark says otherwise.
        where: One or more conditions that a row must meet, such as "int_score>=4".
        map: A function that takes a row as a dict, and returns its text, or None to drop the row. You can also name the
            function as "FILE.py:FUNCTION".
        on_error: "fail" (the default) to stop at a bad record, or "skip" to skip it.
        allow: One or more input checks to switch off. The error message of a check gives its name.
        quiet: True hides the progress bar, which otherwise appears in a terminal or a notebook.

    Returns:
        An int64 array of shape `(samples, seq_len)`.

    Raises:
        UsageError: An argument is invalid.
        SharderError: The source cannot be read, or no document is longer than `seq_len` tokens.

    Example:
        >>> windows = sharder.calibration("data/sample.jsonl", samples=4, seq_len=16)
        >>> windows.shape
        (4, 16)
    """
    samples, seq_len = whole_number(samples, "samples", 1), whole_number(seq_len, "seq_len", 1)
    options = check_options(CalibrationOptions, options)
    with terminal.showing_progress(options["quiet"]):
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
    """Raise unless at least one document has more than `seq_len` tokens."""
    # Skip documents that are clearly too short. A byte gives at most one token, and the margin allows for special
    # tokens and for text that normalization adds.
    hopeful = [number for number, text in enumerate(texts) if 2 * len(text) + 16 > seq_len]
    if not any(length(number) > seq_len for number in sorted(hopeful, key=lambda number: -len(texts[number]))):
        raise SharderError(
            f"None of the {len(texts):,} documents is longer than {seq_len:,} tokens. "
            "Use a smaller seq_len, or a source with longer documents."
        )


def _texts(source: object, options: SourceOptions) -> list[bytes]:
    """Return all the documents of the source as UTF-8."""
    texts: list[bytes] = []
    later_parts: dict[int, list[bytes]] = {}  # A very long document arrives in several parts.
    reading, steps = transforms.for_text(options, parse_reading(options))
    with (
        open_for_text(source, options, reading, None) as feed,
        terminal.progress_bar("reading", None, " documents", leave=False) as bar,
    ):
        for chunk in feed.fetch(feed.chunks(Cursor())):
            for _, text in documents(chunk, feed.reading, steps):
                if not isinstance(text, bytes):
                    continue
                if chunk.continued:
                    later_parts.setdefault(len(texts) - 1, []).append(text)
                else:
                    texts.append(text)
            bar.update(len(texts) - bar.n)
    for number, parts in later_parts.items():
        texts[number] = b"".join([texts[number], *parts])
    return texts


def _encoder(tokenizer: object) -> Callable[[str], Sequence[int]]:
    """Return a function that tokenizes a text, with the special tokens that the tokenizer adds and recognises."""
    if callable(tokenizer):
        return lambda text: tokenizer(text)["input_ids"]
    if not isinstance(tokenizer, str | os.PathLike):
        raise UsageError(
            f"tokenizer must be a name, a path or a transformers tokenizer; got {type(tokenizer).__name__}."
        )
    name = os.fspath(tokenizer)
    if name not in loading.TIKTOKEN_NAMES:
        # load() needs a delimiter, but it is not used here.
        return Tokenizers(loading.load(name, delimiter="0")).encode_as_usual
    loaded = loading.load(name)
    encode = Tiktoken(loaded).encode

    def encode_with_special_token(text: str) -> list[int]:
        first, *others = text.split(END_OF_TEXT)
        ids = encode(first)
        for part in others:
            ids += [loaded.delimiter, *encode(part)]
        return ids

    return encode_with_special_token
