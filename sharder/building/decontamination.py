"""--decontaminate, as far as it concerns a recipe: pinning the files of items, and reading them for each run."""

from collections.abc import Iterator, Sequence

from sharder import units
from sharder.errors import SharderError
from sharder.folder.recipe import ItemFile
from sharder.paths import quoted
from sharder.safe_text import get_logger
from sharder.sources.items.files import ItemSource, pinned, read_items
from sharder.sources.items.index import ItemIndex, index_of
from sharder.sources.origins import origin_of

log = get_logger(__name__)


def read_index(sources: Sequence[ItemSource]) -> ItemIndex | None:
    """Of sources that are pinned."""
    return index_of([read_items(source) for source in sources]) if sources else None


def records_of(sources: Sequence[ItemSource], index: ItemIndex | None) -> tuple[ItemFile, ...]:
    if index is None:
        return ()
    return tuple(
        ItemFile(source.name, source.origin.source, index.num_items(file), index.num_too_short(file))
        for file, source in enumerate(sources)
    )


def confirmed(recorded: Sequence[ItemFile]) -> list[ItemSource]:
    """Raises unless those files are still what they were."""
    sources = []
    for each in recorded:
        if not each.source.can_be_read_again:
            raise SharderError(
                f"This folder leaves out the items of {each.name}, a file on another machine. Get it, and run the "
                f"build command with --decontaminate {quoted(each.name)}."
            )
        origin = origin_of(each.source).confirm(range(len(each.source.files)), trust_ends=True)
        sources.append(ItemSource(each.name, origin))
    return sources


def as_recorded(given: Sequence[ItemSource], recorded: Sequence[ItemFile]) -> list[ItemSource]:
    """In the recorded order, and at the recorded commits. They have no differences, and local ones may have moved."""
    return [pinned(_same_among(given, each)[0], each.source) for each in recorded]


def _same_among(given: Sequence[ItemSource], recorded: ItemFile) -> list[ItemSource]:
    return [each for each in given if not any(each.origin.differences(recorded.source, trust_ends=True))]


def differences(given: Sequence[ItemSource], recorded: Sequence[ItemFile]) -> Iterator[str]:
    """As clauses of a message."""
    before = [each.name for each in recorded if not _same_among(given, each)]
    known = [same for each in recorded for same in _same_among(given, each)]
    now = [each.name for each in given if each not in known]
    if changed := [name for name in now if name in before]:
        yield f"--decontaminate {units.some(changed)} has changed since"
    if missing := [name for name in before if name not in now]:
        yield f"--decontaminate {units.some(missing)} was given, and is not now"
    if added := [name for name in now if name not in before]:
        yield f"--decontaminate {units.some(added)} was not given"
