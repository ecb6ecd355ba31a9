"""info and verify."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sharder import units
from sharder.cli.common import Folder, Result

if TYPE_CHECKING:
    from sharder.folder.manifest import Manifest, Shard


def info(folder: Folder) -> Result:
    """Describe a folder: its recipe and its shards."""
    from sharder.cli.summary import summary, totals
    from sharder.folder import manifests
    from sharder.sources.origins import describe
    from sharder.tools.chosen import chosen_for

    manifest = manifests.load(folder)
    recipe, tokenizer = manifest.recipe, manifest.tokenizer
    source = "made elsewhere"
    if recipe:
        source = f"{describe(recipe.source)}, {units.plural(len(recipe.source.files), 'file')}"
    chosen = chosen_for(folder, manifest)
    shown = chosen.described()
    delimiter = shown.pop("delimiter", "")
    facts = {
        "source": source,
        **shown,
        "where": recipe and " and ".join(recipe.reading.where),
        "tokenizer": tokenizer and f"{tokenizer.name}, {units.plural(manifest.vocab_size or 0, 'id')}",
        "delimiter": manifest.delimiter is not None and f"{manifest.delimiter} {delimiter}".strip(),
        "engines": ", ".join(manifest.engines),
        "format": f"{manifest.format}, {manifest.dtype}, {manifest.shard_size:,} tokens a shard",
        "max disk": manifest.max_disk and units.size(manifest.max_disk),
    }
    lines = [*summary(folder, manifest), "", *(f"{name:10} {fact}" for name, fact in facts.items() if fact), ""]
    states = _states(folder, manifest)
    width = max((len(shard.file) for shard in manifest.shards), default=0)
    lines.append(f"{'shard':{width}} {'tokens':>14} {'documents':>10}  SHA-256")
    for number, (shard, state) in enumerate(zip(manifest.shards, states, strict=True)):
        if len(states) <= 30 or not 10 <= number < len(states) - 5 or state == "lost":
            note = "" if state == "present" else f"  {state}"
            lines.append(f"{shard.file:{width}} {shard.tokens:14,} {shard.documents:10,}  {shard.sha256[:12]}{note}")
        elif not lines[-1].startswith("..."):
            lines.append("... (--json lists them all)")
    if "lost" in states:
        lines.append(f"\n{units.plural(states.count('lost'), 'shard')} lost. {manifest.remedy(folder)}")
    shards = [vars(shard) | {"state": state} for shard, state in zip(manifest.shards, states, strict=True)]
    described = {
        key: getattr(manifest, key)
        for key in ("dtype", "shard_size", "format", "delimiter", "eos", "tokenizer", "engines", "max_disk", "recipe")
    }
    return "\n".join(lines), totals(folder, manifest) | described | {"chosen": chosen, "shards": shards}


def _states(folder: Path, manifest: "Manifest") -> list[str]:
    from sharder.folder import manifests

    states = [_state(folder, shard) for shard in manifest.shards]
    if "lost" in states and manifest.max_disk:  # a builder may have evicted it since the manifest was read
        shards_now = manifests.load(folder).shards
        return [_state(folder, shards_now[at]) if state == "lost" else state for at, state in enumerate(states)]
    return states


def _state(folder: Path, shard: "Shard") -> str:
    if shard.evicted:
        return "evicted"
    return "present" if (folder / shard.file).exists() else "lost"


def verify(
    folder: Folder,
    repair: Annotated[bool, typer.Option("--repair", help="Make the damaged shards again from the source.")] = False,
) -> Result:
    """Check every shard and index against the manifest."""
    from sharder.folder import published
    from sharder.tools import verify as verifying

    verdict = verifying.verify(folder, repair)
    manifest, problems, repaired = verdict.manifest, verdict.problems, verdict.repaired
    lines = [f"repaired: {problem.file} (was {problem.kind})" for problem in repaired]
    lines += [f"{problem.kind}: {problem.file}: {problem.detail}" for problem in problems]
    kinds = {problem.kind for problem in problems}
    num_evicted = sum(shard.evicted for shard in manifest.shards)
    if manifest.is_distrusted:
        lines.append("It cannot be repaired.")
    elif kinds - {"stray"}:
        lines.append(manifest.remedy(folder))
    else:
        lines.append(
            f"Whole: {units.plural(len(manifest.shards) - num_evicted, 'shard')} in {folder} match the manifest."
        )
    if num_evicted:
        lines.append(f"{num_evicted:,} more evicted to stay within --max-disk; they are made again when needed.")
    if "stray" in kinds:
        lines.append("Move the strays out of the folder; sharder never deletes them.")
        if not manifest.is_complete:
            lines[-1] += " If a build was killed, running it again takes up its last shard."
    if comparison := published.compare(manifest, frozenset(problem.file for problem in problems)):
        lines.append(f"warning: {comparison}" if comparison.different else str(comparison))
    content = {
        "ok": not problems,
        "problems": problems,
        "repaired": repaired,
        "evicted": num_evicted,
        "published": comparison,
    }
    return "\n".join(lines), content, int(bool(problems))
