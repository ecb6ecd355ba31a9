"""push and pull, killed at seeded random moments."""

import random
import shutil
import signal
import time

import pytest

import sharder
from tests.building.remotes.checks import assert_whole
from tests.helpers import assert_same_folder, assert_true_manifest, finish, patched, posix_only, start

NUM_KILLS = 17  # of each command on each remote, which makes 102
# It says when its imports are done, and pushes few shards at a time.
COMMAND = patched(
    "import huggingface_hub.hf_api, sharder.cli.app, sharder.building.api\n"
    "from sharder.building import pushing as mirror; mirror._MOST_AT_ONCE = 3\n"
    "from sharder.storage import hub_push as hub_remote; hub_remote._SECONDS_BETWEEN_COMMITS = 0\n"
    "print('ready', flush=True)"
)


def run_for(seconds, number, *arguments):
    """Whether it has ended by itself, and after how long."""
    process = start(*arguments, command=COMMAND)
    process.stdout.readline()
    started = time.monotonic()
    while process.poll() is None and time.monotonic() < started + seconds:
        time.sleep(0.002)
    if process.poll() is None:
        process.send_signal(number)
    status = finish(process, None).returncode
    assert status in (0, -number, 128 + number)
    return status == 0, time.monotonic() - started


@posix_only
@pytest.mark.slow
def test_nothing_is_lost_and_nothing_wrong_is_served(remote, corpus, tmp_path, out):
    built, rng = sharder.build(corpus.repo, out=tmp_path / "built", shard_size=20_000), random.Random(0)

    def start_afresh(command):
        if command == "pull":
            shutil.rmtree(out)
        else:
            for name in remote.files():
                remote.delete(name)

    for command, arguments in (("push", [built, remote.url]), ("pull", [remote.url, "--out", out])):
        _, seconds = run_for(120, signal.SIGKILL, command, *arguments)
        start_afresh(command)
        kills_left, num_listed, is_afresh = NUM_KILLS, 0, True
        while kills_left:
            number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT])
            has_ended, taken = run_for(rng.uniform(0.1, 0.7) * seconds, number, command, *arguments)
            kills_left -= not has_ended
            if command == "push":
                assert num_listed <= (num_listed := assert_whole(remote))
            elif (out / "manifest.json").exists():
                assert_true_manifest(out)
            if has_ended:
                start_afresh(command)
                num_listed = 0
                seconds = taken if is_afresh else seconds
            is_afresh = has_ended
        assert run_for(120, signal.SIGKILL, command, *arguments)[0]
    assert_same_folder(out, built)
