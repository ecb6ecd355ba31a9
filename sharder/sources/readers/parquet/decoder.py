"""What a worker does with the bytes of some row groups."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from sharder.sources.chunks import Chunk, Decoder, Row
from sharder.sources.readers.arrow import BATCH_ROWS, Needed, unreadable
from sharder.sources.readers.parquet.plain_text import PlainColumn, texts_of


@dataclass(frozen=True)
class GroupDecoder(Decoder):
    """Decodes a run of row groups, or some pages of one."""

    needed: Needed
    footer: bytes  # of their own
    plain: tuple[PlainColumn, ...]  # one for each group, if the text is all that is needed and may take the tuned path

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        if self.plain and (pages := texts_of(data, self.plain)) is not None:
            row = chunk.rows.start
            for texts in pages:
                yield row, texts, ()
                row += len(texts)
        else:
            yield from self._rows_by_arrow(data, chunk.rows)

    def _rows_by_arrow(self, data: bytes, rows: range) -> Iterator[Row]:
        from sharder.sources.readers.parquet.footers import open_with  # 17 MB, which most workers never need

        row = rows.start
        names = list(dict.fromkeys(column.name for column in self.needed.columns))
        try:
            file = open_with(self.footer, pa.BufferReader(data))
            for batch in file.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                yield from self.needed.rows_of(batch, row)
                row += batch.num_rows
            if row != rows.stop:
                raise pa.ArrowInvalid("rows are missing")
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.place(row), "Parquet", error) from error
