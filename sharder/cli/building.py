"""fineweb, fineweb-edu and build."""

import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from sharder import units
from sharder.cli.common import Folder, Result
from sharder.options import BuildOptions, ResumeOptions, ShardOptions
from sharder.sources import presets

if TYPE_CHECKING:
    from sharder.building.request import Request

Size = Annotated[str, typer.Option(metavar="|".join(presets.SIZES), help="Which sample, in tokens.")]
Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", help="Files, folders or globs, or a Hub data set's id.", show_default=False),
]


def fineweb(*, size: Size = "10B", options: ShardOptions) -> Result:
    """Build shards of FineWeb, in fineweb10B/ by default."""
    from sharder.building.request import preset_request

    return _run(preset_request(presets.FINEWEB, size, options))


def fineweb_edu(*, size: Size = "10B", options: ShardOptions) -> Result:
    """Build shards of FineWeb-Edu, which build-nanogpt trains on. By default they go to edu_fineweb10B/."""
    from sharder.building.request import preset_request

    return _run(preset_request(presets.FINEWEB_EDU, size, options))


def build(sources: Sources, options: BuildOptions) -> Result:
    """Build shards of any corpus, in shards/ by default."""
    from sharder.building.request import build_request
    from sharder.sources.locate import Names

    return _run(build_request(Names(sources), options))


def resume(folder: Folder, options: ResumeOptions) -> Result:
    """Continue or extend a folder from its manifest alone. Without a limit, finish what its last run was asked for."""
    from sharder.building.request import resume_request

    return _run(resume_request(folder, options))


def builder(folder: Folder) -> Result:
    """Make shards for the loaders of a --max-disk folder, for as long as there are any. They start this themselves."""
    import psutil

    from sharder.folder import manifests
    from sharder.folder.lock import BusyError, locked_in_background

    with suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))
    logging.getLogger("sharder").setLevel(logging.WARNING)
    if manifests.exists(folder):
        with suppress(BusyError), locked_in_background(folder) as hold:  # another rank's builder may be there first
            from sharder.building.maintenance import build_for_loaders

            build_for_loaders(hold)
    return "", {}


def _run(request: "Request") -> Result:
    from sharder.building.build import build_folder
    from sharder.cli.summary import summary, totals

    started = time.monotonic()
    outcome = build_folder(request, wait=False)
    if request.dry_run and outcome.plan:
        return str(outcome.plan), vars(outcome.plan)
    seconds = time.monotonic() - started
    num_tokens = sum(outcome.manifest.shards[number].tokens for number in outcome.made)
    work = f"Wrote {units.plural(len(outcome.made), 'shard')} in {units.duration(seconds)}"
    work = f"{work}, {units.count(num_tokens / seconds)} tokens/s." if outcome.made else "Nothing to do."
    content = totals(request.folder, outcome.manifest) | {"written": len(outcome.made), "seconds": seconds}
    return "\n".join([work, *summary(request.folder, outcome.manifest)]), content
