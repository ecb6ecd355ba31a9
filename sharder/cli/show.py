"""show."""

import sys
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from sharder import terminal, units
from sharder.cli.common import Folder, Result, parse_weights
from sharder.errors import UsageError
from sharder.options import Flag, Strings, as_strings, flag_of
from sharder.paths import parse_path
from sharder.safe_text import get_logger

if TYPE_CHECKING:
    from sharder.reading.mix import Mix
    from sharder.tools.show import Shown
    from sharder.tools.steps import Step

log = get_logger(__name__)

_RUN_OPTIONS = ("seq_len", "shuffle_group", "shuffle", "no_shuffle", "pack", "weights")
_OPENING_COLUMNS = 70
_NUMBER_COLUMNS = 9
What = partial(Flag, group="What to show")
Run = partial(Flag, group="The run, for --step")


class ShowOptions(TypedDict):
    document: Annotated[str | None, What("N", "Print this document in full.")]
    token: Annotated[str | None, What("N", "Print the document that holds this token.")]
    random: Annotated[str | None, What("N", "Print this many documents, chosen at random.")]
    step: Annotated[str | None, What("N", "List the documents of this optimizer step, counted from 0.")]
    tokens_per_step: Annotated[str | None, Run("K", "Tokens in a step, over all ranks and accumulation.")]
    state: Annotated[str | None, Run("FILE", "A loader's state_dict() as JSON, in place of the loader's settings.")]
    seq_len: Annotated[str | None, Run("T", "The loader's seq_len.")]
    seed: Annotated[str | None, What("N", "For --step, the loader's seed, or else 0. For --random, it fixes the draw.")]
    shuffle_group: Annotated[str | None, Run("K", "The loader's shuffle_group.")]
    shuffle: Annotated[bool, Run(None, "The loader had shuffle=True (the default for train).", False)]
    no_shuffle: Annotated[bool, Run(None, "The loader had shuffle=False (the default for val).", False)]
    pack: Annotated[bool, Run(None, "The loader had pack=True.", False)]
    mix: Annotated[Strings | None, Run("DIR", "The next folder of the loader's mix. Repeatable.", repeatable=True)]
    weights: Annotated[str | None, Run("W,W", "The weights of DIR and of each --mix, such as 0.7,0.3.")]
    order: Annotated[str | None, Run("FILE", "OLMo's global_indices.npy, in place of the loader's order.")]
    split: Annotated[str, What("train|val", "The split.", "train")]
    grep: Annotated[str | None, What("TEXT", "Keep only the documents that contain this text.")]
    source: Annotated[bool, What(None, "Fetch each document's original row, with its URL.", False)]


def show(folder: Folder, options: ShowOptions) -> Result:
    """Print documents, or list those that a training step saw.

    Give one of --document, --token, --random and --step.

        sharder show fineweb10B --random 3
        sharder show fineweb10B --document 81234 --source
        sharder show fineweb10B --step 4000 --tokens-per-step 524288 --seq-len 1024
    """
    from sharder.reading.stream import parse_split

    if [options["document"], options["token"], options["random"], options["step"]].count(None) != 3:
        raise UsageError("Give one of --document, --token, --random and --step.")
    split = parse_split(options["split"])
    if options["step"] is not None:
        return _show_step(folder, split, options)
    return _show_documents(folder, split, options)


def _show_documents(folder: Path, split: str, options: ShowOptions) -> Result:
    from sharder.reading.stream import open_stream
    from sharder.tools.show import Viewer, select

    if options["random"] is not None and options["grep"] is not None:
        raise UsageError("--random draws from all documents. To find those with a text, use `sharder grep`.")
    if idle := [
        flag_of(name) for name in (*_RUN_OPTIONS, "tokens_per_step", "state", "mix", "order") if options.get(name)
    ]:
        log.warning("%s: without --step, that does nothing.", ", ".join(idle))
    viewer = Viewer(open_stream(folder, split))
    if options["random"] is not None:
        count = units.parse_count(options["random"], "--random", 1)
        found = viewer.at_random(count, units.parse_optional_count(options["seed"], "--seed"))
    elif options["token"] is not None:
        found = [viewer.holding(units.parse_count(options["token"], "--token"))]
    else:
        found = [viewer.numbered(units.parse_count(options["document"], "--document"))]
    documents = select(found, [viewer], options["grep"], options["source"])
    text = "\n\n".join(map(_in_full, documents)) or f"{_counted(found, documents, options)}."
    return Result(text, {"split": split, "documents": documents})


def _show_step(folder: Path, split: str, options: ShowOptions) -> Result:
    from sharder.tools.show import select

    number = units.parse_count(options["step"], "--step")
    step = _step(folder, split, number, options)
    found = step.documents()
    documents = select(found, step.viewers.values(), options["grep"], options["source"])
    content: dict[str, object] = {"split": split, "step": number} | step.described()
    rows = units.plural(len(step.rows), "packed row" if step.is_packed else "window")
    title = f"Step {number:,} ({options['order'] or _describe_epochs(step)}): {rows} from "
    title += _counted(found, documents, options)
    if (grep := options["grep"]) is not None:
        content["matches_in_step"] = sum(each.was_seen_with(grep) for each in documents)
        title += f" ({content['matches_in_step']:,} where the step saw it)"
    lines = [f"{title}."]
    for own_folder, own in groupby(documents, lambda each: each.folder):
        if options["mix"]:
            lines.append(f"From {own_folder}:")
        lines += [_entry(each, grep) for each in own]
    return Result("\n".join(lines), content | {"documents": documents})


