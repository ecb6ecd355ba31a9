"""Describe a folder's state in words, at the end of a build and for `info`."""

from typing import TYPE_CHECKING

from sharder import transforms, units
from sharder.folder import presence
from sharder.folder.state import FolderState
from sharder.format import layout, publishing
from sharder.format.manifest import Manifest
from sharder.paths import quoted

if TYPE_CHECKING:
    from sharder.building.fill import Outcome
    from sharder.building.pushing import Pushed

_REASONS = {"null": "with null text", "bad": "that could not be read"}


def totals(folder_state: FolderState) -> dict[str, object]:
    manifest = folder_state.manifest
    return {
        "folder": str(folder_state.folder),
        "status": folder_state.status,
        "finished": folder_state.is_finished,
        "num_shards": len(manifest.shards),
        "total_tokens": manifest.total_tokens,
        "train_tokens": manifest.tokens_in("train"),
        "val_tokens": manifest.tokens_in("val"),
        "total_documents": manifest.total_documents,
        "empty_documents": manifest.empty_documents,
        "skipped": manifest.skipped,
        "passed_over": manifest.passed_over,
        "lost_bytes": manifest.lost_bytes,
        "first_bad_records": manifest.first_bad_records,
        **transforms.describe(manifest).summary_keys,
        "published": publishing.compare_with_published(manifest),
    }


def _left_out_lines(manifest: Manifest) -> list[str]:
    described = transforms.describe(manifest)
    words = _REASONS | described.reasons
    counts = [
        f"{units.plural(count, 'row')} {phrase}"
        for reason, count in manifest.skipped.items()
        if (phrase := words.get(reason, reason))
    ]
    return [f"Left out: {', '.join(counts)}.", *described.summary_lines] if counts else described.summary_lines


def summary(folder_state: FolderState) -> list[str]:
    folder, manifest = folder_state.folder, folder_state.manifest
    amount = units.plural(manifest.total_tokens, "token")
    if manifest.delimiter is not None:
        amount += f" from {units.plural(manifest.total_documents, 'document')}"
    lines = [
        f"{_state(folder_state)}: {units.plural(len(manifest.shards), 'shard')} in {folder}, {amount}.",
        f"Training has {units.plural(manifest.tokens_in('train'), 'token')}, and validation "
        f"{manifest.tokens_in('val'):,}.",
    ]
    if manifest.empty_documents:
        lines.append(f"It has {units.plural(manifest.empty_documents, 'empty document')}, each a delimiter alone.")
    lines += _left_out_lines(manifest)
    if manifest.passed_over:
        lines.append(f"Not read: {manifest.passed_over}.")
    if manifest.lost_bytes:
        lines.append(f"The tokenizer has dropped {units.plural(manifest.lost_bytes, 'byte')} that it has no token for.")
    if manifest.first_bad_records:
        lines.append(f"The first that could not be read: {'; '.join(manifest.first_bad_records)}.")
    if manifest.needs_trial and manifest.can_be_made_again:
        lines.append(
            "An older version of sharder built it, which read some files differently. Before a shard is added or "
            "evicted, all its shards are built once more and compared."
        )
    if comparison := publishing.compare_with_published(manifest):
        lines.append(str(comparison))
    return [*lines, *_what_next(folder_state)]


def _state(folder_state: FolderState) -> str:
    """The manifest's own word for a run that has reached its limit is "stopped", which would read as a failure."""
    manifest = folder_state.manifest
    if manifest.distrust:
        return "Not to be trusted"
    if manifest.is_complete:
        return "Complete"
    if folder_state.is_finished:
        return "Done"
    if (
        folder_state.max_disk
        and len(manifest.shards) > layout.num_val_shards(manifest)
        and not folder_state.last_run.error
    ):
        return "Ready"
    return "Unfinished"


def _what_next(folder_state: FolderState) -> list[str]:
    manifest, error = folder_state.manifest, folder_state.last_run.error
    if manifest.distrust:
        return [f"Do not train on it: {manifest.distrust}"]
    if folder_state.max_disk:
        up_to = f", up to --max-shards {folder_state.max_shards}" if folder_state.max_shards else ""
        return [
            f"It is kept within {units.size(folder_state.max_disk)} ({len(presence.absent(folder_state)):,} evicted): "
            "a "
            f"sharder.Loader with shuffle_group {'downloads' if folder_state.pulled else 'makes'} shards as it needs "
            f"them{up_to}. To fill it in, run the {folder_state.command} command without --max-disk."
        ]
    if manifest.is_complete:
        return []
    lines = [f"The last run ended early: {error}"] if error and not folder_state.is_finished else []
    if not folder_state.pulled and (manifest.recipe is None or manifest.recipe.source.is_detached):
        return [*lines, f"For more, run: sharder pull URL --out {quoted(folder_state.folder)}"]
    if not folder_state.can_be_restored:
        return [*lines, "To continue, repeat the call, with a larger limit if it had one."]
    resume = f"sharder resume {quoted(folder_state.folder)}"
    if not folder_state.is_finished:
        return [*lines, f"To continue, run the same command again, or: {resume}"]
    if folder_state.pulled:
        return [*lines, "For any more that the remote has, pull again with a higher limit or none."]
    if not manifest.is_shuffled:
        lines.append("This is the start of the source. For a fair sample, build with --shuffle.")
    return [*lines, f"For more, raise --max-shards or --max-tokens, or: {resume} --max-shards N"]


def work_done(outcome: "Outcome", seconds: float) -> str:
    if not outcome.plan:
        return "Nothing to do."
    if not outcome.written:
        return f"No shard had to be {'downloaded' if outcome.folder_state.pulled else 'written'}."
    amount = f"{units.plural(len(outcome.written), 'shard')} in {units.duration(seconds)}"
    if outcome.folder_state.pulled:
        return f"Downloaded {amount}."
    num_tokens = sum(outcome.folder_state.manifest.shards[number].tokens for number in outcome.written)
    return f"Wrote {amount}, {units.count(num_tokens / seconds)} tokens/s."


def pushed_lines(pushed: "Pushed") -> list[str]:
    sent = (
        f"Sent {units.plural(pushed.sent, 'shard')}, {units.size(pushed.bytes_sent)}."
        if pushed.bytes_sent
        else "Nothing had to be sent."
    )
    lines = [f"{sent} {pushed.url} has {units.plural(pushed.num_shards, 'shard')} of the folder."]
    if not pushed.finished:
        lines.append(
            "The folder is unfinished. Finish it and push again, or give --push to the command that builds it."
        )
    return [*lines, f"To have them elsewhere, run: sharder pull {quoted(pushed.url)}"]


def short_last_shard(manifest: Manifest) -> list[str]:
    """People take a last shard that is smaller than the others for a damaged one."""
    if not (manifest.recipe and manifest.is_complete and len(manifest.numbers("train")) > 1):
        return []
    if manifest.shards[-1].tokens == manifest.shard_size:
        return []
    return ["The last shard is shorter than the others because the source ends there."]
