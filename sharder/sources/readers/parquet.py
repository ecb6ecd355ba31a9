"""Cut a Parquet file into chunks.

The footer says where each row group lies, so a worker decodes a group from just those bytes. The text of a large row
group is cut between its pages, by their headers, so that several workers can decompress it. A page that would fill the
memory is refused before Arrow decompresses it.

parquet_footer.py reads and writes footers, and parquet_pages.py decodes a chunk.
"""

import io
import threading
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from sharder import units
from sharder.concurrency.resources import release_freed_memory
from sharder.format.recipe import Cursor, Reading
from sharder.options import InputProblem, refuse_unless_allowed
from sharder.sources.chunks import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    TOO_LONG,
    Chunk,
    Row,
    Undecoded,
    Unread,
    bad_record,
    in_chunks,
)
from sharder.sources.readers import parquet_footer, parquet_pages
from sharder.sources.readers.arrow import BATCH_ROWS, array_of, interpolate, nth_record, unreadable
from sharder.sources.readers.parquet_footer import FooterWriter, RowGroup, StoredColumn, fits_one_worker, needed_leaves
from sharder.sources.readers.parquet_pages import (
    DATA_V1,
    DATA_V2,
    DELTA_LENGTH,
    DICTIONARY,
    MOST_HEADER_BYTES,
    PLAIN,
    GroupDecoder,
    PageHeader,
    PlainColumn,
    parse_header,
)
from sharder.storage.files import MOST_SKIPPED_BYTES, File, Prefetcher, Reader

_USUAL_HEADER_BYTES = 1024
_ROW_BYTES = 200  # that a row counts for at least, as its tokens and index entry take memory too

_MAX_PAGE_BYTES = 1_000_000_000  # a thousand books in one page, as `datasets` writes them, have half of that
_MAX_HIGHLY_PACKED_PAGE_BYTES = 256_000_000
_HIGH_PACKING = 10  # text packs to a third or a fifth

_MOST_MEAN_ROW_BYTES = 12_000  # for a large group to be cut at its pages, which often have 1,024 rows each
_WORTH_CUTTING_BYTES = 1024 * _MOST_MEAN_ROW_BYTES
_TAIL_BYTES = 1 << 16
_LARGE_FOOTER_BYTES = 1_000_000
_parsing = threading.Lock()  # a footer takes four times its size meanwhile, and --shuffle opens 64 files at once


@dataclass(frozen=True)
class _PageRun:
    """Consecutive pages that can be decoded without any others. A dictionary stays with all that point into it."""

    rows: range
    span: range
    unpacked_bytes: int = 0
    parts: tuple[bytes, ...] = ()  # its bytes, if they are kept
    num_entries: int = 0  # of its dictionary
    num_indices: int = 0  # that point into that

    @property
    def may_repeat(self) -> bool:
        return self.num_indices != self.num_entries

    @property
    def weight(self) -> int:
        return max(self.unpacked_bytes, len(self.span), _ROW_BYTES * len(self.rows))

    def joined_with(self, later: "_PageRun") -> "_PageRun":
        rows, span = range(self.rows.start, later.rows.stop), range(self.span.start, later.span.stop)
        unpacked_bytes, num_indices = self.unpacked_bytes + later.unpacked_bytes, self.num_indices + later.num_indices
        num_entries = self.num_entries + later.num_entries
        return _PageRun(rows, span, unpacked_bytes, self.parts + later.parts, num_entries, num_indices)


