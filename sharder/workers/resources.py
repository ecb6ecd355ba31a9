"""How many workers this machine, or this container, really has room for."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_WORKER_BYTES = 400_000_000  # with its share of the data in flight
_MOST_WORKERS = 16  # the one process that hashes and writes cannot keep up with more


def _cgroup_numbers(*names: str, root: Path) -> list[list[float]]:
    """What the named files hold, for this process's control group and each above it. No limit is left out."""
    folders = [root]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                folders += [root / each.relative_to("/") for each in (Path(line[3:]), *Path(line[3:]).parents)]
    found = []
    for folder in folders:
        with suppress(OSError, ValueError):
            numbers = [float(word) for name in names for word in (folder / name).read_text().split()]
            found += [numbers] * (min(numbers) > 0)
    return found


def num_cpus(root: Path = Path("/sys/fs/cgroup")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_numbers("cpu.max", root=root)
    quotas += _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", root=root)
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas)])


def default_workers(root: Path = Path("/sys/fs/cgroup")) -> int:
    limits = _cgroup_numbers("memory.max", root=root) + _cgroup_numbers("memory/memory.limit_in_bytes", root=root)
    memory = min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])
    return max(1, min(num_cpus(root), int(memory // _WORKER_BYTES) - 1, _MOST_WORKERS))
