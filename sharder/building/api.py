"""The public functions that build a folder. options.py declares their keywords."""

import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

from sharder import progress
from sharder.building.build import build_folder
from sharder.building.request import Request, build_request, preset_request
from sharder.options import BuildOptions, ShardOptions
from sharder.safe_text import get_logger
from sharder.sources import presets

log = get_logger(__name__)


def fineweb(size: str = "10B", **options: Unpack[ShardOptions]) -> Path:
    """Build FineWeb's shards, or whichever are still missing, and return their folder.

    `size` is 10B, 100B, 350B or full. The keywords are the command's flags: `out`, `max_tokens`, `shuffle`,
    `val_tokens`, `tokenizer`, `where`, `workers` and so on. `quiet=False` shows progress.
    """
    return run_request(preset_request(presets.FINEWEB, size, options))


def fineweb_edu(size: str = "10B", **options: Unpack[ShardOptions]) -> Path:
    """Like `fineweb`, for FineWeb-Edu, which build-nanogpt trains on."""
    return run_request(preset_request(presets.FINEWEB_EDU, size, options))


def build(source: str | os.PathLike[str] | Iterable[object], **options: Unpack[BuildOptions]) -> Path:
    """Build shards from any source, and return their folder. The keywords are the command's flags.

    `source` is a path, glob or Hub id, a list of paths, a datasets.Dataset, or any iterable of strings or dicts.
    A build from an iterable cannot be resumed or repaired; one from a Dataset can, by this call alone.
    """
    return run_request(build_request(source, options))


def run_request(request: Request) -> Path:
    is_shown = request.dry_run or not request.quiet
    with progress.showing(logging.INFO) if is_shown else nullcontext():
        outcome = build_folder(request, wait=True)
        if request.dry_run:
            log.info("%s", outcome.plan or "There is nothing to do.")
    return request.folder
