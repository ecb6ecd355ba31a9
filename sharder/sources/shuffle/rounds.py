"""A shuffled source as rounds of chunks. A round holds about 128 MB of text from all over the source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from sharder import threads, units
from sharder.folder.recipe import Cursor, Round
from sharder.sources.chunks import Chunk, InRound
from sharder.sources.file_feed import FileFeed
from sharder.sources.shuffle import pieces as piece_rules
from sharder.sources.shuffle import spread
from sharder.sources.shuffle.pieces import FileStream, PieceOpener, Whole, begin_if_remote
from sharder.sources.shuffle.spread import Slice, Spread

ROUND_BYTES = 128_000_000
MOST_PIECES = 64  # in a round. Of small files, each is a request
_STEPS_AHEAD = 16
_FILES_TO_PROBE = 3
_FEW_STREAMS = 16


@dataclass(frozen=True)
class _Step:
    """Some of a round's chunks, which may still be on their way."""

    round: Round
    read: Callable[[], list[Chunk]] | None  # None at the round's end


class ShuffledFeed(FileFeed):
    """A source's files in the order of --shuffle."""

    def chunks(self, start: Cursor, stop: Cursor | None = None) -> Iterator[Chunk]:
        """Those of the rounds from the one of `start` through the one of `stop`, each marked with its round."""
        steps = _Planner(self, start.round or Round()).steps(stop.round if stop else None)
        held = None  # until it is known whether it is its round's last
        for step in threads.buffered(steps, lambda: _STEPS_AHEAD if self.is_remote else 0):
            if step.read:
                for chunk in step.read():
                    if held:
                        yield replace(held, round=InRound(step.round, is_last=False))
                    held = chunk
            elif held:
                yield replace(held, round=InRound(step.round, is_last=True))
                held = None

    def describe_order(self) -> str:
        shuffled = f"shuffled with seed {self.reading.seed}"
        num_streams, share = _reckon_streams(self)
        if share < 0.1:
            return f"{shuffled}, so that any start is a sample of the whole"
        if num_streams >= _FEW_STREAMS:
            return f"{shuffled}, from a spread of {piece_rules.MOST_STREAMS} files or row groups at a time"
        return (
            f"{shuffled}, but mixing is weak beyond {units.size(ROUND_BYTES)} of text: about {share:.0%} of the "
            f"source is in {units.plural(num_streams, 'piece')} that can only be read from the start. Parquet with "
            "small row groups, or plain JSON lines, mixes fully"
        )


class _Planner:
    """Fills one round after another. Between two, all that it must remember is a `Round`."""

    def __init__(self, feed: FileFeed, start: Round) -> None:
        pieces = PieceOpener(feed)
        sizes = [file.size for file in feed.source.files]
        slices = Spread(sizes, [pieces.can_be_sliced(file) for file in range(len(sizes))], feed.reading.seed)
        prepared = map(pieces.prepare, islice(slices, start.slices_taken, None))
        self._upcoming = threads.buffered(prepared, lambda: spread.FILES_AT_ONCE if feed.is_remote else 0)
        self._feed = feed
        self._text_bytes = max(1, sum(map(pieces.likely_text_bytes, range(len(sizes)))))
        self._slices_taken = start.slices_taken
        self._streams = [pieces.open_stream(place) for place in start.places()]

    def steps(self, last: Round | None) -> Iterator[_Step]:
        while True:
            this = Round.of(self._slices_taken, [stream.place for stream in self._streams])
            wholes = self._take_slices()
            if not wholes and not self._streams:
                return
            for whole in wholes:
                yield _Step(this, begin_if_remote(self._feed, whole.read))
            for stream, num_portions in zip(self._streams, self._share_out(wholes), strict=True):
                for chunk in stream.take(num_portions):
                    yield _Step(this, partial(list, [chunk]))
            yield _Step(this, None)
            if this == last:
                return
            self._streams = [stream for stream in self._streams if not stream.has_ended]

    def _take_slices(self) -> list[Whole]:
        """Until the round is full. The streams among them join those that are open."""
        wholes: list[Whole] = []
        while not self._is_full(wholes) and (prepared := next(self._upcoming, None)):
            self._slices_taken += 1
            match prepared():
                case Whole() as whole:
                    wholes.append(whole)
                case FileStream() as stream:
                    self._streams.append(stream)
        return wholes

    def _is_full(self, wholes: list[Whole]) -> bool:
        num_bytes = sum(whole.text_bytes for whole in wholes) + sum(map(self._weight, self._streams))
        return (
            num_bytes >= ROUND_BYTES
            or len(wholes) + len(self._streams) >= MOST_PIECES
            or len(self._streams) >= piece_rules.MOST_STREAMS
        )

    def _weight(self, stream: FileStream) -> int:
        """The room that it takes in a round: its share of the source, or more if it is one of very many."""
        share = ROUND_BYTES * stream.text_bytes // self._text_bytes
        return max(1, share, min(stream.text_bytes, ROUND_BYTES // piece_rules.MOST_STREAMS))

    def _share_out(self, wholes: list[Whole]) -> list[int]:
        """How many portions each stream gives: by their weights, they fill what the others have left of the round."""
        weights = [self._weight(stream) for stream in self._streams]
        room = max(sum(weights), ROUND_BYTES - sum(whole.text_bytes for whole in wholes))
        return [max(1, room * weight // sum(weights) // piece_rules.PORTION_BYTES) for weight in weights]


def _reckon_streams(feed: FileFeed) -> tuple[int, float]:
    """About how many the source has, and their share of its text.

    What only an open file shows, such as an array or huge row groups, is judged by the largest few.
    """
    pieces = PieceOpener(feed)
    sizes = {file: pieces.likely_text_bytes(file) for file in range(len(feed.source.files))}
    sliced = sorted((file for file in sizes if pieces.can_be_sliced(file)), key=sizes.__getitem__, reverse=True)
    unsliced = [file for file in sizes if not pieces.can_be_sliced(file)]
    streams = [file for file in unsliced if pieces.is_compressed(file) or sizes[file] > spread.SLICE_BYTES]
    num_streams, stream_bytes = float(len(streams)), float(sum(sizes[file] for file in streams))
    probes = {file: pieces.prepare(Slice(file, range(spread.SLICE_BYTES))) for file in sliced[:_FILES_TO_PROBE]}
    for file, prepared in probes.items():
        if isinstance(piece := prepared(), FileStream):
            stands_for = sum(sizes[each] for each in sliced) / sum(sizes[each] for each in probes)
            num_streams += stands_for * max(1, sizes[file] // piece.text_bytes)
            stream_bytes += stands_for * sizes[file]
    return round(num_streams), stream_bytes / max(1, sum(sizes.values()))
