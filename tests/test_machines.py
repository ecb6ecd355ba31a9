"""Machines that differ from a laptop: mounts without locks, homes that cannot be written, and jobs with limits."""

import errno
import os
from types import SimpleNamespace

import psutil
import pytest

import sharder
from sharder import Loader, SharderError
from sharder.concurrency import resources
from sharder.folder import lock
from tests.helpers import SAMPLE, TINY_TOKENIZER, cli, posix_only


@posix_only
def test_a_file_system_without_locks_is_named_and_can_be_read(out, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    built = sharder.build(SAMPLE, out=tmp_path / "built", val_tokens=0)
    (built / ".sharder/hashed").unlink()
    (built / ".sharder/lock").touch()
    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr("fcntl.lockf", refuse)
    with pytest.raises(SharderError, match="has no file locks.*local disk") as refusal:
        sharder.build(SAMPLE, out=out)
    assert str(out) in str(refusal.value)
    assert not lock.has_writer(built) and next(Loader(built, 1, 8))[0].shape == (1, 8)


def test_a_cache_folder_that_cannot_be_written_is_named(hub, tmp_path, out):
    hub.publish("someone/tiny", {"tokenizer.json": TINY_TOKENIZER})
    (tmp_path / "a file").touch()  # even root cannot make a folder in a file
    env = {"HF_HUB_CACHE": str(cache := tmp_path / "a file/hub")}
    said = cli("build", SAMPLE, "--out", out, "--tokenizer", "someone/tiny", env=env, status=1).stderr
    assert f"cache folder {cache}" in said and "HF_HOME" in said and "network" not in said


def test_the_limits_of_a_job_in_cgroup_version_1(tmp_path, monkeypatch):
    limits = {
        "own": "5:memory:/slurm/job/task\n3:cpu,cpuacct:/slurm/job/task\n2:pids:/other\n0::/\n",
        "memory/slurm/job/memory.limit_in_bytes": "2100000000",
        "memory/slurm/job/task/memory.limit_in_bytes": "9223372036854771712",
        "memory/other/memory.limit_in_bytes": "1000",
        "cpu/slurm/job/cpu.cfs_quota_us": "500000",
        "cpu/slurm/job/cpu.cfs_period_us": "100000",
    }
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**12))
    assert (resources.num_cpus(tmp_path), resources.default_workers(tmp_path)) == (5, 3)
