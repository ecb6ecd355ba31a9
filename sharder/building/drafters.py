"""Starting the workers and opening the source, for every kind of run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from sharder.building.job import Drafter
from sharder.building.pipeline import LocalDrafter
from sharder.folder import files
from sharder.folder.recipe import Reading
from sharder.remote.storage import CONNECTIONS_FOR_A_WORKER, MOST_CONNECTIONS, Fetching
from sharder.sources.items.files import ItemSource, read_index
from sharder.sources.origins import Origin
from sharder.tokenizing.cuts import Cutter
from sharder.tokenizing.tokenizer import Tokenizer
from sharder.workers.pool import Pool
from sharder.workers.resources import default_workers, release_freed_memory

_WORKER_IMPORTS = ("sharder.building.tokenize", "sharder.sources.readers.parquet.decoder", "gigatoken")
_INDEX_BYTES_PER_BYTE = 8  # of a file of items, in each worker
_BYTES_PER_WORKER = 2_000_000  # starting one takes longer than it needs for less


@contextmanager
def on_this_machine(
    origin: Origin,
    reading: Reading,
    item_sources: Sequence[ItemSource],
    load_tokenizer: Callable[[], Tokenizer],
    num_workers: int | None,
    patient: bool = False,
) -> Iterator[Drafter]:
    """The workers start first, so that they load their libraries while this process loads its own.

    With `patient`, even the first request waits for the network.
    """
    with closing(Pool(num_workers or _enough_workers(origin, item_sources), _WORKER_IMPORTS)) as pool:
        items = read_index(item_sources) if item_sources else None
        release_freed_memory()
        tokenizer = load_tokenizer()
        fetching = Fetching(min(CONNECTIONS_FOR_A_WORKER * pool.num_workers, MOST_CONNECTIONS), patient)
        with origin.open(reading, Cutter(tokenizer), fetching) as feed:
            yield LocalDrafter(feed, tokenizer, items, pool)


def _enough_workers(origin: Origin, item_sources: Sequence[ItemSource]) -> int:
    fitting = default_workers(
        more_bytes_each=_INDEX_BYTES_PER_BYTE * sum(each.origin.source.size for each in item_sources)
    )
    return fitting if origin.num_bytes is None else min(fitting, 1 + origin.num_bytes // _BYTES_PER_WORKER)


@contextmanager
def on_ray(
    origin: Origin,
    reading: Reading,
    item_sources: Sequence[ItemSource],
    tokenizer: Tokenizer,
    num_workers: int | None,
    address: str,
    folder: Path,
) -> Iterator[Drafter]:
    from sharder.sources.file_feed import FileFeed
    from sharder.workers import ray_pool as cluster

    folder, items = folder.absolute(), read_index(item_sources) if item_sources else None
    fetching = Fetching(pause_file=folder / files.PRIVATE / "pause")
    with (
        origin.open(reading, Cutter(tokenizer), fetching) as feed,
        cluster.connected(address, num_workers or default_workers()),
    ):
        from sharder.building.on_ray import RayDrafter

        assert isinstance(feed, FileFeed)
        # Having no network fails quickly here. After this first answer, the nodes' copies of the client are patient.
        feed.check_reachable([0])
        cluster.check_nodes(folder, None if origin.is_remote else feed.file(0).name)
        most_tasks = None if address == "local" else num_workers  # a local cluster has that many CPUs
        with closing(RayDrafter(feed, tokenizer, items, origin.is_remote, most_tasks)) as drafter:
            yield drafter
