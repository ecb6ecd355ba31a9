"""One folder's part in a loader: its stream, its order, and what a saved state must remember of them."""

import logging
import os
from dataclasses import dataclass

from sharder.errors import SharderError
from sharder.reading.order import Growth, Order
from sharder.reading.shards import check_long_enough, open_stream, whole_number
from sharder.reading.stream import Stream, open_file_limit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    seq_len: int
    seed: int
    shuffle: bool
    shuffle_group: int | None

    @classmethod
    def checked(cls, split: str, seq_len: int, seed: int, shuffle: bool | None, group: int | None) -> "Settings":
        shuffle = split == "train" if shuffle is None else shuffle
        group = whole_number(group, "shuffle_group", 1) if shuffle and group is not None else None
        return cls(whole_number(seq_len, "seq_len", 1), whole_number(seed, "seed", 0), bool(shuffle), group)

    @property
    def group_size(self) -> int | None:
        return self.shuffle_group if self.shuffle else 1

    def order(self, stream: Stream, growths: tuple[Growth, ...] = (), coming: int | None = None) -> Order:
        return Order(stream.starts, self.seq_len, self.seed if self.shuffle else None, self.group_size, growths, coming)


@dataclass(frozen=True)
class TrackState:
    weight: int
    first: str  # a digest of the first shard
    shards: int  # how many the order has depended on so far
    digest: str  # of those
    growths: tuple[Growth, ...]


def open_track(path: str | os.PathLike[str], split: str, settings: Settings, num_tracks: int) -> "Track":
    stream = open_stream(path, split)
    manifest, evicted = stream.manifest, [at for at, shard in enumerate(stream.shards) if shard.evicted]
    if manifest.recipe and (manifest.max_disk or evicted or manifest.status == "building"):
        from sharder.folder.lock import has_writer
        from sharder.reading.growing import FollowingTrack

        if manifest.max_disk and stream.split == "train":
            return FollowingTrack(stream, settings, num_tracks)
        if not manifest.max_disk and settings.group_size and has_writer(stream.folder):
            return FollowingTrack(stream, settings, num_tracks)
        stream = open_stream(path, split)  # the build may have just ended
        if evicted and stream.shards[evicted[0]].evicted:
            raise stream.absence(evicted[0], stream.folder / stream.shards[evicted[0]].file)
        if stream.manifest.status == "building" and stream.split == "train":
            log.warning(
                "The build of %s has not finished, so this loader keeps to the %d shards that it has now. With "
                "shuffle_group, a loader follows a running build.",
                *(stream.folder, len(stream.shards)),
            )
    return Track(stream, settings, num_tracks)


class Track:
    def __init__(self, stream: Stream, settings: Settings, num_tracks: int) -> None:
        self._settings, self._num_tracks = settings, num_tracks
        self._growths: tuple[Growth, ...] = ()
        self._repeats = False
        self._use(stream)

    def _use(self, stream: Stream) -> None:
        stream.max_maps = max(2, open_file_limit() // self._num_tracks)
        stream.random_access = self._settings.group_size is None
        self.stream, self.order = stream, self._ordered(stream)

    def _ordered(self, stream: Stream) -> Order:
        check_long_enough(stream, self._settings.seq_len)
        return self._settings.order(stream, self._growths)

    def expect(self, position: int) -> None:
        """This rank reads there next. Only a folder that is still being written cares."""

    def settle(self, position: int) -> None:
        """Make sure of the order before that position. Likewise."""

    def _reopened(self, state: TrackState) -> Stream:
        return open_stream(self.stream.folder, self.stream.split)

    def read(self, positions: range) -> list[bytes]:
        seq_len, pieces = self._settings.seq_len, []
        for _, windows in self.order.run(positions):
            pieces += self.stream.read_each([window * seq_len for window in windows], seq_len + 1)
        return pieces

    def served(self, position: int) -> None:
        """All ranks together have now had that many windows."""
        if not self._repeats and position and (epoch := self.order.group(position - 1).epoch):
            self._repeats = True
            log.warning(
                "All %s %s tokens of %s have been served; from here on they repeat (epoch %d).",
                *(f"{self.stream.num_tokens:,}", self.stream.split, self.stream.folder, epoch),
            )

    def state(self, position: int, weight: int) -> TrackState:
        self.settle(position)
        num_shards = len(self.stream.shards)
        if self._settings.group_size and not position:
            num_shards = 1
        elif self._settings.group_size and not (group := self.order.group(position - 1)).epoch:
            num_shards = min(num_shards, group.shards.stop)
        return TrackState(weight, self.stream.digest(1), num_shards, self.stream.digest(num_shards), self._growths)

    def check(self, state: TrackState) -> Stream:
        """The stream that a state goes on in. This changes nothing yet."""
        stream = self._reopened(state)
        if state.first == stream.digest(1) and len(stream.shards) < state.shards:
            raise SharderError(
                f"The state was saved with {state.shards} {stream.split} shards, and {stream.folder} has only "
                f"{len(stream.shards)}. Build the rest first."
            )
        if state.digest != stream.digest(state.shards):
            raise SharderError(
                f"The state is for other data than the {stream.split} split of {stream.folder}: the shards' hashes "
                "differ. Point the loader at the folder and split that it was saved from."
            )
        return stream

    def restore(self, state: TrackState, position: int, stream: Stream) -> None:
        self._growths, group_size = state.growths, self._settings.group_size
        if len(stream.shards) > state.shards:
            begun = Stream(stream.folder, stream.manifest, stream.split, state.shards)
            if group_size is None:
                log.warning(
                    "%s now has %d %s shards. This run keeps to the %d that it began with; shuffle_group lets a run go "
                    "on into new ones.",
                    *(stream.folder, len(stream.shards), stream.split, state.shards),
                )
                stream = begun
            elif (
                position
                and state.shards not in [growth.shards for growth in self._growths]
                and (state.shards % group_size or self._settings.order(begun, self._growths).group(position - 1).epoch)
            ):  # the order so far has depended on where the data ended
                self._growths += (Growth(position, state.shards),)
        self._use(stream)

    def reset(self) -> None:
        if self._growths:
            self._growths = ()
            self._use(self.stream)
