"""Putting a track on its folder as that is now: from a saved state, as other ranks have it, or after a build."""

import json

from sharder.errors import SharderError, UsageError
from sharder.reading import ranks
from sharder.reading.folder_reader import FolderReader, as_found, open_track
from sharder.reading.groups import Growth
from sharder.reading.state import ReaderState
from sharder.reading.stream import Stream
from sharder.safe_text import get_logger

log = get_logger(__name__)


def restored(track: FolderReader, state: ReaderState, position: int) -> FolderReader:
    """A track that goes on from a state, in the folder as it is now."""
    stream = track.spec.open_stream()
    group_size = track.spec.settings.group_size
    if group_size is not None or (position == 0 and stream.is_unfinished):
        found = as_found(track.spec, stream)
        _take_up(found, state, position)
        return found
    _check_same_data(stream, state)
    if len(stream.shards) > state.shards:
        log.warning(
            "%s now has %d %s shards. This run keeps to the %d that it began with; shuffle_group lets a run go on "
            "into new ones.",
            stream.folder,
            len(stream.shards),
            stream.split,
            state.shards,
        )
    return FolderReader(track.spec, stream, state.shards, "shared")


def without_state(track: FolderReader) -> FolderReader:
    """Return a track that serves what a new loader would serve, even if a state has limited it to the first shards."""
    if track.spec.settings.group_size is None and track.limit != len(track.stream.manifest.numbers(track.spec.split)):
        return open_track(track.spec)
    track.set_growths(())
    return track


def _take_up(track: FolderReader, state: ReaderState, position: int) -> None:
    track.wait_for_length(1)
    if state.first == track.stream.digest(1):  # else it is not worth reading the source that far
        track.wait_for_length(state.shards)
    _check_same_data(track.stream, state)
    growths = state.growths
    if _has_relied_on_an_end(track, state, position):
        track.wait_for_length(state.shards + 1)
        if len(track.stream.shards) > state.shards:
            growths += (Growth(position, state.shards),)
    track.set_growths(growths)


def _has_relied_on_an_end(track: FolderReader, state: ReaderState, position: int) -> bool:
    """Whether the order before that position would have been another, had the split gone on.

    With groups of two and five shards, it has once shard 4 is begun: that was shuffled alone, and not with shard 5.
    """
    if position == 0 or track.spec.settings.group_size is None:
        return False
    first_length = state.growths[0].shards if state.growths else state.shards
    if track.stream.starts[first_length] <= track.spec.settings.seq_len:
        raise UsageError("This is no loader state: its shards hold no window. Pass what state_dict() returned.")
    ended = track.spec.order(track.stream, state.shards, state.growths)
    endless = track.spec.order(track.stream, None, state.growths)
    return ended.groups.group_at(position - 1) != endless.groups.group_at(position - 1)


def agreed_with_other_ranks(track: FolderReader, position: int) -> FolderReader:
    """Ranks that open a growing folder at different moments find different limits. They all take the first's."""
    track.wait_for_length(1)
    # Two folders that were built from one source can share their first shard, so that shard alone names no folder.
    folder_name = ranks.agree_on_folder_name(track.spec.folder, track.stream.digest(1))
    subject = f"{folder_name} {track.stream.digest(1)} {track.spec.split} {track.spec.settings} {position}"
    limit = json.loads(ranks.agree(subject, json.dumps(track.limit)))
    if limit == track.limit:
        track.basis = "shared"
        return track
    stream = track.spec.open_stream()
    if limit is not None and len(stream.shards) < limit and track.spec.settings.group_size is None:
        raise SharderError(
            f"Another rank shuffles {limit} {stream.split} shards, and {stream.folder} has only "
            f"{len(stream.shards)} here, so their windows would overlap. Build the rest first."
        )
    if limit is not None and len(stream.shards) > limit:
        log.warning("This job first found only %d shards in %s, so all its ranks keep to those.", limit, stream.folder)
    return _succeeded_by(track, FolderReader(track.spec, stream, limit, "shared"), position)


def as_it_is_now(track: FolderReader, position: int) -> FolderReader:
    """With the limit that the folder gives now, if that has changed since it was opened."""
    ledger = track.stream.ledger
    ledger.refresh()
    is_same = ledger.is_finished and len(ledger.manifest.numbers(track.spec.split)) == track.limit
    if is_same and track.basis == "found":
        return track
    return _succeeded_by(track, open_track(track.spec), position)


def _succeeded_by(track: FolderReader, successor: FolderReader, position: int) -> FolderReader:
    if track.spec.settings.group_size is not None and position:
        _take_up(successor, track.state_at(position), position)
    return successor


def _check_same_data(stream: Stream, state: ReaderState) -> None:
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
