"""How the background builder of a budget starts. It imports little until it knows that it is the only one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from sharder.cache.background import reporting
from sharder.folder.ledger import has_manifest
from sharder.folder.lock import BusyError, Hold, locked_in_background

_NICENESS = 10


def run_builder(folder: Path, serve_loaders: Callable[[Hold], None]) -> None:
    """At low priority, so that training comes first."""
    with suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))
    if not has_manifest(folder):
        return
    # Another rank's builder may be there first.
    with suppress(BusyError), locked_in_background(folder) as hold, reporting(hold):
        serve_loaders(hold)
