"""A loader's folders as one sequence of rows: the schedule says whose turn it is, and that folder's track serves it."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from sharder.errors import SharderError, UsageError
from sharder.paths import parse_path, quoted, refuse_repeats
from sharder.reading import reopening
from sharder.reading.folder_reader import FolderReader, ReaderSpec, open_track
from sharder.reading.order import Settings
from sharder.reading.schedule import Phase, Schedule, whole_weights
from sharder.reading.state import State
from sharder.reading.stream import Stream, TokenArray
from sharder.units import plural, some

FolderName = str | Path  # as the caller wrote it
Weights = Mapping[str, float] | Mapping[Path, float]

ANOTHER_SEQ_LEN = (
    "To change the context during a run, open the loader at the longest seq_len from the start, and reshape its rows "
    "while it is shorter: x, y = x.reshape(-1, short), y.reshape(-1, short). See docs/reading.md."
)


class Mix:
    """One folder, or several with their weights. Like a track, it has no position of its own."""

    def __init__(
        self,
        path: str | os.PathLike[str] | Weights,
        split: str,
        settings: Settings,
        *,
        verify: bool = True,
        is_passive: bool = False,
    ) -> None:
        self.settings = settings
        if isinstance(path, Mapping):
            self.names: list[FolderName] = list(path)
            weights = whole_weights(list(path.values()))
        else:
            self.names = [path if isinstance(path, str | Path) else parse_path(path, "the folder")]
            weights = (1,)
        self.schedule = self.opening_schedule = Schedule([Phase(0, weights)])
        self.tracks = [
            open_track(ReaderSpec(_absolute(name), split, settings, len(self.names), verify, is_passive))
            for name in self.names
        ]
        for one, other in pairwise(self.tracks):
            check_same_tokenizer(one.stream, other.stream)

    def tracks_at(self, position: int) -> list[tuple[FolderReader, int]]:
        """Each track, with its own position."""
        return list(zip(self.tracks, self.schedule.counts(position), strict=True))

    def tracks_in_use_at(self, position: int) -> list[tuple[FolderReader, int]]:
        """Those of `tracks_at` whose weight is not 0."""
        weights = self.schedule.weights_at(position)
        return [pair for pair, weight in zip(self.tracks_at(position), weights, strict=True) if weight]

    def agree_with_other_ranks(self, position: int) -> None:
        for number, (track, own) in enumerate(self.tracks_at(position)):
            if track.basis == "found":
                self.tracks[number] = reopening.agreed_with_other_ranks(track, own)

    def look_again(self, position: int, has_other_ranks: bool) -> None:
        """Just before the first batch. A build may have ended by now, and other ranks may have opened later."""
        for number, (track, own) in enumerate(self.tracks_at(position)):
            if track.basis == "cut short" or (track.basis == "found" and has_other_ranks):
                self.tracks[number] = reopening.as_it_is_now(track, own)

    @property
    def cut_short(self) -> list[FolderReader]:
        return [track for track in self.tracks if track.basis == "cut short"]

    def refuse_if_cut_short(self) -> None:
        """Not at opening, since a state that is loaded afterwards may need no more than there is."""
        if tracks := self.cut_short:
            raise tracks[0].stream.unfinished_error()

    def own_positions(self, positions: range) -> list[range]:
        """What the positions come to for each track."""
        return list(map(range, self.schedule.counts(positions.start), self.schedule.counts(positions.stop)))

    def read(self, positions: range) -> tuple[TokenArray, TokenArray]:
        """The inputs and the targets of those rows."""
        if len(self.tracks) == 1:
            return self.tracks[0].read(positions)
        turns = np.array(self.schedule.turns(positions))
        x, y = np.empty((2, len(positions), self.settings.seq_len), self.tracks[0].stream.dtype)
        for number, own in enumerate(self.own_positions(positions)):
            if own:
                x[turns == number], y[turns == number] = self.tracks[number].read(own)
        return x, y

    def expect(self, positions: range) -> None:
        """Those rows are read next."""
        if len(self.tracks) == 1:
            self.tracks[0].expect(positions)
            return
        weights = self.schedule.weights_at(positions.start)
        for track, own, weight in zip(self.tracks, self.own_positions(positions), weights, strict=True):
            if weight:
                track.expect(own)

    def schedule_with(self, position: int, weights: Weights) -> Schedule:
        """Its own, if those weights hold there already."""
        if not isinstance(weights, Mapping):
            raise UsageError(f"set_weights needs a dict of folders and weights; got {weights!r:.60}.")
        by_number = {self._number_of(name): weight for name, weight in weights.items()}
        if len(weights) != len(self.names) or len(by_number) != len(self.names):
            raise UsageError(
                f"set_weights needs one weight for each of {some(self.names)}; got them for "
                f"{some(weights) or 'none'}. Give 0 to pause a folder."
            )
        whole = whole_weights([by_number[number] for number in range(len(self.names))])
        return self.schedule.changed(position, whole)

    def _number_of(self, name: FolderName) -> int:
        if name in self.names:
            return self.names.index(name)
        folders = [track.stream.folder.resolve() for track in self.tracks]
        if (folder := _absolute(name).resolve()) in folders:
            return folders.index(folder)
        raise UsageError(
            f"{name} is not in this loader's mix, which has {some(self.names)}. To bring a folder in later, open the "
            "loader with a weight of 0 for it."
        )

    def reset(self) -> None:
        """Forget all changes of weight, and all that a restored state has set."""
        self.schedule = self.opening_schedule
        self.tracks = [reopening.without_state(track) for track in self.tracks]

    def state_at(self, position: int) -> State:
        data = tuple(track.state_at(own) for track, own in self.tracks_at(position))
        return State(position, self.settings, self.schedule, data, self._packing_delimiter())

    def _packing_delimiter(self) -> int | None:
        return self.tracks[0].stream.manifest.delimiter if self.settings.pack else None

    def restore(self, saved: State) -> None:
        """Folders after those of the state are new to the run, and begin at their start."""
        self._check_same_settings(saved)
        schedule = saved.schedule.with_folders(len(self.tracks))
        self._check_same_mix(schedule)
        parts = zip(self.tracks, saved.data, schedule.counts(saved.position), strict=False)
        self.tracks[: len(saved.data)] = [
            reopening.restored(track, track_state, own) for track, track_state, own in parts
        ]
        for track in self.tracks[len(saved.data) :]:
            track.set_growths(())
        self.schedule = schedule

    def _check_same_settings(self, saved: State) -> None:
        for name, value in vars(saved.settings).items():
            if value != (now := getattr(self.settings, name)):
                advice = f" {ANOTHER_SEQ_LEN}" if name == "seq_len" else ""
                raise SharderError(
                    f"The state was saved with {name}={value}, and this loader has {name}={now}. Use the same.{advice}"
                )
        if saved.packing_delimiter != self._packing_delimiter():
            raise SharderError(
                f"The state was saved with documents packed at the delimiter {saved.packing_delimiter}, and this "
                f"folder's is {self._packing_delimiter()}. Point the loader at the folder that it was saved from."
            )

    def _check_same_mix(self, saved: Schedule) -> None:
        """A script that resumes may open the loader with its first weights, or with those that it has come to."""
        opening = self.opening_schedule.weights_at(0)
        if all(phase.weights != opening for phase in saved.phases):
            raise SharderError(
                f"The state was saved with folders mixed {_ratio(saved.phases[-1].weights)}, and this loader has "
                f"{_ratio(opening)}. Use the same mix, with any new folder last and at the weight 0. To change it, "
                "call set_weights after load_state_dict."
            )


def _absolute(name: FolderName) -> Path:
    return parse_path(name, "the folder").absolute()


def _ratio(weights: tuple[int, ...]) -> str:
    return ":".join(map(str, weights))


def check_mix(folders: Sequence[Path], weights: Sequence[float]) -> None:
    """Of a command's DIR, --mix and --weights."""
    if len(weights) != len(folders):
        raise UsageError(f"--weights needs a number for each of the {plural(len(folders), 'folder')}, such as 0.7,0.3.")
    refuse_repeats(folders)