class ParquetFile:
    """A Parquet file whose footer has been read."""

    def __init__(self, file: File, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        footer = _read_footer(file)
        with _parsing:
            self._parse(footer)
            if len(footer) > _LARGE_FOOTER_BYTES:
                release_freed_memory()

    def _parse(self, footer: memoryview) -> None:
        file, reading = self._file, self._reading
        try:
            metadata = parquet_footer.parse_footer(footer)
            self._footers = FooterWriter(footer, metadata)
            stored = pq.ParquetSchema(metadata)  # `metadata.schema` makes a cycle, which would keep megabytes alive
            schema = stored.to_arrow_schema()
            paths = [stored.column(number).path for number in range(metadata.num_columns)]
        except (pa.ArrowException, OSError, ValueError) as error:
            raise unreadable(file.name, "Parquet", error) from error
        self._leaves = leaves = needed_leaves(file.name, schema, paths, metadata, reading)
        self._needed, self.column = leaves.needed, leaves.needed.text
        self._main = leaves.needed.columns[leaves.main_at]
        self.groups = parquet_footer.describe_row_groups(metadata, leaves.numbers, file.size)
        text = stored.column(leaves.numbers[0])
        is_flat = len(self._main.path) == 1 and paths.count(text.path) == 1 and not text.max_repetition_level
        self._is_only_text = self.column is not None and len(leaves.numbers) == 1
        is_text_of_rows = (
            self.column is None and self._main.holds == "strings" and self._main not in self._needed.tested
        )
        self._has_plain_text = (
            (self._is_only_text or is_text_of_rows) and is_flat and text.physical_type == "BYTE_ARRAY"
        )
        self._text_has_levels = bool(text.max_definition_level)
        self._main_is_a_leaf = self._main.name in paths  # as opposed to a list or a struct

    def _groups_before(self, row: int) -> int:
        return bisect_right(self.groups, row, key=lambda group: group.rows.stop)

    @cached_property
    def _has_large_group(self) -> bool:
        return not all(map(fits_one_worker, self.groups))

    @property
    def prefetcher(self) -> Prefetcher[range] | None:
        return self._download.prefetcher if self._download else None

    @cached_property
    def _download(self) -> Reader | None:
        """The one pass over a remote file that has a large group. `chunks` takes all groups from it, in order."""
        if not (self._file.is_remote and self._has_large_group):
            return None
        spans = []
        for first, *others in parquet_footer.gather_row_groups(self.groups, CHUNK_BYTES):
            if self._is_shared_out(first):  # the columns that --where tests then have readers of their own
                spans.append(first.stored_of(first.columns[0]))
            else:
                spans.append(self._span_of([first, *others]))
        if all(self._is_worth_checking(gap) for gap in _gaps(spans, self._file.size)):
            spans = [range(self._file.size)]
        return Reader(self._file, spans)

    def _span_of(self, gathered: list[RowGroup]) -> range:
        """The bytes of those groups' needed columns, and after the file's last rows those that its hash needs."""
        start, end = min(group.stored.start for group in gathered), max(group.stored.stop for group in gathered)
        if gathered[-1] is self.groups[-1] and self._is_worth_checking(self._file.size - end):
            end = self._file.size
        return range(start, end)

    def _is_shared_out(self, group: RowGroup) -> bool:
        """Among workers. Beside large groups, so are those that fall just short."""
        is_worth_cutting = self._has_large_group and group.encoded_bytes > _WORTH_CUTTING_BYTES
        return not fits_one_worker(group) or (is_worth_cutting and self._can_be_cut(group))

    def _can_be_cut(self, group: RowGroup) -> bool:
        """At its pages, as far as the footer tells."""
        has_usual_rows = group.encoded_bytes <= _MOST_MEAN_ROW_BYTES * len(group.rows) and not group.is_repetitive
        return self._is_only_text and self._has_plain_text and has_usual_rows

    def chunks(self, start: Cursor, chunk_bytes: int | None = None) -> Iterator[Chunk]:
        """The footer and the pages decide their sizes, whatever `chunk_bytes` is."""
        first_group = 0 if self._download else self._groups_before(start.row)  # so that they gather as its spans do
        for gathered in parquet_footer.gather_row_groups(self.groups[first_group:], CHUNK_BYTES):
            if gathered[-1].rows.stop <= start.row:
                continue
            if self._is_shared_out(gathered[0]):
                yield from self._cut(gathered[0], start.row)
            elif self._download:
                yield self._fetched(self._unread(gathered))
            else:
                yield self._unread(gathered)
        if self._download:
            self._download.finish()

    def chunks_with_fixed_cuts(self, groups: list[RowGroup]) -> Iterator[Chunk]:
        """A large group is decoded here, and cut by the size of its text. See `Feed.chunks_with_fixed_cuts`."""
        for gathered in parquet_footer.gather_row_groups(groups, CHUNK_BYTES):
            if fits_one_worker(gathered[0]):
                yield self._unread(gathered)
            else:
                yield from self.streamed(gathered[0], first_row=0)

    def _fetched(self, chunk: Chunk) -> Chunk:
        unread = chunk.content
        assert self._download and isinstance(unread, Unread)
        self._download.seek(unread.start)
        return replace(chunk, content=Undecoded(unread.decoder, self._download.read(unread.end - unread.start)))

    def _cut(self, group: RowGroup, first_row: int) -> Iterator[Chunk]:
        """A large group, at its pages as far as that goes."""
        row, text = group.rows.start, group.columns[0]
        if self._can_be_cut(group):
            reader = self._download or Reader(self._file)
            for run in _page_runs(reader, text.span, group.rows, CHUNK_BYTES, parquet_footer.MAX_GROUP_BYTES):
                if run.rows.stop > first_row:
                    if (chunk := self._chunk_of_pages(run, text)) is None:
                        break
                    yield chunk
                row = run.rows.stop
        if row < group.rows.stop:
            yield from self.streamed(group, max(row, first_row), download=self._download)

    def _chunk_of_pages(self, run: _PageRun, column: StoredColumn) -> Chunk | None:
        """None if its rows repeat, and may come to far more than its pages. The fast path takes no such rows."""
        part = replace(column, span=run.span, num_values=len(run.rows), unpacked_bytes=run.unpacked_bytes)
        decoder = self._decoder_for([(len(run.rows), (part,))], run.span.start)
        if not (run.parts or run.may_repeat):
            return Chunk(Unread(decoder, self._file, run.span.start, run.span.stop), run.rows, run.span.stop)
        data = b"".join(run.parts) or self._file.read(run.span.start, run.span.stop)
        if run.may_repeat and not parquet_pages.texts_of(data, decoder.plain):
            return None
        return Chunk(Undecoded(decoder, data), run.rows, run.span.stop)

    def _unread(self, groups: list[RowGroup]) -> Chunk:
        span, rows = self._span_of(groups), range(groups[0].rows.start, groups[-1].rows.stop)
        decoder = self._decoder_for([(len(group.rows), group.columns) for group in groups], span.start)
        return Chunk(Unread(decoder, self._file, span.start, span.stop), rows, span.stop)

    def _decoder_for(self, groups: list[tuple[int, tuple[StoredColumn, ...]]], start: int) -> GroupDecoder:
        """Each group is its number of rows and its columns. The decoder gets the file's bytes from `start` on."""
        plain = []
        for num_rows, (text, *_) in groups:
            if self._has_plain_text and text.codec in parquet_pages.CODECS and text.num_values == num_rows:
                span = range(text.span.start - start, text.span.stop - start)
                plain.append(PlainColumn(span, num_rows, text.codec, self._text_has_levels))
        footer = self._footers.footer_for(groups, start)
        of_each_group = tuple(plain) if len(plain) == len(groups) else ()
        return GroupDecoder(self._file.name, self._needed, footer, self._main, of_each_group)

    def _is_worth_checking(self, num_unneeded_bytes: int) -> bool:
        """Whether those are fetched too, so that a pass over the file can be checked against its SHA-256."""
        return bool(self._file.sha256) and not self._reading.shuffle and num_unneeded_bytes < MOST_SKIPPED_BYTES

    def _footer_for(self, groups: list[RowGroup], start: int) -> bytes:
        return self._footers.footer_for([(len(group.rows), group.columns) for group in groups], start)

    def streamed(
        self, group: RowGroup, first_row: int, chunk_bytes: int | None = None, download: Reader | None = None
    ) -> Iterator[Chunk]:
        """Decode a row group here, in sequence, into many chunks. It is for a group too large for one worker."""
        rows = group.rows
        place = f"{self._file.name}, row {rows.start}"
        row_bytes = group.encoded_bytes // max(1, len(rows))
        if row_bytes > MAX_RECORD_BYTES + 100_000 and self._reading.on_error == "fail":  # known without unpacking it
            raise bad_record(self._file.name, f"{place} to {rows[-1]}" if len(rows) > 1 else place, TOO_LONG)
        batch_size = max(1, min(1024, CHUNK_BYTES // 4 // max(1, row_bytes)))
        as_dictionary = self._dictionaries_in(group)

        def arrays(at: int) -> Iterator[pa.Array]:
            # A reader for each column, so that each moves forward only. A nested one is stored in several places.
            column, leaves = self._needed.columns[at], self._leaves.by_column[at]
            source = Reader(self._file, spans=())
            if len(leaves) == 1:
                stored = next(each for each in group.columns if each.leaf == leaves[0])
                end = group.stored_of(stored).stop
                shared = download if at == self._leaves.main_at else None
                own = shared or Reader(self._file, [range(stored.span.start, end)])
                source = _PageReader(self._file, own, stored.span, end, place, self._reading.allow)
            file = parquet_footer.open_with(self._footer_for([group], start=0), source, 1 << 20, as_dictionary)
            for batch in file.iter_batches(batch_size, columns=[column.name], use_threads=False):
                yield array_of(batch, column)

        def decoded() -> Iterator[Row]:
            row = rows.start
            for batch in zip(*map(arrays, range(len(self._needed.columns))), strict=True):
                if row + len(batch[0]) > first_row:
                    yield from islice(self._needed.rows(batch, row), max(0, first_row - row), None)
                row += len(batch[0])
            if row != rows.stop:
                raise pa.ArrowInvalid("rows are missing")

        try:
            yield from in_chunks(
                decoded(), self._file.name, lambda row: interpolate(row, rows, group.columns[0].span), chunk_bytes
            )
        except (pa.ArrowException, OSError) as error:
            raise unreadable(place, "Parquet", error) from error

    def _dictionaries_in(self, group: RowGroup) -> list[str]:
        """The columns to keep as dictionaries, because their rows may come to far more than the group."""
        return [self._main.name] if group.is_repetitive and self._main_is_a_leaf else []

    def record(self, at: Cursor) -> dict[str, object]:
        group = self.groups[self._groups_before(at.row)]
        source = Reader(self._file, spans=())
        file = parquet_footer.open_with(_read_footer(self._file), source, 1 << 22, self._dictionaries_in(group))
        return nth_record(file.iter_batches(BATCH_ROWS, [group.number], use_threads=False), at.row - group.rows.start)


def _gaps(spans: list[range], size: int) -> list[int]:
    """The bytes before, between and after those of a file."""
    return [after.start - before.stop for before, after in pairwise([range(0), *spans, range(size, size)])]


@lru_cache(maxsize=1)  # the plan reads the first file's just before the build does
def _read_footer(file: File) -> memoryview:
    tail = file.read(max(0, file.size - _TAIL_BYTES), file.size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or length > file.size:
        raise unreadable(file.name, "Parquet", "it has no footer")
    if length <= len(tail):
        return memoryview(tail)[-length:]
    return file.view(file.size - length, file.size)


def _page_runs(reader: Reader, span: range, rows: range, usual_bytes: int, most_bytes: int) -> Iterator[_PageRun]:
    """Of a column that is nested in no other. They end early, before a run that is too large or is not understood."""
    run = _PageRun(rows[:0], span[:0])
    for header, page in _pages(reader, span, rows.start, most_bytes):
        if header.kind == DICTIONARY and page.span.start == span.start:
            page = replace(page, num_entries=header.num_values)
        elif header.kind not in (DATA_V1, DATA_V2) or header.num_values < 0 or page.rows.stop > rows.stop:
            return
        elif header.points_into_dictionary and run.num_entries:
            page = replace(page, num_indices=header.num_values)
        elif header.encoding not in (PLAIN, DELTA_LENGTH):  # in the others, a page's size says little of its text's
            return
        elif run.rows and run.weight + page.weight > usual_bytes:
            yield run
            run = _PageRun(page.rows[:0], page.span[:0])
        run = run.joined_with(page)
        if run.weight > most_bytes:
            return
    if run.rows and run.span.stop == span.stop:
        yield run


def _pages(reader: Reader, span: range, row: int, most_bytes: int) -> Iterator[tuple[PageHeader, _PageRun]]:
    """A download passes only once, so its bytes are kept. Of a local file, only the headers are read."""
    reader.seek(span.start)
    head = b""  # what has been read of the span
    while span:
        for length in (_USUAL_HEADER_BYTES, MOST_HEADER_BYTES):
            head += reader.read(max(0, min(length, len(span)) - len(head)))
            if header := parse_header(head):
                break
        if header is None or (num_bytes := header.num_bytes + header.stored_bytes) > min(len(span), most_bytes):
            return
        parts: tuple[bytes, ...] = ()
        if reader.prefetcher:
            parts = (head[:num_bytes], reader.read(max(0, num_bytes - len(head))))
        else:
            reader.seek(max(0, num_bytes - len(head)), io.SEEK_CUR)
        rows = range(row, row if header.kind == DICTIONARY else row + header.num_values)
        yield header, _PageRun(rows, span[:num_bytes], header.unpacked_bytes, parts)
        span, head, row = span[num_bytes:], head[num_bytes:], rows.stop


class _PageReader(Reader):
    """Reads one column of a row group for Arrow, and looks at each page's header as it goes by.

    The bytes come from `source`, which others may use between two reads. Nothing from `end` on is read.
    """

    def __init__(self, file: File, source: Reader, span: range, end: int, place: str, allowed: tuple[str, ...]) -> None:
        super().__init__(file, spans=())
        self._source, self._end = source, end
        self._unseen = span  # from the next header on
        self._place = place
        self._allowed = allowed

    def read(self, size: int = -1) -> bytes:
        start = self._source.seek(self.tell())
        num_left = max(0, self._end - start)
        data = self._source.read(num_left if size < 0 else min(size, num_left))
        self.seek(start + len(data))
        while self._unseen and start <= self._unseen.start < start + len(data):
            header = parse_header(data[self._unseen.start - start : self._header_end() - start])
            header = header or parse_header(self._file.read(self._unseen.start, self._header_end()))
            if header is None:  # Arrow will say what is wrong with it
                self._unseen = range(0)
                break
            self._refuse_if_huge(header.stored_bytes, header.unpacked_bytes)
            self._unseen = self._unseen[header.num_bytes + header.stored_bytes :]
        return data

    def _header_end(self) -> int:
        return min(self._unseen.stop, self._unseen.start + MOST_HEADER_BYTES)

    def _refuse_if_huge(self, stored_bytes: int, unpacked_bytes: int) -> None:
        limit = _MAX_HIGHLY_PACKED_PAGE_BYTES if unpacked_bytes > _HIGH_PACKING * stored_bytes else _MAX_PAGE_BYTES
        if unpacked_bytes > limit:
            message = (
                f"{self._place}: a page of {units.size(stored_bytes)} unpacks to {units.size(unpacked_bytes)}, over "
                f"the limit of {units.size(limit)}. Write the file again with smaller row groups, and with no record "
                f"over {units.size(MAX_RECORD_BYTES)}."
            )
            refuse_unless_allowed([InputProblem("large-pages", message)], self._allowed)
