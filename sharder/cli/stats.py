"""stats."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sharder import terminal, units
from sharder.cli.common import Result, describe_skipped
from sharder.paths import parse_path, quoted

if TYPE_CHECKING:
    from sharder.tools.stats import Bin, SplitStats, Stats

_BAR_COLUMNS = 36
_MOST_SOURCES = 10
_NAME_COLUMNS = 56
_FEW_DOCUMENTS = 20

Folders = Annotated[list[str], typer.Argument(metavar="DIR...", help="Folders of shards.", show_default=False)]


def stats(folders: Folders) -> Result:
    """Measure folders: lengths, sources and duplicates.

    It also counts the validation documents that are in training too, in the same folder or in another of a mix. It
    reads every shard, and stores nothing.

        sharder stats fineweb10B
        sharder stats web code
    """
    from sharder.tools import stats as tool

    paths = [parse_path(folder, "DIR") for folder in folders]
    by_folder = dict(zip(paths, tool.stats(paths), strict=True))
    if len(paths) == 1:
        return Result(_describe(paths[0], by_folder[paths[0]]), vars(by_folder[paths[0]]))
    text = "\n\n".join(f"== {folder} ==\n\n{_describe(folder, found)}" for folder, found in by_folder.items())
    return Result(text, {"folders": [{"folder": str(folder)} | vars(found) for folder, found in by_folder.items()]})


def _describe(folder: Path, found: "Stats") -> str:
    paragraphs = ["\n".join(_describe_split(name, split)) for name, split in found.splits.items()]
    paragraphs.append("\n".join(_describe_copies(folder, found) + describe_skipped(found.skipped)))
    return "\n\n".join(paragraphs)


def _describe_split(name: str, split: "SplitStats") -> list[str]:
    title = f"{name}: {units.plural(split.tokens, 'token')}"
    if split.documents is not None:
        title += f" in {units.plural(split.documents, 'document')}"
    if split.bytes_per_token:
        title += f", {split.bytes_per_token:.2f} bytes per token"
    lines = [title]
    if split.documents:
        percentiles = ", ".join(f"{percent}%: {length:,}" for percent, length in split.percentiles.items())
        longest = [f"document {each.document} has {units.plural(each.tokens, 'token')}" for each in split.longest]
        lines += ["", *_histogram(split.histogram), ""]
        lines += _labelled("percentiles", [percentiles]) + _labelled("longest", longest)
    return lines + _labelled("sources", _shares(split.sources(_MOST_SOURCES)))


def _labelled(label: str, lines: list[str]) -> list[str]:
    return [f"  {'' if number else label:11}  {line}" for number, line in enumerate(lines)]


def _histogram(bins: list["Bin"]) -> list[str]:
    most = max(each.documents for each in bins)
    lines = [f"  {'tokens, up to':>13} {'documents':>12}"]
    for each in bins:
        bar = "#" * units.divide_up(each.documents * _BAR_COLUMNS, most)  # so that one document shows
        lines.append(f"  {each.most:13,} {each.documents:12,}  {bar}".rstrip())
    return lines


def _shares(shares: Counter[str]) -> list[str]:
    total = shares.total()
    shown = shares.most_common(_MOST_SOURCES)
    if num_others := len(shares) - len(shown):
        shown.append((f"{num_others:,} more (--json lists every file)", total - sum(tokens for _, tokens in shown)))
    return [f"{tokens / total:6.1%}  {terminal.end_of(name, _NAME_COLUMNS)}" for name, tokens in shown]


def _describe_copies(folder: Path, found: "Stats") -> list[str]:
    if not found.splits:
        return [f"{folder} has no shards yet."]
    if found.duplicates is None or found.val_in_train is None:
        adopt = f"sharder adopt {quoted(folder)} --delimiter ID"
        return [f"Its documents are not known, because its delimiter is not. Run: {adopt}"]
    num_documents = sum(split.documents or 0 for split in found.splits.values())
    lines = [f"Duplicates: {_share(found.duplicates, num_documents)} equal an earlier one."]
    if found.duplicates:
        lines.append("A build with --dedup all leaves them out.")
    if val := found.splits.get("val"):
        lines += _describe_validation(folder, found, val.documents or 0)
    if found.tokens_outside_documents:
        outside = units.plural(found.tokens_outside_documents, "token")
        lines.append(f"These figures leave out {outside} of documents whose delimiter is not on disk.")
    return lines


def _describe_validation(folder: Path, found: "Stats", num_documents: int) -> list[str]:
    lines = [f"Validation documents also in training: {_share(found.val_in_train or 0, num_documents)}."]
    examples = list(found.val_in_train_examples)
    for leak in found.val_in_other_train:
        lines.append(f"Validation documents in the training of {leak.folder}: {_share(leak.documents, num_documents)}.")
        examples += leak.examples
    if examples:
        show = f"sharder show {quoted(folder)} --split val --document {examples[0]}"
        lines.append(f"They make the validation loss look better than it is. See the first with: {show}")
    advice = "so its loss says little about the rest. Build with more --val-tokens, or split long files with --lines"
    if num_documents > 1 and (found.val_largest_share or 0) > 0.5:
        lines.append(f"Validation is mostly one document ({found.val_largest_share:.0%} of its tokens), {advice}.")
    elif num_documents < _FEW_DOCUMENTS:
        lines.append(f"Validation is only {units.plural(num_documents, 'document')}, {advice}.")
    return lines


def _share(number: int, num_documents: int) -> str:
    share = f"{number:,} of {units.plural(num_documents, 'document')}"
    return f"{share} ({100 * number / num_documents:.3g}%)" if number else share