def _step(folder: Path, split: str, number: int, options: ShowOptions) -> "Step":
    from sharder.tools import steps

    if not options["tokens_per_step"] or not (options["seq_len"] or options["state"]):
        raise UsageError("--step needs --tokens-per-step, and --seq-len or --state, as the trainer had them.")
    tokens_per_step = units.parse_count(options["tokens_per_step"], "--tokens-per-step", 1)
    if not options["order"]:
        return steps.loader_step(_mix(folder, split, options), number, tokens_per_step)
    _refuse_beside("--order", ("state", "pack", "mix", "weights"), options)
    order = parse_path(options["order"], "--order")
    seq_len = units.parse_count(options["seq_len"], "--seq-len", 1)
    return steps.olmo_step(folder, split, order, number, tokens_per_step, seq_len)


def _mix(folder: Path, split: str, options: ShowOptions) -> "Mix":
    from sharder.reading.order import Settings
    from sharder.tools import steps

    folders = [folder, *(parse_path(each, "--mix") for each in as_strings(options["mix"]))]
    if options["state"]:
        _refuse_beside("--state", (*_RUN_OPTIONS, "seed"), options)
        return steps.mix_from_state(folders, split, parse_path(options["state"], "--state"))
    settings = Settings.checked(
        split,
        units.parse_count(options["seq_len"], "--seq-len", 1),
        units.parse_count(options["seed"] or 0, "--seed"),
        False if options["no_shuffle"] else options["shuffle"] or None,
        units.parse_optional_count(options["shuffle_group"], "--shuffle-group", 1),
        options["pack"],
    )
    return steps.mix_from_flags(folders, parse_weights(options["weights"]), split, settings)


def _refuse_beside(flag: str, names: tuple[str, ...], options: ShowOptions) -> None:
    for name in names:
        if options.get(name):
            raise UsageError(f"{flag} says which rows the step had, so leave out {flag_of(name)}.")


def _counted(found: list["Shown"], kept: list["Shown"], options: ShowOptions) -> str:
    counted = units.plural(len(found), "document")
    if options["grep"] is None:
        return counted
    return f"{counted}, {len(kept):,} with {options['grep']!r}"


def _describe_epochs(step: "Step") -> str:
    parts = []
    for folder, epochs in step.epochs.items():
        part = f"epoch {epochs[0]} to {epochs[-1]}" if len(epochs) > 2 else f"epoch {' and '.join(map(str, epochs))}"
        parts.append(f"{part} of {folder.name}" if len(step.epochs) > 1 else part)
    return ", ".join(parts)


def _place(shown: "Shown") -> str:
    if not shown.source_file:
        return shown.shard
    if shown.source_byte is not None:
        return f"{shown.shard}  {shown.source_file} byte {shown.source_byte}"
    return f"{shown.shard}  {shown.source_file} row {shown.source_row}"


def _entry(shown: "Shown", grep: str | None) -> str:
    """On a terminal, the opening words with the rest below them. In a file or a pipe, one line for each document."""
    number = f"{'-' if shown.document is None else shown.document:>{_NUMBER_COLUMNS}}"
    text = _opening_of_seen(shown)
    notes = []
    if url := _url(shown):
        notes.append(url)
    if grep and not shown.was_seen_with(grep):
        notes.append("(the match is outside this step's windows)")
    if (width := terminal.width_of(sys.stdout)) is None:
        return "  ".join([number, _place(shown), terminal.start_of(text, _OPENING_COLUMNS), *notes])
    indent = " " * (_NUMBER_COLUMNS + 2)
    opening = terminal.start_of(text, width - len(indent))
    return f"\n{indent}".join([f"{number}  {opening}", _place(shown), *notes])


def _opening_of_seen(shown: "Shown") -> str:
    """Of the first part that the step saw, which may lie deep in the document."""
    part = next((part for part in shown.seen if part["text"]), shown.seen[0])
    text = terminal.one_line(part["text"][: 10 * _OPENING_COLUMNS]).strip()
    return text if shown.is_whole and part["start"] == shown.start else f"...{text}"


def _url(shown: "Shown") -> str | None:
    """The row's own, if it has one, and else that of its file."""
    if not shown.source:
        return None
    for key, value in shown.source.items():
        if key.lower() == "url":
            return str(value) if value else None
    return shown.source_url


def _in_full(shown: "Shown") -> str:
    name = "The end of a document from the split before" if shown.document is None else f"Document {shown.document}"
    lines = [f"{name}: {units.plural(shown.tokens, 'token')} from token {shown.start:,}", f"in: {_place(shown)}"]
    if shown.source is not None:
        lines.append(f"from: {shown.source_url}")
        lines += [f"{key}: {value}" for key, value in shown.source.items() if value != shown.text]
    lines += ["", shown.text]
    if shown.rest_in_train:
        lines += ["", "Validation ends here. The document goes on in training:", "", shown.rest_in_train]
    return "\n".join(lines)
