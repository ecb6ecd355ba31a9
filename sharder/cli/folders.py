"""info and verify."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from sharder import units
from sharder.cli.common import Folder, Result
from sharder.options import Flag

if TYPE_CHECKING:
    from sharder.tools.info import Info
    from sharder.tools.verify import Verdict

_MOST_SHARDS_LISTED = 30  # of more, only the first, the last and the lost ones
_NUM_FIRST = 10
_NUM_LAST = 5
_MANIFEST_KEYS = ("dtype", "shard_size", "format", "delimiter", "eos", "tokenizer", "engines", "max_disk", "recipe")


def info(folder: Folder) -> Result:
    """Describe a folder: its recipe and its shards.

    It is instant, because it neither reads nor checks the shards. For that there are stats and verify.

        sharder info fineweb10B
    """
    from sharder.cli.summary import short_last_shard, summary, totals
    from sharder.tools import info as tool

    found = tool.info(folder)
    manifest = found.manifest
    lines = [*summary(folder, manifest), "", *_recipe_lines(found), "", *_shard_lines(found)]
    lines += short_last_shard(manifest)
    if num_lost := found.states.count("lost"):
        lines += ["", f"{units.plural(num_lost, 'shard')} lost. {manifest.remedy(folder)}"]
    content = totals(folder, manifest) | {key: getattr(manifest, key) for key in _MANIFEST_KEYS}
    shards = [vars(shard) | {"state": state} for shard, state in zip(manifest.shards, found.states, strict=True)]
    return Result("\n".join(lines), content | {"chosen": found.chosen, "shards": shards})


def _recipe_lines(found: "Info") -> list[str]:
    from sharder.sources.origins import describe

    manifest = found.manifest
    facts = {"source": "made elsewhere"} | found.chosen.described()
    delimiter_text = facts.pop("delimiter", "")
    if recipe := manifest.recipe:
        facts["source"] = f"{describe(recipe.source)}, {units.plural(len(recipe.source.files), 'file')}"
        facts["where"] = " and ".join(recipe.reading.where)
    if manifest.tokenizer:
        facts["tokenizer"] = f"{manifest.tokenizer.name}, {units.plural(manifest.vocab_size or 0, 'id')}"
    if manifest.delimiter is not None:
        facts["delimiter"] = f"{manifest.delimiter} {delimiter_text}".strip()
    facts["engines"] = ", ".join(manifest.engines)
    facts["format"] = f"{manifest.format}, {manifest.dtype}, {manifest.shard_size:,} tokens a shard"
    if manifest.max_disk:
        facts["max disk"] = units.size(manifest.max_disk)
    return [f"{name:10}  {fact}" for name, fact in facts.items() if fact]


def _shard_lines(found: "Info") -> list[str]:
    shards = found.manifest.shards
    width = max((len(shard.file) for shard in shards), default=0)
    left_out = range(_NUM_FIRST, len(shards) - _NUM_LAST) if len(shards) > _MOST_SHARDS_LISTED else range(0)
    lines = [f"{'shard':{width}} {'tokens':>14} {'documents':>10}  SHA-256"]
    for number, (shard, state) in enumerate(zip(shards, found.states, strict=True)):
        if number not in left_out or state == "lost":
            note = "" if state == "present" else f"  {state}"
            lines.append(f"{shard.file:{width}} {shard.tokens:14,} {shard.documents:10,}  {shard.sha256[:12]}{note}")
        elif not lines[-1].startswith("..."):
            lines.append("... (--json lists them all)")
    return lines


class VerifyOptions(TypedDict):
    repair: Annotated[bool, Flag(None, "Make the damaged shards again from the source.", False)]


def verify(folder: Folder, options: VerifyOptions) -> Result:
    """Check every shard and index against the manifest.

    The exit status is 1 if anything is damaged, or if there is a stray file that a trainer would load.

        sharder verify fineweb10B
        sharder verify fineweb10B --repair
    """
    from sharder.tools import verify as tool

    verdict = tool.verify(folder, options["repair"])
    lines = [f"repaired: {problem.file} (was {problem.kind})" for problem in verdict.repaired]
    lines += [f"{problem.kind}: {problem.file}: {problem.detail}" for problem in verdict.problems]
    content = {
        "ok": not verdict.problems,
        "problems": verdict.problems,
        "repaired": verdict.repaired,
        "evicted": verdict.manifest.num_evicted,
        "published": verdict.published,
    }
    return Result("\n".join(lines + _conclusion(folder, verdict)), content, status=1 if verdict.problems else 0)


def _conclusion(folder: Path, verdict: "Verdict") -> list[str]:
    manifest = verdict.manifest
    kinds = {problem.kind for problem in verdict.problems}
    if manifest.is_distrusted:
        lines = ["It cannot be repaired."]
    elif kinds - {"stray"}:
        lines = [manifest.remedy(folder)]
    else:
        checked = units.plural(len(manifest.shards) - manifest.num_evicted, "shard")
        lines = [f"Whole: {checked} in {folder} checked against the manifest."]
    if manifest.num_evicted:
        lines.append(f"{manifest.num_evicted:,} more evicted to stay within --max-disk; they are made when needed.")
    if "stray" in kinds:
        lines.append("Move the strays out of the folder; sharder never deletes them.")
        if not manifest.is_complete:
            lines.append("If a build was killed, running it again takes up its last shard.")
    if comparison := verdict.published:
        lines.append(f"warning: {comparison}" if comparison.different else str(comparison))
    return lines
