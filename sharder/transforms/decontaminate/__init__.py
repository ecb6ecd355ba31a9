"""--decontaminate, as far as it concerns a recipe: pinning the files of items, and knowing them again."""

from collections.abc import Iterator, Sequence

from sharder import units
from sharder.errors import SharderError
from sharder.folder.recipe import ItemFile
from sharder.paths import quoted
from sharder.sources.items.files import ItemSource, pinned
from sharder.sources.items.index import ItemIndex
from sharder.sources.origins import origin_of


def item_files_of(sources: Sequence[ItemSource], index: ItemIndex | None) -> tuple[ItemFile, ...]:
    """For the recipe."""
    if index is None:
        return ()
    return tuple(
        ItemFile(
            source.name,
            source.origin.source,
            items=index.num_rows(index.items_of(file)),
            too_short=index.num_rows(index.too_short(file)),
            with_common_text=index.num_rows(index.with_common_text(file)),
        )
        for file, source in enumerate(sources)
    )


def confirmed_sources(recorded: Sequence[ItemFile]) -> list[ItemSource]:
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


def pinned_sources(given: Sequence[ItemSource] | None, recorded: Sequence[ItemFile] | None) -> list[ItemSource]:
    """For a run. `given` is None for `resume`, and `recorded` for a new recipe. With both, they have no differences."""
    if given is None:
        return confirmed_sources(recorded or ())
    if recorded is None:
        return list(map(pinned, given))
    return [pinned(_same_among(given, each)[0], each.source) for each in recorded]  # local files may have moved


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
