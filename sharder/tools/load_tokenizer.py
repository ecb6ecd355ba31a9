"""A folder's own tokenizer, for trainers."""

import operator
import os
from collections.abc import Iterable
from functools import cached_property
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

from sharder.errors import UsageError
from sharder.folder.ledger import Ledger
from sharder.paths import parse_path
from sharder.safe_text import get_logger
from sharder.tokenizing.reference import Reference, load_reference
from sharder.tokenizing.token_texts import token_bytes
from sharder.tokenizing.tokenizer import Tokenizer, load_folder_tokenizer

log = get_logger(__name__)

_PROBE = "Plain words, then  two spaces,\n\n\ta tab, 12345, café, 中文 and 🙂."


def load_tokenizer(path: str | os.PathLike[str]) -> "FolderTokenizer":
    """The tokenizer that made a folder's shards, from the copy that the folder keeps. It needs no network."""
    return FolderTokenizer(load_folder_tokenizer(Ledger.load(parse_path(path, "the folder"))))


class FolderTokenizer:
    """Text to the ids that the shards have for it, and back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _reference(self) -> Reference:
        return load_reference(self._tokenizer)

    @property
    def vocab_size(self) -> int:
        """The highest id plus one."""
        return self._tokenizer.vocab_size

    @property
    def delimiter(self) -> int:
        """The id between documents. Begin a prompt with it."""
        return self._tokenizer.delimiter

    def encode(self, text: str) -> list[int]:
        """The ids of a document with that text, without its delimiter. What looks like a special token stays text."""
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string; got {text!r:.60}.")
        return self._reference.encode(text)

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of a list, array or tensor of ids, with the special tokens spelled out."""
        try:
            numbers = [operator.index(each) for each in (ids.tolist() if hasattr(ids, "tolist") else ids)]
        except TypeError:
            raise UsageError(f"decode takes one row of ids; got {ids!r:.60}.") from None
        if wrong := [each for each in numbers if not 0 <= each < self.vocab_size]:
            raise UsageError(
                f"{wrong[0]} is no id of {self._tokenizer.name}, which has 0 to {self.vocab_size - 1:,}. Leave out "
                "padding, and sample only from the first vocab_size logits."
            )
        return self._reference.decode(numbers)

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """For each id, the bytes of UTF-8 that it stands for, with 0 for special tokens. It is for bits per byte."""
        table = token_bytes(self._tokenizer)
        counted, true = int(table[self.encode(_PROBE)].sum()), len(_PROBE.encode())
        if counted not in (true, true + 1):  # SentencePiece puts a space before each document
            log.warning(
                "The tokenizer %s changes or drops a part of the text, so token_bytes is not exact: it counts %d bytes "
                "for a sample of %d. Do not compare its bits per byte with another tokenizer's.",
                self._tokenizer.name,
                counted,
                true,
            )
        return table

    def __getstate__(self) -> dict[str, object]:
        return {"_tokenizer": self._tokenizer}

    def __repr__(self) -> str:
        return f"<the tokenizer {self._tokenizer.name}, with {self.vocab_size:,} ids>"
