"""Doubts that only several chunks together can raise. A worker raises those of one chunk itself."""

from collections.abc import Iterator

from sharder.doubts import Doubt, refuse
from sharder.sources.chunks import CHUNK_BYTES, TextColumn
from sharder.sources.feed import Feed
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.transforms.tokens import Summary

_TRACE_SHARE = 0.001  # of the text, that a tokenizer may lose
_TRACE_BYTES = 100  # more, so that a stray character in a short file stops nothing
_TRACE_SHARE_OF_A_SAMPLE = 0.02  # however short it is


class Watch:
    """Sees the summaries of one pass over a source, each before its tokens go into a shard."""

    def __init__(self, feed: Feed, tokenizer: Tokenizer) -> None:
        self._files = feed.source.files
        self._allowed = feed.reading.allow
        self._tokenizer = tokenizer
        self._first_uses: dict[TextColumn, int] = {}  # with the file that had it
        self._text_bytes = self._lost_bytes = 0  # of the latest chunks

    def see_sample(self, summaries: list[Summary]) -> None:
        for summary in summaries:
            self.see(summary)
        text_bytes = sum(summary.text_bytes for summary in summaries)
        lost_bytes = sum(summary.lost_bytes for summary in summaries)
        if lost_bytes > _TRACE_SHARE_OF_A_SAMPLE * text_bytes:
            self._refuse_loss(max(summaries, key=lambda summary: summary.lost_bytes), lost_bytes, text_bytes)

    def see(self, summary: Summary) -> None:
        if summary.column and summary.column not in self._first_uses:
            self._first_uses[summary.column] = summary.file
            refuse(self._stray_columns(), self._allowed)
        self._text_bytes += summary.text_bytes
        self._lost_bytes += summary.lost_bytes
        if self._lost_bytes > _TRACE_BYTES + _TRACE_SHARE * self._text_bytes:
            self._refuse_loss(summary, self._lost_bytes, self._text_bytes)
        if self._text_bytes >= CHUNK_BYTES:  # so that a long good start hides no file in another script
            self._text_bytes = self._lost_bytes = 0

    def _stray_columns(self) -> Iterator[Doubt]:
        for column, file in self._first_uses.items():
            others = [other.name for other in self._first_uses if other.name != column.name]
            if column.is_unusual and others:
                yield Doubt(
                    "stray-column",
                    f"{self._files[file].path} would be read from its column {column.name!r}, and other files from "
                    f"{others[0]!r}. If it is a stray file, leave it out with --exclude.",
                )

    def _refuse_loss(self, summary: Summary, lost_bytes: int, text_bytes: int) -> None:
        message = (
            f"The tokenizer {self._tokenizer.name} drops text that it has no token for: {lost_bytes:,} of "
            f"{text_bytes:,} bytes up to {self._files[summary.file].path}, such as {summary.first_lost!r}. Use one "
            "that covers this text, as those of `sharder train-tokenizer` do."
        )
        refuse([Doubt("lost-text", message)], self._allowed)
