"""What the benchmarks share: running a command while watching its memory, and printing a figure beside its target."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

sys.path.append(str(Path(__file__).parent.parent))  # for the Hub stand-in in tests/

SHARDER = [sys.executable, "-m", "sharder"]
HUB_LINK = {"latency": 0.1, "bytes_per_second": 8.7e6}  # what most of the Hub's servers are reported to give


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # the resident memory of all its processes together
    stdout: str
    cpu_seconds: float  # of them all. 0 on Windows
    largest_bytes: int = 0  # the resident memory of its largest process


def measure(
    command: Sequence[object], env: dict[str, str] | None = None, stderr=None, beside: Sequence[Sequence[object]] = ()
) -> Run:
    """The commands `beside` it start with it, and count as a part of it."""
    started, cpu_before, peak, largest = time.perf_counter(), _childrens_cpu_seconds(), 0, 0
    options = {"env": os.environ | (env or {}), "stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    processes = [psutil.Popen(list(map(str, each)), **options) for each in (command, *beside)]
    outputs = []
    while len(outputs) < len(processes):
        try:
            outputs.append(processes[len(outputs)].communicate(timeout=0.2)[0])
        except subprocess.TimeoutExpired:
            sizes = _resident_bytes(processes)
            peak, largest = max(peak, sum(sizes)), max([largest, *sizes])
    if failed := [process for process in processes if process.returncode]:
        raise SystemExit(f"{failed[0].args} ended with status {failed[0].returncode}")
    return Run(time.perf_counter() - started, peak, outputs[0], _childrens_cpu_seconds() - cpu_before, largest)


def _childrens_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def _resident_bytes(processes: Sequence[psutil.Process]) -> list[int]:
    sizes = []
    for process in processes:
        with suppress(psutil.Error):
            sizes += [each.memory_info().rss for each in [process, *process.children(recursive=True)]]
    return sizes


def typical(runs: Sequence[Run]) -> Run:
    seconds, cpu_seconds = median(run.seconds for run in runs), median(run.cpu_seconds for run in runs)
    return Run(
        seconds,
        max(run.peak_bytes for run in runs),
        runs[0].stdout,
        cpu_seconds,
        max(run.largest_bytes for run in runs),
    )


def show(name: str, run: Run, note: str = "") -> None:
    print(f"{name:44} {run.seconds:7.1f} s {run.peak_bytes / 1e6:6.0f} MB  {note}", flush=True)


def judge(name: str, value: float, at_least: float | None = None, at_most: float | None = None) -> None:
    met = value >= at_least if at_least is not None else value <= at_most
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    print(f"  {name}: {value:.2f} (target {target}: {'met' if met else 'MISSED'})", flush=True)


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.resolve().rglob("*.parquet"))


def parquet_texts(folder: Path) -> Iterator[str]:
    import pyarrow.parquet as pq

    for path in parquet_files(folder):
        for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(1000, columns=["text"], use_threads=False):
            yield from batch[0].to_pylist()
