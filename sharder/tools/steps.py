"""What one optimizer step of a run saw, worked out from the loader's settings or from a state that it saved."""

import json
from dataclasses import dataclass
from pathlib import Path

from sharder.errors import UsageError, cannot_read
from sharder.reading import state as states
from sharder.reading.folder_reader import FolderReader
from sharder.reading.mix import Mix, check_mix
from sharder.reading.order import Settings
from sharder.reading.stream import open_stream
from sharder.tools.formats.olmo_order import instance_spans
from sharder.tools.show import Shown, Viewer
from sharder.units import plural

_MOST_STEP_TOKENS = 1 << 27  # a run at home has 1 << 19
_MOST_STEP_ROWS = 1 << 18


@dataclass(frozen=True)
class BatchRow:
    """One row of a batch."""

    folder: Path
    pieces: list[range]  # the tokens of each, with its last target


@dataclass(frozen=True)
class Step:
    """The rows of all ranks together, in order, and the documents in them."""

    rows: list[BatchRow]
    epochs: dict[Path, range]  # of each folder that has a row in it
    viewers: dict[Path, Viewer]  # likewise
    is_packed: bool = False

    def described(self) -> dict[str, object]:
        """Return the keys of `show --step --json`."""
        return {
            "epoch": min(epochs.start for epochs in self.epochs.values()),
            "windows": [row.pieces[0].start for row in self.rows],
            "rows": [
                {"folder": row.folder, "pieces": [[piece.start, len(piece)] for piece in row.pieces]}
                for row in self.rows
            ],
        }

    def documents(self) -> list[Shown]:
        """Return the step's documents folder by folder, in the order in which the rows first touch them."""
        found = []
        for folder, viewer in self.viewers.items():
            spans = [piece for row in self.rows if row.folder == folder for piece in row.pieces]
            found += viewer.within(spans, self.is_packed)
        return found


def mix_from_flags(folders: list[Path], weights: list[float] | None, split: str, settings: Settings) -> Mix:
    return _open_mix(folders, weights or [1], split, settings)


def mix_from_state(folders: list[Path], split: str, path: Path) -> Mix:
    """Open the mix of a saved state, which also knows how the weights changed and how long the folders were."""
    saved = _load_state(path)
    if len(saved.data) != len(folders):
        raise UsageError(
            f"{path} is the state of a run on {plural(len(saved.data), 'folder')}. Give the first as DIR and each "
            "further one with --mix, in the loader's order."
        )
    mix = _open_mix(folders, list(saved.schedule.phases[0].weights), split, saved.settings)
    mix.restore(saved)
    return mix


def _open_mix(folders: list[Path], weights: list[float], split: str, settings: Settings) -> Mix:
    check_mix(folders, weights)
    return Mix(dict(zip(folders, weights, strict=True)), split, settings, is_inspecting=True)


def _load_state(path: Path) -> states.State:
    try:
        return states.from_dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise cannot_read(path, error) from error
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except ValueError as error:
        raise UsageError(
            f"{path} is not JSON. Take the loader's state out of the checkpoint, and write it with json.dump."
        ) from error


def loader_step(mix: Mix, step: int, tokens_per_step: int) -> Step:
    positions = _positions_of(step, tokens_per_step, mix.settings.seq_len)
    mix.refuse_if_unfinished()
    own_rows = []  # of each reader
    epochs = {}
    viewers = {}
    for reader, own in zip(mix.readers, mix.positions_by_folder(positions), strict=True):
        own_rows.append(iter(_rows_of(reader, own)))
        if own:
            epochs[reader.stream.folder] = range(reader.epoch_at(own[0]), reader.epoch_at(own[-1]) + 1)
            viewers[reader.stream.folder] = Viewer(reader.stream, reader.waiter)
    rows = [next(own_rows[turn]) for turn in mix.schedule.turns(positions)]
    return Step(rows, epochs, viewers, mix.settings.pack)


def _rows_of(reader: FolderReader, positions: range) -> list[BatchRow]:
    found = []
    for _, rows in reader.rows(positions):
        for pieces in rows:
            found.append(BatchRow(reader.stream.folder, [range(start, start + size + 1) for start, size in pieces]))
    return found


def olmo_step(folder: Path, split: str, order_path: Path, step: int, tokens_per_step: int, seq_len: int) -> Step:
    positions = _positions_of(step, tokens_per_step, seq_len)
    stream = open_stream(folder, split)
    folder = stream.folder
    rows = [BatchRow(folder, [span]) for span in instance_spans(stream, order_path, positions, seq_len)]
    return Step(rows, {folder: range(1)}, {folder: Viewer(stream)})


def _positions_of(step: int, tokens_per_step: int, seq_len: int) -> range:
    if tokens_per_step > _MOST_STEP_TOKENS or tokens_per_step // seq_len > _MOST_STEP_ROWS:
        raise UsageError(
            f"--tokens-per-step {tokens_per_step:,} is over the limit of {_MOST_STEP_TOKENS:,} tokens or "
            f"{_MOST_STEP_ROWS:,} rows. Give those of one optimizer step, such as 524288."
        )
    if tokens_per_step % seq_len:
        raise UsageError(f"--tokens-per-step must be a multiple of {seq_len:,}; got {tokens_per_step:,}.")
    return range(step * tokens_per_step // seq_len, (step + 1) * tokens_per_step // seq_len)
