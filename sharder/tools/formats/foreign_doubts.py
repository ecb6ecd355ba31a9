"""Files beside token files that are no training tokens: held-out data, masks and counts, or ids of another width."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from sharder.doubts import Doubt
from sharder.folder.manifest import Manifest, Split
from sharder.reading.stream import TokenArray
from sharder.sources.name_doubts import named_as_held_out
from sharder.units import some

_ABOUT_TOKENS = re.compile(r"(?<![a-z])(mask|label|byte|idx|offset|length|len|weight|score|position)s?(?![a-z])")
_LEAST_IDS_TO_JUDGE = 32
_HIGHEST_COUNT = 255  # of a mask's values, or of a token's bytes
_HIGHEST_UPPER_HALF = 15  # of an id of 32 bits, in a vocabulary of a million
_HIGHEST_ID = 1 << 24


def about_names(names: Sequence[str], split_of: Callable[[str], Split]) -> Iterator[Doubt]:
    """A word that all the names have says nothing."""
    side_files = [name for name in names if _ABOUT_TOKENS.search(name.lower())]
    if 0 < len(side_files) < len(names):
        yield _not_tokens(f"These are named as something other than tokens: {some(side_files)}.")
    if held_out := [name for name in named_as_held_out(names) if split_of(name) == "train"]:
        message = f"These are named as test data, and would go into training: {some(held_out)}."
        yield Doubt("held-out", f"{message} Leave them out with --exclude.")


def about_ids(first_ids: Iterable[tuple[str, TokenArray]], manifest: Manifest) -> Iterator[Doubt]:
    """By each file's name and first ids."""
    highest_ids = {}
    widths: list[Doubt] = []
    for name, ids in first_ids:
        if len(ids) >= _LEAST_IDS_TO_JUDGE and ids.any():  # zeros alone are damage
            highest_ids[name] = int(ids.max())
            if manifest.format == "raw":
                widths += _about_width(name, ids, manifest)
    yield from widths[:1] or _about_ranges(highest_ids)


def _about_width(name: str, ids: TokenArray, manifest: Manifest) -> Iterator[Doubt]:
    num_bits = 8 * ids.itemsize
    lower, upper = int(ids[::2].max()), int(ids[1::2].max())
    if num_bits < 64 and upper <= _HIGHEST_UPPER_HALF < lower:
        sign, dtype = f"every second id is 0{' or near it' if upper else ''}", f"uint{2 * num_bits}"
    elif num_bits > 16 and max(lower, upper) > _HIGHEST_ID:
        sign, dtype = f"it has the id {max(lower, upper):,}", f"uint{num_bits // 2}"
    else:
        return
    yield Doubt("not-tokens", f"Read as {manifest.dtype}, {name} is not like tokens: {sign}. Try --dtype {dtype}.")


def _about_ranges(highest_ids: Mapping[str, int]) -> Iterator[Doubt]:
    highest = max(highest_ids.values(), default=0)
    if small := [name for name, own in highest_ids.items() if own <= min(_HIGHEST_COUNT, highest // 32)]:
        yield _not_tokens(
            f"These hold only small numbers, as masks and counts do, where others have ids up to {highest:,}: "
            f"{some(small)}."
        )


def _not_tokens(finding: str) -> Doubt:
    return Doubt("not-tokens", f"{finding} Leave them out with --exclude.")
