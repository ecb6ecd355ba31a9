"""show."""

from typing import TYPE_CHECKING, Annotated, TypedDict

from sharder import units
from sharder.cli.common import Folder, Result
from sharder.errors import UsageError
from sharder.options import Flag

if TYPE_CHECKING:
    from sharder.reading.stream import Stream
    from sharder.tools.show import Shown

_OPENING_CHARACTERS = 70


class ShowOptions(TypedDict):
    document: Annotated[str | None, Flag("N", "Print this document in full.")]
    token: Annotated[str | None, Flag("N", "Print the document that holds this token.")]
    step: Annotated[str | None, Flag("N", "List the documents of this optimizer step, counted from 0.")]
    tokens_per_step: Annotated[str | None, Flag("K", "Tokens in a step, over all ranks and accumulation.")]
    seq_len: Annotated[str | None, Flag("T", "The loader's seq_len.")]
    seed: Annotated[str, Flag("N", "The loader's seed.", "0")]
    shuffle_group: Annotated[str | None, Flag("K", "The loader's shuffle_group.")]
    shuffle: Annotated[bool, Flag(None, "The loader had shuffle=True (the default for train).", False)]
    no_shuffle: Annotated[bool, Flag(None, "The loader had shuffle=False (the default for val).", False)]
    order: Annotated[str | None, Flag("FILE", "OLMo's global_indices.npy, in place of the loader's order.")]
    split: Annotated[str, Flag("train|val", "The split.", "train")]
    grep: Annotated[str | None, Flag("TEXT", "Keep only the documents that contain this text.")]
    source: Annotated[bool, Flag(None, "Fetch each document's original row, with its URL.", False)]


def show(folder: Folder, options: ShowOptions) -> Result:
    """Print a document, or list those that a training step saw."""
    from sharder.reading.stream import open_stream
    from sharder.tools.show import Viewer

    if [options["document"], options["token"], options["step"]].count(None) != 2:
        raise UsageError("Give one of --document, --token and --step.")
    step = units.parse_optional_count(options["step"], "--step")
    if step is not None and not (options["tokens_per_step"] and options["seq_len"]):
        raise UsageError("--step needs --tokens-per-step and --seq-len, as the trainer had them.")
    stream = open_stream(folder, options["split"])
    content: dict[str, object] = {"split": stream.split}
    if step is not None:
        epochs, spans = _spans_of_step(stream, step, options)
        viewer = Viewer(stream)
        documents = viewer.within(spans)
        content |= {"step": step, "epoch": epochs[0], "windows": [span.start for span in spans]}
        when = options["order"] or _describe_epochs(epochs)
        title = f"Step {step:,} ({when}): {units.plural(len(spans), 'window')} from "
    else:
        viewer, title = Viewer(stream), ""
        if options["token"] is None:
            document = units.parse_count(options["document"], "--document")
            number = stream.check_index(document, len(viewer.documents), "document")
        else:
            token = units.parse_count(options["token"], "--token")
            number = viewer.documents.at(stream.check_index(token, stream.num_tokens, "token"))
        documents = [viewer.document(number)]
    title += units.plural(len(documents), "document")
    if (grep := options["grep"]) is not None:
        documents = [each for each in documents if grep in each.text]
        title += f", {len(documents):,} with {grep!r}"
        if step is not None:
            content["matches_in_step"] = sum(_saw(each, grep) for each in documents)
            title += f" ({content['matches_in_step']:,} where the step saw it)"
    if options["source"]:
        viewer.add_sources(documents)
    if step is None and documents:
        lines = _in_full(documents[0])
    else:
        lines = [f"{title}.", *(_line(each, grep) for each in documents)]
    return "\n".join(lines), content | {"documents": documents}


def _spans_of_step(stream: "Stream", step: int, options: ShowOptions) -> tuple[list[int], list[range]]:
    """The epochs that the step falls in, and the tokens of its windows."""
    from sharder.reading.order import Settings
    from sharder.tools.formats.olmo import instance_spans
    from sharder.tools.show import loader_spans, step_positions

    seq_len = units.parse_count(options["seq_len"], "--seq-len", 1)
    positions = step_positions(step, units.parse_count(options["tokens_per_step"], "--tokens-per-step", 1), seq_len)
    if options["order"]:
        return [0], instance_spans(stream, units.parse_path(options["order"], "--order"), positions, seq_len)
    seed = units.parse_count(options["seed"], "--seed")
    shuffle = False if options["no_shuffle"] else options["shuffle"] or None
    group = units.parse_optional_count(options["shuffle_group"], "--shuffle-group", 1)
    return loader_spans(stream, Settings.checked(stream.split, seq_len, seed, shuffle, group), positions)


def _describe_epochs(epochs: list[int]) -> str:
    if len(epochs) > 2:
        return f"epoch {epochs[0]} to {epochs[-1]}"
    return f"epoch {' and '.join(map(str, epochs))}"


def _saw(shown: "Shown", text: str) -> bool:
    return any(text in part["text"] for part in shown.seen)


def _place(shown: "Shown") -> str:
    if not shown.source_file:
        return shown.shard
    if shown.source_byte is not None:
        return f"{shown.shard}  {shown.source_file} byte {shown.source_byte}"
    return f"{shown.shard}  {shown.source_file} row {shown.source_row}"


def _line(shown: "Shown", grep: str | None) -> str:
    opening = " ".join(shown.text[: 10 * _OPENING_CHARACTERS].split())[:_OPENING_CHARACTERS]
    line = f"{'-' if shown.document is None else shown.document:>9}  {_place(shown)}  {opening}"
    if shown.source:
        urls = [value for key, value in shown.source.items() if key.lower() == "url"]
        if url := urls[0] if urls else shown.source_url:
            line += f"  {url}"
    if grep and not _saw(shown, grep):
        line += "  (the match is outside this step's windows)"
    return line


def _in_full(shown: "Shown") -> list[str]:
    name = "The end of a document from the split before" if shown.document is None else f"Document {shown.document}"
    lines = [f"{name}: {units.plural(shown.tokens, 'token')} from token {shown.start:,}, in {_place(shown)}"]
    if shown.source is not None:
        lines.append(f"from: {shown.source_url}")
        lines += [f"{key}: {value}" for key, value in shown.source.items() if value != shown.text]
    return [*lines, "", shown.text]
