"""How many workers this machine, or this container, really has room for, and giving memory back."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_WORKER_BYTES = 600_000_000  # at its worst, on endless new words, with its share of the data in flight
_PARENT_BYTES = 200_000_000
_FILES_PER_WORKER = 4  # three for its process and pipe, and its share of the drafts and connections


def default_workers(cgroup_root: Path = _CGROUP_ROOT, more_bytes_each: int = 0) -> int:
    fitting = (_available_memory(cgroup_root) - _PARENT_BYTES) // (_WORKER_BYTES + more_bytes_each)
    return max(1, min(num_cpus(cgroup_root), fitting, _open_file_limit() // _FILES_PER_WORKER))


def _open_file_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def num_cpus(cgroup_root: Path = _CGROUP_ROOT) -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        limits += [math.ceil(quota / period) for quota, period in _cgroup_limits(cgroup_root, names)]
    return min(limits)


def _available_memory(cgroup_root: Path) -> int:
    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup versions 2 and 1
        limits += [num_bytes for (num_bytes,) in _cgroup_limits(cgroup_root, [name])]
    return min(limits)


def _cgroup_limits(root: Path, names: list[str]) -> Iterator[list[int]]:
    """The numbers in the named files, for each control group that has them. "max" and -1 mean no limit."""
    for folder in _cgroup_folders(root):
        try:
            numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        except (OSError, ValueError):
            continue
        if numbers and min(numbers) > 0:
            yield numbers


def _cgroup_folders(root: Path) -> list[Path]:
    """The root, this process's control group, and those between them."""
    folders = [root]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                own = Path(line.removeprefix("0::"))
                folders += [root / group.relative_to("/") for group in (own, *own.parents)]
    return folders


def release_freed_memory() -> None:
    """glibc would keep it, in an arena for each thread."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
