"""How the background builder of a budget starts. It imports little until it knows that it is the only one."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil

from sharder.folder import ledger
from sharder.folder.lock import BusyError, locked_in_background

_NICENESS = 10


def run_builder(folder: Path) -> None:
    """At low priority, so that training comes first."""
    with suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))
    logging.getLogger("sharder").setLevel(logging.WARNING)  # what it logs goes to a small file, for the loaders
    if not ledger.exists(folder):
        return
    with suppress(BusyError), locked_in_background(folder) as hold:  # another rank's builder may be there first
        from sharder.building.maintenance import build_for_loaders

        build_for_loaders(hold)
