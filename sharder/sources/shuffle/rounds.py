"""A shuffled source as rounds of chunks. A round holds about 128 MB of text from all over the source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from sharder import threads, units
from sharder.folder.recipe import Round
from sharder.sources.chunks import Chunk, InRound
from sharder.sources.shuffle import pieces as piece_rules
from sharder.sources.shuffle import spread
from sharder.sources.shuffle.pieces import Pieces, Stream, Whole
from sharder.sources.shuffle.spread import Slice, Spread

if TYPE_CHECKING:
    from sharder.sources.file_feed import FileFeed

ROUND_BYTES = 128_000_000
MOST_PIECES = 64  # in a round. Of small files, each is a request
_PARTS_AHEAD = 16
_FEW_STREAMS = 16


@dataclass(frozen=True)
class _Part:
    """Some of a round's chunks, which may still be on their way. The last part of a round has none."""

    round: Round
    read: Callable[[], list[Chunk]] | None


def shuffled_chunks(feed: "FileFeed", first: Round, last: Round | None) -> Iterator[Chunk]:
    """Those of the rounds from the first through the last, each marked with its round."""
    pieces = Pieces(feed)
    parts = _Planner(feed, pieces, first).parts(last)
    held = None  # until it is known whether it is its round's last
    for part in threads.buffered(parts, lambda: _PARTS_AHEAD if pieces.is_remote else 0):
        for chunk in part.read() if part.read else ():
            if held:
                yield replace(held, round=InRound(part.round, is_last=False))
            held = chunk
        if held and part.read is None:
            yield replace(held, round=InRound(part.round, is_last=True))
            held = None


class _Planner:
    """Fills one round after another. Between two, all that it must remember is a `Round`."""

    def __init__(self, feed: "FileFeed", pieces: Pieces, start: Round) -> None:
        sizes = [file.size for file in feed.source.files]
        slices = Spread(sizes, [pieces.can_be_sliced(file) for file in range(len(sizes))], feed.reading.seed)
        prepared = map(pieces.prepare, islice(slices, start.slices_taken, None))
        self._upcoming = threads.buffered(prepared, lambda: spread.FILES_AT_ONCE if pieces.is_remote else 0)
        self._pieces = pieces
        self._source_bytes = max(1, sum(sizes))
        self._slices_taken = start.slices_taken
        self._streams = [pieces.stream(place) for place in start.places()]

    def parts(self, last: Round | None) -> Iterator[_Part]:
        while True:
            this = Round.of(self._slices_taken, [stream.place for stream in self._streams])
            wholes = self._take_slices()
            if not wholes and not self._streams:
                return
            for whole in wholes:
                yield _Part(this, self._pieces.soon(whole.read))
            for stream, num_portions in zip(self._streams, self._share_out(wholes), strict=True):
                for chunk in stream.take(num_portions):
                    yield _Part(this, [chunk].copy)
            yield _Part(this, None)
            if this == last:
                return
            self._streams = [stream for stream in self._streams if not stream.has_ended]

    def _take_slices(self) -> list[Whole]:
        """Until the round is full. The streams among them join those that are open."""
        wholes: list[Whole] = []
        while not self._is_full(wholes) and (prepared := next(self._upcoming, None)):
            self._slices_taken += 1
            for piece in prepared():
                if isinstance(piece, Whole):
                    wholes.append(piece)
                else:
                    self._streams.append(piece)
        return wholes

    def _is_full(self, wholes: list[Whole]) -> bool:
        num_bytes = sum(whole.num_bytes for whole in wholes) + sum(map(self._weight, self._streams))
        return (
            num_bytes >= ROUND_BYTES
            or len(wholes) + len(self._streams) >= MOST_PIECES
            or len(self._streams) >= piece_rules.MOST_STREAMS
        )

    def _weight(self, stream: Stream) -> int:
        """The room that it takes in a round: its share of the source, or more if it is one of very many."""
        share = ROUND_BYTES * stream.num_bytes // self._source_bytes
        return max(1, share, min(stream.num_bytes, ROUND_BYTES // piece_rules.MOST_STREAMS))

    def _share_out(self, wholes: list[Whole]) -> list[int]:
        """How many portions each stream gives: by their weights, they fill what the others have left of the round."""
        weights = [self._weight(stream) for stream in self._streams]
        room = max(sum(weights), ROUND_BYTES - sum(whole.num_bytes for whole in wholes))
        return [max(1, room * weight // sum(weights) // piece_rules.PORTION_BYTES) for weight in weights]


def describe_mixing(feed: "FileFeed") -> str:
    """For the plan."""
    shuffled = f"shuffled with seed {feed.reading.seed}"
    sizes = _sizes_of_what_cannot_be_sliced(feed)
    if 2 * sum(sizes) <= feed.source.size:
        return f"{shuffled}, so that any start is a sample of the whole"
    if len(sizes) >= _FEW_STREAMS:
        return f"{shuffled}, from a spread of {piece_rules.MOST_STREAMS} files or row groups at a time"
    return (
        f"{shuffled}, but mixing is weak. Most of the source is in {units.plural(len(sizes), 'piece')} that can only "
        f"be read from the start, so documents are mixed only within {units.size(ROUND_BYTES)} of text. Parquet with "
        "small row groups, or plain JSON lines, mixes fully"
    )


def _sizes_of_what_cannot_be_sliced(feed: "FileFeed") -> list[int]:
    """By the listing. What only an open file shows, such as huge row groups, is judged by the first."""
    pieces = Pieces(feed)
    if pieces.can_be_sliced(0):
        found = pieces.prepare(Slice(0, range(spread.SLICE_BYTES)))()
        if streams := [piece for piece in found if isinstance(piece, Stream)]:
            return [streams[0].num_bytes] * (feed.source.size // streams[0].num_bytes)
    return [
        file.size
        for number, file in enumerate(feed.source.files)
        if not pieces.can_be_sliced(number) and (pieces.is_compressed(number) or file.size > spread.SLICE_BYTES)
    ]
