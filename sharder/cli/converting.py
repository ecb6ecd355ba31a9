"""export and adopt."""

from typing import Annotated

import typer

from sharder import units
from sharder.cli.common import Folder, Result
from sharder.options import Flag, TokenFileOptions, choice
from sharder.paths import parse_path

_TRAINERS = {"llmc": "llm.c", "nanogpt": "nanoGPT's train.py", "megatron": "Megatron", "olmo": "OLMo's config"}


def export(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="|".join(_TRAINERS), help="The trainer's format. Required.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="Output folder. Required.")],
    eos: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="Text or id that ends each document. Default: the tokenizer's EOS."),
    ] = None,
) -> Result:
    """Convert a folder for another trainer.

    It copies the tokens, without tokenizing again, and prints the setting that points the trainer at them.

        sharder export fineweb10B --format nanogpt --out data/fineweb
    """
    from sharder.tools import export as tool

    format = choice(format, "--format", list(_TRAINERS))
    done = tool.export(folder, format, parse_path(out, "--out"), eos)
    text = f"Wrote {units.plural(len(done.files), 'file')} to {out}. For {_TRAINERS[format]}:"
    return Result(text, vars(done), to_copy=done.setting)


class AdoptOptions(TokenFileOptions):
    files: Annotated[
        str | None, Flag("LIST", "A text file that names the shards in order, one a line. Default: sorted.")
    ]


def adopt(folder: Folder, options: AdoptOptions) -> Result:
    """Take in shards that were made elsewhere.

    They are checked and get a manifest, so that the loader and the other commands work on them. None is changed.

        sharder adopt edu_fineweb10B
        sharder adopt data/openwebtext --dtype uint16
    """
    from sharder.cli.summary import summary, totals
    from sharder.tools import adopt as tool
    from sharder.tools.formats.identify import Known

    known = Known.of(options, parse_path(options["files"], "--files") if options["files"] else None)
    ledger = tool.adopt(folder, known)
    return Result("\n".join(summary(ledger)), totals(ledger))
