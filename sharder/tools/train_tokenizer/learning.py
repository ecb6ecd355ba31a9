"""The parent's side of trainer.py: feed it the sample, wait for its merges, and show how long all that will take."""

import time
from contextlib import closing
from functools import partial
from typing import cast

import psutil

from sharder import progress, threads, units
from sharder.errors import SharderError
from sharder.safe_text import get_logger
from sharder.tools.train_tokenizer import trainer
from sharder.tools.train_tokenizer.sample import TrainingText
from sharder.workers.process import Channel, Child, PeerGoneError
from sharder.workers.resources import num_cpus

log = get_logger(__name__)

_MERGING_COST = 14  # merging a byte of distinct words takes as much CPU as counting that many bytes of text
_ENDING_SECONDS = 2  # for saving and measuring
_SECONDS_BEFORE_ESTIMATING = 2
_BATCHES_AHEAD = 6
_MERGING_BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


def learn(sample: TrainingText, num_tokens: int, pattern: str) -> list[bytes]:
    """The tokens in the order of their ranks."""
    with closing(Child(partial(trainer.serve, num_tokens, pattern, num_cpus()))) as child:
        try:
            clock = _Clock(psutil.Process(child.pid))
            _count(sample, child.channel(), clock)
            return _merge(child.channel(), clock)
        except (PeerGoneError, psutil.NoSuchProcess):
            raise SharderError(f"The trainer stopped ({child.cause_of_death()}). Try a smaller --max-bytes.") from None


class _Clock:
    """The estimate for the whole: on a terminal beside the bar, and otherwise as a line now and then."""

    def __init__(self, trainer: psutil.Process) -> None:
        self.merging_seconds = 0.0  # as expected
        self._trainer = trainer
        self._started = time.monotonic()
        self._next_line_at = 3.0

    def expect_merging(self, distinct_bytes: float, counted_bytes: int) -> None:
        """By how fast the trainer has counted so far."""
        times = self._trainer.cpu_times()
        self.merging_seconds = _MERGING_COST * distinct_bytes * (times.user + times.system) / max(1, counted_bytes)

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def show(self, bar: "progress.Bar", doing: str, seconds_left: float) -> None:
        whole = f"about {units.duration(self.elapsed() + seconds_left + _ENDING_SECONDS)} in all"
        bar.set_postfix_str(whole, refresh=False)
        if self.elapsed() >= self._next_line_at and not progress.has_bars():
            self._next_line_at = max(self.elapsed() + 4, 1.15 * self.elapsed())
            log.info("After %s: %s; %s.", units.duration(self.elapsed()), doing, whole)


def _count(sample: TrainingText, channel: Channel, clock: _Clock) -> None:
    batches = threads.ahead(sample, _BATCHES_AHEAD)
    with progress.bar("counting words", None, "B", smoothing=0.05) as bar, closing(batches):
        for batch in batches:
            channel.send(batch.passages)
            bar.total = max(batch.num_bytes, batch.expected_bytes)
            bar.update(batch.num_bytes - bar.n)
            clock.expect_merging(batch.expected_distinct_bytes, batch.num_bytes)
            if clock.elapsed() > _SECONDS_BEFORE_ESTIMATING:
                seconds_left = clock.elapsed() * (1 / batch.share - 1) + clock.merging_seconds
                clock.show(bar, f"counted the words in {batch.share:.0%} of the source", seconds_left)
        progress.finish(bar, sample.num_bytes)
    if not sample.num_bytes:
        raise SharderError("The source gave no text to train on. Check it, --column, --where and --max-bytes.")
    channel.send(None)


def _merge(channel: Channel, clock: _Clock) -> list[bytes]:
    began = clock.elapsed()
    answer: object = None
    with progress.bar("merging", 100, "", bar_format=_MERGING_BAR, smoothing=0) as bar:

        def show_waiting() -> None:
            if answer is None:
                seconds_left = max(began + clock.merging_seconds - clock.elapsed(), clock.elapsed() - began)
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
