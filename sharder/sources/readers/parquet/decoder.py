"""What a worker does with the bytes of some row groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from sharder.sources.chunks import Chunk, Decoder, Row
from sharder.sources.readers.arrow import BATCH_ROWS, Needed, array_of, unreadable
from sharder.sources.readers.columns import Column
from sharder.sources.readers.parquet.plain_text import PlainColumn, texts_of
from sharder.tokenizing.joined import Joined


@dataclass(frozen=True)
class GroupDecoder(Decoder):
    """Decodes a run of row groups, or some pages of one."""

    needed: Needed
    footer: bytes  # of their own
    main: Column  # the text's, or of whole rows the largest
    plain: tuple[PlainColumn, ...]  # that column of each group, if it may take the tuned path

    def rows(self, data: bytes, chunk: Chunk) -> Iterator[Row]:
        pages = texts_of(data, self.plain) if self.plain else None
        if pages is None:
            yield from self._rows_by_arrow(data, chunk.rows, unread_column=None)
        elif self.needed.text:
            row = chunk.rows.start
            for texts in pages:
                yield row, texts, ()
                row += len(texts)
        else:
            others = self._rows_by_arrow(data, chunk.rows, unread_column=self.main)
            name, strings = self.main.name, chain.from_iterable(map(Joined.strings, pages))
            for (row, record, tested), text in zip(others, strings, strict=True):
                if isinstance(record, dict):  # or else it is Bad
                    record[name] = text
                yield row, record, tested

    def _rows_by_arrow(self, data: bytes, rows: range, unread_column: Column | None) -> Iterator[Row]:
        """The unread column comes as nulls, which keep its place among a record's keys."""
        from sharder.sources.readers.parquet.footers import open_with  # 17 MB, which most workers never need

        row, columns = rows.start, self.needed.columns
        names = list(dict.fromkeys(column.name for column in columns if column != unread_column))
        try:
            file = open_with(self.footer, pa.BufferReader(data))
            for batch in file.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                arrays = [pa.nulls(len(batch)) if each == unread_column else array_of(batch, each) for each in columns]
                yield from self.needed.rows(arrays, row)
                row += batch.num_rows
            if row != rows.stop:
                raise pa.ArrowInvalid("rows are missing")
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.place(row), "Parquet", error) from error
