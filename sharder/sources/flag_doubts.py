"""Flags that apply to none of a source's files."""

from sharder.doubts import Doubt
from sharder.folder.recipe import Reading, Source
from sharder.safe_text import get_logger
from sharder.sources import kinds

log = get_logger(__name__)


def idle_flags(source: Source, reading: Reading) -> list[Doubt]:
    """Those that would have changed the documents. The others, which ask for what is so anyway, get a warning."""
    types = {kinds.file_type(file.path, reading.file_type) for file in source.files}
    if not source.can_be_read_again:
        types = {None}
    has_records_on_lines = bool(types & {"jsonl", "csv", "tsv"})
    doubts = []
    for flag, is_given, applies, purpose, is_harmless in (
        ("--lines", reading.lines, types & {"text"}, "plain text files", has_records_on_lines),
        ("--separator", reading.separator, types & {"text"}, "plain text files", False),
        ("--column", reading.column, types - {"text"}, "files that have columns", reading.column == ("text",)),
        ("--no-quotes", not reading.quotes, types & {"csv", "tsv"}, "CSV and TSV files", True),
        ("--encoding", reading.encoding, types & set(kinds.TEXT_FORMATS), "text, JSON, CSV and TSV files", True),
        ("--as", reading.file_type, types - {None}, "files", True),
    ):
        if is_given and not applies:
            message = f"{flag} does nothing here: it is for {purpose}, and this source has none."
            if is_harmless:
                log.warning("%s", message)
            else:
                doubts.append(Doubt("unused-flag", f"{message} Leave it out, or name the files' type with --as."))
    return doubts
