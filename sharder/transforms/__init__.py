"""The optional steps between a source and its shards: --where, --map, --decontaminate, --shuffle and --dedup.

Each transform is one module of this package, named after its flag. The module's `TRANSFORM` is a subclass of
`Transform`, which overrides only the methods that it needs. A build loops over the transforms that are in use, in the
order of `NAMES`, and knows none of them by name. docs/architecture.md shows how to add one.

    in a worker:          decode -> WorkerStep.rows -> WorkerStep.leave_out -> tokenize -> WorkerStep.finish
    in the main process:  Transform.stream -> cut into shards -> Transform.shard_written
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from sharder.errors import SharderError
from sharder.folder.state import FolderState
from sharder.format.manifest import Manifest, Shard
from sharder.format.recipe import Reading, Recipe
from sharder.options import flag_of

if TYPE_CHECKING:
    from sharder.sources.chunks import Chunk, Row, RowStep
    from sharder.transforms.tokens import StreamState, Tokens

NAMES = ("where", "map", "decontaminate", "shuffle", "dedup")


class WorkerStep:
    """What a transform does with each chunk. It is pickled and sent to every worker."""

    may_enlarge_rows: ClassVar[bool] = False  # if so, a chunk with too many tokens is split over several tasks

    def start(self) -> None:
        """Prepare for a chunk."""

    def rows(self, rows: "Iterator[Row]", chunk: "Chunk") -> "Iterator[Row]":
        """Change the decoded rows. To drop a row, replace its content with the reason, as a str."""
        return rows

    def leave_out(self, texts: Iterable[bytes], chunk: "Chunk") -> Mapping[int, tuple[str, str | None]]:
        """Choose the texts of a batch that are dropped. Return {position: (reason, example for the summary or None)}.

        A very long document comes in parts, which `chunk.is_part` tells. If one part is dropped, the whole document is.
        """
        return {}

    def finish(self, tokens: "Tokens") -> "Tokens":
        """Add something to the chunk's tokens, for the main process to use."""
        return tokens


class Build(Protocol):
    """What a transform may ask of the running build."""

    @property
    def folder_state(self) -> FolderState: ...

    @property
    def has_local_source(self) -> bool: ...

    def rebuild_on_trial(self, first: int, end: int | None) -> None:
        """Build those recorded shards again and discard them. Raise if one of them differs from its record."""

    def save(self) -> None:
        """Save the manifest."""


@dataclass(frozen=True)
class Description:
    """What the commands print about the transforms of a folder. The keys go into the output of --json."""

    plan_lines: list[str] = field(default_factory=list)
    plan_keys: dict[str, object] = field(default_factory=dict)
    summary_lines: list[str] = field(default_factory=list)
    summary_keys: dict[str, object] = field(default_factory=dict)
    info_rows: dict[str, str] = field(default_factory=dict)
    why_no_training_data: str | None = None  # with advice, if the transform is the cause
    # The words for each reason to drop a row, as in "3 rows dropped by --where". None if `summary_lines` has the count.
    reasons: dict[str, str | None] = field(default_factory=dict)

    def __add__(self, other: "Description") -> "Description":
        return Description(
            self.plan_lines + other.plan_lines,
            self.plan_keys | other.plan_keys,
            self.summary_lines + other.summary_lines,
            self.summary_keys | other.summary_keys,
            self.info_rows | other.info_rows,
            self.why_no_training_data or other.why_no_training_data,
            self.reasons | other.reasons,
        )


# The keys of --json are the same for every folder, so these have a value even when their transform is not in use.
_WHEN_UNUSED = Description(
    plan_keys={"dedup": "none", "dedup_memory_bytes": 0, "decontaminate": []},
    summary_keys={"dedup": "none", "decontaminate": []},
    info_rows={"where": "", "map": "", "dedup": "none"},
)


