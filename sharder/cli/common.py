"""What every command shares: its flags from a class of options, --json and --debug, and printing a result."""

import inspect
import json
import logging
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from sharder import progress
from sharder.units import printable

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of shards.", show_default=False)]

# What a command returns: the result for people and for --json, and then the exit status if it is not 0.
Result = tuple[str, dict[str, Any]] | tuple[str, dict[str, Any], int]


def _keyword(name: str, kind: Any, default: Any, flag: str, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(flag, **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(field: Field[Any]) -> inspect.Parameter:
    flag = f"--{field.name.replace('_', '-')}"
    if isinstance(field.default, bool):
        return _keyword(field.name, bool, False, flag, **field.metadata)
    if field.default == ():
        return _keyword(field.name, list[str] | None, None, flag, **field.metadata)
    return _keyword(field.name, str | None, field.default, flag, **field.metadata)


def _plain(value: object) -> object:
    return vars(value) if is_dataclass(value) else str(value)  # a source row may hold dates and bytes


def command(function: Callable[..., Result]) -> Callable[..., None]:
    """A parameter called `options` becomes one flag for each field of its class."""
    parameters = dict(inspect.signature(function).parameters)
    kind: Any = parameters.pop("options").annotation if "options" in parameters else None
    declared = sorted(fields(kind), key=lambda field: field.name != "out") if is_dataclass(kind) else []

    @wraps(function)
    def run(as_json: bool, debug: bool, **arguments: Any) -> None:
        level = logging.WARNING if arguments.get("quiet") else logging.INFO
        if declared:
            given = {field.name: arguments.pop(field.name) for field in declared}
            if given.get("separator"):  # a shell makes these hard to type
                given["separator"] = given["separator"].replace(r"\n", "\n").replace(r"\t", "\t")
            arguments["options"] = kind(**given)
        with progress.showing(level):
            text, content, *status = function(**arguments)
        print(json.dumps(content, indent=1, default=_plain) if as_json else printable(text))
        if any(status):
            raise typer.Exit(*status)

    flags = [
        *parameters.values(),
        *map(_flag, declared),
        _keyword("as_json", bool, False, "--json", help="Print the result as JSON."),
        _keyword("debug", bool, False, "--debug", help="Show the traceback of a failure."),
    ]
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
