"""train-tokenizer from start to end: count words, merge, save, and measure on held-out text."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import psutil
import regex

from sharder import progress, threads, units
from sharder.errors import SharderError, UsageError, missing_extra
from sharder.folder import files
from sharder.folder.lock import locked
from sharder.options import SourceOptions
from sharder.sources.locate import open_for_text
from sharder.tokenizing import loading
from sharder.tokenizing.engine import Engine
from sharder.tokenizing.tokenizer import GPT2_PATTERN, O200K_PATTERN, Tokenizer
from sharder.tools.train_tokenizer import trainer
from sharder.tools.train_tokenizer.sample import Sample
from sharder.tools.train_tokenizer.saving import DELIMITER, tokenizer_files
from sharder.workers.channel import Channel, PeerGoneError
from sharder.workers.process import Child
from sharder.workers.resources import num_cpus

log = logging.getLogger(__name__)

PATTERNS = {"o200k": O200K_PATTERN, "gpt2": GPT2_PATTERN}
_MERGING_COST = 14  # merging a byte of distinct words takes as much CPU as counting that many bytes of text
_ENDING_SECONDS = 2  # for saving and measuring


@dataclass(frozen=True)
class Trained:
    folder: str
    vocab_size: int
    text_bytes: int
    sampled: bool
    held_out_bytes: int
    bytes_per_token: float | None  # on the held-out text
    gpt2_bytes_per_token: float | None


def train(
    source: object,
    options: SourceOptions,
    out: Path,
    vocab_size: int,
    special: Sequence[str],
    pattern: str,
    max_bytes: int,
    seed: int,
) -> Trained:
    if not find_spec("rustbpe"):
        raise missing_extra("train-tokenizer", "rustbpe", "train")
    special, pattern = list(dict.fromkeys([DELIMITER, *special])), PATTERNS[pattern]
    if words := [text for text in special if not text or regex.findall(pattern, text) == [text]]:
        raise UsageError(f"--special {words[0]!r} could be learnt as an ordinary token. Use a form such as <name>.")
    if not 256 + len(special) <= vocab_size <= 2**31:
        raise UsageError(f"--vocab-size must be at least {256 + len(special)}: 256 bytes, and the special tokens.")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if (out / name).exists():
            raise SharderError(f"{out / name} exists and was left alone. Move it away, or choose another --out.")
    with files.explaining_disk_errors(out), locked(out), open_for_text(source, options, out) as feed:
        sample = Sample(feed, max_bytes, pattern, seed)
        tokens = list(dict.fromkeys(_learn(sample, vocab_size - len(special), pattern)))
        if len(tokens) + len(special) < vocab_size:
            raise SharderError(
                f"The {units.size(sample.num_bytes)} of text is too small for {vocab_size:,} tokens: it gives only "
                f"{len(tokens) + len(special):,}. Use a --vocab-size well below that, or more text."
            )
        for name, data in tokenizer_files(tokens, pattern, special).items():
            files.write_whole(out, name, data)
    if sample.too_varied:
        log.warning("The text has so many distinct words that less of it was used, to stay within 2 GB of memory.")
    try:
        gpt2 = _bytes_per_token(loading.load("gpt2"), sample.held_out)
    except SharderError as error:
        log.warning("There is no comparison with GPT-2. %s", error)
        gpt2 = None
    ours, held_out = (
        _bytes_per_token(loading.load(str(out.absolute())), sample.held_out),
        sum(map(len, sample.held_out)),
    )
    return Trained(str(out), vocab_size, sample.num_bytes, sample.thinned, held_out, ours, gpt2)


def _bytes_per_token(tokenizer: Tokenizer, texts: list[bytes]) -> float | None:
    if not texts:
        return None
    num_tokens = len(Engine(tokenizer).encode(texts).ids) - len(texts)  # without the delimiters
    return sum(map(len, texts)) / num_tokens


def _learn(sample: Sample, num_tokens: int, pattern: str) -> list[bytes]:
    with closing(Child(trainer.__name__, str(num_tokens), pattern, str(num_cpus()))) as child:
        try:
            clock = _Clock(psutil.Process(child.pid))
            _count(sample, child.channel, clock)
            return _merge(child.channel, clock)
        except (PeerGoneError, psutil.NoSuchProcess):
            raise SharderError(f"The trainer stopped ({child.cause_of_death()}). Try a smaller --max-bytes.") from None


class _Clock:
    """The estimate for the whole: on a terminal beside the bar, and otherwise as a line now and then."""

    def __init__(self, trainer: psutil.Process) -> None:
        self.trainer, self._started, self._next_line = trainer, time.monotonic(), 3.0
        self.merging = 0.0  # the seconds that it is expected to take

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def show(self, bar: "progress.Bar", doing: str, seconds_left: float) -> None:
        whole = f"about {units.duration(self.elapsed() + seconds_left + _ENDING_SECONDS)} in all"
        bar.set_postfix_str(whole, refresh=False)
        if self.elapsed() >= self._next_line and not progress.has_bars():
            self._next_line = max(self.elapsed() + 4, 1.15 * self.elapsed())
            log.info("After %s: %s; %s.", units.duration(self.elapsed()), doing, whole)


def _count(sample: Sample, channel: Channel, clock: _Clock) -> None:
    # The figures travel with their batch, since the sample is read ahead.
    batches = (
        (batch, sample.share, sample.num_bytes, sample.expected_bytes, sample.expected_distinct_bytes)
        for batch in sample
    )
    with progress.bar("counting words", None, "B", smoothing=0.05) as bar, closing(threads.ahead(batches, 6)) as ready:
        for batch, share, num_bytes, expected_bytes, distinct_bytes in ready:
            channel.send(batch)
            bar.total = max(num_bytes, expected_bytes)
            bar.update(num_bytes - bar.n)
            clock.merging = _MERGING_COST * distinct_bytes * sum(clock.trainer.cpu_times()[:2]) / max(1, num_bytes)
            if clock.elapsed() > 2:
                counting = clock.elapsed() * (1 / share - 1)
                clock.show(bar, f"counted the words in {share:.0%} of the source", counting + clock.merging)
        progress.finish(bar, sample.num_bytes)
    if not sample.num_bytes:
        raise SharderError("The source gave no text to train on. Check it, --column, --where and --max-bytes.")
    channel.send(None)


def _merge(channel: Channel, clock: _Clock) -> list[bytes]:
    began = clock.elapsed()
    answer: object = None
    with progress.bar(
        "merging", 100, "", bar_format="{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]", smoothing=0
    ) as bar:

        def show_waiting() -> None:
            if answer is None:
                seconds_left = max(began + clock.merging - clock.elapsed(), clock.elapsed() - began)
                clock.show(bar, "counting pairs", seconds_left)
            bar.refresh()

        while True:
            answer = threads.result(threads.start(channel.receive), show_waiting)
            if not isinstance(answer, int):
                progress.finish(bar, 100)
                return cast(list[bytes], answer)
            done = 0.2 + 0.8 * (answer / 100) ** 0.25  # the first merges touch the most words
            clock.show(bar, f"made {answer}% of the merges", (clock.elapsed() - began) * (1 / done - 1))
            bar.update(100 * done - bar.n)
