"""The public functions that fill a folder or send it on. options.py declares their keywords."""

import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from sharder import progress, threads
from sharder.building.builder import Builder
from sharder.building.fill import Outcome, Provider, Repair, UpToLimits, fill
from sharder.building.request import Request, build_request, preset_request, resume_request
from sharder.cache import presence
from sharder.errors import SharderError
from sharder.folder import files
from sharder.folder.ledger import Ledger
from sharder.folder.lock import Hold, ReplacedError, locked, while_busy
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
from sharder.remote.locations import parse_address
from sharder.safe_text import get_logger
from sharder.sources import presets
from sharder.tokenizing.for_transformers import keep_copy
from sharder.tokenizing.loading import load_again

if TYPE_CHECKING:
    from sharder.building.puller import PullRequest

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
    from sharder.building.puller import pull_request

    return _run(pull_request(url, options))


def resume(path: str | os.PathLike[str], **options: Unpack[ResumeOptions]) -> Path:
    """Continue or extend a folder from its manifest alone, and return it. Shards that are missing are had again.

    With neither `max_shards` nor `max_tokens`, it finishes what the last run was asked for.
    """
    return _run(request_to_resume(Ledger.load(parse_path(path, "path")), options))


def push(path: str | os.PathLike[str], url: str | os.PathLike[str], **options: Unpack[PushOptions]) -> None:
    """Send a folder's shards to a bucket, the Hub or a path, or those that it still lacks.

    A new repository on the Hub is private, unless `public=True`.
    """
    from sharder.building.pushing import push_folder

    checked = check_options(PushOptions, options)
    with nullcontext() if checked["quiet"] else progress.showing(logging.INFO):
        push_folder(parse_path(path, "path"), parse_address(url), bool(checked["public"]))


def request_to_resume(ledger: Ledger, given: ResumeOptions) -> "Request | PullRequest":
    options = check_options(ResumeOptions, given)
    if ledger.pulled:
        from sharder.building.puller import resume_pull_request

        return resume_pull_request(ledger, options)
    return resume_request(ledger, options)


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
        presence.warn_of_a_shortfall(outcome.ledger, request.max_tokens)
    return outcome


def _run(request: "Request | PullRequest") -> Path:
    with progress.showing(logging.INFO) if request.dry_run or not request.quiet else nullcontext():
        outcome = carry_out(request, wait=True)
        if request.dry_run:
            log.info("%s", outcome.plan or "There is nothing to do.")
    return request.folder


def repair(folder: Path, numbers: Iterable[int], options: MapOptions) -> None:
    """Get those shards and their indexes again, and the copy of the tokenizer if it is damaged."""
    with files.explaining_disk_errors(folder), locked(folder) as hold:
        ledger, goal = Ledger.load(folder), Repair(sorted(numbers))
        if not ledger.pulled:
            if goal.numbers:
                _refuse_if_it_cannot_be_built(ledger)
            record = ledger.manifest.tokenizer
            if record and not files.has_hash(folder / record.file, record.sha256):
                keep_copy(folder, load_again(ledger), over_damage=True)
            if not goal.numbers:
                return
        has_function = not ledger.pulled and ledger.manifest.own_recipe.map
        request = request_to_resume(ledger, {"map": options.get("map")} if has_function else {})
        fill(folder, _provider_for(request), goal, hold)


def serve_loaders(hold: Hold) -> None:
    """Get shards for as long as the locked folder has loaders. The caller turns SIGTERM into Ctrl-C."""
    from sharder.building import background

    with suppress(KeyboardInterrupt, ReplacedError), files.explaining_disk_errors(hold.folder):
        ledger = Ledger.load(hold.folder)
        if not ledger.has_background_builder:
            return
        goal = background.ServeLoaders(threads.start(background.interrupt_when_unneeded, hold))
        if not ledger.pulled:
            _refuse_if_it_cannot_be_built(ledger)
        request = request_to_resume(ledger, {"workers": ledger.last_run.options.workers})
        fill(hold.folder, _provider_for(request, is_in_background=True), goal, hold)


def _refuse_if_it_cannot_be_built(ledger: Ledger) -> None:
    ledger.refuse_if_distrusted()
    if not ledger.manifest.can_be_made_again:
        advice = " If it was a Dataset, delete the damaged shards and call sharder.build again."
        raise SharderError(
            f"{ledger.folder} cannot be repaired. {ledger.remedy}{advice if ledger.manifest.recipe else ''}"
        )
