"""Kill a build at seeded random moments over a faulty Hub stand-in, and check that it ends with the same bytes."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from measuring import judge

from tests import helpers
from tests.hub import FAULTS, Hub


def kill_once(command: list, out: Path, rng: random.Random, tally: Counter, interrupts: list[float]) -> bool:
    """Returns whether the build ended before its moment came."""
    before = helpers.num_shards(out)
    process = helpers.start(*command, start_new_session=True)
    try:
        # A third of the moments fall in start-up; the others come soon after shards begin to appear.
        if rng.random() < 2 / 3:
            helpers.wait_for(lambda: helpers.num_shards(out) > before or process.poll() is not None, 300)
            process.wait(rng.uniform(0, 0.25))
        else:
            process.wait(rng.uniform(0.15, 1.5))
        helpers.finish(process)
        return True
    except (subprocess.TimeoutExpired, helpers.psutil.TimeoutExpired):
        children = process.children()
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
    sent = time.perf_counter()
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    stderr = process.communicate(timeout=10)[1]
    assert "Traceback" not in stderr, stderr
    if number == signal.SIGINT:
        interrupts.append(time.perf_counter() - sent)
    assert process.returncode in (128 + number, -number, 0), stderr
    helpers.wait_for(lambda: all(map(helpers.is_gone, children)), 5)
    tally[number.name] += 1
    if (out / "manifest.json").exists():
        helpers.assert_true_manifest(out)
        unrecorded = len(list(out.glob("*.npy"))) - helpers.num_shards(out)
        assert unrecorded in (0, 1)
        assert len(list(out.glob(".sharder/drafts/*"))) <= 5  # two shards with their indexes, and the manifest
        tally["between a rename and its record"] += unrecorded
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffle", action="store_true", help="build with --shuffle, from 150 files in three rounds")
    given = parser.parse_args()
    rng, fault_rng, tally, interrupts = random.Random(given.seed), random.Random(given.seed), Counter(), []
    with tempfile.TemporaryDirectory() as work, Hub() as hub:
        repo, whole, out = (Path(work, name) for name in ("repo", "whole", "out"))
        num_files, num_texts = (150, 200) if given.shuffle else (8, 4000)
        for number in range(num_files):
            helpers.write_parquet(repo / f"sample/10BT/{number}.parquet", helpers.make_texts(num_texts, number), 250)
        hub.publish(helpers.FINEWEB, repo)
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN="")
        command = ["fineweb", "--shard-size", "100k", "--workers", 2, "--quiet", "--out"]
        if given.shuffle:
            command.insert(1, "--shuffle")
        helpers.cli(*command, whole)
        hub.stall_seconds = 0.3
        hub.fault = lambda seen: fault_rng.choice(FAULTS) if fault_rng.random() < 0.15 else None
        while True:
            enough = sum(tally[name] for name in ("SIGKILL", "SIGINT", "SIGTERM")) >= given.kills
            if helpers.cli(*command, out) if enough else kill_once([*command, out], out, rng, tally, interrupts):
                helpers.assert_same_folder(out, whole)
                tally["builds that ended with the same bytes"] += 1
                shutil.rmtree(out)
            if enough:
                break
    print(*(f"{name}: {count}" for name, count in tally.items()), sep="\n")
    judge("seconds for the slowest Ctrl-C", max(interrupts, default=0), at_most=2)


if __name__ == "__main__":
    main()
