"""grep."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer
from rich.cells import cell_len

from sharder import terminal, units
from sharder.cli.common import Folder, Result, describe_skipped
from sharder.errors import UsageError
from sharder.folder.recipe import not_looked_for
from sharder.options import Flag
from sharder.paths import quoted

if TYPE_CHECKING:
    from sharder.tools.grep import Occurrence
    from sharder.tools.grep_items import FoundItem

Text = Annotated[
    str | None,
    typer.Argument(metavar="[TEXT]", help="Plain text, not a pattern. Put -- before one that begins with -."),
]

_COLUMNS_IN_A_FILE = 160


class GrepOptions(TypedDict):
    file: Annotated[
        str | None, Flag("FILE", "In place of TEXT: look for each item of a benchmark, as --decontaminate does.")
    ]
    ignore_case: Annotated[bool, Flag(None, "Take capitals and small letters as the same.", False)]
    first: Annotated[str, Flag("N", "Show this many matches in context. All are counted.", "10")]


def grep(folder: Folder, text: Text = None, *, options: GrepOptions) -> Result:
    """Count and show where a text occurs in the documents.

    It searches both splits, and finds the text however it was tokenized. The exit status is 1 if there is no match.

        sharder grep fineweb10B "Natalia sold clips to 48 of her friends"
        sharder grep fineweb10B greenland --ignore-case --first 50
        sharder grep fineweb10B --file gsm8k/test.jsonl
    """
    num_shown = units.parse_count(options["first"], "--first")
    if text is not None and options["file"] is None:
        return _grep_text(folder, text, options["ignore_case"], num_shown)
    if text is None and options["file"] is not None:
        return _grep_items(folder, options["file"], num_shown)
    raise UsageError("Give a text to look for, or --file, but not both.")


def _grep_text(folder: Path, text: str, ignore_case: bool, num_shown: int) -> Result:
    from sharder.tools import grep as tool

    found = tool.grep(folder, text, ignore_case, num_shown)
    if not found.matches:
        nor_lines = " Nor for a line of it, but short ones were not looked for." if found.by_line else ""
        lines = [f"No match for {text!r}.{nor_lines}", *describe_skipped(found.skipped)]
        return Result("\n".join(lines), vars(found), status=1)
    by_split = ", ".join(f"{count:,} in {split}" for split, count in found.matches_by_split.items())
    matches = "1 match" if found.matches == 1 else f"{found.matches:,} matches"
    lines = [f"{matches} in {units.plural(found.documents, 'document')} ({by_split})."]
    if found.by_line:
        lines[0] = f"The text does not occur whole, but its lines do: {lines[0]} To look for many texts, use --file."
    width = terminal.width_of(sys.stdout) or _COLUMNS_IN_A_FILE
    lines += [_line(match, width) for match in found.first_matches]
    lines += _how_to_read(folder, found.first_matches)
    return Result("\n".join(lines + describe_skipped(found.skipped)), vars(found))


def _grep_items(folder: Path, file: str, num_shown: int) -> Result:
    from sharder.tools.grep_items import grep_items

    found = grep_items(folder, file)
    items = units.plural(found.items, "item")
    lines = [f"Found none of {items}."]
    if found.items_found:
        by_split = ", ".join(f"{count:,} in {split}" for split, count in found.documents_by_split.items())
        lines = [
            f"Found {found.items_found:,} of {items}, in {units.plural(found.documents, 'document')} ({by_split})."
        ]
    lines[0] += not_looked_for(found.items_too_short, found.items_with_common_text)
    if found.first_too_short:
        lines[0] += f" The first is at {found.first_too_short[0]}."
    for each in found.found[:num_shown]:
        others = f", and {each.documents - 1:,} more" if each.documents > 1 else ""
        document = "a document" if each.document is None else f"document {each.document}"
        lines += [f"{each.item}: {each.split} {document}{others}", f"  {terminal.one_line(each.text)}"]
    if len(found.found) > num_shown:
        lines.append("... (--json lists them all)")
    if found.items_found:
        lines += _how_to_read(folder, found.found)
        lines.append(f"To leave them out, build a new folder with: --decontaminate {quoted(file)}")
    return Result("\n".join(lines + describe_skipped(found.skipped)), vars(found), status=0 if found.items_found else 1)


def _how_to_read(folder: Path, matches: "Sequence[Occurrence | FoundItem]") -> list[str]:
    return [
        f"Read one with: sharder show {quoted(folder)} --split {match.split} --document {match.document}"
        for match in matches
        if match.document is not None
    ][:1]


def _line(match: "Occurrence", width: int) -> str:
    """The match in brackets, with as much on each side as fits."""
    place = f"{match.split:5} {'-' if match.document is None else match.document:>9}  "
    room = width - len(place)
    before, text, after = map(terminal.one_line, (match.before, match.text, match.after))
    middle = f"[{terminal.start_of(text, room - 2)}]"
    before = terminal.end_of(before, (room - cell_len(middle)) // 2)
    return place + before + middle + terminal.start_of(after, room - cell_len(before + middle)).rstrip()
