"""Define a folder's two JSON files.

manifest.json says what the data is, and docs/reference/format.md describes each key. The file can contain anything, so
every part
of it is checked when it is parsed.

.sharder/local.json says which options were last used for the folder on this disk. Nothing in it changes a recorded
shard.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from sharder.format import records
from sharder.format.recipe import (
    Cursor,
    Dedup,
    ExampleFile,
    OnError,
    PassedOver,
    Recipe,
    Round,
    SourceFile,
    TokenizerRecord,
)

# build-nanogpt loads every entry whose name holds "train" or "val", so this name has neither.
PRIVATE_FOLDER = ".sharder"

Split = Literal["train", "val"]
Dtype = Literal["uint8", "uint16", "uint32", "uint64"]
Format = Literal["npy", "llmc", "raw"]

VERSION = 3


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
    empty: int = 0  # of its documents
    lost_bytes: int = 0  # of their text, which the tokenizer has dropped

    OMITTED_AT_DEFAULT: ClassVar[tuple[str, ...]] = ("lost_bytes",)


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


@dataclass
class Manifest:
    """Its fields are the file's keys, in their order. Its shards only grow, unless some are withdrawn."""

    status: Literal["stopped", "complete"]  # whether the shards stop before the source ends
    dtype: Dtype
    shard_size: int
    shards: list[Shard]
    requested_shards: int | None = None  # how many the folder is meant to have. None means all that the source fills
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
    first_matches: dict[str, list[str]] = field(default_factory=dict)  # a few of --decontaminate's, by their reason
    val_end: int | None = None  # in a shuffled folder, once known: the tokens in validation, which ends with a document
    val_shards: int | None = None  # without a recipe: how many validation has, once all are recorded
    estimated_tokens: int | None = None
    estimated_documents: int | None = None
    needs_trial: bool = False  # an older version made the shards, so they are rebuilt on trial before any is added
    earlier_inputs: tuple[str, ...] = ()  # see `revise_recipe`
    distrust: str | None = None  # why its ids may be wrong

    def revise_recipe(self, recipe: Recipe) -> None:
        """Take a recipe that gives the same recorded shards, as after a function was fixed or a bad file was excluded.

        The earlier recipe's digest is kept, so that a push still recognises the remote that this folder has begun.
        """
        if recipe != self.recipe and (digest := self.own_recipe.digest_of_inputs()) != recipe.digest_of_inputs():
            self.earlier_inputs = (*self.earlier_inputs, digest)
        self.recipe = recipe

    @property
    def own_recipe(self) -> Recipe:
        """The recipe, for code that only meets folders that sharder built."""
        assert self.recipe
        return self.recipe

    @property
    def can_be_made_again(self) -> bool:
        return self.recipe is not None and self.recipe.source.can_be_read_again

    @property
    def is_shuffled(self) -> bool:
        return self.recipe is not None and self.recipe.reading.shuffle

    @property
    def dedup(self) -> Dedup:
        return self.recipe.reading.dedup if self.recipe else "none"

    @property
    def example_files(self) -> tuple[ExampleFile, ...]:
        """Of --decontaminate."""
        return self.recipe.decontaminate if self.recipe else ()

    @property
    def passed_over(self) -> PassedOver | None:
        return self.recipe.source.passed_over if self.recipe else None

    @property
    def val_tokens(self) -> int:
        """The number of tokens at the start of the stream that are set aside for validation."""
        if self.val_end is not None:
            return self.val_end
        return self.recipe.val_tokens if self.recipe else self.tokens_in("val")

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
    def lost_bytes(self) -> int:
        return sum(shard.lost_bytes for shard in self.shards)

    @property
    def skipped(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for shard in self.shards:
            total.update(shard.skipped)
        return dict(total)

    def tokens_in(self, split: str) -> int:
        return sum(shard.tokens for shard in self.shards if shard.split == split)

    def numbers(self, split: str) -> list[int]:
        return [number for number, shard in enumerate(self.shards) if shard.split == split]

    def cursor_before(self, number: int) -> Cursor:
        """Where in the source that shard begins: at the end of the one before, which must be recorded."""
        if number == 0:
            return Cursor()
        end = self.shards[number - 1].end
        assert end
        return end

    def source_files_of(self, shard_numbers: Iterable[int]) -> list[int]:
        """Return the numbers of the source files that are read to make those recorded shards."""
        file_numbers: set[int] = set()
        for number in shard_numbers:
            if self.is_shuffled:  # any shard can draw on every file
                return list(range(len(self.own_recipe.source.files)))
            file_numbers.update(range(self.cursor_before(number).file, self.cursor_before(number + 1).file + 1))
        return sorted(file_numbers)

    @property
    def num_files_reached(self) -> int:
        """How many of the first source files the recorded shards depend on. The later files may still change."""
        if self.is_shuffled:
            return len(self.own_recipe.source.files)
        return self.cursor_before(len(self.shards)).file + 1

    @property
    def is_complete(self) -> bool:
        """Whether the source has ended. Then no run can add a shard."""
        return self.status == "complete"

    @property
    def is_finished(self) -> bool:
        """Whether all requested shards are recorded. Only then may a reader take the shards for the whole data."""
        return self.is_finished_at(self.requested_shards)

    def is_finished_at(self, max_shards: int | None) -> bool:
        """Whether a run with that limit has no shard to add."""
        return self.is_complete or (max_shards is not None and len(self.shards) >= max_shards)


def expected_total_tokens(manifest: Manifest) -> int | None:
    """The tokens in the whole source, as far as that is known."""
    return manifest.total_tokens if manifest.is_complete else manifest.estimated_tokens


def dump_manifest(manifest: Manifest) -> str:
    """With a line for each key and for each shard, so that people can read it."""
    head = {
        "version": VERSION,
        "status": manifest.status,
        "finished": manifest.is_finished,
        "total_tokens": manifest.total_tokens,
        "total_documents": manifest.total_documents,
        "skipped": manifest.skipped,
    }
    head |= {key: value for key, value in vars(manifest).items() if key != "shards"}
    keys = "".join(f' "{key}": {records.dumps(value)},\n' for key, value in head.items())
    shards = ",".join(f"\n  {records.dumps(shard)}" for shard in manifest.shards)
    return f'{{\n{keys} "shards": [{shards}\n ]\n}}\n'


def parse_manifest(content: dict[str, object]) -> Manifest:
    """A ValueError says what is wrong with it."""
    manifest = records.load(Manifest, content)
    if "requested_shards" not in content:  # release 0.1.0 did not record it, and its manifests count as finished
        manifest.requested_shards = len(manifest.shards) or None
    if content.get("earlier_rules"):  # release 0.1.0 wrote this in place of needs_trial
        manifest.needs_trial = True
    if content.get("total_tokens") != manifest.total_tokens:
        raise ValueError("total_tokens is not the sum of the shards")
    check_manifest(manifest)
    return manifest


def check_manifest(manifest: Manifest) -> None:
    for shard in manifest.shards:
        if not is_inside(shard.file):
            raise ValueError(f"the file name {shard.file!r} reaches outside the folder")
        if not 0 < shard.tokens <= manifest.shard_size or shard.documents > shard.tokens:
            raise ValueError(f"{shard.file} cannot hold {shard.tokens} tokens and {shard.documents} documents")
    if len({shard.file for shard in manifest.shards}) < len(manifest.shards):
        raise ValueError("a shard is listed twice")
    if manifest.recipe:
        _check_recipe(manifest, manifest.recipe)


def _check_recipe(manifest: Manifest, recipe: Recipe) -> None:
    for shard in manifest.shards:
        for cursor in (shard.cursor, shard.end):
            if cursor is None or cursor.file >= len(recipe.source.files):
                raise ValueError(f"{shard.file} has no cursor into the source")
        if recipe.reading.shuffle and not (shard.end and _is_a_round_of(recipe, shard.end.round)):
            raise ValueError(f"{shard.file} does not end in a round of the shuffled source")
    if not is_inside(recipe.prefix) or "/" in recipe.prefix:
        raise ValueError(f"the prefix {recipe.prefix!r} reaches outside the folder")
    if not (manifest.shard_size and manifest.tokenizer and manifest.vocab_size and recipe.source.files):
        raise ValueError("the recipe is incomplete")
    if recipe.reading.whole_rows != (recipe.map is not None):
        raise ValueError("the recipe reads whole rows and has no function for them, or the reverse")
    if manifest.delimiter is None or manifest.format == "raw":
        raise ValueError("the recipe has no delimiter, or a format that sharder does not build")


def _is_a_round_of(recipe: Recipe, found: Round | None) -> bool:
    return found is not None and all(place.file < len(recipe.source.files) for place in found.places())


def is_inside(name: str) -> bool:
    """Whether a name stays within its folder on every system."""
    if re.search(r"[\\:\x00-\x1f\ud800-\udfff]", name):
        return False
    return all(part.strip(". ") for part in name.split("/"))  # which rules out "..", and a leading slash


@dataclass(frozen=True)
class RunOptions:
    max_shards: int | None = None
    on_error: OnError = "fail"
    workers: int | None = None
    allow: tuple[str, ...] = ()


@dataclass(frozen=True)
class LastRun:
    """The last build command or call. A repair and the builder of a budget are none."""

    options: RunOptions = RunOptions()
    is_running: bool = False  # or it was killed
    error: str | None = None  # why it ended early
    failed_file: str | None = None  # the path of the source file whose damage or bad record has stopped a run
    is_assumed: bool = False  # for a manifest that has come alone


@dataclass(frozen=True)
class Pulled:
    """The remote from which a folder's shards are had."""

    url: str
    commit: str | None = None  # on the Hub
    token_files: tuple[SourceFile, ...] = ()  # of a remote that has no manifest, as they were listed
    exclude: tuple[str, ...] = ()  # likewise


@dataclass(frozen=True)
class LocalState:
    max_disk: int | None
    last_run: LastRun
    pulled: Pulled | None = None
