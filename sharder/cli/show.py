"""show."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sharder import units
from sharder.cli.common import Folder, Result
from sharder.errors import UsageError
from sharder.options import option

if TYPE_CHECKING:
    from sharder.tools.show import Shown

_OPENING_CHARACTERS = 70


@dataclass(kw_only=True)
class ShowOptions:
    document: Any = option(None, "N", "Print this document in full.")
    token: Any = option(None, "N", "Print the document that holds this token.")
    step: Any = option(None, "N", "List the documents of this optimizer step, counted from 0.")
    tokens_per_step: Any = option(None, "K", "Tokens in a step, over all ranks and accumulation.")
    seq_len: Any = option(None, "T", "The loader's seq_len.")
    seed: Any = option("0", "N", "The loader's seed.")
    shuffle_group: Any = option(None, "K", "The loader's shuffle_group.")
    shuffle: bool = option(False, None, "The loader had shuffle=True (the default for train).")
    no_shuffle: bool = option(False, None, "The loader had shuffle=False (the default for val).")
    order: Any = option(None, "FILE", "OLMo's global_indices.npy, in place of the loader's order.")
    split: str = option("train", "train|val", "The split.")
    grep: str | None = option(None, "TEXT", "Keep only the documents that contain this text.")
    source: bool = option(False, None, "Fetch each document's original row, with its URL.")

    def __post_init__(self) -> None:
        for name in ("document", "token", "step", "seed", "tokens_per_step", "seq_len", "shuffle_group"):
            if (value := getattr(self, name)) is not None:
                least = int(name in ("tokens_per_step", "seq_len", "shuffle_group"))
                setattr(self, name, units.parse_count(value, f"--{name.replace('_', '-')}", least))
        if [self.document, self.token, self.step].count(None) != 2:
            raise UsageError("Give one of --document, --token and --step.")
        if self.step is not None and not (self.tokens_per_step and self.seq_len):
            raise UsageError("--step needs --tokens-per-step and --seq-len, as the trainer had them.")


def show(folder: Folder, options: ShowOptions) -> Result:
    """Print a document, or list those that a training step saw."""
    from sharder.reading.shards import in_range, open_stream
    from sharder.reading.track import Settings
    from sharder.tools.formats.olmo import instance_spans
    from sharder.tools.show import Viewer, loader_spans, step_positions

    stream = open_stream(folder, options.split)
    content: dict[str, Any] = {"split": stream.split}
    if options.step is not None:
        positions = step_positions(options.step, options.tokens_per_step, options.seq_len)
        shuffle = False if options.no_shuffle else options.shuffle or None
        settings = Settings.checked(stream.split, options.seq_len, options.seed, shuffle, options.shuffle_group)
        if options.order:
            epochs, spans = [0], instance_spans(stream, Path(options.order), positions, options.seq_len)
        else:
            epochs, spans = loader_spans(stream, settings, positions)
        viewer = Viewer(stream)
        documents = viewer.within(spans)
        content |= {"step": options.step, "epoch": epochs[0], "windows": [span.start for span in spans]}
        when = (
            options.order
            or f"epoch {' and '.join(map(str, epochs)) if len(epochs) < 3 else f'{epochs[0]} to {epochs[-1]}'}"
        )
        title = f"Step {options.step:,} ({when}): {units.plural(len(spans), 'window')} from "
    else:
        viewer, title = Viewer(stream), ""
        if options.token is None:
            number = in_range(options.document, len(viewer.documents), "document", stream)
        else:
            number = viewer.documents.at(in_range(options.token, stream.num_tokens, "token", stream))
        documents = [viewer.document(number)]
    title += units.plural(len(documents), "document")
    if options.grep is not None:
        documents = [each for each in documents if options.grep in each.text]
        title += f", {len(documents):,} with {options.grep!r}"
        if options.step is not None:
            content["matches_in_step"] = sum(_saw(each, options.grep) for each in documents)
            title += f" ({content['matches_in_step']:,} where the step saw it)"
    if options.source:
        viewer.add_sources(documents)
    if options.step is None and documents:
        lines = _in_full(documents[0])
    else:
        lines = [f"{title}.", *(_line(each, options.grep) for each in documents)]
    return "\n".join(lines), content | {"documents": documents}


def _saw(shown: "Shown", text: str) -> bool:
    return any(text in part["text"] for part in shown.seen)


def _place(shown: "Shown") -> str:
    origin = f"  {shown.source_file} row {shown.source_row}" if shown.source_file else ""
    return f"{shown.shard}{origin}"


def _line(shown: "Shown", grep: str | None) -> str:
    opening = " ".join(shown.text[: 10 * _OPENING_CHARACTERS].split())[:_OPENING_CHARACTERS]
    unseen = grep and not _saw(shown, grep)
    url = shown.source and next(
        (value for key, value in shown.source.items() if key.lower() == "url"), shown.source_url
    )
    notes = f"  {url}" * bool(url) + "  (the match is outside this step's windows)" * bool(unseen)
    return f"{'-' if shown.document is None else shown.document:>9}  {_place(shown)}  {opening}{notes}"


def _in_full(shown: "Shown") -> list[str]:
    name = "The end of a document from the split before" if shown.document is None else f"Document {shown.document}"
    lines = [f"{name}: {units.plural(shown.tokens, 'token')} from token {shown.start:,}, in {_place(shown)}"]
    if shown.source is not None:
        lines.append(f"from: {shown.source_url}")
        lines += [f"{key}: {value}" for key, value in shown.source.items() if value != shown.text]
    return [*lines, "", shown.text]
