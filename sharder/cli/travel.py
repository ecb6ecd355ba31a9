"""push and pull."""

from typing import Annotated

import typer

from sharder.cli.building import run_request
from sharder.cli.common import Folder, Result
from sharder.options import PullOptions, PushOptions

_ADDRESSES = "hf://datasets/owner/name[@revision][/folder], s3://..., gs://..., az://... or a path"
Target = Annotated[str, typer.Argument(metavar="URL", help=f"{_ADDRESSES}.", show_default=False)]
Address = Annotated[str, typer.Argument(metavar="URL", help=f"https://..., {_ADDRESSES}.", show_default=False)]


def push(folder: Folder, url: Target, options: PushOptions) -> Result:
    """Send a folder to a bucket, the Hub or a path.

    It sends only what is missing there, and replaces nothing but its own earlier manifest.

        sharder push fineweb10B s3://mine/fineweb10B
        sharder push fineweb10B hf://datasets/me/fineweb10B --public
    """
    from sharder.building.pushing import push_folder
    from sharder.cli.summary import pushed_lines
    from sharder.remote.locations import parse_address

    pushed = push_folder(folder, parse_address(url), bool(options["public"]))
    return Result("\n".join(pushed_lines(pushed)), vars(pushed))


def pull(url: Address, options: PullOptions) -> Result:
    """Download a pushed folder, or ready-made token files.

    Each file is checked against its hash. Run it again to go on after an interruption, or for what has been added.

        sharder pull s3://mine/fineweb10B --max-disk 20GB
        sharder pull hf://datasets/kjj0/fineweb10B-gpt2 --max-shards 10
    """
    from sharder.building.puller import pull_request

    return run_request(pull_request(url, options))
