"""export and adopt."""

import math
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from sharder import units
from sharder.cli.common import Folder, Result, parse_weights
from sharder.options import Flag, Strings, TokenFileOptions, as_strings, choice
from sharder.paths import parse_path

if TYPE_CHECKING:
    from sharder.tools.formats.mixed_tokens import Share

_TRAINERS = {
    "npy": "build-nanogpt's DataLoaderLite",
    "llmc": "llm.c",
    "nanogpt": "nanoGPT's train.py",
    "megatron": "Megatron",
    "olmo": "OLMo's config",
}


class ExportOptions(TypedDict):
    eos: Annotated[str | None, Flag("TOKEN", "Text or id that ends each document. Default: the tokenizer's EOS.")]
    mix: Annotated[Strings | None, Flag("DIR", "Mix in this folder's documents. Repeatable.", repeatable=True)]
    weights: Annotated[str | None, Flag("W,W", "The shares of the tokens, for DIR and each --mix, such as 0.7,0.3.")]
    max_tokens: Annotated[
        str | None, Flag("TOKENS", "Training tokens, repeating a folder if need be. Default: until the first runs out.")
    ]


def export(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="|".join(_TRAINERS), help="The trainer's format. Required.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="Output folder. Required.")],
    options: ExportOptions,
) -> Result:
    """Convert a folder, or a mix of several, for another trainer.

    It copies the tokens, without tokenizing again, and prints the setting that points the trainer at them.

        sharder export fineweb10B --format nanogpt --out data/fineweb
        sharder export web --mix code --weights 7,3 --format llmc --out mixed
    """
    from sharder.tools import export as tool

    format = choice(format, "--format", list(_TRAINERS))
    others = [parse_path(each, "--mix") for each in as_strings(options["mix"])]
    weights = parse_weights(options["weights"])
    max_tokens = units.parse_optional_count(options["max_tokens"], "--max-tokens", 1)
    mix = tool.Mix(others, weights or [1], max_tokens) if others or weights or max_tokens else None
    done = tool.export(folder, format, parse_path(out, "--out"), options["eos"], mix)
    lines = [_describe_share(share, done.shares) for share in done.shares]
    lines.append(f"Wrote {units.plural(len(done.files), 'file')} to {out}. For {_TRAINERS[format]}:")
    return Result("\n".join(lines), vars(done), to_copy=done.setting)


def _describe_share(share: "Share", shares: list["Share"]) -> str:
    total = sum(each.tokens for each in shares if each.split == share.split)
    use = f"{share.passes:.1%} of what it has"
    if share.passes > 1:
        use = f"which repeats it: {math.ceil(100 * share.passes) / 100:g} times what it has"
    return (
        f"{share.split}: {units.plural(share.tokens, 'token')} ({share.tokens / total:.1%}) of {share.folder}, {use}."
    )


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
