"""The seam between the builder, which records shards, and a drafter, which makes them: the local pool or Ray."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from sharder.building.decide import ShardRun
from sharder.building.writer import Draft
from sharder.folder import layout
from sharder.folder.layout import Slot
from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Cursor
from sharder.sources.chunks import Chunk
from sharder.sources.feed import Feed
from sharder.sources.items.index import ItemIndex
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.transforms.dedup import EarlierDocuments
from sharder.transforms.tokens import Summary


class Drafter(Protocol):
    """An open source, and workers that tokenize it."""

    feed: Feed
    tokenizer: Tokenizer
    items: ItemIndex | None  # of --decontaminate

    def make_shards(self, job: "Job") -> None:
        """Commit a draft for each of the job's slots in turn, for as long as there are tokens."""

    def summarize(self, chunks: list[Chunk]) -> list[Summary]:
        """What a few chunks come to, for an estimate."""


class UnfinishedDraft(Protocol):
    """A draft that a thread or a Ray task is writing."""

    def done(self) -> bool: ...

    def result(self) -> Draft: ...


@dataclass(kw_only=True)
class Job:
    """A run of shards to make. It has their drafts recorded in order, and always in the builder's own thread."""

    folder: Path
    manifest: Manifest
    has_budget: bool
    shards: ShardRun
    feed: Feed
    earlier: EarlierDocuments
    go_on: Callable[[int], bool]  # whether the shard of that number is still wanted
    on_chunk: Callable[[Summary], None]
    before_write: Callable[[Slot, int, int], None]  # with the tokens and documents that the shard will then hold
    record: Callable[[Draft], None]
    end_validation: Callable[[int], None]  # of a shuffled folder, after that many tokens
    _unfinished: deque[UnfinishedDraft] = field(default_factory=deque)
    _num_recorded: int = 0
    _last_offered: int | None = None

    @property
    def next_number(self) -> int:
        """Of the first shard that is still to be recorded."""
        return self.shards.first + self._num_recorded

    @property
    def start(self) -> Cursor:
        """Where that shard begins."""
        return self.manifest.cursor_before(self.next_number)

    @property
    def stop(self) -> Cursor | None:
        """A place after which no source is needed, if one is known."""
        if self.shards.end is None or self.shards.end > len(self.manifest.shards):
            return None
        return self.manifest.cursor_before(self.shards.end)

    @property
    def leaves_out_documents(self) -> bool:
        """For what they hold, which is known only once they are whole."""
        return self.manifest.dedup != "none" or bool(self.manifest.item_files)

    def slots(self) -> Iterator[Slot]:
        """Those that are still to be made."""
        number = self.next_number
        while number != self.shards.end and (number == self.shards.first or self.go_on(number)):
            self._last_offered = number
            yield self.slot(number)
            number += 1

    def slot(self, number: int) -> Slot:
        """The end of a shuffled folder's validation, once found, changes the slots around it."""
        return replace(layout.slot(self.manifest, number), read_soon=self.has_budget)

    @property
    def ran_out_of_tokens(self) -> bool:
        """At the end: whether the drafter left a slot empty."""
        return self._last_offered == self.next_number

    def commit(self, draft: UnfinishedDraft, most_unfinished: int) -> None:
        """Have a draft recorded once it is written. This waits only while more than that many are unfinished."""
        self._unfinished.append(draft)
        if self.has_budget:  # a budget has room for one draft
            most_unfinished = 0
        while len(self._unfinished) > most_unfinished:
            self._record_next()
        self.commit_finished()

    def commit_finished(self) -> None:
        while self._unfinished and self._unfinished[0].done():
            self._record_next()

    def commit_all(self) -> None:
        while self._unfinished:
            self._record_next()

    def _record_next(self) -> None:
        try:
            self.record(self._unfinished.popleft().result())
        except BaseException:
            self._unfinished.clear()  # none may be recorded after a gap
            raise
        self._num_recorded += 1

    @contextmanager
    def committing(self) -> Iterator[None]:
        """The drafts that were filled before a failure are whole, and are kept. After Ctrl-C none is waited for."""
        try:
            yield
        except Exception:
            with suppress(Exception):  # the first failure is the one to report
                self.commit_all()
            raise
        self.commit_all()
