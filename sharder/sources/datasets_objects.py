"""What sharder must know of a datasets.Dataset, without importing that library."""

import hashlib
from collections.abc import Iterable
from itertools import islice

_ROWS_TO_RECOGNISE = 100


def has_transform(records: object) -> bool:
    """Check for `with_transform`, which a Dataset stores as one of its formats."""
    format = getattr(records, "format", None)
    return isinstance(format, dict) and format.get("type") == "custom"


def fingerprint(records: Iterable[object]) -> str | None:
    """Return a text by which a Dataset is recognised again, or None for any other object.

    A Dataset's own fingerprint knows an imported transform only by its name, so the first rows are hashed too.
    """
    own: str | None = getattr(records, "_fingerprint", None) if hasattr(records, "select") else None
    if own is None or not has_transform(records):
        return own
    first_rows = ascii(list(islice(records, _ROWS_TO_RECOGNISE)))
    return f"{own}-{hashlib.sha256(first_rows.encode()).hexdigest()[:16]}"
