"""What every command shares: its flags from a class of options, --json and --debug, and printing a result."""

import inspect
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated

import typer

from sharder import progress
from sharder.folder.records import as_dict
from sharder.options import Flag, check_options, declarations
from sharder.units import parse_path, printable

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of shards.", show_default=False, parser=str)]

# What a command returns: the result for people and for --json, and then the exit status if it is not 0.
Result = tuple[str, Mapping[str, object]] | tuple[str, Mapping[str, object], int]


def _keyword(name: str, kind: object, default: object, option: object) -> inspect.Parameter:
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    spelled = flag.spelling or f"--{name.replace('_', '-')}"
    if flag.metavar is None:
        return _keyword(name, bool, False, typer.Option(spelled, help=flag.help))
    kind = list[str] | None if flag.repeatable else str | None
    return _keyword(name, kind, flag.default, typer.Option(spelled, metavar=flag.metavar, help=flag.help))


def _as_keyword_value(name: str, flag: Flag, typed: object) -> object:
    if flag.spelling and flag.spelling.startswith("--no-"):
        return not typed
    if name == "separator" and isinstance(typed, str):  # a shell makes these hard to type
        return typed.replace(r"\n", "\n").replace(r"\t", "\t")
    return typed


def _plain(value: object) -> object:
    return as_dict(value) if is_dataclass(value) else str(value)  # a source row may hold dates and bytes


def command(function: Callable[..., Result]) -> Callable[..., None]:
    """A parameter called `options` becomes one flag for each option of its class, and `folder` a checked path."""
    parameters = dict(inspect.signature(function).parameters)
    kind = parameters.pop("options").annotation if "options" in parameters else None
    declared = declarations(kind) if kind else {}

    @wraps(function)
    def run(as_json: bool, debug: bool, **arguments: object) -> None:
        level = logging.WARNING if arguments.get("quiet") else logging.INFO
        if "folder" in arguments:
            arguments["folder"] = parse_path(arguments["folder"], "DIR")
        if kind:
            given = {name: _as_keyword_value(name, each.flag, arguments.pop(name)) for name, each in declared.items()}
            arguments["options"] = check_options(kind, given)
        with progress.showing(level):
            text, content, *status = function(**arguments)
        print(json.dumps(content, indent=1, default=_plain) if as_json else printable(text))
        if any(status):
            raise typer.Exit(*status)

    flags = [
        *parameters.values(),
        *(_parameter(name, declared[name].flag) for name in sorted(declared, key=lambda name: name != "out")),
        _keyword("as_json", bool, False, typer.Option("--json", help="Print the result as JSON.")),
        _keyword("debug", bool, False, typer.Option("--debug", help="Show the traceback of a failure.")),
    ]
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
