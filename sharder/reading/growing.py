"""A track over a folder that is still being written. Its batches are those of the finished folder."""

from itertools import count, islice

from sharder.folder import layout
from sharder.folder.leases import Needs
from sharder.reading.budget import Supply, is_final, largest_group
from sharder.reading.order import Order
from sharder.reading.stream import Stream
from sharder.reading.track import Settings, Track, TrackState

_MOST_AHEAD = 256  # shards


class FollowingTrack(Track):
    def __init__(self, stream: Stream, settings: Settings, num_tracks: int) -> None:
        self._supply = Supply(stream.folder, stream.manifest, stream.split)
        self._first = 0 if stream.split == "val" else layout.num_val_shards(stream.manifest)
        self._num_ahead = 0
        if stream.manifest.max_disk:
            self._num_ahead = min(
                _MOST_AHEAD, 2 * largest_group(stream.folder, stream.manifest, settings.group_size) + 2
            )
        self._held = range(0)  # positions whose shards are held
        self._announced: range | None = None
        super().__init__(stream, settings, num_tracks)

    def _ordered(self, stream: Stream) -> Order:
        if is_final(stream.manifest, stream.split):
            return super()._ordered(stream)
        return self._settings.order(stream, self._growths, coming=stream.manifest.shard_size)

    def _need(self, position: int) -> tuple[range, range]:
        """The shards that a position needs, and the positions that need the same."""
        group, seq_len = self.order.group(position), self._settings.seq_len
        straddles = int(group.shards.start > 0)
        if straddles and position == group.positions.start:
            first, last = (self.order.shard_at((group.windows.start + at) * seq_len) for at in (0, 1))
            return range(first, last + 1), group.positions[:1]
        return group.shards, group.positions[straddles:]

    def _numbers(self, shards: range) -> tuple[int, ...]:
        return tuple(self._first + shard for shard in shards)

    def _from(self, shard: int) -> tuple[int, ...]:
        """The shards that come next, round the end of the data."""
        total = len(self.stream.shards) if is_final(self.stream.manifest, self.stream.split) else 2**62
        return tuple(dict.fromkeys(self._first + each % total for each in islice(count(shard), self._num_ahead)))

    def _hold(self, shards: range) -> None:
        self._let_go()
        self._supply.hold(self._numbers(shards), self._from(shards.stop))
        self._use(Stream(self.stream.folder, self._supply.manifest, self.stream.split))

    def _let_go(self) -> None:
        self.stream.close()  # Windows cannot delete a mapped file, and elsewhere its space would stay in use
        self._held, self._announced = range(0), None

    def _secure(self, position: int) -> None:
        """Hold a position's shards. If the data turns out to end before them, the position means others."""
        while position not in self._held:
            shards, _ = self._need(position)
            self._hold(shards)
            if (now := self._need(position))[0] == shards:
                self._held = now[1]

    def read(self, positions: range) -> list[bytes]:
        pieces: list[bytes] = []
        while len(pieces) < len(positions):
            self._secure(start := positions[len(pieces)])
            pieces += super().read(range(start, min(positions.stop, self._held.stop)))
        return pieces

    def expect(self, position: int) -> None:
        if position not in self._held and (shards := self._need(position)[0]) != self._announced:
            self._let_go()
            self._supply.announce(Needs(ahead=self._from(shards.start)))
            self._announced = shards
        self._supply.tend()

    def _know(self, num_shards: int) -> None:
        """Wait until that many shards have been recorded, or the data has ended."""
        if len(self.stream.shards) < num_shards and not is_final(self.stream.manifest, self.stream.split):
            self._hold(range(num_shards - 1, num_shards))
            self._let_go()
            self._supply.announce(Needs(ahead=self._from(num_shards - 1)))

    def settle(self, position: int) -> None:
        self._know(self.order.group(position - 1).shards.stop if position else 1)

    def _reopened(self, state: TrackState) -> Stream:
        self._know(1)
        if state.first == self.stream.digest(1):
            self._know(state.shards)
        return super()._reopened(state)

    def _use(self, stream: Stream) -> None:
        self._held = range(0)
        super()._use(stream)
