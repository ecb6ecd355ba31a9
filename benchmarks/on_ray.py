"""Time a build on Ray beside the local pool on the same cores, and the driver's CPU. See docs/benchmarks.md."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import median

from measuring import judge, measure

from sharder.concurrency.ray_pool import on_loopback
from sharder.format.recipe import Cursor, Reading, Selection
from sharder.sources import locate
from sharder.sources.file_feed import FileFeed
from sharder.storage.addresses import open_source_storage
from sharder.storage.files import DownloadOptions
from tests.helpers import SAMPLE, contents, patched

REPORTING_CPU = patched("import atexit, time; atexit.register(lambda: print(time.process_time()))")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Parquet files with a text column")
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    source = locate.find_local_files([str(given.folder)], Selection(), Reading(), None).source
    num_chunks = sum(
        1 for _ in FileFeed(source, Reading(), len, open_source_storage(source, DownloadOptions())).chunks(Cursor())
    )
    with tempfile.TemporaryDirectory() as work, on_loopback():
        from ray.cluster_utils import Cluster

        head = {"num_cpus": given.workers, "object_store_memory": 2 * 10**9, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        places = {"pool": ["--workers", given.workers], "ray": ["--ray", cluster.address]}

        def build(place, source, *options):
            """Seconds, the driver's CPU seconds, and shards."""
            shutil.rmtree(out := Path(work, place), ignore_errors=True)
            run = measure(
                [*REPORTING_CPU, "build", source, "--out", out, *places[place], *options, "--quiet", "--json"]
            )
            result, cpu = run.stdout.rsplit("}", 1)
            return run.seconds, float(cpu), json.loads(result + "}")["num_shards"]

        try:
            cases = [(place, source) for source in (SAMPLE, given.folder) for place in places]
            rounds = [[build(*case) for case in cases] for _ in range(3)]
            if contents(Path(work, "pool")) != contents(Path(work, "ray")):
                raise SystemExit("The two wrote different bytes.")
            many = build("ray", given.folder, "--shard-size", "1M")
        finally:
            cluster.shutdown()
    pool_start, ray_start, pool, ray = ([*map(median, zip(*each, strict=True))] for each in zip(*rounds, strict=True))
    print(f"pool: {pool[0]:.1f} s, of which start-up (a build of the sample) {pool_start[0]:.1f} s")
    print(f"Ray: {ray[0]:.1f} s, of which start-up {ray_start[0]:.1f} s; same bytes")
    judge("time over the pool's, start-up aside", (ray[0] - ray_start[0]) / (pool[0] - pool_start[0]), at_most=1.4)
    per_shard = (many[1] - ray[1]) / (many[2] - ray[2])
    per_chunk = (ray[1] - ray_start[1] - per_shard * (ray[2] - ray_start[2])) / num_chunks
    print(
        f"the driver's CPU: {per_chunk * 1000:.2f} ms a chunk ({num_chunks} chunks), {per_shard * 1000:.1f} ms a shard"
    )


if __name__ == "__main__":
    main()
