"""One folder's part in a loader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from sharder.cache.choosing import choose_limit, open_passive_supply, open_supply
from sharder.cache.supply import Supply
from sharder.errors import UsageError
from sharder.reading.cold_pages import ColdPages
from sharder.reading.documents import check_indexed
from sharder.reading.groups import Boundaries, Growth
from sharder.reading.order import Order, Settings, ShuffleSpan
from sharder.reading.packed_rows import PackedRows
from sharder.reading.state import ReaderState
from sharder.reading.stream import Stream, TokenArray, open_file_limit, open_stream
from sharder.safe_text import get_logger

log = get_logger(__name__)

_NO_STRETCH = ShuffleSpan(0, range(0), range(0), ())
_PREPARED_BY = 0.75  # the share of a hand after which all of the next should be packed

RowPieces = Sequence[Sequence[int]]  # of one row, each a first token and a number of inputs. A window is one piece

# What a track's limit rests on: what this rank has found in the folder; what all ranks are known to have, from a state
# or by agreement; or just the shards that an unfinished build has made so far, which only a state makes fit to serve.
Basis = Literal["found", "shared", "cut short"]


@dataclass(frozen=True)
class ReaderSpec:
    """What a track reads, and how."""

    folder: Path
    split: str
    settings: Settings
    num_tracks: int  # in the loader, which share its open files
    verify: bool = True
    is_passive: bool = False  # whether it only looks at what is recorded, as `show` does

    def open_stream(self) -> Stream:
        follows_build = self.settings.group_size is not None
        stream = open_stream(self.folder, self.split, follows_build, self.verify)
        stream.files.max_maps = max(2, open_file_limit() // self.num_tracks)
        stream.files.random_access = self.settings.group_size is None
        if self.settings.pack:
            check_indexed(stream)
        return stream

    def open_supply(self, stream: Stream, limit: int | None) -> Supply:
        stream.files.keep_to(limit)
        if not self.is_passive:
            return open_supply(stream.files, limit, self.settings.group_size)
        recorded = open_passive_supply(stream.files, limit)
        if self.settings.group_size is None and not recorded.has_ended:
            raise UsageError(f"A loader of {stream.folder} has had --shuffle-group or --no-shuffle. Give the same.")
        return recorded

    def order(self, stream: Stream, num_shards: int | None, growths: tuple[Growth, ...]) -> Order:
        boundaries = Boundaries(stream.starts, stream.manifest.shard_size, self.settings.seq_len)
        return Order(self.settings, boundaries, num_shards, growths)


class _Foreseen(NamedTuple):
    """The rows that are read next, whose pages the system has been asked for."""

    positions: range
    stretch: ShuffleSpan
    pieces: RowPieces


class FolderReader:
    """Reads the rows at any positions of one split: its order says which, and its supply has the shards.

    Positions count this folder's rows alone, also in a mix. The loader keeps the position, and a track never moves.
    """

    def __init__(
        self, spec: ReaderSpec, stream: Stream, limit: int | None, basis: Basis, growths: tuple[Growth, ...] = ()
    ) -> None:
        if basis == "cut short" and stream.num_tokens <= spec.settings.seq_len:
            raise stream.unfinished_error()
        self.stream = stream
        self.basis = basis
        self.supply = spec.open_supply(stream, limit)
        self.spec = spec
        self.limit = limit
        self._growths = growths
        self._packed_rows = PackedRows(stream, self.supply, spec.settings) if spec.settings.pack else None
        self._has_noted_repeats = False
        self._cold_pages = ColdPages(stream)
        self._foreseen: _Foreseen | None = None
        self._make_order()
        if basis != "cut short" and not spec.is_passive:  # last, since any other error comes at once
            stream.files.check_hashes(with_indexes=spec.settings.pack)

    def _make_order(self) -> None:
        self._order_has_end = self.supply.has_ended
        if self._order_has_end:
            self.stream.check_long_enough(self.spec.settings.seq_len)
        num_shards = len(self.stream.shards) if self._order_has_end else None
        self._order = self.spec.order(self.stream, num_shards, self._growths)
        self._stretch = _NO_STRETCH  # the one that was read last
        self._upcoming: ShuffleSpan | None = None  # in a packed run, the next hand, once it is certain

    def _wait_for_records(self, shards: range) -> None:
        """Afterwards the order is final as far as those shards, or as a whole."""
        self.supply.wait_for_records(shards)
        if self.supply.has_ended and not self._order_has_end:
            self._make_order()

    def wait_for_length(self, num_shards: int) -> None:
        self._wait_for_records(range(num_shards - 1, num_shards))

    def _final_span_at(self, position: int) -> ShuffleSpan:
        """Until they are recorded, shards are taken to be full. They may be shorter, or the data end sooner."""
        while True:
            stretch = self._order.span_at(position)
            self._wait_for_records(stretch.shards)
            if self._order.span_at(position) == stretch:
                return stretch

    def _final_length(self, needed: Callable[[], int]) -> int:
        """The same for a number of shards that the order gives."""
        while True:
            num_shards = needed()
            self.wait_for_length(num_shards)
            if needed() == num_shards:
                return num_shards

    def rows(self, positions: range) -> Iterator[tuple[ShuffleSpan, Sequence[RowPieces]]]:
        """Where the rows at those positions are, a stretch at a time."""
        seq_len = self.spec.settings.seq_len
        while positions:
            if positions.start not in self._stretch.positions:
                self._stretch = self._final_span_at(positions.start)
                self._upcoming = None
            windows = self._order.windows(self._stretch, positions[: self._stretch.positions.stop - positions.start])
            if self._packed_rows:
                yield self._stretch, self._packed_rows.rows(self._stretch, windows)
            else:
                yield self._stretch, [((window * seq_len, seq_len),) for window in windows]
            positions = positions[len(windows) :]

    def _pieces(self, positions: range) -> Iterator[tuple[ShuffleSpan, RowPieces]]:
        """Of all those rows, a stretch at a time."""
        foreseen = self._foreseen
        if foreseen and foreseen.positions == positions and foreseen.stretch is self._stretch:
            return iter([(foreseen.stretch, foreseen.pieces)])
        return ((stretch, list(chain.from_iterable(rows))) for stretch, rows in self.rows(positions))

    def read(self, positions: range) -> tuple[TokenArray, TokenArray]:
        """The inputs and the targets of the rows at those positions."""
        pieces: list[bytes] = []
        for stretch, wanted in self._pieces(positions):
            pieces += self.supply.while_holding(stretch.shards, partial(self.stream.read_each, wanted))
        dtype = self.stream.dtype
        if len(pieces) == len(positions):  # every row is one piece, so x and y can share their tokens
            windows = np.frombuffer(b"".join(pieces), dtype).reshape(len(positions), -1)
            return windows[:, :-1], windows[:, 1:]
        x = np.frombuffer(b"".join([piece[: -dtype.itemsize] for piece in pieces]), dtype)
        y = np.frombuffer(b"".join([piece[dtype.itemsize :] for piece in pieces]), dtype)
        return x.reshape(len(positions), -1), y.reshape(len(positions), -1)

    def num_tokens_up_to(self, most: int) -> int:
        """That many, unless the split ends sooner."""
        while self.stream.num_tokens < most and not self.supply.has_ended:
            self.wait_for_length(len(self.stream.shards) + 1)
        return min(most, self.stream.num_tokens)

    def read_tokens(self, tokens: range) -> TokenArray:
        """A shard at a time, so that the smallest budget is enough."""
        parts = []
        for at, part in self.stream.by_shard(tokens):
            read = partial(self.stream.read, part.start, part.stop)
            parts.append(self.supply.while_holding(range(at, at + 1), read))
        return np.concatenate(parts)

    def expect(self, positions: range) -> None:
        """This rank reads those next. If there are none, it reads next where they begin."""
        position = positions.start
        if position not in self._stretch.positions:
            self.supply.expect(self._order.span_at(position).shards)
            return
        self.supply.expect(self._stretch.shards)
        is_within_stretch = positions and positions[-1] in self._stretch.positions
        if self.spec.settings.shuffle and self._cold_pages.are_likely() and is_within_stretch:
            ((stretch, pieces),) = self._pieces(positions)
            self._foreseen = _Foreseen(positions, stretch, pieces)
            self._cold_pages.ask_for(pieces)
        if self._packed_rows:
            share_served = (position - self._stretch.positions.start) / len(self._stretch.positions)
            if upcoming := self._next_hand():
                self._packed_rows.prepare(upcoming, share_served / _PREPARED_BY)

    def _next_hand(self) -> ShuffleSpan | None:
        """None until its shards are recorded."""
        if self._upcoming is None:
            position = self._stretch.positions.stop + 1  # past the single row that begins a group
            shards = self._order.span_at(position).shards
            if self.supply.has_records(shards):
                self._wait_for_records(shards)  # it returns at once, with the order made final
                final = self._order.span_at(position)
                self._upcoming = final if self.supply.has_records(final.shards) else None
        return self._upcoming

    def warn_once_of_repeats(self) -> None:
        if self._stretch.epoch and not self._has_noted_repeats:
            self._has_noted_repeats = True
            log.warning(
                "All %s %s tokens of %s have been served; from here on they repeat (epoch %d).",
                f"{self.stream.num_tokens:,}",
                self.stream.split,
                self.stream.folder,
                self._stretch.epoch,
            )

    def epoch_at(self, position: int) -> int:
        self._final_length(lambda: self._order.span_at(position).shards.stop)
        return self._order.span_at(position).epoch

    def passes_at(self, position: int) -> float:
        """The epochs before that position, as a fraction. While the split's end is not known, by its likely length."""
        if position == 0:
            return 0.0
        self.epoch_at(position - 1)  # which makes the order final that far
        group = self._order.groups.group_at(position - 1)
        num_served = group.windows.start + position - group.positions.start
        num_tokens = self.stream.num_tokens if self._order_has_end else self.stream.likely_tokens(self.limit)
        return group.epoch + num_served / ((num_tokens - 1) // self.spec.settings.seq_len)

    def set_growths(self, growths: tuple[Growth, ...]) -> None:
        if growths != self._growths:
            self._growths = growths
            self._make_order()

    def state_at(self, position: int) -> ReaderState:
        num_shards = self._final_length(lambda: self._order.groups.num_shards_relied_on(position))
        return ReaderState(self.stream.digest(1), num_shards, self.stream.digest(num_shards), self._growths)

    def __reduce__(self) -> tuple[object, ...]:
        num_shards = len(self.stream.shards)
        return _reopen, (self.spec, self.limit, self.basis, self._growths, num_shards, self.stream.digest(num_shards))


def open_track(spec: ReaderSpec) -> FolderReader:
    return as_found(spec, spec.open_stream())


def as_found(spec: ReaderSpec, stream: Stream) -> FolderReader:
    limit = choose_limit(stream.files, spec.settings.group_size)
    return FolderReader(
        spec, stream, limit, "cut short" if stream.is_unfinished and limit == len(stream.shards) else "found"
    )


def _reopen(
    spec: ReaderSpec, limit: int | None, basis: Basis, growths: tuple[Growth, ...], num_shards: int, digest: str
) -> FolderReader:
    stream = spec.open_stream()
    stream.check_digest(num_shards, digest)
    return FolderReader(spec, stream, limit, basis, growths)