def check_same_tokenizer(one: Stream, other: Stream) -> None:
    if _tokenizer_facts(one) != _tokenizer_facts(other):
        advice = "Build both with one --tokenizer and one --delimiter, or adopt them with the same flags."
    elif one.manifest.delimiter_first != other.manifest.delimiter_first:
        folder = other.folder if one.manifest.delimiter_first else one.folder
        advice = (
            f"To move its delimiter, adopt what this writes: sharder export {quoted(folder)} --format npy --out NEW"
        )
    else:
        return
    raise SharderError(f"These cannot be mixed: {_describe_tokenizer(one)}, and {_describe_tokenizer(other)}. {advice}")


def _tokenizer_facts(stream: Stream) -> tuple[object, ...]:
    manifest = stream.manifest
    sha256 = manifest.tokenizer.sha256 if manifest.tokenizer else None
    return sha256, manifest.vocab_size, manifest.dtype, manifest.delimiter


def _describe_tokenizer(stream: Stream) -> str:
    manifest = stream.manifest
    name = manifest.tokenizer.name if manifest.tokenizer else "an unknown tokenizer"
    side = "before" if manifest.delimiter_first else "after"
    vocabulary = f"a vocabulary of {manifest.vocab_size:,}" if manifest.vocab_size else "an unknown vocabulary"
    details = f"{vocabulary}, {manifest.dtype}, delimiter {manifest.delimiter} {side} each document"
    return f"{stream.folder} has {name} ({details})"
