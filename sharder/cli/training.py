"""train-tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharder import units
from sharder.cli.building import Sources
from sharder.cli.common import Result
from sharder.errors import UsageError
from sharder.options import SourceOptions, choice, option


@dataclass(kw_only=True)
class TrainingOptions(SourceOptions):
    out: Any = option(None, "DIR", "Folder for tokenizer.json. Required.")
    vocab_size: Any = option(None, "N", "Tokens in all, counting the special ones and the delimiter. Required.")
    special: Sequence[str] = option((), "TEXT", "A special token, besides <|endoftext|>. Repeatable.")
    pattern: str = option("o200k", "o200k|gpt2", "How text is split into words. gpt2 cuts at every combining mark.")
    max_bytes: Any = option("2GB", "SIZE", "Train on at most this much text, sampled from the whole source.")
    seed: Any = option("0", "N", "Seed of the sample.")
    quiet: bool = option(False, None, "Show no progress.")


def train_tokenizer(sources: Sources, options: TrainingOptions) -> Result:
    """Train a byte-level BPE tokenizer for `build --tokenizer`."""
    from sharder.sources.python import Names
    from sharder.tools.train_tokenizer.train import PATTERNS, train

    if options.out is None or options.vocab_size is None:
        raise UsageError("Give both --vocab-size and --out, as in --vocab-size 32000 --out tok/.")
    done = train(
        Names(sources),
        options,
        Path(options.out).expanduser(),
        units.parse_count(options.vocab_size, "--vocab-size"),
        options.special or (),
        choice(options.pattern, "--pattern", list(PATTERNS)),
        units.parse_size(options.max_bytes, "--max-bytes"),
        units.parse_count(options.seed, "--seed"),
    )
    text = f"{'a sample of ' * done.sampled}{units.size(done.text_bytes)} of text"
    lines = [f"Trained {done.vocab_size:,} tokens on {text}. Use them with --tokenizer {units.quoted(done.folder)}"]
    if done.bytes_per_token:
        gpt2 = f" (GPT-2: {done.gpt2_bytes_per_token:.2f})" if done.gpt2_bytes_per_token else ""
        lines.append(
            f"On {units.size(done.held_out_bytes)} of held-out text: {done.bytes_per_token:.2f} bytes per token{gpt2}."
        )
    else:
        lines.append("There was too little text to hold any out and measure.")
    return "\n".join(lines), vars(done)
