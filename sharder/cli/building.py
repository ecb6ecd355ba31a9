"""fineweb, fineweb-edu, build and resume, and the hidden command that loaders start."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from sharder.cli.common import Folder, Result
from sharder.options import GROUPS, BuildOptions, ResumeOptions, ShardOptions
from sharder.sources import presets

if TYPE_CHECKING:
    from sharder.building.puller import PullRequest
    from sharder.building.request import Request

_NICENESS = 10  # of the background process, so that training goes first

Size = Annotated[
    str, typer.Option(metavar="|".join(presets.SIZES), help="Which sample, in tokens.", rich_help_panel=GROUPS[0])
]
Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", help="Files, folders or globs, or a Hub data set's id.", show_default=False),
]


def fineweb(*, size: Size = "10B", options: ShardOptions) -> Result:
    """Build shards of FineWeb, in fineweb10B/ by default.

    It streams only what it needs. Run it again to go on after an interruption, or with a higher limit for more.

        sharder fineweb --size 10B --max-shards 10
        sharder fineweb --size 100B --shuffle --max-tokens 2.5B
        sharder fineweb --size 100B --max-disk 2GB
    """
    from sharder.building.request import preset_request

    return run_request(preset_request(presets.FINEWEB, size, options))


def fineweb_edu(*, size: Size = "10B", options: ShardOptions) -> Result:
    """Build shards of FineWeb-Edu, as build-nanogpt reads them.

    They go to edu_fineweb10B/ by default. Run it again to go on after an interruption, or with a higher limit for more.

        sharder fineweb-edu --size 10B
        sharder fineweb-edu --where "int_score>=4" --max-tokens 1B --out edu4
    """
    from sharder.building.request import preset_request

    return run_request(preset_request(presets.FINEWEB_EDU, size, options))


def build(sources: Sources, options: BuildOptions) -> Result:
    """Build shards of any corpus, in shards/ by default.

    It first shows which text it has chosen. Run it again to go on after an interruption, or with a higher limit for
    more.

        sharder build notes/ --out shards
        sharder build corpus.txt --lines --tokenizer EleutherAI/pythia-70m
        sharder build allenai/c4 --config en --max-shards 10 --dry-run
    """
    from sharder.building.request import build_request
    from sharder.sources.locate import Names

    return run_request(build_request(Names(sources), options))


def resume(folder: Folder, options: ResumeOptions) -> Result:
    """Continue or extend a folder from its manifest alone.

    Without a limit, it finishes what the folder's last run was asked for.

        sharder resume fineweb10B
        sharder resume fineweb10B --max-tokens 5B
    """
    from sharder.folder.ledger import Ledger
    from sharder.tools.api import request_to_resume

    return run_request(request_to_resume(Ledger.load(folder), options))


def builder(folder: Folder) -> Result:
    """Make shards for the loaders of a --max-disk folder, for as long as there are any. They start this themselves."""
    import psutil

    from sharder.cache.background import reporting
    from sharder.folder.ledger import has_manifest
    from sharder.folder.lock import BusyError, locked_in_background

    with suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))
    if has_manifest(folder):
        with suppress(BusyError), locked_in_background(folder) as hold, reporting(hold), suppress(KeyboardInterrupt):
            from sharder.tools.api import serve_loaders  # late, since another rank's process may have the lock

            serve_loaders(hold)
    return Result("", {})


def run_request(request: "Request | PullRequest") -> Result:
    from sharder.building.request import Request
    from sharder.cli.summary import pushed_lines, short_last_shard, summary, totals, work_done
    from sharder.tools.api import carry_out

    started = time.monotonic()
    outcome = carry_out(request, wait=False)
    if request.dry_run and outcome.plan:
        return Result(str(outcome.plan), outcome.plan.content())
    seconds = time.monotonic() - started
    manifest = outcome.ledger.manifest
    lines = [work_done(outcome, seconds), *summary(outcome.ledger)]
    if len(manifest.shards) - 1 in outcome.written:
        lines += short_last_shard(manifest)
    if (
        isinstance(request, Request)
        and request.preset
        and not any(each.name == "dedup" for each in request.transforms)
        and manifest.dedup == "none"
    ):
        lines.append("Training may hold copies of validation documents. In a new folder, --dedup val leaves them out.")
    content = totals(outcome.ledger) | {"written": len(outcome.written), "seconds": seconds}
    if outcome.pushed:
        lines += pushed_lines(outcome.pushed)
        content["pushed"] = outcome.pushed
    return Result("\n".join(lines), content)
