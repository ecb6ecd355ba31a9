"""Time a pull over a link that limits each connection, and a trainer that is fed by one. See docs/benchmarks.md."""

import argparse
import json
import os
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from budget import time_consumer
from measuring import HUB_LINK, SHARDER, judge, measure, show, typical

import sharder
from tests import buckets
from tests.hub import Hub

NUM_SHARDS = 12


def repeated(folder: Path, work: Path) -> Path:
    """An adopted folder of the first three shards, over and over."""
    names = [shard["file"] for shard in json.loads((folder / "manifest.json").read_text())["shards"][:3]]
    work.mkdir()
    for number in range(NUM_SHARDS):
        (work / f"data_{'train' if number else 'val'}_{number:06d}.npy").symlink_to(
            folder.resolve() / names[number % 3]
        )
    measure([*SHARDER, "adopt", work])
    return work


def time_pulls(name: str, url: str, out: Path, num_bytes: int, rounds: int) -> None:
    runs = []
    for _ in range(rounds):
        runs.append(measure([*SHARDER, "pull", url, "--out", out, "--quiet"]))
        shutil.rmtree(out)
    run = typical(runs)
    show(f"a pull from {name}", run)
    judge("MB/s", num_bytes / run.seconds / 1e6, at_least=100)
    judge("memory in MB", run.peak_bytes / 1e6, at_most=300)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="three or more GPT-2 shards of 100M tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=150)
    given = parser.parse_args()
    with ExitStack() as stack:
        work, hub = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(Hub(**HUB_LINK))
        folder = repeated(given.folder, work / "folder")
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        files = {name: path for name, path in files.items() if not name.startswith(".")}
        num_bytes = sum(path.stat().st_size for path in files.values())
        published = {"me/pushed": files, "me/ready-made": {name: path for name, path in files.items() if "_" in name}}
        for repo, its_files in published.items():
            commit = hub.publish(repo, its_files)
            for name in its_files:
                hub.sha256(commit, name)  # which the first run would otherwise wait for
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN="")
        time_pulls("the stand-in", "hf://datasets/me/pushed", work / "out", num_bytes, given.rounds)
        time_pulls("it, with no manifest", "hf://datasets/me/ready-made", work / "out", num_bytes, given.rounds)
        if buckets.WEED:
            (work / "s3").mkdir()
            with buckets.s3_server(work / "s3") as port, closing(buckets.Relay(port, **HUB_LINK)) as relay:
                os.environ.update(buckets.variables_for(port))
                show(
                    "a push to SeaweedFS, with no limit", measure([*SHARDER, "push", folder, "s3://tests/a", "--quiet"])
                )
                os.environ.update(buckets.variables_for(relay.port))
                time_pulls("SeaweedFS", "s3://tests/a", work / "out", num_bytes, given.rounds)
        time_consumer(
            lambda: sharder.pull("hf://datasets/me/pushed", out=work / "out", max_disk="1.1GB"), given.seconds
        )


if __name__ == "__main__":
    main()
