"""Which rows a file of items has, and which texts each has, in the shapes that benchmarks come in."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading
from sharder.sources import kinds
from sharder.sources.chunks import Bad, as_record, texts_in
from sharder.sources.feed import Feed
from sharder.sources.items.runs import MATCH_LETTERS
from sharder.sources.origins import Origin

PlacedContent = tuple[str, object]

_ADDRESS = re.compile(r"https?://\S+")
_LEAST_MEMBERS = 10  # of a list or object that holds a file's items


def rows_of(origin: Origin, reading: Reading) -> Iterator[tuple[str, list[str]]]:
    """The place of each, and its texts."""
    files = origin.source.files
    for file in files:
        if len(files) > 1 and kinds.is_about_the_data(file.path):
            continue
        alone = replace(origin, source=replace(origin.source, files=(file,)))
        with alone.open_for_text(reading) as feed:
            rows = _records_of(feed, file.path)
            first = list(islice(rows, 2))
            if kinds.file_type(file.path) in ("csv", "tsv"):
                first[:0] = _rows_above_the_data(feed, file.path)
            elif kinds.file_type(file.path) == "jsonl" and len(first) == 1:
                first = _rows_within(file.path, *first[0])
            yield from ((place, _texts_of(content)) for place, content in chain(first, rows))


def _texts_of(content: object) -> list[str]:
    """Bytes count if they are UTF-8. An address is no text of the item: a page that links there has not seen it."""
    texts = []
    for text in texts_in(content):
        if isinstance(text, bytes):
            with suppress(UnicodeDecodeError):
                texts.append(text.decode())
        elif not (text.startswith("http") and _ADDRESS.fullmatch(text)):
            texts.append(text)
    return texts


def _records_of(feed: Feed, name: str) -> Iterator[PlacedContent]:
    for chunk in feed.fetch(feed.chunks(Cursor())):
        for row, content, _ in chunk.decode():
            place = chunk.place_of(row)
            if isinstance(content, Bad):
                raise SharderError(f"Correct the item at {place}: {content.reason}")
            yield name + place.removeprefix(chunk.name), as_record(content)


def _rows_above_the_data(feed: Feed, name: str) -> list[PlacedContent]:
    """What is taken for a table's header or titles may be items: MMLU's tables, for one, have no header."""
    from sharder.sources.file_feed import FileFeed
    from sharder.sources.readers.delimited import DelimitedFile

    assert isinstance(feed, FileFeed)
    table = feed.open(0)
    assert isinstance(table, DelimitedFile)
    return [(f"{name}, line {line + 1}", cells) for line, cells in table.top_rows if _has_long_text(cells)]


def _has_long_text(content: object) -> bool:
    return any(len(text.encode(errors="ignore")) >= MATCH_LETTERS for text in _texts_of(content))


def _rows_within(name: str, place: str, record: object) -> list[PlacedContent]:
    """A file that is one object, such as {"data": {"test": [...]}}, has its items in the outermost long collections."""
    rows: list[PlacedContent] = []
    rest = []
    parts = [("", record)]
    for path, part in parts:  # which grows
        if not isinstance(part, dict | list | tuple):
            rest.append(part)
        elif len(members := _members_of(part)) >= _LEAST_MEMBERS:
            rows += [(f"{name}, {path}{key}", member) for key, member in members]
        else:
            parts += [(f"{path}{key} ", member) for key, member in members]
    return [*rows, (place, rest)] if not rows or _has_long_text(rest) else rows


def _members_of(collection: dict[str, object] | Sequence[object]) -> list[tuple[object, object]]:
    """Each with its key, or its number. Lists of one length are the columns of a table, whose rows are the members."""
    if not isinstance(collection, dict):
        return list(enumerate(collection, 1))
    columns = [each for each in collection.values() if isinstance(each, list)]
    if len(columns) == len(collection) > 1 and len(set(map(len, columns))) == 1:
        return [(f"row {number}", row) for number, row in enumerate(zip(*columns, strict=True), 1)]
    return list(collection.items())
