"""Which of the names in a remote's listing are read."""

from pathlib import PurePosixPath

from sharder.doubts import Doubt
from sharder.errors import SharderError
from sharder.folder.recipe import Reading
from sharder.safe_text import get_logger
from sharder.sources import kinds
from sharder.sources.patterns import without_excluded
from sharder.units import some

log = get_logger(__name__)


def to_read(paths: list[str], exclude: tuple[str, ...], reading: Reading, place: str) -> tuple[list[str], list[Doubt]]:
    """Those that are not excluded and that sharder has a reader for. `place` is for a message."""
    kept, doubts = without_excluded(paths, PurePosixPath(), exclude)
    if paths and not kept:
        raise SharderError("Nothing to read: --exclude leaves out every file.")
    unread = [path for path in kept if not kinds.file_type(path, reading.file_type)]
    readable = [path for path in kept if kinds.file_type(path, reading.file_type)]
    if not readable:
        why = f"Passed over: {some(unread)}. {kinds.advice_for_unread(unread)}" if unread else "It has no such files."
        raise SharderError(f"Nothing to read in {place}. {why}")
    if unread:
        log.warning(
            "Passed over files that sharder does not read: %s. %s", some(unread), kinds.advice_for_unread(unread)
        )
    return readable, doubts
