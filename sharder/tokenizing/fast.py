"""gigatoken, loaded so that it does what the reference does. engine.py holds the guards around it."""

import json
import string
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sharder.tokenizing.agreement import Family, missing_bytes
from sharder.tokenizing.joined import MARKER, Joined
from sharder.tokenizing.settings import TokenizerJson, ordinary_tokens, plain_token, pre_tokenizers
from sharder.tokenizing.tokenizer import SCHEMES, Tokenizer, byte_alphabet

if TYPE_CHECKING:
    import gigatoken


class Gigatoken:
    """One loaded copy, with its cache of the words that it has seen."""

    def __init__(self, tokenizer: Tokenizer, family: Family) -> None:
        import gigatoken

        self.marker_id = tokenizer.vocab_size
        self._knows_marker = True
        if tokenizer.pattern:
            self._backend = _from_ranks(tokenizer.data, SCHEMES[tokenizer.pattern], self.marker_id).backend
            return
        settings = tokenizer.settings()
        settings["added_tokens"] = ordinary_tokens(settings)  # special ones stay text
        if family is Family.SINGLE_DIGITS:
            _split_digits_as_added_tokens(settings, first_spare_id=self.marker_id + 1)
        if family is Family.BYTE_LEVEL and not settings["added_tokens"]:
            settings["added_tokens"] = [plain_token(self.marker_id, MARKER)]
        else:  # looking for other added tokens and the marker together more than doubles the time
            self._knows_marker = False
        self._backend = gigatoken.Tokenizer.from_json(json.dumps(settings)).backend

    def encode(self, text: bytes) -> NDArray[np.uint32]:
        return self._backend.encode(text)

    def encode_without_the_gil(self, text: bytes) -> NDArray[np.uint32]:
        return np.asarray(self._backend.encode_batch([text], parallel=False)[0])

    def encode_marked(self, texts: Joined) -> NDArray[np.uint32]:
        """Each text's ids, after `marker_id`."""
        if self._knows_marker:
            return self._backend.encode(bytes(texts.data))
        marker = np.array([self.marker_id], np.uint32)
        return np.concatenate([part for text in texts for part in (marker, self._backend.encode(text))])


def _split_digits_as_added_tokens(settings: TokenizerJson, first_spare_id: int) -> None:
    """gigatoken has no Digits step, but it splits text at added tokens in the same way.

    It also wants a token for every byte. No text with a missing one comes here, so any ids will do for those.
    """
    vocab = settings["model"]["vocab"]
    assert isinstance(vocab, dict)
    settings["pre_tokenizer"] = pre_tokenizers(settings)[-1]
    settings["added_tokens"] = [plain_token(vocab[digit], digit) for digit in string.digits]
    for number, byte in enumerate(missing_bytes(settings), first_spare_id):
        vocab[byte_alphabet()[byte]] = number


def _from_ranks(ranks: bytes, scheme: str, marker_id: int) -> "gigatoken.Tokenizer":
    """It wants a path. On POSIX a file without a name has one, and cannot be left behind by a kill."""
    import gigatoken

    if sys.platform != "win32" and Path("/dev/fd").is_dir():
        with tempfile.TemporaryFile() as file:
            file.write(ranks)
            file.seek(0)
            return gigatoken.Tokenizer.from_tiktoken(f"/dev/fd/{file.fileno()}", scheme, {MARKER: marker_id})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ranks").write_bytes(ranks)
        return gigatoken.Tokenizer.from_tiktoken(Path(folder, "ranks"), scheme, {MARKER: marker_id})
