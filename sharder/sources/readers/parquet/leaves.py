"""Where a Parquet file keeps its columns. A leaf is a stored column, and a nested column has several."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from sharder.folder.recipe import Reading
from sharder.sources.readers.arrow import Needed, needed_columns


@dataclass(frozen=True)
class Leaves:
    """Those of the needed columns, by their numbers in the file."""

    needed: Needed
    by_column: list[list[int]]  # in the order of `needed.columns`
    main_at: int  # the place there of the text's column. Of whole rows, the largest stands for it

    @property
    def numbers(self) -> list[int]:
        """Those of the main column first."""
        others = self.by_column[: self.main_at] + self.by_column[self.main_at + 1 :]
        return [leaf for leaves in (self.by_column[self.main_at], *others) for leaf in leaves]


def needed_leaves(
    name: str, schema: pa.Schema, paths: list[str], metadata: pq.FileMetaData, reading: Reading
) -> Leaves:
    """`paths` has each leaf's, such as "choices.list.element". Sizes go by the first row group."""
    leaf_bytes = [0] * len(paths)
    if metadata.num_row_groups:
        group = metadata.row_group(0)
        leaf_bytes = [group.column(leaf).total_uncompressed_size for leaf in range(len(paths))]
    names = set(schema.names)
    owned: dict[str, list[int]] = defaultdict(list)
    sizes = Counter({path: size for path, size in zip(paths, leaf_bytes, strict=True) if path not in names})
    for leaf, owner in enumerate(paths):
        while owner not in names and "." in owner:
            owner = owner.rpartition(".")[0]
        owned[owner].append(leaf)
        sizes[owner] += leaf_bytes[leaf]
    needed = needed_columns(name, schema, reading, sizes)
    if needed.text:
        return Leaves(needed, [[paths.index(column.name)] for column in needed.columns], main_at=0)
    kept = [sorted(owned[column.name], key=leaf_bytes.__getitem__, reverse=True) for column in needed.kept]
    tested = [[paths.index(column.name)] for column in needed.tested]
    return Leaves(needed, kept + tested, main_at=max(range(len(kept)), key=lambda at: leaf_bytes[kept[at][0]]))
