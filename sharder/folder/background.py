"""The background builder as a process: how a loader starts it, and the one record through which it answers."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sharder import paths
from sharder.folder import files, lock
from sharder.folder.state import FolderState
from sharder.format import manifest, records
from sharder.paths import quoted
from sharder.terminal import get_logger

log = get_logger(__name__)

_REPORT = f"{manifest.PRIVATE_FOLDER}/builder.json"
_MOST_WARNINGS = 8
_LOOK_EVERY_SECONDS = 1.0
_MOST_FAILED_STARTS = 5


@dataclass(frozen=True)
class _Report:
    warnings: tuple[str, ...] = ()  # the latest
    error: str | None = None  # that ended it


class _Reporter(logging.Handler):
    def __init__(self, write_lock: lock.WriteLock) -> None:
        super().__init__(logging.WARNING)
        self._write_lock = write_lock
        self._warnings: tuple[str, ...] = ()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings = (*self._warnings, record.getMessage())[-_MOST_WARNINGS:]
        self.write(error=None)

    def write(self, error: str | None) -> None:
        if self._write_lock.is_on_same_folder():
            with suppress(OSError):
                files.replace_text(self._write_lock.folder / _REPORT, records.dumps(_Report(self._warnings, error)))


@contextmanager
def reporting(write_lock: lock.WriteLock) -> Iterator[None]:
    """Pass the warnings and the error of the background builder on to the loaders."""
    reporter = _Reporter(write_lock)
    logging.getLogger("sharder").addHandler(reporter)
    try:
        yield
    except Exception as error:
        reporter.write(str(error) or type(error).__name__)
        raise


class BackgroundBuilder:
    """The `sharder builder` process that one loader has started. The folder's lock lets only one such process run."""

    def __init__(self, folder_state: FolderState) -> None:
        self._folder_state = folder_state
        self._folder = folder_state.folder
        self._process: subprocess.Popen[bytes] | None = None
        self._num_starts = 0  # within one wait, since a shard was last added
        self._num_shards_at_start = 0
        self._earlier_report: files.Stamp | None = None
        self._relayed: tuple[str, ...] = ()
        self._next_look = 0.0

    def keep_running(self) -> None:
        """Start the builder early, so that shards are ready in time. A failure is raised only when one is needed."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY_SECONDS
            self.relay_report()
            if (
                self._folder_state.has_background_builder
                and not self._is_running()
                and not lock.has_writer(self._folder)
            ):
                self.start()

    def forget_failures(self) -> None:
        """Start counting failures afresh, because what failed while nobody waited may work by now."""
        self._num_starts = 0
        if not self._is_running():
            self._process = None

    def start(self) -> str | None:
        """Start the builder unless it is running. Return None, or the reason why no builder will come."""
        if self._is_running():
            return None
        if error := self.relay_report():
            resume = f"sharder resume {quoted(self._folder)}"
            return f"its builder failed: {error} If that asks for a flag, give it to: {resume}"
        if len(self._folder_state.manifest.shards) != self._num_shards_at_start:
            self._num_starts = 0
        if self._process and self._num_starts >= _MOST_FAILED_STARTS:
            cause = _cause_of_end(self._folder, self._process.returncode)
            return f"its builder has ended {self._num_starts} times in a row before it could make that. {cause}"
        self._num_starts += 1
        self._num_shards_at_start = len(self._folder_state.manifest.shards)
        self._earlier_report = files.stamp(self._folder / _REPORT)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "sharder", "builder", str(self._folder)],
            env=os.environ | paths.import_path_variables(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=None if sys.platform == "win32" else 0,  # Ctrl-C is for the trainer
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        return None

    def _is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def relay_report(self) -> str | None:
        """Log what the builder has warned of since the last call, and return its error."""
        path = self._folder / _REPORT
        if self._process is None or files.stamp(path) in (None, self._earlier_report):
            return None
        report = records.load(_Report, json.loads(files.retry_while_in_use(path.read_bytes)))
        for warning in report.warnings:
            if warning not in self._relayed:
                log.warning("The builder of %s says: %s", self._folder, warning)
        self._relayed = report.warnings
        return report.error


def _cause_of_end(folder: Path, status: int) -> str:
    if status < 0:
        return "It was killed. If memory is short, build with fewer --workers."
    if status == 0:
        return "It saw no loader, as happens on a mount that keeps no modification times. Use a local disk."
    return f"To see why, run: sharder builder {quoted(folder)}"
