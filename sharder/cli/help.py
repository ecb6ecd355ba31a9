"""A command's --help: what it does, examples, and its flags in groups with the common ones first."""

from typing import TYPE_CHECKING

from typer.core import TyperArgument, TyperCommand, TyperOption

from sharder.options import GROUPS

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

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