class Transform:
    """One transform during one run. Its methods are called in the main process, in the order in which they stand."""

    name: ClassVar[str]  # the keyword of its flag
    needs_whole_documents = False  # whether the parts of a very long document must be joined before `stream`
    changes_size = False  # whether the known size of a preset no longer holds
    keeps_unevenly = False  # whether the start of the source says little about how much is kept
    why_shards_may_differ: str | None = None  # for the error about a shard that was built again and has another hash

    def __init__(self, options: Mapping[str, Any]) -> None:
        """Check the flag's value. `options` is empty if the transform is in use only because the folder has it."""
        self.given = options.get(self.name)

    # The recipe

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        """Record the flag's value, so that every later run must match it. `begun` is what the folder has recorded."""
        if self.given is None:
            return reading
        return replace(reading, transforms=(*reading.transforms, f"{self.name}={self.given}"))

    def differences(self, recorded: Recipe) -> Iterator[str]:
        """Yield a clause for each way in which the keys that `record` wrote differ from what was given now."""
        return iter(())

    def wants_trial(self, folder_state: FolderState, can_read_source: bool, is_dry_run: bool) -> bool:
        """Return whether `check_folder` must run although the folder has all the shards that were asked for."""
        return False

    # Starting a run

    def open(self, reading: Reading, folder_state: FolderState | None) -> None:
        """Find the transform's own inputs. `folder_state` is None unless the folder has this recipe already."""

    def bytes_per_worker(self) -> int:
        """Estimate how much more memory each worker needs."""
        return 0

    def worker_step(self, reading: Reading) -> WorkerStep | None:
        return None

    def record(self, recipe: Recipe) -> Recipe:
        """Add the keys that are known only once the transform's inputs have been read."""
        return recipe

    def checking_sample(self, sample: "list[Chunk]", reading: Reading) -> AbstractContextManager[None]:
        """Test the transform on the start of a new folder's source, while the block estimates the source's size."""
        return nullcontext()

    def check_folder(self, build: Build) -> None:
        """Raise if the recorded shards would now come out differently. This precedes adding or evicting any shard."""

    def accept(self, folder_state: FolderState) -> None:
        """Keep what later runs need, once this run has been found to fit the folder."""

    # Making shards

    def before_shards(self, build: Build, first: int) -> None:
        """Prepare to make shards from that number on. This can be called again with the same number."""

    def stream(self, pieces: "Iterator[Tokens]", state: "StreamState") -> "Iterator[Tokens]":
        """Reorder or drop documents. Only here does a transform see them in the order of the stream."""
        return pieces

    def shard_written(self, folder_state: FolderState, number: int, shard: Shard) -> None:
        """Keep something for a shard that is about to be recorded, or that has just passed a trial."""

    def check_inputs(self, recipe: Recipe) -> None:
        """Raise unless the transform's own inputs are still there. This precedes evicting a shard."""

    # Reporting

    @staticmethod
    def describe(manifest: Manifest) -> Description:
        return Description()


def _class_of(name: str) -> type[Transform]:
    """Import a transform. One that is not in use is never imported, which keeps the start quick."""
    found: type[Transform] = import_module(f"{__name__}.{name}").TRANSFORM
    return found


def given_in(options: Mapping[str, Any]) -> list[Transform]:
    """Return the transforms whose flags are given."""
    return [_class_of(name)(options) for name in NAMES if options.get(name) not in (None, False, [])]


def from_options(options: Mapping[str, Any], is_preset: bool = False) -> list[Transform]:
    """Return the transforms for a build: those that are given, and --dedup, which is on by default."""
    given = given_in(options)
    must_match_scripts = is_preset and not options["shuffle"]  # the bytes of build-nanogpt and llm.c have duplicates
    return given if options["dedup"] is not None or must_match_scripts else [*given, _class_of("dedup")(options)]


def with_recorded(given: Sequence[Transform], folder_state: FolderState) -> list[Transform]:
    """Add the transforms that the folder was built with."""
    recorded = folder_state.manifest.own_recipe.transform_names
    if unknown := [flag_of(name) for name in recorded if name not in NAMES]:
        raise SharderError(
            f"{folder_state.folder} was built with {unknown[0]}, which this version lacks. Upgrade sharder."
        )
    by_name = {transform.name: transform for transform in given}
    return [by_name.get(name) or _class_of(name)({}) for name in NAMES if name in by_name or name in recorded]


def configured(transforms: Iterable[Transform], reading: Reading, begun: Reading | None = None) -> Reading:
    for transform in transforms:
        reading = transform.configure(reading, begun)
    return reading


def worker_steps(transforms: Iterable[Transform], reading: Reading) -> tuple[WorkerStep, ...]:
    return tuple(step for transform in transforms if (step := transform.worker_step(reading)))


def for_text(options: Mapping[str, Any], reading: Reading) -> "tuple[Reading, list[RowStep]]":
    """Return the reading and the row steps for a command that reads a source's text and builds no shards."""
    transforms = given_in(options)
    reading = configured(transforms, reading)
    return reading, [step.rows for step in worker_steps(transforms, reading)]


def describe(manifest: Manifest) -> Description:
    recorded = manifest.recipe.transform_names if manifest.recipe else []
    return sum((_class_of(name).describe(manifest) for name in reversed(NAMES) if name in recorded), _WHEN_UNUSED)
