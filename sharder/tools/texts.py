"""Ids back to UTF-8, many documents at a time, for `grep`. The ids have no delimiters."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sharder.reading.stream import Stream, TokenArray
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.token_texts import Decoding, decoding_of, token_texts
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.tools.scanning import DocumentRun, read_texts

_CONTEXT_TOKENS = 16


def detokenizer_for(tokenizer: Tokenizer) -> "Detokenizer":
    decoding = decoding_of(tokenizer)
    if decoding is Decoding.OTHER:
        return _ByReference(tokenizer)
    return _ByTable(token_texts(tokenizer), drops_first_space=decoding is Decoding.JOINED_WITHOUT_FIRST_SPACE)


def texts_of(stream: Stream, batch: DocumentRun, detokenizer: "Detokenizer") -> pa.Array:
    """Of a batch of several documents."""
    read = read_texts(stream, batch)
    edges = np.append(0, np.cumsum(read.stops - read.starts))
    return detokenizer.documents(np.delete(read.ids, read.delimiters), edges)


class _ByTable:
    """Arrow looks up each id's text and joins them, faster than any tokenizer's own decoding, and without the GIL."""

    def __init__(self, texts: list[bytes], drops_first_space: bool) -> None:
        self._vocab_size = len(texts)
        self._drops_first_space = drops_first_space
        if drops_first_space:  # a document's first token is looked up in this second half
            texts = texts + [text.removeprefix(b" ") for text in texts]
        self._texts = pa.array(texts, pa.binary())

    def documents(self, ids: TokenArray, edges: NDArray[np.int64]) -> pa.Array:
        """The text between each two edges, as an array of binary."""
        if self._drops_first_space:
            ids = ids.astype(np.uint64)
            ids[edges[:-1][np.diff(edges) > 0]] += self._vocab_size
        return self._joined(ids, edges)

    def parts(self, parts: Iterable[TokenArray]) -> Iterator[bytes]:
        """One document's text, a part at a time. A part may end within a character."""
        for number, ids in enumerate(parts):
            decode = self.documents if number == 0 else self._joined
            yield decode(ids, np.array([0, len(ids)]))[0].as_py()

    def _joined(self, ids: TokenArray, edges: NDArray[np.int64]) -> pa.Array:
        """The tokens' texts lie end to end in one buffer, so the documents need only offsets of their own."""
        _, offsets, data = self._texts.take(ids).buffers()
        own_offsets = np.frombuffer(offsets, np.int32, len(ids) + 1)[edges]
        return pa.Array.from_buffers(pa.binary(), len(edges) - 1, [None, pa.py_buffer(own_offsets), data])


class _ByReference:
    """For tokenizers such as T5 and BERT, whose decoding does more than join."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = load_reference(tokenizer).decode

    def documents(self, ids: TokenArray, edges: NDArray[np.int64]) -> pa.Array:
        texts = [self._decode(ids[start:stop].tolist()).encode() for start, stop in pairwise(edges)]
        return pa.array(texts, pa.binary())

    def parts(self, parts: Iterable[TokenArray]) -> Iterator[bytes]:
        before: list[int] = []  # a part's first token is decoded as it is after these
        for ids in parts:
            yield self._decode(before + ids.tolist())[len(self._decode(before)) :].encode()
            before = ids[-_CONTEXT_TOKENS:].tolist()


Detokenizer = _ByTable | _ByReference
