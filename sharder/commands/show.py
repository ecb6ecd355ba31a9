"""Find the documents behind a step, a token or a document number, with their text and where they came from.

A document's original row, with all its columns, can be read from the source too. The source's readers load Arrow, so
they are imported only then.
"""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise, starmap
from typing import TypedDict, TypeVar

from sharder.errors import SharderError
from sharder.folder.presence import EvictedError
from sharder.format.layout import BYTE_ROW
from sharder.format.recipe import Cursor, Recipe
from sharder.loader.shards import Documents, check_indexed, without_delimiter
from sharder.loader.stream import Stream
from sharder.loader.waiter import ShardWaiter
from sharder.tokenizer.reference import load_reference
from sharder.tokenizer.tokenizer import load_folder_tokenizer

T = TypeVar("T")

_LONGEST_TOKENS = 2_000_000  # of a longer document, a step's list decodes only what the step saw


class SeenPart(TypedDict):
    """A part of a document that a step saw."""

    start: int
    tokens: int
    text: str


@dataclass
class Shown:
    """One document. Its fields are keys of `show --json`."""

    document: int | None  # None for the end of a document that began in the split before
    folder: str
    shard: str
    start: int  # in the split's tokens
    tokens: int
    text: str
    seen: list[SeenPart]
    source_file: str | None = None
    source_row: int | None = None
    source_byte: int | None = None  # in place of the row, for a line of a file that --shuffle has sliced
    source: dict[str, object] | None = None  # the original row
    source_url: str | None = None
    rest_in_train: str | None = None  # of validation's last document
    is_whole: bool = True  # else `text` has only the parts that the step saw

    def was_seen_with(self, text: str) -> bool:
        return any(text in part["text"] for part in self.seen)


