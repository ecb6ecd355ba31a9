"""What every command shares: its flags from a class of options, --json and --debug, and printing a result."""

import inspect
import json
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from sharder import progress
from sharder.errors import UsageError
from sharder.folder.records import as_dict
from sharder.options import Flag, check_options, flag_of, flags_of
from sharder.paths import parse_path
from sharder.safe_text import printable
from sharder.terminal import fitted
from sharder.units import plural

if TYPE_CHECKING:
    from sharder.tools.scanning import Skipped

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of shards.", show_default=False, parser=str)]


class Result(NamedTuple):
    """What a command returns."""

    text: str  # for people
    content: Mapping[str, object]  # for --json
    status: int = 0
    to_copy: str = ""  # printed after the text, and never broken to fit the terminal


def describe_skipped(skipped: "Skipped") -> list[str]:
    lines = []
    if skipped.shards:
        lines.append(
            f"Skipped {plural(skipped.shards, 'shard')} with {plural(skipped.tokens, 'token')}, evicted to stay within "
            "--max-disk. A document that reaches into one counts as far as it is on disk."
        )
    if skipped.unmade:
        lines.append(
            "Skipped the shards that are not made yet, which may be most of the data. To have them all, run the build "
            "or pull command again, without --max-disk if it had that."
        )
    return lines


def parse_weights(text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise UsageError(f"--weights must be numbers between commas, such as 0.7,0.3; got {text!r}.") from None


def _keyword(name: str, kind: object, default: object, option: object) -> inspect.Parameter:
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    spelled = flag.spelling or flag_of(name)
    if flag.metavar is None:
        return _keyword(name, bool, False, typer.Option(spelled, help=flag.help, rich_help_panel=flag.group))
    kind = list[str] | None if flag.repeatable else str | None
    option = typer.Option(spelled, metavar=flag.metavar, help=flag.help, rich_help_panel=flag.group)
    return _keyword(name, kind, flag.default, option)


def _as_keyword_value(name: str, flag: Flag, typed: object) -> object:
    if flag.spelling and flag.spelling.startswith("--no-"):
        return not typed
    if name == "separator" and isinstance(typed, str):  # a shell makes these hard to type
        return typed.replace(r"\n", "\n").replace(r"\t", "\t")
    return typed


def _plain(value: object) -> object:
    return as_dict(value) if is_dataclass(value) else str(value)  # a source row may hold dates and bytes


def _print(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.content, indent=1, default=_plain))
        return
    print(fitted(result.text, sys.stdout))
    if result.to_copy:
        print(printable(result.to_copy))


def command(function: Callable[..., Result]) -> Callable[..., None]:
    """A parameter called `options` becomes one flag for each option of its class, and `folder` a checked path."""
    parameters = dict(inspect.signature(function).parameters)
    kind = parameters.pop("options").annotation if "options" in parameters else None
    declared = flags_of(kind) if kind else {}

    @wraps(function)
    def run(as_json: bool, debug: bool, **arguments: object) -> None:
        level = logging.WARNING if arguments.get("quiet") else logging.INFO
        if "folder" in arguments:
            arguments["folder"] = parse_path(arguments["folder"], "DIR")
        if kind:
            given = {name: _as_keyword_value(name, flag, arguments.pop(name)) for name, flag in declared.items()}
            arguments["options"] = check_options(kind, given)
        with progress.showing(level):
            result = function(**arguments)
        _print(result, as_json)
        if result.status:
            raise typer.Exit(result.status)

    flags = [
        *parameters.values(),
        *(_parameter(name, flag) for name, flag in declared.items()),
        _keyword("as_json", bool, False, typer.Option("--json", help="Print the result as JSON.")),
        _keyword("debug", bool, False, typer.Option("--debug", help="Show the traceback of a failure.")),
    ]
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
