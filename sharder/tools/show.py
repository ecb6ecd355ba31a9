"""The documents behind a step, a token or a number, with their text and where they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from sharder.errors import SharderError, UsageError
from sharder.folder.index import BYTE_ROW
from sharder.reading.documents import Documents
from sharder.reading.groups import Boundaries
from sharder.reading.order import Order, Settings
from sharder.reading.stream import Stream
from sharder.tokenizing.reference import load_reference
from sharder.tokenizing.tokenizer import load_folder_tokenizer
from sharder.units import quoted

_LONGEST_TOKENS = 2_000_000  # of a longer document, a step's list decodes only what the step saw


class Part(TypedDict):
    """A stretch of a document that a step saw."""

    start: int
    tokens: int
    text: str


@dataclass
class Shown:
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


def step_positions(step: int, tokens_per_step: int, seq_len: int) -> range:
    if tokens_per_step % seq_len:
        raise UsageError(f"--tokens-per-step must be a multiple of {seq_len:,}; got {tokens_per_step:,}.")
    return range(step * tokens_per_step // seq_len, (step + 1) * tokens_per_step // seq_len)


def loader_spans(stream: Stream, settings: Settings, positions: range) -> tuple[list[int], list[range]]:
    """The epochs that the positions fall in, and the tokens of their windows."""
    seq_len = settings.seq_len
    boundaries = Boundaries(stream.starts, stream.manifest.shard_size, seq_len)
    if stream.is_under_budget and stream.is_unfinished:  # its loaders go on into shards that are not made yet
        if settings.group_size is None:
            raise UsageError(f"A loader of {stream.folder} has had --shuffle-group or --no-shuffle. Give the same.")
        order = Order(settings, boundaries, num_shards=None)
        if order.stretch_at(positions[-1]).shards.stop > len(stream.shards):
            raise SharderError(
                f"No loader has come as far as that step in {stream.folder}, so its shards are not made."
            )
    else:
        stream.check_long_enough(seq_len)
        order = Order(settings, boundaries, len(stream.shards))
    epochs = range(order.stretch_at(positions[0]).epoch, order.stretch_at(positions[-1]).epoch + 1)
    return list(epochs), [range(window * seq_len, (window + 1) * seq_len + 1) for window in order.windows(positions)]


class Viewer:
    """The documents of one split as text, with where each came from."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.documents = stream, Documents(stream)
        self.documents.check_indexed()
        if stream.manifest.tokenizer is None:
            raise SharderError(
                f"The tokenizer of {stream.folder} is unknown. "
                f"Run: sharder adopt {quoted(stream.folder)} --tokenizer NAME"
            )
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
        )

    def within(self, spans: Iterable[range]) -> list[Shown]:
        """Each document that the spans touch, in the order in which they first do."""
        parts: dict[int, list[range]] = {}
        for span in spans:
            for number in range(self.documents.at(span.start), self.documents.at(span.stop - 1) + 1):
                whole = self.documents.span(number)
                parts.setdefault(number, []).append(range(max(span.start, whole.start), min(span.stop, whole.stop)))
        return [self.document(number, seen) for number, seen in parts.items()]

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
