"""The public functions that fill a folder or send it on. options.py declares their keywords."""

import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from sharder import terminal
from sharder.building.builder import Builder
from sharder.building.fill import Outcome, Provider, Repair, UpToLimits, fill
from sharder.building.request import Request, build_request, preset_request, resume_request
from sharder.concurrency import threads
from sharder.errors import SharderError
from sharder.folder import files, presence
from sharder.folder.lock import ReplacedError, WriteLock, locked, while_busy
from sharder.folder.state import FolderState
from sharder.options import (
    BuildOptions,
    MapOptions,
    PullOptions,
    PushOptions,
    ResumeOptions,
    ShardOptions,
    check_options,
)
from sharder.paths import parse_path
from sharder.sources import arguments
from sharder.storage.addresses import parse_address
from sharder.terminal import get_logger
from sharder.tokenizer.loading import load_again
from sharder.tokenizer.tokenizer import keep_tokenizer_copy

if TYPE_CHECKING:
    from sharder.building.puller import PullRequest

log = get_logger(__name__)


def fineweb(size: str = "10B", **options: Unpack[ShardOptions]) -> Path:
    """Build FineWeb's shards, or whichever are still missing, and return their folder.

    `size` is 10B, 100B, 350B or full. The keywords are the command's flags: `out`, `max_tokens`, `shuffle`,
    `val_tokens`, `tokenizer`, `where`, `workers` and so on. `quiet=False` shows progress.
    """
    return _run(preset_request(arguments.FINEWEB, size, options))


def fineweb_edu(size: str = "10B", **options: Unpack[ShardOptions]) -> Path:
    """Like `fineweb`, for FineWeb-Edu, which build-nanogpt trains on."""
    return _run(preset_request(arguments.FINEWEB_EDU, size, options))


def build(source: str | os.PathLike[str] | Iterable[object], **options: Unpack[BuildOptions]) -> Path:
    """Build shards from any source, and return their folder. The keywords are the command's flags.

    `source` is a path, glob or Hub id, a list of paths, a datasets.Dataset, or any iterable of strings or dicts.
    A build from an iterable cannot be resumed or repaired; one from a Dataset can, by this call alone.
    """
    return _run(build_request(source, options))


def pull(url: str | os.PathLike[str], **options: Unpack[PullOptions]) -> Path:
    """Download shards, or whichever are still missing, and return their folder. The keywords are its flags."""
    from sharder.building.puller import pull_request

    return _run(pull_request(url, options))


def resume(path: str | os.PathLike[str], **options: Unpack[ResumeOptions]) -> Path:
    """Continue or extend a folder from its manifest alone, and return it. Shards that are missing are had again.

    With neither `max_shards` nor `max_tokens`, it finishes what the last run was asked for.
    """
    return _run(request_to_resume(FolderState.load(parse_path(path, "path")), options))


def push(path: str | os.PathLike[str], url: str | os.PathLike[str], **options: Unpack[PushOptions]) -> None:
    """Send a folder's shards to a bucket, the Hub or a path, or those that it still lacks.

    A new repository on the Hub is private, unless `public=True`.
    """
    from sharder.building.pushing import push_folder

    checked = check_options(PushOptions, options)
    with nullcontext() if checked["quiet"] else terminal.showing_log(logging.INFO):
        push_folder(parse_path(path, "path"), parse_address(url), bool(checked["public"]))


def request_to_resume(folder_state: FolderState, given: ResumeOptions) -> "Request | PullRequest":
    options = check_options(ResumeOptions, given)
    if folder_state.pulled:
        from sharder.building.puller import resume_pull_request

        return resume_pull_request(folder_state, options)
    return resume_request(folder_state, options)


def _provider_for(request: "Request | PullRequest", is_in_background: bool = False) -> Provider:
    if isinstance(request, Request):
        return Builder(request, is_in_background)
    from sharder.building.puller import Puller

    return Puller(request, is_in_background)


def carry_out(request: "Request | PullRequest", wait: bool) -> Outcome:
    """Run a build, a pull or a resume. With `wait`, wait for another process that is writing the folder."""
    folder = request.folder
    if folder.exists() and not folder.is_dir():
        raise SharderError(f"{folder} is a file. Choose a folder with --out.")

    def attempt() -> Outcome:
        provider = _provider_for(request)
        outcome = fill(folder, provider, UpToLimits())
        provider.report(outcome)
        return outcome

    outcome = while_busy(folder, attempt, wait)
    if request.push and not request.dry_run and outcome.pushed is None:  # as no shard had to be made
        from sharder.building.pushing import push_folder

        outcome = replace(outcome, pushed=push_folder(folder, request.push, request.is_public))
    if not (request.dry_run and outcome.plan):
        presence.warn_of_a_shortfall(outcome.folder_state, request.max_tokens)
    return outcome


def _run(request: "Request | PullRequest") -> Path:
    with terminal.showing_log(logging.INFO) if request.dry_run or not request.quiet else nullcontext():
        outcome = carry_out(request, wait=True)
        if request.dry_run:
            log.info("%s", outcome.plan or "There is nothing to do.")
    return request.folder


def repair(folder: Path, numbers: Iterable[int], options: MapOptions) -> None:
    """Get those shards and their indexes again, and the copy of the tokenizer if it is damaged."""
    with files.explaining_disk_errors(folder), locked(folder) as write_lock:
        folder_state, goal = FolderState.load(folder), Repair(sorted(numbers))
        if not folder_state.pulled:
            if goal.numbers:
                _refuse_if_it_cannot_be_built(folder_state)
            record = folder_state.manifest.tokenizer
            if record and not files.has_hash(folder / record.file, record.sha256):
                keep_tokenizer_copy(folder, load_again(folder_state), over_damage=True)
            if not goal.numbers:
                return
        has_function = not folder_state.pulled and folder_state.manifest.own_recipe.map
        request = request_to_resume(folder_state, {"map": options.get("map")} if has_function else {})
        fill(folder, _provider_for(request), goal, write_lock)


def serve_loaders(write_lock: WriteLock) -> None:
    """Get shards for as long as the locked folder has loaders. The caller turns SIGTERM into Ctrl-C."""
    from sharder.building import background

    with suppress(KeyboardInterrupt, ReplacedError), files.explaining_disk_errors(write_lock.folder):
        folder_state = FolderState.load(write_lock.folder)
        if not folder_state.has_background_builder:
            return
        goal = background.ServeLoaders(threads.start(background.interrupt_when_unneeded, write_lock))
        if not folder_state.pulled:
            _refuse_if_it_cannot_be_built(folder_state)
        request = request_to_resume(folder_state, {"workers": folder_state.last_run.options.workers})
        fill(write_lock.folder, _provider_for(request, is_in_background=True), goal, write_lock)


def _refuse_if_it_cannot_be_built(folder_state: FolderState) -> None:
    folder_state.refuse_if_distrusted()
    if not folder_state.manifest.can_be_made_again:
        advice = " If it was a Dataset, delete the damaged shards and call sharder.build again."
        raise SharderError(
            f"{folder_state.folder} cannot be repaired. "
            f"{folder_state.remedy}{advice if folder_state.manifest.recipe else ''}"
        )