class Viewer:
    """The documents of one split as text, with where each came from."""

    def __init__(self, stream: Stream, waiter: ShardWaiter | None = None) -> None:
        """Open a split. With a `waiter`, a step's evicted shards can be made again."""
        check_indexed(stream)
        self._waiter = waiter
        self._origins: dict[int, tuple[int, int]] = {}  # by a shown document's start, as its index may be evicted later
        self.stream = stream
        self.documents = Documents(stream)
        self._decode = load_reference(load_folder_tokenizer(stream.folder_state)).decode

    def _text(self, tokens: range) -> str:
        """Decode a part of one document, without its delimiter."""
        own = without_delimiter(self.stream, tokens)
        return self._decode(self.stream.read(own.start, own.stop).tolist())

    def document(self, number: int, parts: Iterable[range] = ()) -> Shown:
        span, seen = self.documents.span(number), list(map(self._seen, parts))
        text = None if seen and len(span) > _LONGEST_TOKENS else self._text(span)
        return self._shown(number, span, text, seen, self.documents.origin(number))

    def _seen(self, part: range) -> SeenPart:
        return SeenPart(start=part.start, tokens=len(part), text=self._text(part))

    def _shown(
        self, number: int, span: range, text: str | None, seen: list[SeenPart], origin: tuple[int, int]
    ) -> Shown:
        shown = Shown(
            document=number if number >= 0 else None,
            folder=str(self.stream.folder),
            shard=self.stream.shards[self.stream.shard_at(span.start)].file,
            start=span.start,
            tokens=len(span),
            text=" … ".join(part["text"] for part in seen) if text is None else text,
            seen=seen,
            is_whole=text is not None,
        )
        if recipe := self.stream.manifest.recipe:
            file, row = self._origins[span.start] = origin
            shown.source_file = recipe.source.files[file].path
            if row < BYTE_ROW:
                shown.source_row = row
            else:
                shown.source_byte = row - BYTE_ROW
        return shown

    def numbered(self, number: int) -> Shown:
        return self._in_full(self.stream.check_index(number, len(self.documents), "document"))

    def holding(self, token: int) -> Shown:
        return self._in_full(self.documents.at(self.stream.check_index(token, self.stream.num_tokens, "token")))

    def _in_full(self, number: int) -> Shown:
        shown = self.document(number)
        if self.stream.split == "val" and number == len(self.documents) - 1:
            shown.rest_in_train = self._opening_of_train()
        return shown

    def _opening_of_train(self) -> str | None:
        """Return the text that training has before its first document, if that is on disk."""
        train = Stream(self.stream.folder_state, "train")
        if not train.shards:
            return None
        with suppress(EvictedError):
            tokens = Documents(train).span(-1)
            return self._decode(train.read(tokens.start, tokens.stop).tolist()) or None
        return None

    def at_random(self, count: int, seed: int | None) -> list[Shown]:
        """Draw that many documents, or all. Each is equally likely, among those whose shards are not evicted."""
        on_disk = self.documents.on_disk()
        totals = list(accumulate(map(len, on_disk), initial=0))
        if not totals[-1]:
            raise SharderError(
                f"The {self.stream.split} split of {self.stream.folder} has no whole document on disk. To read a part "
                "of one, use --token."
            )
        found = []
        for place in random.Random(seed).sample(range(totals[-1]), min(count, totals[-1])):
            at = bisect_right(totals, place) - 1
            found.append(self._in_full(on_disk[at][place - totals[at]]))
        return found

    def within(self, spans: list[range], are_packed: bool) -> list[Shown]:
        """Return each document that the spans touch, in the order in which they first touch it.

        They are read in the stream's order, so that a small budget need not have a shard made again and again.
        """
        self.stream.files.check_hashes({at for span in spans for at in self.stream.shards_under(span)})
        found = {}
        for span in sorted(set(spans), key=lambda span: span.start):
            found[span] = self._while_holding(span, partial(self._parts_of, span, are_packed))
        parts: dict[int, list[range]] = {}
        for span in spans:
            for number, part in found[span].items():
                parts.setdefault(number, []).append(part)
        shown = {number: self._as_seen(number, parts[number]) for number in sorted(parts)}
        return [shown[number] for number in parts]

    def _while_holding(self, tokens: range, read: Callable[[], T]) -> T:
        return self._while_holding_shards(self.stream.shards_under(tokens), read)

    def _while_holding_shards(self, shards: range, read: Callable[[], T]) -> T:
        return self._waiter.while_holding(shards, read) if self._waiter else read()

    def _parts_of(self, span: range, is_packed: bool) -> dict[int, range]:
        """Split a span by document. This reads only the span's own shards."""
        numbers = self._numbers_in(span, is_packed)
        touched = self.documents.under(span)
        edges = [span.start, *map(self.documents.start, touched[1:]), span.stop]
        parts = zip(touched, starmap(range, pairwise(edges)), strict=True)
        return {number: part for number, part in parts if number in numbers}

    def _as_seen(self, number: int, parts: list[range]) -> Shown:
        """Return the whole document, or only its seen parts if the budget cannot hold its other shards."""
        with suppress(EvictedError):
            return self._while_holding_shards(self.documents.shards_of(number), partial(self.document, number, parts))
        seen = [self._while_holding(part, partial(self._seen, part)) for part in parts]
        span = range(min(part.start for part in parts), max(part.stop for part in parts))
        return self._shown(number, span, None, seen, self._while_holding(span[:1], partial(self._origin, number, span)))

    def _origin(self, number: int, part: range) -> tuple[int, int]:
        """Return a document's source file and row, using only the shard in which this part of it begins."""
        at = self.stream.shard_at(part.start)
        cursor = self.stream.shards[at].cursor
        if cursor and self.documents.shards_of(number).start < at:
            return cursor.file, cursor.row
        return self.documents.origin(number)

    def _numbers_in(self, span: range, is_packed: bool) -> range:
        if not is_packed:
            return self.documents.under(span)
        # A packed piece is of one document, though the delimiter at one of its ends may be its neighbour's.
        number = self.documents.at(span[0 if self.stream.manifest.delimiter_first else 1])
        return range(number, number + 1)

    def add_sources(self, documents: list[Shown]) -> None:
        manifest = self.stream.manifest
        if manifest.recipe is None or not manifest.recipe.source.can_be_read_again:
            raise SharderError(f"The source of {self.stream.folder} cannot be read again. Leave out --source.")
        with _open_whole_rows(manifest.recipe) as fetch:
            for shown in documents:
                file, row = self._origins[shown.start]
                near = self.stream.shards[self.stream.shard_at(shown.start)].cursor
                assert near
                shown.source, shown.source_url = fetch(file, row, near)


def select(documents: list[Shown], viewers: Iterable[Viewer], text: str | None, with_sources: bool) -> list[Shown]:
    """Return the documents that contain the text, or all if it is None. Each must come from one of the viewers."""
    kept = [each for each in documents if text is None or text in each.text]
    if with_sources:
        for viewer in viewers:
            viewer.add_sources([each for each in kept if each.folder == str(viewer.stream.folder)])
    return kept


@contextmanager
def _open_whole_rows(recipe: Recipe) -> Iterator[Callable[[int, int, Cursor], tuple[dict[str, object], str]]]:
    """A function from a file, a row and a cursor before them to the row and the file's address."""
    from sharder.sources.file_feed import FileFeed
    from sharder.sources.origins import origin_of

    origin = origin_of(recipe.source)
    with origin.open_for_text(recipe.reading.for_recorded_rows()) as feed:
        assert isinstance(feed, FileFeed)

        @lru_cache(maxsize=1)
        def confirmed_feed(file: int) -> FileFeed:
            return replace(feed, source=origin.confirm([file], trust_ends=True).source)

        def fetch(file: int, row: int, near: Cursor) -> tuple[dict[str, object], str]:
            if near.file == file and row > 0 and not recipe.reading.shuffle:
                start = replace(near, row=row)  # a text file is then read from the cursor's byte offset
            else:
                start = Cursor(file, row)
            return confirmed_feed(file).open(file).record(start), feed.file(file).url

        yield fetch
