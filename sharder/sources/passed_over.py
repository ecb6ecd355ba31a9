"""Recording the files of a source that are not read, and checking that they do not hold most of its data."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from sharder import units
from sharder.doubts import Doubt
from sharder.folder.recipe import PassedOver, Source, SourceFile
from sharder.sources import kinds

_MOST_NAMES = 10
_MOST_NAME_LENGTH = 200
_USUAL_PACKING = 3  # the bytes of text for each byte of a compressed file
_OTHER_DATA_ENDINGS = {".avro", ".jsonlines", ".ldjson", ".log", ".orc", ".parq", ".pq", ".text", ".wet", ".xml"}
# These may follow a data ending, as in a.jsonl.idx, in the name of a file that was derived from the data.
_DERIVED_ENDING = re.compile(r"\.(bin|crc|gif|idx|index|jpe?g|mp[34]|np[yz]|pdf|pkl|png|pt|svg|wav|webp)")
_NAME_OF_A_PART = re.compile(r"[^.]*\d[^.]*|.*\.\d+|x[a-z]{2}")  # such as wiki_00, corpus.001, or xaa from `split`


def record(
    read: Sequence[SourceFile], unread: Sequence[SourceFile], on_purpose: Sequence[SourceFile] = ()
) -> PassedOver | None:
    """Sum up the files that are passed over. Those `on_purpose` are known not to be data, such as a table's log."""
    like_data = [file for file in unread if _is_named_like_data(file.path)]
    first = set(like_data)
    files = sorted([*unread, *on_purpose], key=lambda file: (file not in first, -file.size, file.path))
    if not files:
        return None
    return PassedOver(
        files=len(files),
        bytes=sum(file.size for file in files),
        names=tuple(file.path[-_MOST_NAME_LENGTH:] for file in files[:_MOST_NAMES]),
        look_like_most_data=sum(map(_unpacked_bytes, like_data)) > sum(map(_unpacked_bytes, read)),
    )


def doubts_about(source: Source) -> Iterator[Doubt]:
    if (passed_over := source.passed_over) and passed_over.look_like_most_data:
        yield Doubt(
            "passed-over",
            f"Most of the data seems to be in files that would not be read: {passed_over}. Only "
            f"{units.size(source.size)} would be read. {kinds.advice_for_unread(passed_over.names)} "
            "If those files are not data, leave them out with --exclude.",
        )


def _is_named_like_data(path: str) -> bool:
    """Tell archives, numbered parts and names such as a.jsonl.1 from images, programs and other files."""
    name = PurePosixPath(path.lower())
    if kinds.is_about_the_data(path) or _DERIVED_ENDING.fullmatch(name.suffix):
        return False
    has_data_ending = any(kinds.file_type(ending) or ending in _OTHER_DATA_ENDINGS for ending in name.suffixes)
    is_packed = kinds.is_archive(path) or kinds.compression(path) is not None
    return has_data_ending or is_packed or bool(_NAME_OF_A_PART.fullmatch(name.name))


def _unpacked_bytes(file: SourceFile) -> int:
    return file.size * (_USUAL_PACKING if kinds.compression(file.path) else 1)
