"""Warnings that a source is read as asked, but probably not as meant. Each is given once."""

import logging
import re
from collections.abc import Iterable, Sequence

from sharder.folder.recipe import FileType, Reading, Source
from sharder.sources import kinds
from sharder.sources.chunks import Chunk, TextColumn, Undecoded

log = logging.getLogger(__name__)

_COMMON_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "</s>", "<eos>")
_ADDRESS = re.compile(rb"https?://\S+")


class Doubts:
    """Looks at one source's flags, at the column of each file that is read, and at the text that the plan samples."""

    def __init__(self, source: Source, reading: Reading) -> None:
        self._source = source
        self._reading = reading
        self._given: set[str] = set()
        self._first_uses: dict[str, tuple[TextColumn, int]] = {}  # by a column's name, with the file that had it
        self._check_flags()

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            log.warning("%s", message)

    def _check_flags(self) -> None:
        """Warn of those that apply to none of the source's files."""
        reading = self._reading
        types = {kinds.file_type(file.path, reading.file_type) for file in self._source.files}
        if not self._source.can_be_read_again:
            types = {None}
        text: set[FileType | None] = {"text"}
        for flag, is_given, applies, purpose in (
            ("--lines", reading.lines, types & text, "plain text files"),
            ("--separator", reading.separator, types & text, "plain text files"),
            ("--column", reading.column, types - text, "files that have columns"),
            ("--no-quotes", not reading.quotes, types & {"csv", "tsv"}, "CSV and TSV files"),
            ("--encoding", reading.encoding, types & set(kinds.TEXT_FORMATS), "text, JSON, CSV and TSV files"),
            ("--as", reading.file_type, types - {None}, "files"),
        ):
            if is_given and not applies:
                self._warn(flag, f"{flag} does nothing here: it is for {purpose}, and this source has none.")

    def check_column(self, file: int, column: TextColumn | None) -> None:
        if column is None:
            return
        if column.doubt:
            self._warn(f"column {column.name}", column.doubt)
        if column.name in self._first_uses:
            return
        self._first_uses[column.name] = column, file
        for name, (each, number) in self._first_uses.items():
            others = [other for other in self._first_uses if other != name]
            if each.is_unusual and others:
                self._warn(
                    f"unusual {name}",
                    f"{self._source.files[number].path} is read from its column {name!r}, and other files from "
                    f"{others[0]!r}. If it is a stray file, leave it out with --exclude.",
                )

    def check_sample(self, chunk: Chunk, texts: Sequence[bytes], special_tokens: Iterable[str]) -> None:
        """`texts` are the documents of that chunk."""
        name = self._source.files[chunk.file].path
        self.check_column(chunk.file, chunk.column)
        for marker in dict.fromkeys([*_COMMON_MARKERS, *special_tokens]):
            self._check_marker(name, texts, marker)
        if any(text.count(0, 0, 200) > 1 for text in texts[:100]):
            self._warn(
                "binary",
                f"{name} has NUL characters, as a binary file has, or UTF-16 without a byte-order mark. "
                "Leave it out with --exclude, or add --encoding utf-16-le.",
            )
        if chunk.column and 2 * sum(bool(_ADDRESS.fullmatch(text)) for text in texts) > len(texts):
            self._warn("addresses", f"In {name}, the column {chunk.column.name!r} holds addresses. Check --column.")
        self._check_quotes(chunk)

    def _check_quotes(self, chunk: Chunk) -> None:
        from sharder.sources.readers.delimited import Table  # which loads Arrow

        if isinstance(content := chunk.content, Undecoded) and isinstance(table := content.decoder, Table):
            row = table.swallowing_row(bytes(content.data), chunk)
            if row is not None:
                self._warn(
                    "quotes",
                    f"{table.place(row)}: a quoted cell runs on through lines that look like rows of their own. "
                    "If quotes are just text in this file, add --no-quotes.",
                )

    def _check_marker(self, name: str, texts: Sequence[bytes], marker: str) -> None:
        holding = [text for text in texts if marker.encode() in text]
        if not holding:
            return
        problem = f"{name} holds {marker}, which is tokenized as ordinary text, and not as that special token."
        if self._source.can_be_read_again and kinds.file_type(name, self._reading.file_type) == "text":
            own_line = re.search(rb"\n%s\n" % re.escape(marker.encode()), holding[0])
            separator = rf"\n{marker}\n" if own_line and not holding[0].endswith(marker.encode()) else marker
            self._warn("marker", f"{problem} If it stands between documents, use --separator '{separator}'.")
        elif 2 * len(holding) >= len(texts):  # web pages mention these now and then
            self._warn("marker", f"{problem} Sharder adds the delimiter itself, so take this one out of the text.")
