"""The public functions that build a folder. docs/commands.md lists their keywords."""

import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from sharder import progress
from sharder.building.build import run
from sharder.building.request import Request
from sharder.folder.recipe import Selection, Source
from sharder.options import BuildOptions, ShardOptions
from sharder.sources import presets
from sharder.sources.locate import locate

log = logging.getLogger(__name__)


def fineweb(size: str = "10B", **options: Any) -> Path:
    """Build FineWeb's shards, or whichever are still missing, and return their folder.

    `size` is 10B, 100B, 350B or full. The keywords are the command's flags: `out`, `max_shards`, `shard_size`,
    `val_tokens`, `tokenizer`, `where`, `workers` and so on. `quiet=False` shows progress.
    """
    return _run(preset_request(presets.FINEWEB, size, ShardOptions(**options)))


def fineweb_edu(size: str = "10B", **options: Any) -> Path:
    """Like `fineweb`, for FineWeb-Edu, which build-nanogpt trains on."""
    return _run(preset_request(presets.FINEWEB_EDU, size, ShardOptions(**options)))


def build(source: str | os.PathLike[str] | Iterable[Any], **options: Any) -> Path:
    """Build shards from any source, and return their folder. The keywords are the command's flags.

    `source` is a path, glob or Hub id, a list of paths, a datasets.Dataset, or any iterable of strings or dicts.
    A build from an iterable cannot be resumed or repaired; one from a Dataset can, by this call alone.
    """
    return _run(build_request(source, BuildOptions(**options)))


def preset_request(preset: presets.Preset, size: str, options: ShardOptions) -> Request:
    size = presets.parse_preset_size(size)
    selection = Selection(options.revision, size, data_files=(f"{presets.SIZES[size]}/**",))
    folder = Path(options.out or preset.folder + size.replace("full", "_full")).expanduser()
    return Request(
        folder, Source("hub", preset.repo, None, selection), preset.prefixes[options.format], options, preset
    )


def build_request(source: object, options: BuildOptions) -> Request:
    folder = Path(options.out or "shards").expanduser()
    found, records = locate(source, options, folder)
    return Request(folder, found, options.prefix, options, records=records)


def _run(request: Request) -> Path:
    options = request.options
    with progress.showing(logging.INFO) if options.dry_run or not options.quiet else nullcontext():
        outcome = run(request, wait=True)
        if options.dry_run:
            log.info("%s", outcome.plan or "There is nothing to do.")
    return request.folder
