"""The public functions that fill a folder or send it on. options.py declares their keywords."""

import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Unpack

from sharder import progress
from sharder.building.build import build_folder
from sharder.building.filling import Outcome
from sharder.building.pushing import push_folder
from sharder.building.request import Request, build_request, preset_request, resume_request
from sharder.cache import presence
from sharder.errors import SharderError
from sharder.folder.ledger import Ledger
from sharder.folder.lock import while_busy
from sharder.options import BuildOptions, PullOptions, PushOptions, ResumeOptions, ShardOptions, check_options
from sharder.paths import parse_path
from sharder.remote.locations import parse_address
from sharder.safe_text import get_logger
from sharder.sources import presets
from sharder.tools.pulling.pull import pull_folder
from sharder.tools.pulling.request import PullRequest, pull_request, resume_pull_request

log = get_logger(__name__)


def fineweb(size: str = "10B", **options: Unpack[ShardOptions]) -> Path:
    """Build FineWeb's shards, or whichever are still missing, and return their folder.

    `size` is 10B, 100B, 350B or full. The keywords are the command's flags: `out`, `max_tokens`, `shuffle`,
    `val_tokens`, `tokenizer`, `where`, `workers` and so on. `quiet=False` shows progress.
    """
    return _run(preset_request(presets.FINEWEB, size, options))


def fineweb_edu(size: str = "10B", **options: Unpack[ShardOptions]) -> Path:
    """Like `fineweb`, for FineWeb-Edu, which build-nanogpt trains on."""
    return _run(preset_request(presets.FINEWEB_EDU, size, options))


def build(source: str | os.PathLike[str] | Iterable[object], **options: Unpack[BuildOptions]) -> Path:
    """Build shards from any source, and return their folder. The keywords are the command's flags.

    `source` is a path, glob or Hub id, a list of paths, a datasets.Dataset, or any iterable of strings or dicts.
    A build from an iterable cannot be resumed or repaired; one from a Dataset can, by this call alone.
    """
    return _run(build_request(source, options))


def pull(url: str | os.PathLike[str], **options: Unpack[PullOptions]) -> Path:
    """Download shards, or whichever are still missing, and return their folder. The keywords are its flags."""
    return _run(pull_request(url, options))


def resume(path: str | os.PathLike[str], **options: Unpack[ResumeOptions]) -> Path:
    """Continue or extend a folder from its manifest alone, and return it. Shards that are missing are had again.

    With neither `max_shards` nor `max_tokens`, it finishes what the last run was asked for.
    """
    return _run(request_to_resume(parse_path(path, "path"), options))


def push(path: str | os.PathLike[str], url: str | os.PathLike[str], **options: Unpack[PushOptions]) -> None:
    """Send a folder's shards to a bucket, the Hub or a path, or those that it still lacks.

    A new repository on the Hub is private, unless `public=True`.
    """
    checked = check_options(PushOptions, options)
    with nullcontext() if checked["quiet"] else progress.showing(logging.INFO):
        push_folder(parse_path(path, "path"), parse_address(url), bool(checked["public"]))


def request_to_resume(folder: Path, given: ResumeOptions) -> Request | PullRequest:
    options, ledger = check_options(ResumeOptions, given), Ledger.load(folder)
    return resume_pull_request(ledger, options) if ledger.pulled else resume_request(ledger, options)


def fill(request: Request | PullRequest, wait: bool) -> Outcome:
    """With `wait`, another process that is writing the folder is waited for."""
    if request.folder.exists() and not request.folder.is_dir():
        raise SharderError(f"{request.folder} is a file. Choose a folder with --out.")
    if isinstance(request, PullRequest):
        outcome = while_busy(request.folder, partial(pull_folder, request), wait)
    else:
        outcome = while_busy(request.folder, partial(build_folder, request), wait)
    if not (request.dry_run and outcome.plan):
        presence.warn_of_a_shortfall(outcome.ledger, request.max_tokens)
    return outcome


def _run(request: Request | PullRequest) -> Path:
    with progress.showing(logging.INFO) if request.dry_run or not request.quiet else nullcontext():
        outcome = fill(request, wait=True)
        if request.dry_run:
            log.info("%s", outcome.plan or "There is nothing to do.")
    return request.folder
