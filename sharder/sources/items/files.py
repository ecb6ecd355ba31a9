"""Files of items, such as a benchmark's questions. Each row is an item, and each text in it is one of its fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from sharder import units
from sharder.doubts import WORDS
from sharder.errors import SharderError, UsageError
from sharder.folder.recipe import Reading, Selection, Source
from sharder.remote.failures import StorageError
from sharder.remote.locations import hub_parts
from sharder.sources import kinds
from sharder.sources.items.index import ItemIndex
from sharder.sources.items.indexing import Item, index_of
from sharder.sources.items.letters import BETWEEN_TEXTS, letters_of
from sharder.sources.items.rows import rows_of
from sharder.sources.items.runs import MATCH_LETTERS
from sharder.sources.locate import Names, locate
from sharder.sources.origins import HubOrigin, Origin, RemoteOrigin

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
    """Find the files that a name stands for. Of a data set all files are taken, not only the training split."""
    if not name.strip():
        raise UsageError("The name of a file of items is empty. Check any variable that it comes from.")
    try:
        return ItemSource(name, _origin_of(name))
    except SharderError as error:
        if not Path(name).expanduser().exists():
            raise
        raise _with_note_on_flags(error) from error


def _origin_of(name: str) -> Origin:
    if hub := hub_parts(name):
        repo, revision, path = hub
        files = path if kinds.file_type(path) or "*" in path else f"{path}/**".lstrip("/")
        return locate(f"hf://datasets/{repo}", Selection(revision, data_files=(files,)), _READING, None)
    if Path(name).expanduser().is_dir():
        return locate(Path(name, "**", "*"), Selection(), _READING, None)
    origin = locate(Names([name]), Selection(), _READING, None)
    if isinstance(origin, HubOrigin):
        return HubOrigin(replace(origin.source, selection=Selection(data_files=("**",))))
    if isinstance(origin, RemoteOrigin):
        return replace(origin, all_splits=True)
    return origin


def _with_note_on_flags(error: SharderError) -> SharderError:
    """Add a note to an error about a file's type or content, whose advice is worded for a source."""
    return SharderError(
        f"{error} (Flags such as --as and --encoding apply only to the source. Save the items as UTF-8, with a usual "
        "ending such as .jsonl.)"
    )


def _rows_of(source: ItemSource) -> Iterator[tuple[str, list[str]]]:
    try:
        yield from rows_of(source.origin, _READING)
    except StorageError:
        raise
    except SharderError as error:
        raise _with_note_on_flags(error) from error


def pinned(source: ItemSource, recorded: Source | None = None) -> ItemSource:
    return replace(source, origin=source.origin.pin(recorded, _READING))


def read_index(sources: Sequence[ItemSource]) -> ItemIndex:
    """Read pinned sources, and index their items."""
    index = index_of([read_items(source) for source in sources])
    for file, source in enumerate(sources):
        if len(index.too_short(file)) == len(items := index.items_of(file)):
            raise SharderError(
                f"{source.name} has {units.plural(index.num_rows(items), 'item')}, and none has a text of its own with "
                f"{MATCH_LETTERS} letters, which it takes to tell one from ordinary text. Check the file. In a text "
                "file, each line is an item."
            )
    return index


def read_items(source: ItemSource) -> list[Item]:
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
    return items


def _as_letters(texts: list[str]) -> list[bytes]:
    joined = BETWEEN_TEXTS.join([text.encode("utf-8", "ignore") for text in texts])
    return letters_of(joined).tobytes().split(BETWEEN_TEXTS)
