"""What .sharder/local.json says: how this disk's folder was last asked for. None of it changes a recorded shard."""

from dataclasses import dataclass

from sharder.folder.recipe import OnError, SourceFile


@dataclass(frozen=True)
class RunOptions:
    max_shards: int | None = None
    on_error: OnError = "fail"
    workers: int | None = None
    allow: tuple[str, ...] = ()


@dataclass(frozen=True)
class LastRun:
    """The last build command or call. A repair and the builder of a budget are none."""

    options: RunOptions = RunOptions()
    is_running: bool = False  # or it was killed
    error: str | None = None  # why it ended early
    failed_file: str | None = None  # the path of the source file whose damage or bad record has stopped a run
    is_assumed: bool = False  # for a manifest that has come alone


@dataclass(frozen=True)
class Pulled:
    """The remote from which a folder's shards are had."""

    url: str
    commit: str | None = None  # on the Hub
    token_files: tuple[SourceFile, ...] = ()  # of a remote that has no manifest, as they were listed
    exclude: tuple[str, ...] = ()  # likewise


@dataclass(frozen=True)
class Local:
    max_disk: int | None
    last_run: LastRun
    pulled: Pulled | None = None
