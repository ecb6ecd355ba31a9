"""What a caller has asked of a pull, checked and in plain types."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from sharder.building.filling import Limits, parse_limits
from sharder.errors import UsageError
from sharder.folder.ledger import Ledger
from sharder.options import LimitOptions, PullOptions, ResumeOptions, check_options, flags_of
from sharder.paths import is_address, parse_path
from sharder.remote.locations import parse_address
from sharder.tools.formats.identify import Known


@dataclass(frozen=True, kw_only=True)
class PullRequest(Limits):
    url: str
    folder: Path
    known: Known
    keeps_pin: bool = False  # whether the remote is taken as it was last seen, and not looked at for more


def pull_request(address: object, given: PullOptions) -> PullRequest:
    options, url = check_options(PullOptions, given), parse_address(address)
    last_part = re.split(r"[/\\]", url)[-1].partition("@")[0]
    folder = parse_path(options["out"] or re.sub(r"[^\w.-]", "_", last_part).lstrip(".") or "shards", "--out")
    if not is_address(url) and folder.resolve().is_relative_to(Path(url).resolve()):
        raise UsageError(f"{folder} is the remote itself, or lies within it. Choose another folder with --out.")
    return PullRequest(url=url, folder=folder, known=Known.of(options), **vars(parse_limits(options)))


def resume_pull_request(ledger: Ledger, options: ResumeOptions) -> PullRequest:
    """The folder's limit and its budget hold, unless others are given."""
    folder = ledger.folder
    assert ledger.pulled
    if options["push"] or options["public"] or options["ray"] or options["map"]:
        raise UsageError(
            f"{folder} was pulled, so --push, --public, --ray and --map do not apply. `sharder push` sends it on."
        )
    limits = {name: value for name, value in options.items() if name in flags_of(LimitOptions)}
    request = pull_request(ledger.pulled.url, check_options(PullOptions, limits | {"out": folder}))
    if request.max_shards is None and request.max_tokens is None:
        request = replace(request, max_shards=ledger.max_shards, keeps_pin=True)
    return replace(request, max_disk=request.max_disk or ledger.max_disk)
