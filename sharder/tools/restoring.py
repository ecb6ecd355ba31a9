"""A repair, and a budget's background process. Their shards come from the source, or from a remote."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from sharder import threads
from sharder.cache import demand
from sharder.cache.room import NoRoomError
from sharder.folder import files
from sharder.folder.ledger import Ledger
from sharder.folder.lock import Hold, ReplacedError, locked
from sharder.sources.row_function import RowFunction

if TYPE_CHECKING:
    from sharder.tools.pulling.puller import Puller


def repair(ledger: Ledger, numbers: list[int], function: RowFunction | None) -> None:
    """Those shards and their indexes, and the copy of the tokenizer if it needs it."""
    folder = ledger.folder
    if ledger.pulled is None:
        from sharder.building import maintenance

        maintenance.repair(folder, numbers, function)
        return
    with files.explaining_disk_errors(folder), locked(folder) as hold, _open_puller(hold, is_patient=False) as puller:
        puller.keep_tokenizer(over_damage=True)
        try:
            puller.download(numbers, over_damage=True)
        except NoRoomError:  # damaged shards can fill a small budget. Those for training come when they are needed
            assert puller.room
            left = [number for number in numbers if number not in puller.brought]
            puller.room.evict_damaged([number for number in left if ledger.manifest.shards[number].split == "train"])
            puller.download(
                [number for number in left if ledger.manifest.shards[number].split == "val"], over_damage=True
            )


def serve_loaders(hold: Hold) -> None:
    """Bring shards for as long as the folder has loaders. The caller turns SIGTERM into Ctrl-C."""
    if Ledger.load(hold.folder).pulled is None:
        from sharder.building import maintenance

        maintenance.build_for_loaders(hold)
        return
    with suppress(KeyboardInterrupt, ReplacedError), files.explaining_disk_errors(hold.folder):
        watch = threads.start(demand.interrupt_when_unneeded, hold)
        with _open_puller(hold, is_patient=True) as puller:
            if puller.room:
                demand.serve_loaders(puller.ledger, puller.room, puller, watch)


@contextmanager
def _open_puller(hold: Hold, is_patient: bool) -> Iterator["Puller"]:
    from sharder.remote.locations import open_remote
    from sharder.remote.storage import MOST_CONNECTIONS, Fetching
    from sharder.tools.pulling.offer import as_pinned
    from sharder.tools.pulling.puller import Puller

    ledger = Ledger.load(hold.folder)
    assert ledger.pulled
    with closing(
        open_remote(ledger.pulled.url, Fetching(MOST_CONNECTIONS, is_patient), ledger.pulled.commit)
    ) as remote:
        yield Puller(hold, ledger, remote, as_pinned(remote, ledger))
