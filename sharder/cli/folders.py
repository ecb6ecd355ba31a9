"""Define the commands that describe, check or convert a whole folder: info, verify, export and adopt."""

import math
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from sharder import units
from sharder.cli.common import Folder, Result, parse_weights
from sharder.format.manifest import Chosen, Shard
from sharder.format.records import as_dict
from sharder.options import Flag, MapOptions, Strings, TokenFileOptions, as_strings, choice
from sharder.paths import parse_path, quoted

if TYPE_CHECKING:
    from sharder.commands.export_stream import Share
    from sharder.commands.verify import Verdict
    from sharder.folder.presence import Presence
    from sharder.folder.state import FolderState

_MOST_SHARDS_LISTED = 30  # of more, only the first, the last and the lost ones
_NUM_FIRST = 10
_NUM_LAST = 5
_MANIFEST_KEYS = ("dtype", "shard_size", "format", "delimiter", "eos", "tokenizer", "engines")

_TRAINERS = {
    "npy": "build-nanogpt's DataLoaderLite",
    "llmc": "llm.c",
    "nanogpt": "nanoGPT's train.py",
    "megatron": "Megatron",
    "olmo": "OLMo's config",
}


def info(folder: Folder) -> Result:
    """Describe a folder: its recipe and its shards.

    It is instant, because it neither reads nor checks the shards. For that there are stats and verify.

        sharder info fineweb10B
    """
    from sharder.cli.summary import short_last_shard, summary, totals
    from sharder.folder import presence
    from sharder.folder.state import FolderState

    folder_state = FolderState.load(folder)
    manifest, states = folder_state.manifest, presence.states(folder_state)
    lines = [*summary(folder_state), "", *_recipe_lines(folder_state), "", *_shard_lines(manifest.shards, states)]
    lines += short_last_shard(manifest)
    if num_lost := states.count("lost"):
        lines += ["", f"{units.plural(num_lost, 'shard')} lost, or not made again yet. {folder_state.remedy}"]
    content = totals(folder_state) | {key: getattr(manifest, key) for key in _MANIFEST_KEYS}
    content |= {"max_disk": folder_state.max_disk, "recipe": None, "chosen": manifest.chosen or Chosen()}
    if recipe := manifest.recipe:
        reading = as_dict(recipe.reading) | {"on_error": folder_state.last_run.options.on_error}
        content["recipe"] = vars(recipe) | {"reading": reading}
    content["pulled"] = folder_state.pulled and {"url": folder_state.pulled.url, "commit": folder_state.pulled.commit}
    content["allow"] = folder_state.last_run.options.allow
    shards = zip(manifest.shards, states, strict=True)
    content["shards"] = [vars(shard) | {"evicted": state == "evicted", "state": state} for shard, state in shards]
    return Result("\n".join(lines), content)


def _recipe_lines(folder_state: "FolderState") -> list[str]:
    from sharder import transforms
    from sharder.sources.origins import describe

    manifest = folder_state.manifest
    facts = {"source": "made elsewhere"} | (manifest.chosen or Chosen()).described()
    delimiter_text = facts.pop("delimiter", "")
    if recipe := manifest.recipe:
        facts["source"] = f"{describe(recipe.source)}, {units.plural(len(recipe.source.files), 'file')}"
        facts |= transforms.describe(manifest).info_rows
    if manifest.tokenizer:
        facts["tokenizer"] = f"{manifest.tokenizer.name}, {units.plural(manifest.vocab_size or 0, 'id')}"
    if manifest.delimiter is not None:
        facts["delimiter"] = f"{manifest.delimiter} {delimiter_text}".strip()
    facts["engines"] = ", ".join(manifest.engines)
    facts["format"] = f"{manifest.format}, {manifest.dtype}, {manifest.shard_size:,} tokens a shard"
    if folder_state.pulled:
        facts["pulled"] = folder_state.pulled.url + (
            f" at {folder_state.pulled.commit[:10]}" if folder_state.pulled.commit else ""
        )
    if folder_state.max_disk:
        facts["max disk"] = units.size(folder_state.max_disk)
    return [f"{name:10}  {fact}" for name, fact in facts.items() if fact]


