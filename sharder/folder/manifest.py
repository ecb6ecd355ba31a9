"""What a folder's manifest says. manifests.py loads and saves it, and docs/format.md describes each key."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from sharder.folder.recipe import Cursor, OnError, Recipe, TokenizerRecord
from sharder.paths import quoted

# In `error`, these words say that a spot check has caught the fast tokenizer giving wrong ids. They are part of the
# format: folders have held them since version 1.
DISTRUST = "so the shards of this run cannot be trusted"

Split = Literal["train", "val"]
Dtype = Literal["uint8", "uint16", "uint32", "uint64"]
Format = Literal["npy", "llmc", "raw"]
Status = Literal["building", "stopped", "complete"]


@dataclass(frozen=True)
class Shard:
    """The record of one shard."""

    file: str
    split: Split
    tokens: int
    sha256: str
    documents: int = 0  # that start in it
    index_sha256: str | None = None
    cursor: Cursor | None = None
    end: Cursor | None = None
    skipped: dict[str, int] = field(default_factory=dict)  # source rows left out, by reason
    evicted: bool = False
    empty: int = 0  # of its documents


@dataclass(frozen=True)
class Chosen:
    """What decides a folder's data, as the start of its source shows it. It is for people to check."""

    column: str | None = None
    delimiter: str | None = None  # as text
    first_document: str | None = None  # the opening words of the first that has any
    order: str | None = None  # what --shuffle comes to for this source

    def described(self) -> dict[str, str]:
        facts = {"column": self.column, "delimiter": self.delimiter, "first text": self.first_document}
        described = {name: repr(value) for name, value in facts.items() if value is not None}
        if self.order:
            described["order"] = f"{self.order}."
        return described


@dataclass(frozen=True)
class RunOptions:
    """What one run is asked. None of it changes a shard that is recorded already."""

    max_shards: int | None = None
    on_error: OnError = "fail"
    workers: int | None = None


@dataclass
class Manifest:
    """The one thing that the building and the reading half share. Its fields are the file's keys, in their order."""

    status: Status
    dtype: Dtype
    shard_size: int
    shards: list[Shard]
    format: Format = "npy"
    vocab_size: int | None = None
    delimiter: int | None = None
    delimiter_first: bool = True
    eos: int | None = None  # None if the tokenizer names none, or it was not recorded
    tokenizer: TokenizerRecord | None = None
    engines: list[str] = field(default_factory=list)
    recipe: Recipe | None = None  # None for shards made elsewhere
    chosen: Chosen | None = None
    first_bad_records: list[str] = field(default_factory=list)  # the places of a few that were skipped
    val_end: int | None = None  # in a shuffled folder, once known: the tokens in validation, which ends with a document
    estimated_tokens: int | None = None
    estimated_documents: int | None = None
    max_shards: int | None = None  # see standing_options
    max_disk: int | None = None
    workers: int | None = None  # see standing_options
    error: str | None = None  # why the last run ended early
    generation: int = 0  # ties the journal to one saved manifest

    @property
    def own_recipe(self) -> Recipe:
        """The recipe, for code that only meets folders that sharder built."""
        assert self.recipe
        return self.recipe

    @property
    def is_shuffled(self) -> bool:
        return self.recipe is not None and self.recipe.reading.shuffle

    @property
    def val_tokens(self) -> int:
        """The room that validation has in the stream of a folder that sharder built."""
        return self.own_recipe.val_tokens if self.val_end is None else self.val_end

    @property
    def total_tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def total_documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def empty_documents(self) -> int:
        return sum(shard.empty for shard in self.shards)

    @property
    def num_evicted(self) -> int:
        return sum(shard.evicted for shard in self.shards)

    @property
    def version(self) -> int:
        """The lowest that can describe the folder, so that an older sharder refuses only what it would get wrong."""
        return 2 if self.recipe and self.recipe.reading.needs_version_2 else 1

    @property
    def skipped(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for shard in self.shards:
            total.update(shard.skipped)
        return dict(total)

    def numbers(self, split: str) -> list[int]:
        return [number for number, shard in enumerate(self.shards) if shard.split == split]

    def put(self, number: int, shard: Shard) -> None:
        if number == len(self.shards):
            self.shards.append(shard)
        else:
            self.shards[number] = shard

    def cursor_before(self, number: int) -> Cursor:
        """Where in the source that shard begins: at the end of the one before, which must be recorded."""
        if number == 0:
            return Cursor()
        end = self.shards[number - 1].end
        assert end
        return end

    @property
    def is_complete(self) -> bool:
        """Whether the source has ended. Then no run can add a shard."""
        return self.status == "complete"

    def is_finished_at(self, max_shards: int | None) -> bool:
        """Whether a run with that limit has no shard to add."""
        return self.is_complete or (max_shards is not None and len(self.shards) >= max_shards)

    @property
    def is_finished(self) -> bool:
        """Whether no further shard is to come, unless a later run asks for more."""
        return self.is_finished_at(self.max_shards)

    @property
    def is_distrusted(self) -> bool:
        return DISTRUST in (self.error or "")

    @property
    def standing_options(self) -> RunOptions:
        """What earlier runs have left for the builder that the loaders start under a budget."""
        return RunOptions(self._no_fewer_than_recorded(self.max_shards), self.own_recipe.reading.on_error, self.workers)

    def options_after(self, run: RunOptions) -> RunOptions:
        """The standing options once that run has begun. It can add to what is recorded, and undoes none of it."""
        on_error = "skip" if run.on_error == "skip" else self.own_recipe.reading.on_error
        return RunOptions(self._no_fewer_than_recorded(run.max_shards), on_error, run.workers or self.workers)

    def _no_fewer_than_recorded(self, max_shards: int | None) -> int | None:
        return None if max_shards is None else max(max_shards, len(self.shards))

    def note_run(self, run: RunOptions) -> None:
        options, recipe = self.options_after(run), self.own_recipe
        self.max_shards = options.max_shards
        self.workers = options.workers
        self.recipe = replace(recipe, reading=replace(recipe.reading, on_error=options.on_error))

    def remedy(self, folder: Path) -> str:
        """The sentence that follows a report of damage."""
        if self.recipe is None or not self.recipe.source.can_be_read_again:
            return "Sharder cannot read this folder's source again, so restore the file from where it came."
        return f"Run: sharder verify {quoted(folder)} --repair"
