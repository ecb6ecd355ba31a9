"""--decontaminate: drop the documents that share a run of 50 letters with a benchmark's examples.

This module pins the benchmark's files in the recipe and drops the documents. The matching is shared with `grep --file`:
examples.py reads the examples, letters.py takes case, spacing and punctuation out of a text, and index.py finds the
runs of letters that a text shares with them. The rule decides the bytes, so it is a released format
(docs/reference/format.md).
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sharder import units
from sharder.concurrency.resources import release_freed_memory
from sharder.errors import SharderError
from sharder.folder.state import FolderState
from sharder.format.manifest import Manifest
from sharder.format.recipe import ExampleFile, Reading, Recipe
from sharder.options import as_strings
from sharder.paths import quoted
from sharder.sources.chunks import Chunk
from sharder.sources.origins import origin_of
from sharder.transforms import Description, Transform, WorkerStep
from sharder.transforms.decontaminate.examples import ExampleSource, locate_examples, pinned, read_index
from sharder.transforms.decontaminate.index import ExampleIndex
from sharder.transforms.tokens import MOST_ROWS_NAMED

_INDEX_BYTES_PER_BYTE = 8  # of a benchmark's files, in each worker
_MATCHES_SHOWN = 3


def _reason(benchmark: int) -> str:
    """Return the manifest's word for a document that matches that one of the recipe's benchmarks."""
    return f"contaminated:{benchmark}"


class Decontaminate(Transform):
    """Reads the benchmarks into an index, which every worker gets."""

    name = "decontaminate"
    needs_whole_documents = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._sources = [locate_examples(name) for name in dict.fromkeys(as_strings(self.given))]

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return reading

    def differences(self, recorded: Recipe) -> Iterator[str]:
        before = [each.name for each in recorded.decontaminate if not self._given_for(each)]
        known = [same for each in recorded.decontaminate for same in self._given_for(each)]
        now = [each.name for each in self._sources if each not in known]
        if changed := [name for name in now if name in before]:
            yield f"--decontaminate {units.some(changed)} has changed since"
        if missing := [name for name in before if name not in now]:
            yield f"--decontaminate {units.some(missing)} was given, and is not now"
        if added := [name for name in now if name not in before]:
            yield f"--decontaminate {units.some(added)} was not given"

    def _given_for(self, recorded: ExampleFile) -> list[ExampleSource]:
        return [each for each in self._sources if not any(each.origin.differences(recorded.source, trust_ends=True))]

    def open(self, reading: Reading, folder_state: FolderState | None) -> None:
        recorded = folder_state.manifest.own_recipe.decontaminate if folder_state else ()
        if not self._sources:
            self._sources = _confirmed(recorded)
        elif folder_state and folder_state.manifest.shards:  # local files may have moved
            self._sources = [pinned(self._given_for(each)[0], each.source) for each in recorded]
        else:
            self._sources = list(map(pinned, self._sources))

    def bytes_per_worker(self) -> int:
        return _INDEX_BYTES_PER_BYTE * sum(each.origin.source.size for each in self._sources)

    @cached_property
    def _index(self) -> ExampleIndex:
        index = read_index(self._sources)
        release_freed_memory()
        return index

    def worker_step(self, reading: Reading) -> WorkerStep:
        return _DropMatches(self._index)

    def record(self, recipe: Recipe) -> Recipe:
        index = self._index
        benchmarks = tuple(
            ExampleFile(
                source.name,
                source.origin.source,
                items=index.num_rows(index.examples_of(number)),
                too_short=index.num_rows(index.too_short(number)),
                with_common_text=index.num_rows(index.with_common_text(number)),
            )
            for number, source in enumerate(self._sources)
        )
        return replace(recipe, decontaminate=benchmarks)

    def check_inputs(self, recipe: Recipe) -> None:
        _confirmed(recipe.decontaminate)

    @staticmethod
    def describe(manifest: Manifest) -> Description:
        benchmarks, skipped = manifest.own_recipe.decontaminate, manifest.skipped
        lines, records = [], []
        for number, each in enumerate(benchmarks):
            num_dropped, matches = skipped.get(_reason(number), 0), manifest.first_matches.get(_reason(number), [])
            lines.append(f"Left out {units.plural(num_dropped, 'document')} for {each}")
            lines += [f"  {match}" for match in matches[:_MATCHES_SHOWN]]
            records.append(
                {
                    "name": each.name,
                    "items": each.items,
                    "too_short": each.too_short,
                    "with_common_text": each.with_common_text,
                    "documents": num_dropped,
                    "first_matches": matches,
                }
            )
        return Description(
            plan_lines=[f"Benchmark: {each}" for each in benchmarks],
            plan_keys={"decontaminate": benchmarks},
            summary_lines=lines,
            summary_keys={"decontaminate": records},
            reasons=dict.fromkeys(map(_reason, range(len(benchmarks)))),
        )


TRANSFORM = Decontaminate


def _confirmed(recorded: Sequence[ExampleFile]) -> list[ExampleSource]:
    """Return the recorded benchmarks, or raise if their files have changed."""
    sources = []
    for each in recorded:
        if not each.source.can_be_read_again:
            raise SharderError(
                f"This folder leaves out the items of {each.name}, a file on another machine. Get it, and run the "
                f"build command with --decontaminate {quoted(each.name)}."
            )
        origin = origin_of(each.source).confirm(range(len(each.source.files)), trust_ends=True)
        sources.append(ExampleSource(each.name, origin))
    return sources


@dataclass(frozen=True)
class _DropMatches(WorkerStep):
    index: ExampleIndex

    def leave_out(self, texts: Iterable[bytes], chunk: Chunk) -> dict[int, tuple[str, str | None]]:
        """Count each text for the first benchmark that it matches."""
        index, searched = self.index, [chunk.text_before + text for text in texts]
        first_matches = {match.text: match for match in reversed(index.matches(searched))}
        dropped: dict[int, tuple[str, str | None]] = {}
        num_dropped: Counter[str] = Counter()
        for position, match in sorted(first_matches.items()):
            reason, description = _reason(index.file_of(match.field)), None
            if num_dropped[reason] < MOST_ROWS_NAMED:  # finding the shared text takes time
                description = f'has "{index.shared_text(searched[position], match)}" of {index.place_of(match.field)}'
            num_dropped[reason] += 1
            dropped[position] = reason, description
        return dropped
