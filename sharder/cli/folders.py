"""info and verify."""

from typing import TYPE_CHECKING, Annotated

from sharder import units
from sharder.cli.common import Folder, Result
from sharder.folder.manifest import Chosen, Shard
from sharder.folder.records import as_dict
from sharder.options import Flag, MapOptions
from sharder.paths import quoted

if TYPE_CHECKING:
    from sharder.cache.presence import Presence
    from sharder.folder.ledger import Ledger
    from sharder.tools.verify import Verdict

_MOST_SHARDS_LISTED = 30  # of more, only the first, the last and the lost ones
_NUM_FIRST = 10
_NUM_LAST = 5
_MANIFEST_KEYS = ("dtype", "shard_size", "format", "delimiter", "eos", "tokenizer", "engines")


def info(folder: Folder) -> Result:
    """Describe a folder: its recipe and its shards.

    It is instant, because it neither reads nor checks the shards. For that there are stats and verify.

        sharder info fineweb10B
    """
    from sharder.cache import presence
    from sharder.cli.summary import short_last_shard, summary, totals
    from sharder.folder.ledger import Ledger

    ledger = Ledger.load(folder)
    manifest, states = ledger.manifest, presence.states(ledger)
    lines = [*summary(ledger), "", *_recipe_lines(ledger), "", *_shard_lines(manifest.shards, states)]
    lines += short_last_shard(manifest)
    if num_lost := states.count("lost"):
        lines += ["", f"{units.plural(num_lost, 'shard')} lost, or not made again yet. {ledger.remedy}"]
    content = totals(ledger) | {key: getattr(manifest, key) for key in _MANIFEST_KEYS}
    content |= {"max_disk": ledger.max_disk, "recipe": None, "chosen": manifest.chosen or Chosen()}
    if recipe := manifest.recipe:
        reading = as_dict(recipe.reading) | {"on_error": ledger.last_run.options.on_error}
        content["recipe"] = vars(recipe) | {"reading": reading}
    content["pulled"] = ledger.pulled and {"url": ledger.pulled.url, "commit": ledger.pulled.commit}
    content["allow"] = ledger.last_run.options.allow
    shards = zip(manifest.shards, states, strict=True)
    content["shards"] = [vars(shard) | {"evicted": state == "evicted", "state": state} for shard, state in shards]
    return Result("\n".join(lines), content)


def _recipe_lines(ledger: "Ledger") -> list[str]:
    from sharder import transforms
    from sharder.sources.origins import describe

    manifest = ledger.manifest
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
    if ledger.pulled:
        facts["pulled"] = ledger.pulled.url + (f" at {ledger.pulled.commit[:10]}" if ledger.pulled.commit else "")
    if ledger.max_disk:
        facts["max disk"] = units.size(ledger.max_disk)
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
    from sharder.cache import presence
    from sharder.tools import verify as tool

    verdict = tool.verify(folder, options["repair"], options)
    num_evicted = presence.states(verdict.ledger).count("evicted")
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
    folder, manifest = verdict.ledger.folder, verdict.ledger.manifest
    kinds = {problem.kind for problem in verdict.problems}
    if manifest.distrust:
        lines = ["It cannot be repaired."]
    elif kinds - {"stray", "unfinished"}:
        lines = [verdict.ledger.remedy]
    elif "unfinished" in kinds:
        lines = ["No shard is damaged.", verdict.ledger.how_to_finish]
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
