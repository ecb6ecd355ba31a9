"""Failures after which a build must know which source file it was."""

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
    """It has failed a check of its whole, so that any text that came from it may be wrong."""


class BadRecordError(SourceFileError):
    """A record of it cannot be read."""