def _shard_lines(shards: list[Shard], states: list["Presence"]) -> list[str]:
    width = max((len(shard.file) for shard in shards), default=0)
    left_out = range(_NUM_FIRST, len(shards) - _NUM_LAST) if len(shards) > _MOST_SHARDS_LISTED else range(0)
    lines = [f"{'shard':{width}} {'tokens':>14} {'documents':>10}  SHA-256"]
    for number, (shard, state) in enumerate(zip(shards, states, strict=True)):
        if number not in left_out or state == "lost":
            note = "" if state == "present" else f"  {state}"
            lines.append(f"{shard.file:{width}} {shard.tokens:14,} {shard.documents:10,}  {shard.sha256[:12]}{note}")
        elif not lines[-1].startswith("..."):
            lines.append("... (--json lists them all)")
    return lines


class VerifyOptions(MapOptions):
    repair: Annotated[bool, Flag(None, "Make the damaged shards again from the source, or download them again.", False)]


def verify(folder: Folder, options: VerifyOptions) -> Result:
    """Check every shard and index against the manifest.

    The exit status is 1 if anything is damaged, if the folder is unfinished and not under --max-disk, or if there is
    a stray file that a trainer would load.

        sharder verify fineweb10B
        sharder verify fineweb10B --repair
    """
    from sharder.commands import verify as tool
    from sharder.folder import presence

    verdict = tool.verify(folder, options["repair"], options)
    num_evicted = presence.states(verdict.folder_state).count("evicted")
    lines = [f"repaired: {problem.file} (was {problem.kind})" for problem in verdict.repaired]
    lines += [f"{problem.kind}: {problem.file}: {problem.detail}" for problem in verdict.problems]
    content = {
        "ok": not verdict.problems,
        "problems": verdict.problems,
        "repaired": verdict.repaired,
        "evicted": num_evicted,
        "published": verdict.published,
    }
    return Result("\n".join(lines + _conclusion(verdict, num_evicted)), content, status=1 if verdict.problems else 0)


def _conclusion(verdict: "Verdict", num_evicted: int) -> list[str]:
    folder, manifest = verdict.folder_state.folder, verdict.folder_state.manifest
    kinds = {problem.kind for problem in verdict.problems}
    if manifest.distrust:
        lines = ["It cannot be repaired."]
    elif kinds - {"stray", "unfinished"}:
        lines = [verdict.folder_state.remedy]
    elif "unfinished" in kinds:
        lines = ["No shard is damaged.", verdict.folder_state.how_to_finish]
    else:
        checked = units.plural(len(manifest.shards) - num_evicted, "shard")
        lines = [f"Whole: {checked} in {folder} checked against the manifest."]
    if num_evicted:
        lines.append(f"{num_evicted:,} more evicted to stay within --max-disk; they come back when needed.")
    if "stray" in kinds:
        lines.append("Move the strays out of the folder; sharder never deletes them.")
        if manifest.recipe is None:
            lines.append(f"If they are further shards, run: sharder adopt {quoted(folder)}")
        elif not manifest.is_complete:
            lines.append("If a build was killed, running it again takes up its last shards.")
    if comparison := verdict.published:
        lines.append(f"warning: {comparison}" if comparison.different else str(comparison))
    return lines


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
    from sharder.commands import export as tool

    format = choice(format, "--format", list(_TRAINERS))
    others = [parse_path(each, "--mix") for each in as_strings(options["mix"])]
    weights = parse_weights(options["weights"])
    max_tokens = units.parse_optional_count(options["max_tokens"], "--max-tokens", 1)
    mix = tool.MixRequest(others, weights or [1], max_tokens) if others or weights or max_tokens else None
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
    from sharder.building.token_files import GivenDetails
    from sharder.cli.summary import summary, totals
    from sharder.commands import adopt as tool

    details = GivenDetails.of(options, parse_path(options["files"], "--files") if options["files"] else None)
    folder_state = tool.adopt(folder, details)
    return Result("\n".join(summary(folder_state)), totals(folder_state))
