"""Provide what every command shares: flags made from an options class, --json and --debug, and printing the result.

A command's --help says what it does, gives examples, and lists its flags in groups with the common flags first.
"""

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
from typer.core import TyperArgument, TyperCommand, TyperOption

from sharder import terminal
from sharder.errors import UsageError
from sharder.format.records import as_dict
from sharder.options import GROUPS, Flag, check_options, flag_of, flags_of
from sharder.paths import parse_path
from sharder.terminal import fit_to_terminal, printable
from sharder.units import plural

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

    from sharder.commands.scanning import Skipped

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of shards.", show_default=False, parser=str)]

_WIDEST_FLAG = 22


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
    print(fit_to_terminal(result.text, sys.stdout))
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
        with terminal.showing_log(level):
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


class Command(TyperCommand):
    """Its help comes from the function's docstring, in which an indented paragraph holds the examples."""

    def collect_usage_pieces(self, ctx: "Context") -> list[str]:
        return [*(str(argument.metavar) for argument in self._arguments()), "[OPTIONS]"]

    def format_help(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        self.format_usage(ctx, formatter)
        for paragraph in (self.help or "").split("\n\n"):
            formatter.write_paragraph()
            if paragraph.startswith(" "):
                formatter.write("Examples:\n" + "".join(f"  {line.strip()}\n" for line in paragraph.splitlines()))
            else:
                formatter.write_text(paragraph)
        sections = {"Arguments": [(str(each.metavar), each.help or "") for each in self._arguments()]}
        sections |= self._flags_by_group()
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=_WIDEST_FLAG)

    def _arguments(self) -> list[TyperArgument]:
        return [each for each in self.params if isinstance(each, TyperArgument)]

    def _flags_by_group(self) -> dict[str, list[tuple[str, str]]]:
        """A command's own groups come before the shared ones."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.params:
            if isinstance(each, TyperOption):
                sections.setdefault(each.rich_help_panel or GROUPS[-1], []).append(_row(each))
        sections[GROUPS[-1]].append(("-h, --help", "Show this message and exit."))
        shared = {title: sections.pop(title, []) for title in GROUPS}
        return sections | shared


def _row(option: TyperOption) -> tuple[str, str]:
    flag = f"{option.opts[0]} {option.metavar}" if option.metavar else option.opts[0]
    if isinstance(option.default, str):
        return flag, f"{option.help} Default: {option.default}."
    return flag, option.help or ""
