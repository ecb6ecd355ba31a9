"""Files of items, such as a benchmark's questions. Each row is an item, and each text in it is one of its fields."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from sharder import units
from sharder.doubts import WORDS
from sharder.errors import SharderError
from sharder.folder.recipe import Cursor, Reading, Selection, Source
from sharder.remote.locations import hub_parts
from sharder.remote.storage import Fetching
from sharder.sources import kinds
from sharder.sources.chunks import NOT_UTF8, Bad, Record, as_record, texts_in
from sharder.sources.items.index import LEAST_RUN, SHARED_RUN, Item
from sharder.sources.items.letters import BETWEEN_TEXTS, letters_of
from sharder.sources.locate import Names, locate
from sharder.sources.origins import HubOrigin, Origin

_READING = Reading(lines=True, whole_rows=True, allow=WORDS)  # test data, and the same data twice, are meant here
_MOST_CHARACTERS = 300_000_000
_MOST_ITEMS = 5_000_000
_ROWS_AT_ONCE = 1000


@dataclass(frozen=True)
class ItemSource:
    """One argument of --decontaminate or --file, and the files that it stands for."""

    name: str  # as it was typed
    origin: Origin


def locate_items(name: str) -> ItemSource:
    """Of a data set, this takes all its files: the split that a build would take is the one that matters least."""
    if hub := hub_parts(name):
        repo, revision, path = hub
        files = path if kinds.file_type(path) or "*" in path else f"{path}/**".lstrip("/")
        origin = locate(f"hf://datasets/{repo}", Selection(revision, data_files=(files,)), _READING, None)
    elif Path(name).expanduser().is_dir():
        origin = locate(Path(name, "**", "*"), Selection(), _READING, None)
    else:
        origin = locate(Names([name]), Selection(), _READING, None)
        if isinstance(origin, HubOrigin):
            origin = HubOrigin(replace(origin.source, selection=Selection(data_files=("**",))))
    return ItemSource(name, origin)


def pinned(source: ItemSource, recorded: Source | None = None) -> ItemSource:
    return replace(source, origin=source.origin.pin(recorded, _READING))


def read_items(source: ItemSource) -> list[Item]:
    """Of a source that is pinned."""
    items: list[Item] = []
    num_characters = 0
    rows = _rows_of(source)
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        all_texts = [text for _, texts in batch for text in texts]
        num_characters += sum(map(len, all_texts))
        if num_characters > _MOST_CHARACTERS or len(items) >= _MOST_ITEMS:
            raise SharderError(
                f"{source.name} is over the limit of {units.count(_MOST_ITEMS)} items or "
                f"{units.count(_MOST_CHARACTERS)} characters. Name just the benchmark's test files."
            )
        fields = iter(_as_letters(all_texts))
        items += [Item.of(place, list(islice(fields, len(texts)))) for place, texts in batch]
    if not any(len(field) >= SHARED_RUN for item in items for field in item.fields):
        raise SharderError(
            f"{source.name} has {units.plural(len(items), 'item')}, and none has a text of {SHARED_RUN} letters, "
            "which it takes to tell one from ordinary text. Check the file. In a text file, each line is an item."
        )
    return items


def _as_letters(texts: list[str]) -> list[bytes]:
    joined = BETWEEN_TEXTS.join([text.encode("utf-8", "ignore") for text in texts])
    return letters_of(joined).tobytes().split(BETWEEN_TEXTS)


def _rows_of(source: ItemSource) -> Iterator[tuple[str, list[str]]]:
    """The place of each, and its texts."""
    files = source.origin.source.files
    for number, file in enumerate(files):
        if len(files) > 1 and kinds.is_about_the_data(file.path):
            continue
        records = _records_of(source, number)
        first = list(islice(records, 2))
        if first and kinds.file_type(file.path) in ("csv", "tsv"):
            names = list(first[0][1])
            if max(map(len, names)) >= LEAST_RUN:  # so the table has no header, as MMLU's have none
                yield f"{file.path}, its first row", names
        if len(first) == 1 and kinds.file_type(file.path) == "jsonl":
            first = _elements_of(*first[0])
        for place, record in chain(first, records):
            yield place, texts_in(record)


def _elements_of(place: str, record: Record) -> list[tuple[str, Record]]:
    """A file that is one object, such as {"examples": [...]}, has its items in lists. The rest describes them."""
    lists = {key: value for key, value in record.items() if isinstance(value, list) and len(value) > 1}
    rest = {key: value for key, value in record.items() if key not in lists}
    name = place.rpartition(", ")[0]
    items = [(f"{name}, {key} {at}", {key: each}) for key, value in lists.items() for at, each in enumerate(value, 1)]
    if not items or any(len(text) >= SHARED_RUN for text in texts_in(rest)):
        items.append((place, rest))
    return items


def _records_of(source: ItemSource, file: int) -> Iterator[tuple[str, Record]]:
    from sharder.sources.readers.text import between_words  # which loads Arrow

    recorded = source.origin.source
    name = recorded.files[file].path
    origin = replace(source.origin, source=replace(recorded, files=recorded.files[file : file + 1]))
    with origin.open(_READING, between_words, Fetching()) as feed:
        for chunk in feed.fetch(feed.chunks(Cursor())):
            for row, content, _ in chunk.decode():
                place = chunk.place_of(row)
                if isinstance(content, Bad):
                    reason = "the text is not valid UTF-8" if content == NOT_UTF8 else content.reason
                    raise SharderError(f"{place}: {reason}. Correct that item, and save the file as UTF-8.")
                yield name + place.removeprefix(chunk.name), as_record(content)
