"""Calculate how many workers this machine or container can run, and control what happens to freed memory."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# This is the worst case for one worker: text in which every word is new, plus its share of the queued data.
_WORKER_BYTES = 600_000_000
_PARENT_BYTES = 200_000_000
# A worker's process and pipe take three file descriptors. The fourth is its share of temporary files and connections.
_FILES_PER_WORKER = 4

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These are the numbers of two settings in glibc's malloc.h.
_LARGEST_REUSED_BYTES = 8_000_000


def default_workers(cgroup_root: Path = _CGROUP_ROOT, more_bytes_each: int = 0) -> int:
    """Return how many workers the CPUs, the free memory and the limit on open files allow."""
    fitting = (_available_memory(cgroup_root) - _PARENT_BYTES) // (_WORKER_BYTES + more_bytes_each)
    return max(1, min(num_cpus(cgroup_root), fitting, _open_file_limit() // _FILES_PER_WORKER))


def _open_file_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def num_cpus(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Return how many CPUs this process may use, given its CPU affinity and the quota of its container."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    # These are the files of cgroup versions 2 and 1.
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits += [math.ceil(quota / period) for quota, period in _cgroup_limits(cgroup_root, "cpu", names)]
    return min(limits)


def _available_memory(cgroup_root: Path) -> int:
    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory.limit_in_bytes"):  # These are the files of cgroup versions 2 and 1.
        limits += [num_bytes for (num_bytes,) in _cgroup_limits(cgroup_root, "memory", [name])]
    return min(limits)


def _cgroup_limits(root: Path, controller: str, names: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in the named files, for each control group that sets a limit.

    A file that contains "max" or -1 sets no limit.
    """
    for folder in _cgroup_folders(root, controller):
        try:
            numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        except (OSError, ValueError):
            continue
        if numbers and min(numbers) > 0:
            yield numbers


def _cgroup_folders(root: Path, controller: str) -> set[Path]:
    """Return the folders of this process's control group and of all groups above it.

    cgroup version 2 has a single tree, and its line in /proc/self/cgroup names no controller. Version 1 has one tree
    for each controller.
    """
    trees = {"": root, controller: root / controller}
    folders = set(trees.values())
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for name in trees.keys() & controllers.split(","):
                folders.update(trees[name] / group for group in (own, *own.parents))
    return folders


def release_freed_memory() -> None:
    """Return freed memory to the operating system. glibc would otherwise keep it, in one arena for each thread."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Make glibc keep freed buffers of a few megabytes for reuse. Call this only in one of sharder's own processes.

    glibc would otherwise return the buffers of each chunk to the system. Getting new pages for the next chunk takes a
    fifth of the CPU time of a build from JSON lines.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 3 * _LARGEST_REUSED_BYTES)
