"""Errors about the content of a source file. They name the file, so that a build can withdraw its shards."""

from sharder.errors import SharderError
from sharder.safe_text import printable


class SourceFileError(SharderError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name = name
        self.message = message

    def __str__(self) -> str:
        return printable(self.message)


class DamagedFileError(SourceFileError):
    """The file has failed its checksum, so any text that came from it may be wrong."""


class BadRecordError(SourceFileError):
    """One record of the file cannot be read."""
