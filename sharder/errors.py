"""The expected failures. Each message says what happened, where, and what to do next."""


class SharderError(Exception):
    """Any expected failure."""

    def __str__(self) -> str:
        from sharder.terminal import printable  # not earlier: __main__ must first take the user's folder off the path

        return printable(super().__str__())


class UsageError(SharderError, ValueError):
    """An argument that cannot be right, whatever the data."""


class DamagedError(SharderError):
    """A shard, index or manifest is not what was written."""


class RangeError(SharderError, IndexError):
    """A token, document or window that the data does not have."""


def unexpected(summary: str, place: str) -> SharderError:
    """For an exception in a worker, which the caller sets as the cause."""
    return SharderError(
        f"A worker met an unexpected error on {place}: {summary}. Run it with --debug to see where, and please "
        "report it."
    )


def missing_extra(feature: str, package: str, extra: str) -> SharderError:
    return SharderError(
        f'{feature} needs {package}. Install it with: pip install {package}  (it is the extra "{extra}")'
    )


def cannot_read(path: object, error: OSError) -> SharderError:
    return SharderError(f"Cannot read {path}: {error.strerror}. Make it readable at that path, then run this again.")
