"""The list of commands."""

from typing import Annotated

import typer

from sharder import __version__
from sharder.cli import building, converting, folders, show, training
from sharder.cli.common import command

app = typer.Typer(
    help="Stream FineWeb or any corpus into token shards for pretraining.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sharder {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,
) -> None:
    pass


for each in (
    building.fineweb,
    building.fineweb_edu,
    building.build,
    building.resume,
    folders.info,
    folders.verify,
    show.show,
    converting.export,
    converting.adopt,
    training.train_tokenizer,
):
    app.command()(command(each))
app.command(hidden=True)(command(building.builder))
