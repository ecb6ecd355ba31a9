"""--where: keep the rows that pass a comparison of a column with a constant."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sharder.folder.manifest import Manifest
from sharder.folder.recipe import Reading
from sharder.options import as_strings
from sharder.sources.chunks import Bad, Chunk, Row
from sharder.sources.where import parse_conditions
from sharder.transforms import Description, Transform, WorkerStep

_REASON = "filtered"


class Where(Transform):
    """Records the conditions in `Reading.where`, from which the readers know which columns to decode."""

    name = "where"
    changes_size = keeps_unevenly = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._conditions = tuple(sorted({str(each) for each in parse_conditions(as_strings(self.given))}))

    def configure(self, reading: Reading, begun: Reading | None) -> Reading:
        return replace(reading, where=self._conditions, numbers_as_printed=bool(self._conditions))

    def worker_step(self, reading: Reading) -> WorkerStep:
        return FilterRows(reading)

    @staticmethod
    def describe(manifest: Manifest) -> Description:
        conditions = " and ".join(manifest.own_recipe.reading.where)
        return Description(info_rows={"where": conditions}, reasons={_REASON: "dropped by --where"})


TRANSFORM = Where


@dataclass(frozen=True)
class FilterRows(WorkerStep):
    reading: Reading

    def rows(self, rows: Iterator[Row], chunk: Chunk) -> Iterator[Row]:
        conditions, as_printed = parse_conditions(self.reading.where), self.reading.numbers_as_printed
        for number, content, values in rows:
            if not isinstance(content, Bad):
                try:
                    # All conditions are tested, so that one that cannot be tested is found whatever the others say.
                    verdicts = [each.holds(value, as_printed) for each, value in zip(conditions, values, strict=True)]
                    content = content if all(verdicts) else _REASON
                except ValueError as error:
                    content = Bad(str(error))
            yield number, content, values
