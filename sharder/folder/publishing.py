"""What of a folder leaves this machine: a manifest without its paths, and a card for people."""

import re
import shlex
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from sharder import units
from sharder.folder import layout
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import ItemFile, Selection, Source
from sharder.safe_text import printable

_LOCAL_ROOT = "local files"


def start_of(manifest: Manifest, num_shards: int) -> Manifest:
    """Return the manifest as it was when it had just that many shards. Without all its shards, it is unfinished."""
    start = replace(manifest, shards=manifest.shards[:num_shards])
    if num_shards >= len(manifest.shards):
        return start
    start.status = "stopped"
    if manifest.is_finished:
        start.requested_shards = len(manifest.shards)
    if manifest.recipe is None:  # so only the shards, of which some are cut off, say how long validation is
        start.val_shards, start.val_end = layout.num_val_shards(manifest), manifest.val_tokens
    return start


def first_difference(one: Manifest, other: Manifest) -> str | None:
    """None if one is the start of the other."""
    for fact in ("dtype", "format", "delimiter", "delimiter_first"):
        if getattr(one, fact) != getattr(other, fact):
            return f"they differ in their {fact.replace('_', ' ')}"
    if one.tokenizer and other.tokenizer and one.tokenizer.sha256 != other.tokenizer.sha256:
        return "they differ in their tokenizer"
    for ours, theirs in zip(one.shards, other.shards, strict=False):
        if (ours.file, ours.sha256, ours.index_sha256) != (theirs.file, theirs.sha256, theirs.index_sha256):
            return f"they differ from {ours.file} on"
    shorter, longer = sorted((one, other), key=lambda manifest: len(manifest.shards))
    if shorter.is_complete and shorter.recipe and len(shorter.shards) < len(longer.shards):
        return "one ends where the other goes on"
    return None


def without_paths(manifest: Manifest) -> Manifest:
    public = replace(manifest)
    if (tokenizer := manifest.tokenizer) and (
        path := PureWindowsPath(tokenizer.name)
    ).root:  # with either kind of slash
        public.tokenizer = replace(tokenizer, name=f"a local {'tokenizer.json' if path.suffix else 'tokenizer'}")
    if recipe := manifest.recipe:
        item_files = tuple(map(_item_file_without_paths, recipe.decontaminate))
        public.recipe = replace(recipe, source=_source_without_paths(recipe.source), decontaminate=item_files)
        public.first_matches = {}  # which quote the items, and a benchmark may be a secret
        if recipe.source.kind == "local":
            public.first_bad_records = [_last_part(place) for place in manifest.first_bad_records]
    return public


def _last_part(path: str) -> str:
    return re.sub(r".*[/\\]", "", path)


def _item_file_without_paths(item_file: ItemFile) -> ItemFile:
    if item_file.source.kind != "local":
        return item_file
    source = _source_without_paths(item_file.source)
    return replace(item_file, name=_last_part(item_file.name.rstrip("/\\")), source=source)


def _source_without_paths(source: Source) -> Source:
    if source.kind != "local":
        return source
    files = [replace(file, mtime_ns=0) for file in source.files]
    root = PureWindowsPath(source.root)
    if root.root and (len(root.parts) <= 2 or Path.home().is_relative_to(source.root)):  # their paths would say as much
        files = [replace(file, path=PurePosixPath(file.path).name) for file in files]
    selection = Selection(config=source.selection.config, split=source.selection.split)
    return replace(source, root=_LOCAL_ROOT, selection=selection, files=tuple(files), names=(), is_detached=True)


def card(manifest: Manifest, url: str) -> str:
    """Of a manifest without paths. All that a user has typed stands in indented blocks, where it stays text."""
    facts: dict[str, object] = {"source": "made elsewhere"}
    if recipe := manifest.recipe:
        source, reading = recipe.source, recipe.reading
        facts = {"source": source.root, "revision": source.revision, "config": source.selection.config}
        facts |= {"files": len(source.files), "where": " and ".join(reading.where)}
        facts["order"] = f"shuffled with seed {reading.seed}" if reading.shuffle else "the source's"
        facts["map"] = recipe.map and recipe.map.name
        facts["dedup"] = reading.dedup
        facts["without"] = ", ".join(each.name for each in recipe.decontaminate)
    facts["tokenizer"] = manifest.tokenizer and manifest.tokenizer.name
    facts["delimiter"] = manifest.delimiter
    facts["shards"] = f"{manifest.format}, {manifest.dtype}, {units.count(manifest.shard_size)} tokens each"
    lines = [f"{name:10} {fact}" for name, fact in facts.items() if fact not in (None, "")]
    return (
        "---\nviewer: false\ntags:\n- sharder\n---\n\n# Token shards\n\n"
        "Tokens for pretraining, pushed by sharder. `manifest.json` has each shard's SHA-256 and the whole recipe. "
        f"The source's licence applies.\n\n{_as_block(lines)}\n\n"
        f"To download them, or with `--max-disk` to train from them on a small disk:\n\n"
        f"{_as_block([f'sharder pull {shlex.quote(url)}'])}\n"
    )


def _as_block(lines: list[str]) -> str:
    return "\n".join("    " + printable(" ".join(line.splitlines())) for line in lines)
