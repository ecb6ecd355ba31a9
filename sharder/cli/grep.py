"""grep."""

import sys
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer
from rich.cells import cell_len

from sharder import terminal, units
from sharder.cli.common import Folder, Result, describe_skipped
from sharder.options import Flag
from sharder.paths import quoted

if TYPE_CHECKING:
    from sharder.tools.grep import Match

Text = Annotated[
    str, typer.Argument(metavar="TEXT", help="Plain text, not a pattern. Put -- before one that begins with -.")
]

_COLUMNS_IN_A_FILE = 160


class GrepOptions(TypedDict):
    ignore_case: Annotated[bool, Flag(None, "Take capitals and small letters as the same.", False)]
    first: Annotated[str, Flag("N", "Show this many matches in context. All are counted.", "10")]


def grep(folder: Folder, text: Text, options: GrepOptions) -> Result:
    """Count and show where a text occurs in the documents.

    It searches both splits, and finds the text however it was tokenized. The exit status is 1 if there is no match.

        sharder grep fineweb10B "Natalia sold clips to 48 of her friends"
        sharder grep fineweb10B greenland --ignore-case --first 50
    """
    from sharder.tools import grep as tool

    found = tool.grep(folder, text, options["ignore_case"], units.parse_count(options["first"], "--first"))
    if not found.matches:
        return Result("\n".join([f"No match for {text!r}.", *describe_skipped(found.skipped)]), vars(found), status=1)
    by_split = ", ".join(f"{count:,} in {split}" for split, count in found.matches_by_split.items())
    matches = "1 match" if found.matches == 1 else f"{found.matches:,} matches"
    lines = [f"{matches} in {units.plural(found.documents, 'document')} ({by_split})."]
    width = terminal.width_of(sys.stdout) or _COLUMNS_IN_A_FILE
    lines += [_line(match, width) for match in found.first_matches]
    if numbered := [match for match in found.first_matches if match.document is not None]:
        show = f"sharder show {quoted(folder)} --split {numbered[0].split} --document {numbered[0].document}"
        lines.append(f"Read one with: {show}")
    return Result("\n".join(lines + describe_skipped(found.skipped)), vars(found))


def _line(match: "Match", width: int) -> str:
    """The match in brackets, with as much on each side as fits."""
    place = f"{match.split:5} {'-' if match.document is None else match.document:>9}  "
    room = width - len(place)
    before, text, after = map(terminal.one_line, (match.before, match.text, match.after))
    middle = f"[{terminal.start_of(text, room - 2)}]"
    before = terminal.end_of(before, (room - cell_len(middle)) // 2)
    return place + before + middle + terminal.start_of(after, room - cell_len(before + middle)).rstrip()
