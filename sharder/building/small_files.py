"""Tokenize a bundle of small files in a worker.

A task for each file would take about a millisecond, which is fifty times as long as tokenizing a typical web page. The
main process therefore does not open small local files. It sends the names of many files as one chunk, which is called a
*bundle*.

The fast path reads files that are each one document in plain UTF-8, and tokenizes them together. Every other file goes
to the reader for its type, and is tokenized alone. Both ways give the same tokens and cursors.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import numpy as np

from sharder.errors import SharderError
from sharder.format.recipe import Cursor, Reading, Source
from sharder.sources.chunks import Chunk, Decoded, Run, Unopened
from sharder.sources.file_feed import FileFeed
from sharder.sources.file_names import compression, file_type
from sharder.sources.readers.stream import as_plain_utf8, unix_lines
from sharder.sources.readers.text import FindCut
from sharder.transforms.tokens import Tokens, concatenated


class Bundle:
    """Read and tokenize the files of one bundle. The position of a file in the bundle is its row in the chunk."""

    def __init__(self, chunk: Chunk, reading: Reading, cutter: FindCut, tokenize: Callable[[Chunk], Tokens]) -> None:
        assert isinstance(chunk.content, Unopened)
        storage, entries = chunk.content.storage, chunk.content.entries
        self._chunk = chunk
        self._file_numbers = chunk.content.numbers
        self._feed = FileFeed(Source("local", storage.url, files=entries), reading, cutter, storage)
        self._tokenize = tokenize

    def tokenize(self, most_tokens: int) -> list[Tokens]:
        """Return the tokens of at least one file. Return any unfinished files in the `rest` of the last result.

        The work stops after `most_tokens`, which only a transform can cause. It also stops before a file that has an
        error. That file then starts a new task, which raises the error if the build still needs the file.
        """
        pieces: list[Tokens] = []
        num_tokens, done = 0, self._chunk.first_row
        try:
            for of_some_files, stop in self._steps():
                pieces += of_some_files
                num_tokens, done = num_tokens + sum(len(piece.ids) for piece in of_some_files), stop
                if num_tokens >= most_tokens or (pieces and pieces[-1].rest):
                    break
        except Exception:
            if not pieces:
                raise
        # Empty files give no piece, but the result must have a piece that can end a round of --shuffle.
        pieces = pieces or [self._tokenize(self._in_bundle(Chunk(Decoded(self._chunk.name, []), range(0), 0), 0))]
        *earlier, last = _merged(pieces)
        if done < len(self._chunk.rows):
            return [*earlier, replace(last, rest=(*last.rest, replace(self._chunk, first_row=done)))]
        if last.rest:
            return [*earlier, replace(last, rest=(*last.rest[:-1], replace(last.rest[-1], round=self._chunk.round)))]
        return [*earlier, replace(last, summary=replace(last.summary, round=self._chunk.round))]

    def _steps(self) -> Iterator[tuple[list[Tokens], int]]:
        """Yield the tokens of one or more files at a time, together with the position of the next file."""
        first = self._chunk.first_row
        for is_plain, group in groupby(map(self._plain_document, self._chunk.rows[first:]), bool):
            documents = list(group)
            stop = first + len(documents)
            if is_plain and (together := self._tokenize_together(first, list(filter(None, documents)))):
                tokens, first = together
                yield [tokens], first
            for position in range(first, stop):
                yield self._tokenize_alone(position), position + 1
            first = stop

    def _plain_document(self, position: int) -> tuple[str, bytes] | None:
        """Return the name and the text of a file, or None if the file needs the reader for its type."""
        reading, file = self._feed.reading, self._feed.file(position)
        is_one_document = file_type(file.name, reading.file_type) == "text" and not (reading.lines or reading.separator)
        if is_one_document and not (reading.where or compression(file.name)) and reading.encoding in (None, "utf-8"):
            with suppress(SharderError):  # The reader raises the error again, after the earlier files are tokenized.
                if text := as_plain_utf8(file.read(0, file.size)):
                    return file.name, unix_lines(text)
        return None

    def _tokenize_together(self, first: int, documents: list[tuple[str, bytes]]) -> tuple[Tokens, int] | None:
        """Tokenize consecutive files as the rows of one chunk. Return their tokens and the position of the next file.

        Return None if a file causes an error or loses text. The files must then be tokenized one at a time, so
        that the error names the right file.
        """
        names, texts = [name for name, _ in documents], [text for _, text in documents]
        chunk = Chunk(Decoded(names[0], [Run.of(texts, 0)], file_names=names), range(len(texts)), 0)
        try:
            tokens = self._tokenize(self._in_bundle(chunk, first))
        except Exception:
            return None
        if tokens.summary.lost_bytes:
            return None
        stop = first + (tokens.rest[0].first_row if tokens.rest else len(texts))
        files = np.array(self._file_numbers, np.int64)[first + tokens.rows]
        return replace(tokens, files=files, rows=np.zeros_like(files), rest=()), stop

    def _tokenize_alone(self, position: int) -> list[Tokens]:
        """Tokenize one file. It usually has one chunk, and it has no chunk if it is empty."""
        opened = self._feed.open(position)
        chunks = [self._in_bundle(replace(each, column=opened.column), position) for each in opened.chunks(Cursor())]
        pieces = []
        for number, chunk in enumerate(chunks):
            pieces.append(tokens := self._tokenize(chunk))
            if tokens.rest:
                return [*pieces[:-1], replace(tokens, rest=(*tokens.rest, *chunks[number + 1 :]))]
        return pieces

    def _in_bundle(self, chunk: Chunk, position: int) -> Chunk:
        """Return a chunk of the file at this position, with the number that the file has in the whole source."""
        within_round = self._chunk.round and replace(self._chunk.round, is_last=False)
        return replace(chunk, file=self._file_numbers[position], round=within_round)


def _merged(pieces: list[Tokens]) -> Iterator[Tokens]:
    """Join neighbouring pieces, because the main process needs a fifth of a millisecond for each piece.

    A piece stays alone if the main process must see its summary, or if it does not start at the start of its file.
    """

    def kind(piece: Tokens) -> object:
        summary = piece.summary
        stays_alone = summary.lost_bytes or summary.part or piece.rest or piece.beginning.byte_offset
        return id(piece) if stays_alone else (summary.column, summary.reports)

    return (concatenated(list(group)) for _, group in groupby(pieces, kind))
