"""A command's --help: what it does, examples, and its flags in groups with the common ones first."""

from typing import TYPE_CHECKING

from typer.core import TyperArgument, TyperCommand, TyperOption

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

_FINDING = {"Which files": "--config --source-split --data-files --exclude --revision"}
_READING = {"Which text": "--column --where --as --lines --separator --no-quotes --encoding --on-error"}
_RUNNING = {"How it runs": "--workers --ray --quiet"}
_COMMON = "--out --max-shards --max-tokens --shuffle --max-disk --dry-run"
_SHARDS = "--tokenizer --delimiter --shard-size --val-tokens --format --seed"
_PRESET = {"Common options": f"--size {_COMMON}", "Which text": "--where --revision", "The shards": _SHARDS} | _RUNNING

# By command. Any flag that is not here comes last.
_GROUPS = {
    "fineweb": _PRESET,
    "fineweb-edu": _PRESET,
    "build": {"Common options": _COMMON} | _READING | _FINDING | {"The shards": f"{_SHARDS} --prefix"} | _RUNNING,
    "train-tokenizer": {"The tokenizer": "--vocab-size --out --special --pattern --max-bytes --seed"}
    | _READING
    | _FINDING,
    "show": {
        "What to show": "--document --token --random --step --seed --split --grep --source",
        "The run, for --step": "--tokens-per-step --state --seq-len --pack --shuffle-group --shuffle "
        "--no-shuffle --mix --weights --order",
    },
}
_WIDEST_FLAG = 22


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
        rows = {each.opts[0]: _row(each) for each in self.params if isinstance(each, TyperOption)}
        groups = _GROUPS.get(self.name or "", {})
        sections = {title: [rows.pop(flag) for flag in flags.split()] for title, flags in groups.items()}
        last_title = "Other options" if groups else "Options"
        return sections | {last_title: [*rows.values(), ("-h, --help", "Show this message and exit.")]}


def _row(option: TyperOption) -> tuple[str, str]:
    flag = f"{option.opts[0]} {option.metavar}" if option.metavar else option.opts[0]
    if isinstance(option.default, str):
        return flag, f"{option.help} Default: {option.default}."
    return flag, option.help or ""
