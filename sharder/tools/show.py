"""The documents behind a step, a token or a number, with their text and where they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from sharder.errors import SharderError
from sharder.folder.index import BYTE_ROW
from sharder.reading.documents import Documents, check_indexed
from sharder.reading.stream import Stream
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.tokenizer import load_folder_tokenizer

_LONGEST_TOKENS = 2_000_000  # of a longer document, a step's list decodes only what the step saw


class Part(TypedDict):
    """A stretch of a document that a step saw."""

    start: int
    tokens: int
    text: str


@dataclass
class Shown:
    """One document. Its fields are keys of `show --json`."""

    document: int | None  # None for the end of a document that began in the split before
    shard: str
    start: int  # in the split's tokens
    tokens: int
    source_file: str | None
    source_row: int | None
    text: str
    seen: list[Part] = field(default_factory=list)
    source: dict[str, object] | None = None  # the original row
    source_url: str | None = None
    source_byte: int | None = None  # in place of the row, for a line of a file that --shuffle has sliced
    folder: str = ""

    def was_seen_with(self, text: str) -> bool:
        return any(text in part["text"] for part in self.seen)


class Viewer:
    """The documents of one split as text, with where each came from."""

    def __init__(self, stream: Stream) -> None:
        check_indexed(stream)
        self.stream = stream
        self.documents = Documents(stream)
        self._decode = load_reference(load_folder_tokenizer(stream.folder, stream.manifest)).decode

    def _text(self, tokens: range) -> str:
        """A stretch of one document, without its delimiter."""
        ids, manifest = self.stream.read(tokens.start, tokens.stop).tolist(), self.stream.manifest
        if ids and ids[end := 0 if manifest.delimiter_first else -1] == manifest.delimiter:
            del ids[end]
        return self._decode(ids)

    def document(self, number: int, parts: Iterable[range] = ()) -> Shown:
        span, recipe = self.documents.span(number), self.stream.manifest.recipe
        file, row = self.documents.origin(number)
        seen = [Part(start=part.start, tokens=len(part), text=self._text(part)) for part in parts]
        too_long = seen and len(span) > _LONGEST_TOKENS
        return Shown(
            number if number >= 0 else None,
            self.stream.shards[self.stream.shard_at(span.start)].file,
            span.start,
            len(span),
            recipe.source.files[file].path if recipe else None,
            row if recipe and row < BYTE_ROW else None,
            " … ".join(part["text"] for part in seen) if too_long else self._text(span),
            seen,
            source_byte=row - BYTE_ROW if row >= BYTE_ROW else None,
            folder=str(self.stream.folder),
        )

    def numbered(self, number: int) -> Shown:
        return self.document(self.stream.check_index(number, len(self.documents), "document"))

    def holding(self, token: int) -> Shown:
        return self.document(self.documents.at(self.stream.check_index(token, self.stream.num_tokens, "token")))

    def within(self, spans: Iterable[range], are_packed: bool) -> list[Shown]:
        """Each document that the spans touch, in the order in which they first do."""
        parts: dict[int, list[range]] = {}
        for span in spans:
            for number in self._numbers_in(span, are_packed):
                whole = self.documents.span(number)
                parts.setdefault(number, []).append(range(max(span.start, whole.start), min(span.stop, whole.stop)))
        return [self.document(number, seen) for number, seen in parts.items()]

    def _numbers_in(self, span: range, is_packed: bool) -> range:
        if not is_packed:
            return range(self.documents.at(span.start), self.documents.at(span.stop - 1) + 1)
        # A packed piece is of one document, though the delimiter at one of its ends may be its neighbour's.
        number = self.documents.at(span[0 if self.stream.manifest.delimiter_first else 1])
        return range(number, number + 1)

    def add_sources(self, documents: list[Shown]) -> None:
        from sharder.sources.original import originals

        manifest = self.stream.manifest
        if manifest.recipe is None or not manifest.recipe.source.can_be_read_again:
            raise SharderError(f"The source of {self.stream.folder} cannot be read again. Leave out --source.")
        with originals(manifest.recipe) as fetch:
            for shown in documents:
                file, row = self.documents.origin(-1 if shown.document is None else shown.document)
                near = self.stream.shards[self.stream.shard_at(shown.start)].cursor
                assert near
                shown.source, shown.source_url = fetch(file, row, near)
