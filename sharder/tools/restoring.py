"""A repair, and a budget's background process. Their shards come from the source, or from a remote."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from sharder import threads
from sharder.building import background as demand
from sharder.cache.background import reporting
from sharder.folder import files
from sharder.folder.ledger import Ledger, has_manifest
from sharder.folder.lock import BusyError, Hold, ReplacedError, locked, locked_in_background
from sharder.transforms.map.row_function import RowFunction

if TYPE_CHECKING:
    from sharder.building.puller import Puller


_NICENESS = 10


def repair(folder: Path, numbers: Iterable[int], function: RowFunction | None = None) -> None:
    """Those shards and their indexes, and the copy of the tokenizer if it needs it. `function` is --map."""
    with files.explaining_disk_errors(folder), locked(folder) as hold:
        ledger = Ledger.load(folder)
        if ledger.pulled:
            with _open_puller(hold, ledger, is_patient=False) as puller:
                puller.keep_tokenizer(over_damage=True)
                puller.repair(sorted(numbers))
        else:
            from sharder.building import maintenance

            maintenance.repair(hold, ledger, sorted(numbers), function)


def serve_loaders(folder: Path) -> None:
    """Bring shards for as long as the folder has loaders, at low priority. The caller turns SIGTERM into Ctrl-C."""
    with suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))
    if not has_manifest(folder):
        return
    # Another rank's process may be there first, so little is imported until this one has the lock.
    with suppress(BusyError), locked_in_background(folder) as hold, reporting(hold):
        _serve_until_interrupted(hold)


def _serve_until_interrupted(hold: Hold) -> None:
    with suppress(KeyboardInterrupt, ReplacedError), files.explaining_disk_errors(hold.folder):
        ledger = Ledger.load(hold.folder)
        if not ledger.has_background_builder:
            return
        watch = threads.start(demand.interrupt_when_unneeded, hold)
        if ledger.pulled:
            with _open_puller(hold, ledger, is_patient=True) as puller:
                if ledger.max_disk:
                    demand.serve_loaders(ledger, puller, watch)
                else:
                    puller.download_the_rest()
        else:
            from sharder.building import maintenance

            maintenance.build_for_loaders(hold, ledger, watch)


@contextmanager
def _open_puller(hold: Hold, ledger: Ledger, is_patient: bool) -> Iterator["Puller"]:
    from sharder.building.puller import Puller
    from sharder.remote.locations import open_remote
    from sharder.remote.storage import MOST_CONNECTIONS, Fetching
    from sharder.tools.pulling.offer import as_pinned

    assert ledger.pulled
    fetching = Fetching(MOST_CONNECTIONS, is_patient)
    with closing(open_remote(ledger.pulled.url, fetching, ledger.pulled.commit)) as remote:
        yield Puller(hold, ledger, remote, as_pinned(remote, ledger))
