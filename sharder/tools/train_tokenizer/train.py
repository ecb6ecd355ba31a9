"""train-tokenizer from start to end: count words, merge, save, and measure on held-out text."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import regex

from sharder import transforms, units
from sharder.errors import SharderError, UsageError, missing_extra
from sharder.folder import files
from sharder.folder.lock import locked
from sharder.options import SourceOptions
from sharder.safe_text import get_logger
from sharder.sources.locate import open_for_text
from sharder.sources.settings import parse_reading
from sharder.tokenizing import loading
from sharder.tokenizing.engine import Engine
from sharder.tokenizing.tokenizer import END_OF_TEXT, GPT2_PATTERN, O200K_PATTERN, Tokenizer
from sharder.tools.train_tokenizer.learning import learn
from sharder.tools.train_tokenizer.sample import TrainingText
from sharder.tools.train_tokenizer.saving import FILE_NAMES, tokenizer_files

log = get_logger(__name__)

PATTERNS = {"o200k": O200K_PATTERN, "gpt2": GPT2_PATTERN}


@dataclass(frozen=True)
class Wanted:
    """The tokenizer that is asked for."""

    vocab_size: int
    special: tuple[str, ...]  # besides the delimiter
    pattern: str  # the regular expression
    max_bytes: int
    seed: int


@dataclass(frozen=True)
class Trained:
    """The fields are keys of `train-tokenizer --json`."""

    folder: str
    vocab_size: int
    text_bytes: int
    sampled: bool
    held_out_bytes: int
    bytes_per_token: float | None  # on the held-out text
    gpt2_bytes_per_token: float | None


def train(source: object, options: SourceOptions, out: Path, wanted: Wanted) -> Trained:
    special = list(dict.fromkeys([END_OF_TEXT, *wanted.special]))
    _check_can_train(out, wanted, special)
    reading, steps = transforms.for_text(options, parse_reading(options))
    with (
        files.explaining_disk_errors(out),
        locked(out),
        open_for_text(source, options, reading, out, takes_code=True) as feed,
    ):
        sample = TrainingText(feed, steps, wanted.max_bytes, wanted.pattern, wanted.seed)
        tokens = list(dict.fromkeys(learn(sample, wanted.vocab_size - len(special), wanted.pattern)))
        if len(tokens) + len(special) < wanted.vocab_size:
            raise SharderError(
                f"The {units.size(sample.num_bytes)} of text is too small for {wanted.vocab_size:,} tokens: it gives "
                f"only {len(tokens) + len(special):,}. Use a --vocab-size well below that, or more text."
            )
        for name, data in tokenizer_files(tokens, wanted.pattern, special).items():
            files.write_whole(out, name, data)
    if sample.is_too_varied:
        log.warning("The text has so many distinct words that less of it was used, to stay within 2 GB of memory.")
    return Trained(
        folder=str(out),
        vocab_size=wanted.vocab_size,
        text_bytes=sample.num_bytes,
        sampled=sample.is_thinned,
        held_out_bytes=sum(map(len, sample.held_out)),
        bytes_per_token=_bytes_per_token(loading.load(str(out.absolute())), sample.held_out),
        gpt2_bytes_per_token=_gpt2_bytes_per_token(sample.held_out),
    )


def _check_can_train(out: Path, wanted: Wanted, special: list[str]) -> None:
    if not find_spec("rustbpe"):
        raise missing_extra("train-tokenizer", "rustbpe", "train")
    for text in special:
        if not text or regex.findall(wanted.pattern, text) == [text]:
            raise UsageError(f"--special {text!r} could be learnt as an ordinary token. Use a form such as <name>.")
    if not 256 + len(special) <= wanted.vocab_size <= 2**31:
        raise UsageError(f"--vocab-size must be at least {256 + len(special)}: 256 bytes, and the special tokens.")
    for name in FILE_NAMES:
        if (out / name).exists():
            raise SharderError(f"{out / name} exists and was left alone. Move it away, or choose another --out.")


def _gpt2_bytes_per_token(texts: list[bytes]) -> float | None:
    try:
        return _bytes_per_token(loading.load("gpt2"), texts)
    except SharderError as error:
        log.warning("There is no comparison with GPT-2. %s", error)
        return None


def _bytes_per_token(tokenizer: Tokenizer, texts: list[bytes]) -> float | None:
    if not texts:
        return None
    num_tokens = len(Engine(tokenizer).encode(texts).ids) - len(texts)  # without the delimiters
    return sum(map(len, texts)) / num_tokens
