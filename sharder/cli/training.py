"""train-tokenizer."""

from typing import Annotated

from sharder import units
from sharder.cli.building import Sources
from sharder.cli.common import Result
from sharder.errors import UsageError
from sharder.options import Common, Flag, SourceOptions, Strings, as_strings, choice
from sharder.paths import parse_path, quoted


class TrainingOptions(SourceOptions):
    out: Annotated[str | None, Common("DIR", "Folder for tokenizer.json. Required.")]
    vocab_size: Annotated[
        str | None, Common("N", "Tokens in all, counting the special ones and the delimiter. Required.")
    ]
    special: Annotated[
        Strings | None, Common("TEXT", "A special token, besides <|endoftext|>. Repeatable.", repeatable=True)
    ]
    pattern: Annotated[
        str, Common("o200k|gpt2", "How text is split into words. gpt2 cuts at every combining mark.", "o200k")
    ]
    max_bytes: Annotated[str, Common("SIZE", "Train on at most this much text, sampled from the whole source.", "2GB")]
    seed: Annotated[str, Common("N", "Seed of the sample.", "0")]
    quiet: Annotated[bool, Flag(None, "Show no progress.", False)]


def train_tokenizer(sources: Sources, options: TrainingOptions) -> Result:
    """Train a byte-level BPE tokenizer for build --tokenizer.

    It reads any source that build does, and samples a large one evenly.

        sharder train-tokenizer corpus.txt --lines --vocab-size 32000 --out tok
        sharder build corpus.txt --lines --tokenizer tok
    """
    from sharder.sources.locate import Names
    from sharder.tools.train_tokenizer.train import PATTERNS, Wanted, train

    if options["out"] is None or options["vocab_size"] is None:
        raise UsageError("Give both --vocab-size and --out, as in --vocab-size 32000 --out tok/.")
    wanted = Wanted(
        vocab_size=units.parse_count(options["vocab_size"], "--vocab-size"),
        special=as_strings(options["special"]),
        pattern=PATTERNS[choice(options["pattern"], "--pattern", list(PATTERNS))],
        max_bytes=units.parse_size(options["max_bytes"], "--max-bytes"),
        seed=units.parse_count(options["seed"], "--seed"),
    )
    done = train(Names(sources), options, parse_path(options["out"], "--out"), wanted)
    text = f"{units.size(done.text_bytes)} of text"
    if done.sampled:
        text = f"a sample of {text}"
    lines = [f"Trained {done.vocab_size:,} tokens on {text}. Use them with --tokenizer {quoted(done.folder)}"]
    if done.bytes_per_token:
        gpt2 = f" (GPT-2: {done.gpt2_bytes_per_token:.2f})" if done.gpt2_bytes_per_token else ""
        lines.append(
            f"On {units.size(done.held_out_bytes)} of held-out text: {done.bytes_per_token:.2f} bytes per token{gpt2}."
        )
    else:
        lines.append("There was too little text to hold any out and measure.")
    return Result("\n".join(lines), vars(done))
