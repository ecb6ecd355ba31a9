"""The rows of some Parquet files, written again as data sets on the Hub are reported to be."""

from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_FINEWEB_GROUPS = 726
_FINEWEB_FOOTER_BYTES = 2_700_000


def as_datasets_writes(paths: list[Path], folder: Path, group_bytes: int) -> list[Path]:
    """By `datasets` itself, whose row groups have 100 MB unless it is told otherwise."""
    import datasets

    datasets.disable_progress_bars()
    folder.mkdir()
    written = [folder / f"{number:03d}.parquet" for number in range(len(paths))]
    for path, target in zip(paths, written, strict=True):
        table = pq.read_table(path)
        datasets.Dataset(table).to_parquet(target, batch_size=len(table) * group_bytes // table.nbytes)
    return written


def like_fineweb(paths: list[Path], target: Path) -> Path:
    """One file with as many groups of 1,000 rows as FineWeb's have, and as large a footer.

    Most of such a footer is each group's least and greatest text. A writer leaves those out if they are long, so the
    size depends on the rows. Two short texts in each group make it that of FineWeb.
    """
    length = (_FINEWEB_FOOTER_BYTES // _FINEWEB_GROUPS - 1250) // 2
    batches = (batch for path in cycle(paths) for batch in pq.ParquetFile(path).iter_batches(1000))
    schema = pq.read_schema(paths[0])
    column = schema.get_field_index("text")
    with pq.ParquetWriter(target, schema) as writer:
        for batch in islice(batches, _FINEWEB_GROUPS):
            first, second, *others = batch["text"].to_pylist()
            texts = [f"\t\t{first[: length // 2]:{length}}", f"\uffee{second[: length // 2]:{length}}", *others]
            writer.write_batch(batch.set_column(column, schema.field(column), pa.array(texts, schema.types[column])))
    return target
