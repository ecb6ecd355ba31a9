"""The public functions that move a folder, and `resume`, which goes on with a build or a pull."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

from sharder import progress
from sharder.building.api import run_request
from sharder.building.pushing import push_folder
from sharder.building.request import resume_request
from sharder.options import PullOptions, PushOptions, ResumeOptions, check_options
from sharder.paths import parse_path
from sharder.remote.locations import parse_address
from sharder.safe_text import get_logger
from sharder.tools.pulling.pull import pull_folder
from sharder.tools.pulling.request import PullRequest, pull_request, request_to_resume

log = get_logger(__name__)


def push(path: str | os.PathLike[str], url: str | os.PathLike[str], **options: Unpack[PushOptions]) -> None:
    """Send a folder's shards to a bucket, the Hub or a path, or those that it still lacks.

    A new repository on the Hub is private, unless `public=True`.
    """
    checked = check_options(PushOptions, options)
    with nullcontext() if checked["quiet"] else progress.showing(logging.INFO):
        push_folder(parse_path(path, "path"), parse_address(url), bool(checked["public"]))


def pull(url: str | os.PathLike[str], **options: Unpack[PullOptions]) -> Path:
    """Download shards, or whichever are still missing, and return their folder. The keywords are its flags."""
    return _run(pull_request(url, options))


def resume(path: str | os.PathLike[str], **options: Unpack[ResumeOptions]) -> Path:
    """Continue or extend a folder from its manifest alone, and return it. Shards that are missing are had again.

    With neither `max_shards` nor `max_tokens`, it finishes what the last run was asked for.
    """
    folder = parse_path(path, "path")
    if pulling := request_to_resume(folder, options):
        return _run(pulling)
    return run_request(resume_request(folder, options))


def _run(request: PullRequest) -> Path:
    with progress.showing(logging.INFO) if request.dry_run or not request.quiet else nullcontext():
        outcome = pull_folder(request, wait=True)
        if request.dry_run:
            log.info("%s", outcome.plan or "There is nothing to do.")
    return request.folder
